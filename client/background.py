"""Blocking work, kept off the event loop and off the I/O thread."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from client.log import log

Result = TypeVar("Result")

_MAX_CHORES = 1000
_FLUSH_TIMEOUT_S = 2.0


def start_thread(work: Callable[[], Result]) -> Future[Result]:
    """A thread of its own, because in a pool a few long jobs would hold up all others, and the exit too."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()  # a waiter that gives up cannot cancel it for the others

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="lockstep-work", daemon=True).start()
    return future


async def in_thread(work: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(start_thread(work))


class Scribe:
    """While its `with` block lasts, a thread does chores in order. If it is far behind, new ones are dropped."""

    def __init__(self) -> None:
        self._chores: queue.Queue[Callable[[], object] | None] = queue.Queue(_MAX_CHORES)
        self._thread = threading.Thread(target=self._run, name="lockstep-scribe", daemon=True)

    def do(self, chore: Callable[[], object] | None) -> None:
        with contextlib.suppress(queue.Full):
            self._chores.put_nowait(chore)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self.do(None)
        self._thread.join(_FLUSH_TIMEOUT_S)

    def _run(self) -> None:
        while chore := self._chores.get():
            try:
                chore()
            except Exception:
                log.exception("Writing a report failed")
