"""A queue from any thread to a reactor's."""

import os
import queue
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    """A reactor watches `fd`, and calls `receive`. Posting takes no lock, so a signal handler or finalizer may."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0)
        self.close = weakref.finalize(self, os.close, self.fd)
        self.close.atexit = False
        self._items: queue.SimpleQueue[Item] = queue.SimpleQueue()
        self._is_awake = False

    def post(self, item: Item) -> None:
        self._items.put(item)
        os.eventfd_write(self.fd, 1)

    def wake(self) -> None:
        """Wake the reactor without an item. Until it receives, further calls cost no system call."""
        if not self._is_awake:
            self._is_awake = True
            os.eventfd_write(self.fd, 1)

    def receive(self) -> Iterator[Item]:
        os.eventfd_read(self.fd)
        self._is_awake = False  # before the work, so that what comes later wakes the reactor again
        return self.take_all()

    def take_all(self) -> Iterator[Item]:
        """Yield the items until none is left. Any thread may call it."""
        while True:
            try:
                item = self._items.get_nowait()
            except queue.Empty:
                return
            yield item
