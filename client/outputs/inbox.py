"""Filling an event loop's queues from other threads, with one wake-up for all that arrives together."""

import asyncio
import contextlib
import weakref
from collections import deque
from typing import Any, TypeVar

Value = TypeVar("Value")


class Inbox:
    """Each wake-up is a system call and a fight for the GIL, and a step has a token for every stream."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._letters: deque[tuple[asyncio.Queue[Any], Any]] = deque()
        self._is_due = False

    def post(self, queue: asyncio.Queue[Value], value: Value) -> None:
        """The queue must have no limit. Once the loop has closed, nobody is reading, and the value is dropped."""
        if self._loop.is_closed():
            return
        self._letters.append((queue, value))
        if not self._is_due:
            self._is_due = True
            with contextlib.suppress(RuntimeError):  # it has closed just now
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_due = False  # first, so that a letter is either counted below or rings again
        for _ in range(len(self._letters)):
            queue, value = self._letters.popleft()
            queue.put_nowait(value)


class Inboxes:
    def __init__(self) -> None:
        # An inbox keeps its loop alive, so the loop's id cannot pass to another while it is here.
        self._by_loop: weakref.WeakValueDictionary[int, Inbox] = weakref.WeakValueDictionary()

    def of_running_loop(self) -> Inbox:
        loop = asyncio.get_running_loop()
        return self._by_loop.setdefault(id(loop), Inbox(loop))
