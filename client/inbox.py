"""Calls from other threads into an event loop, which is woken once for all that arrive together."""

import asyncio
import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")

# An inbox keeps its loop alive, so the loop's id cannot pass to another while it is here.
_INBOXES: weakref.WeakValueDictionary[int, "Inbox"] = weakref.WeakValueDictionary()


class Inbox:
    """Each wake-up is a system call and a fight for the GIL, and a step has a token for every stream."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._letters: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._is_due = False

    @classmethod
    def of_running_loop(cls) -> "Inbox":
        loop = asyncio.get_running_loop()
        return _INBOXES.setdefault(id(loop), cls(loop))

    def post(self, receive: Callable[[Value], None], value: Value) -> None:
        self._letters.append((receive, value))
        if not self._is_due:
            self._is_due = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is reading
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_due = False  # first, so that a letter is either counted below or rings again
        for _ in range(len(self._letters)):
            receive, value = self._letters.popleft()
            receive(value)
