"""The file of validated LoRA adapters that the ranks read, with an LRU of those kept in memory.

The file is on disk, so any number can be loaded. Ranks read it through the page cache, so a request first pages
its adapter in here, on its own thread, where that stalls no other request.
"""

import contextlib
import functools
import hashlib
import itertools
import mmap
import os
import queue
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable

import msgspec

from engine_wire.model.lora import LENGTH_BYTES, AdapterIndex, AdapterRef
from engine_wire.system.resources import cache_folder


class AdapterStore:
    """Stores adapters by their offset in the file. Thread-safe."""

    def __init__(self, max_cached: int) -> None:
        self.fd = _nameless_file()
        weakref.finalize(self, os.close, self.fd).atexit = False
        self._max_cached = max_cached
        self._lock = threading.Lock()
        self._end = 0
        self._sizes: dict[int, int] = {}  # by offset
        self._cached: OrderedDict[int, int] = OrderedDict()  # likewise, the least recently used first
        self._released: queue.SimpleQueue[int] = queue.SimpleQueue()  # a finalizer may take no lock

    def is_cached(self, offset: int) -> bool:
        return offset in self._cached

    def add(self, index: AdapterIndex, num_bytes: int, contents: Iterable[bytes]) -> AdapterRef:
        """Store an adapter, completely or not at all."""
        head, digest = msgspec.msgpack.encode(index), hashlib.sha256()
        size = -(-(LENGTH_BYTES + len(head) + num_bytes) // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        with self._lock:
            os.ftruncate(self.fd, self._end + size)
            offset, self._end = self._end, self._end + size
            self._sizes[offset] = size
        try:
            position = offset
            for data in itertools.chain([len(head).to_bytes(LENGTH_BYTES, "little"), head], contents):
                digest.update(data)
                position = _write(self.fd, data, position)
            os.fdatasync(self.fd)  # the kernel can drop only clean pages
            self.use(offset)
        except BaseException:
            self._discard(offset)
            raise
        ref = AdapterRef(offset, digest.digest())
        weakref.finalize(ref, self._released.put, offset)
        return ref

    def use(self, offset: int) -> None:
        """Page an adapter in, evicting the least recently used one if the cache is full."""
        with self._lock:
            was_cached, size = offset in self._cached, self._sizes.get(offset, 0)
            self._cached[offset] = size
            self._cached.move_to_end(offset)
            oldest = self._cached.popitem(last=False) if len(self._cached) > self._max_cached else None
        with contextlib.suppress(OSError, ValueError):  # then the ranks read it from the disk
            if oldest:
                os.posix_fadvise(self.fd, *oldest, os.POSIX_FADV_DONTNEED)
            if not was_cached:
                mmap.mmap(self.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ, offset=offset).close()

    def sweep(self, defer: Callable[[Callable[[], None]], None]) -> None:
        """Discard the adapters that nothing refers to any more. That may block on the disk, so it is deferred."""
        while not self._released.empty():
            defer(functools.partial(self._discard, self._released.get()))

    def clear(self) -> None:
        """Empty the file. Call it only after the ranks have exited."""
        with self._lock:
            self._sizes.clear()
            self._cached.clear()
            os.ftruncate(self.fd, 0)

    def _discard(self, offset: int) -> None:
        """Free its disk space, if the file system can."""
        with self._lock:
            self._cached.pop(offset, None)
            if not (size := self._sizes.pop(offset, None)):
                return
        with contextlib.suppress(OSError, ValueError), mmap.mmap(self.fd, size, offset=offset) as pages:
            pages.madvise(mmap.MADV_REMOVE)


def _nameless_file() -> int:
    """Prefer the cache folder, since the temporary folder is often in memory."""
    folder = cache_folder()
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(prefix="adapters-", dir=folder if os.access(folder, os.W_OK) else None) as file:
        return os.dup(file.fileno())


def _write(fd: int, data: bytes, position: int) -> int:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, position)
        rest, position = rest[written:], position + written
    return position
