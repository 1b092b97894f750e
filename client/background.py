"""Blocking work, kept off the event loop and off the I/O thread."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .telemetry.log import log

Result = TypeVar("Result")

MAX_QUEUED_MESSAGES = 1000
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


class BackgroundWriter:
    """A thread that runs jobs in order while its `with` block lasts. It drops none."""

    def __init__(self, name: str, on_error: Callable[[Exception], None]) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._on_error = on_error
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
            except Exception as error:
                self._on_error(error)


class Scribe(BackgroundWriter):
    """The worker that writes to the log, which blocks when nobody reads it. Give it nothing else to do.

    When it is far behind it drops new messages, and says how many once the log moves again.
    """

    def __init__(self) -> None:
        super().__init__("lockstep-log", self.report)
        self._num_dropped = 0
        self._lock = threading.Lock()

    def do(self, job: Callable[[], object]) -> None:
        with self._lock:
            if self._jobs.qsize() < MAX_QUEUED_MESSAGES:
                super().do(job)
                return
            self._num_dropped += 1
            if self._num_dropped == 1:
                super().do(self._report_dropped)

    def report(self, error: Exception) -> None:
        self.do(lambda: log.error("A background job failed", exc_info=error))

    def _report_dropped(self) -> None:
        with self._lock:
            count, self._num_dropped = self._num_dropped, 0
        log.warning("The log was blocked, and %d messages were dropped. Incident files are not affected.", count)
