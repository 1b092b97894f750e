"""Feeds asyncio queues from other threads, with one event loop wake-up for all that arrives together."""

import asyncio
import contextlib
import weakref
from collections import deque
from typing import Any, TypeVar

Value = TypeVar("Value")


class Inbox:
    """Batches wake-ups: each costs a system call and a GIL handover, and a step has a token for every stream."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._pending: deque[tuple[asyncio.Queue[Any], Any]] = deque()
        self._is_scheduled = False

    def post(self, queue: asyncio.Queue[Value], value: Value) -> None:
        """Put a value on an unbounded queue. Once the loop has closed, nobody is reading, and the value is dropped."""
        if self._loop.is_closed():
            return
        self._pending.append((queue, value))
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # it has closed just now
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_scheduled = False  # first, so that a new value is either counted below or schedules another call
        for _ in range(len(self._pending)):
            queue, value = self._pending.popleft()
            queue.put_nowait(value)


class Inboxes:
    def __init__(self) -> None:
        # An inbox keeps its loop alive, so the loop's id cannot be reused while it is a key here.
        self._by_loop: weakref.WeakValueDictionary[int, Inbox] = weakref.WeakValueDictionary()

    def of_running_loop(self) -> Inbox:
        loop = asyncio.get_running_loop()
        return self._by_loop.setdefault(id(loop), Inbox(loop))
