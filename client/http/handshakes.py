"""Paces TLS handshakes by address. Each costs a signature, so a burst would hold the event loop for seconds."""

import asyncio
import bisect
import time
from collections.abc import Callable

from .pacing import Pacer, TwoEndedQueue


class Handshakes:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pacer = Pacer()
        self._waiting: dict[str, TwoEndedQueue[tuple[int, Callable[[], None]]]] = {}

    def run(self, address: str, number: int, step: Callable[[], None]) -> None:
        """Run a step of a handshake in its turn. An address's oldest and newest connections, by `number`, alternate."""
        if address not in self._waiting:
            self._waiting[address] = TwoEndedQueue()
            self._schedule(address)
        bisect.insort(self._waiting[address], (number, step), key=lambda each: each[0])

    def _schedule(self, address: str) -> None:
        self._loop.call_at(self._pacer.due_at(address), self._take_turn, address)

    def _take_turn(self, address: str) -> None:
        queue, start = self._waiting[address], time.thread_time()
        try:
            queue.take_turn()[1]()
        finally:
            self._pacer.charge(address, time.thread_time() - start, self._loop.time())
            if queue:
                self._schedule(address)
            else:
                del self._waiting[address]
