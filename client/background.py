"""Blocking work, kept off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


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
