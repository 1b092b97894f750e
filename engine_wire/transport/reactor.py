"""The reactor: one thread's event loop, which reads sockets and runs timers whatever the thread is waiting for.

Deadlines are counted in ticks, and missed ticks are not made up. So a pause of the watcher, or of the whole machine,
counts as one tick and is never mistaken for a hang.
"""

import math
import time
from collections.abc import Callable

import zmq

TICK_S = 0.1
HEARTBEAT_TICKS = 2
_POLL_S = 0.003

Source = zmq.Socket[bytes] | int


class Reactor:
    def __init__(self) -> None:
        self.ticks = 0
        self._next_tick = time.monotonic() + TICK_S
        self._poller = zmq.Poller()
        self._readers: dict[Source, Callable[[], None]] = {}
        self._timers: list[tuple[int, Callable[[], None]]] = []

    def watch(self, source: Source, read: Callable[[], None]) -> None:
        self._poller.register(source, zmq.POLLIN)
        self._readers[source] = read

    def unwatch(self, source: Source) -> None:
        self._poller.unregister(source)
        del self._readers[source]

    def every(self, num_ticks: int, act: Callable[[], None]) -> None:
        self._timers.append((num_ticks, act))

    def seconds_since(self, tick: int) -> float:
        return (self.ticks - tick) * TICK_S

    def run_until(self, done: Callable[[], object], timeout_s: float = math.inf, every_s: float = TICK_S) -> bool:
        """Run until `done()` is true, and return False on a timeout. Without one, some timer must end the wait."""
        start = self.ticks
        while not done():
            if self.seconds_since(start) >= timeout_s:
                return False
            self._poll(min(every_s, max(0.0, self._next_tick - time.monotonic())))
        return True

    def poll_until(self, done: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Like `run_until`, for a short wait whose end no socket announces."""
        return self.run_until(done, timeout_s, _POLL_S)

    def run_due_timers(self) -> None:
        """Run any timers that are due, without waiting, so that heartbeats go on during a long computation."""
        if time.monotonic() >= self._next_tick:
            self._poll(0)

    def _poll(self, wait_s: float) -> None:
        for source, _ in self._poller.poll(math.ceil(1000 * wait_s)):
            if read := self._readers.get(source):  # an earlier reader may have unwatched it
                read()
        if (now := time.monotonic()) >= self._next_tick:
            self._tick(now)

    def _tick(self, now: float) -> None:
        self.ticks += 1
        self._next_tick = now + TICK_S
        for num_ticks, act in self._timers:
            if self.ticks % num_ticks == 0:
                act()
