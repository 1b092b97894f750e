"""A bump allocator over a memfd, for weights and the KV cache.

The engine holds the file, so a restarted rank that allocates the same arrays in the same order finds their old
contents. Pages cost memory only once they are touched.
"""

import math
import mmap
import os
from typing import Any

import numpy as np

from workers.backends.cpu.jit import Array

_ALIGNMENT = 64


class Arena:
    def __init__(self, fd: int, capacity_bytes: int) -> None:
        """Map the file. Allow 64 bytes of padding per array. Vector loads may overrun the last array."""
        size = mmap.PAGESIZE + capacity_bytes + _ALIGNMENT
        os.ftruncate(fd, size)
        self._bytes = np.frombuffer(mmap.mmap(fd, size), np.uint8)
        self._used = mmap.PAGESIZE  # the first byte says whether the contents are complete

    @property
    def is_filled(self) -> bool:
        return bool(self._bytes[0])

    def mark_filled(self) -> None:
        self._bytes[0] = 1

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        start, size = self._used, math.prod(shape) * dtype.itemsize
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._bytes[start : start + size].view(dtype).reshape(shape)
