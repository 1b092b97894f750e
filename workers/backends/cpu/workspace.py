"""A caching allocator for kernel outputs. Buffers are aligned, and never unmapped, which CPU graphs rely on."""

import errno
import math
import mmap
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from workers.backends.cpu.jit import Array

_MAX_KEPT_BYTES = 2**24  # a larger buffer keeps its address when it is released, but not its pages


class Workspace:
    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size, a power of two

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Allocate an array. Its memory is reused, likely still in cache, once it and all its views are gone."""
        size = max(mmap.PAGESIZE, 1 << (math.prod(shape) * dtype.itemsize - 1).bit_length())
        buffer = free.pop() if (free := self._free[size]) else _map(size)
        array: Array = np.ndarray(shape, dtype, buffer)
        weakref.finalize(array, self._release, buffer).atexit = False
        return array

    def _release(self, buffer: mmap.mmap) -> None:
        if len(buffer) > _MAX_KEPT_BYTES:
            buffer.madvise(mmap.MADV_DONTNEED)
        self._free[len(buffer)].append(buffer)


def _map(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise MemoryError(f"Unable to allocate {size:,} bytes") from None  # so that a smaller step is tried
