"""Threads that keep blocking work off the event loop and the I/O thread."""

import asyncio
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .telemetry.log import log

Result = TypeVar("Result")

_FLUSH_TIMEOUT_S = 2.0
_GIL_SWITCH_S = 0.001


def shorten_gil_turns() -> None:
    """Call this in a process whose event loop has busy threads beside it: it waits a turn after every system call."""
    sys.setswitchinterval(_GIL_SWITCH_S)


def start_thread(work: Callable[[], Result]) -> Future[Result]:
    """Run `work` in a new daemon thread. In a pool, a few long jobs would delay all others.

    anyio's and asyncio's workers are not daemons: an abandoned job, such as a download, would block the exit.
    """
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()  # so that one waiter cannot cancel it for the others

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="lockstep-work", daemon=True).start()
    return future


async def in_thread(work: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(start_thread(work))


class BackgroundWriter:
    """A thread that runs jobs in order while its `with` block lasts. It drops none."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def do(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)
        self._thread.join(_FLUSH_TIMEOUT_S)

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                log.exception("A background job failed")
