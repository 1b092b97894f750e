"""Arrays laid out one after another in a memory file.

The engine holds the file. A new rank that asks for the same arrays in the same order finds what the
old one left there. Pages cost memory only once they are touched.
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
        """Each array takes up to 64 bytes more than its size. A vector may be read past the last one's end."""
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
