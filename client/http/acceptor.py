"""Accepts connections from the shared listening socket, and sets them up in turns by address.

The kernel's backlog is first come, first served, so a probe would wait there behind a burst of thousands. Accepting is
cheap, and all the rest is not. So the backlog is emptied at once into queues that can be reordered.
"""

import asyncio
import itertools
import socket
from collections.abc import Callable

from .pacing import Pacer, TwoEndedQueue

_BATCH = 2048
_SET_UPS_PER_TURN = 2
_SET_UP_S = 3e-4  # about what a new connection costs
_RETRY_S = 0.1


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        new_protocol: Callable[[int], asyncio.Protocol],
        may_accept: Callable[[], bool],
        *,
        max_waiting: Callable[[], int],
        is_shared: bool,
    ) -> None:
        """`new_protocol` gets the connection's number in the order of arrival.

        If the socket `is_shared` with other processes, this takes one connection at a time, except in a burst.
        """
        self._listener = listener
        self._new_protocol = new_protocol
        self._may_accept = may_accept
        self._max_waiting = max_waiting
        self._is_shared = is_shared
        self._loop = asyncio.get_running_loop()
        self._pacer = Pacer()
        self._waiting: dict[str, TwoEndedQueue[tuple[int, socket.socket]]] = {}  # by address, in the order of turns
        self._numbers = itertools.count()
        self._num_waiting = 0
        self._next_turn: asyncio.Handle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener)

    def _listen(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        if not self._may_accept():
            self.close()
            return
        for _ in range(1 if self._is_shared and not self._waiting else _BATCH):
            try:
                connection, (address, *_) = self._listener.accept()
            except BlockingIOError:
                break
            except ConnectionError:
                continue
            except OSError:  # no descriptor or memory for now
                self.close()
                self._loop.call_later(_RETRY_S, self._listen)
                break
            self._waiting.setdefault(address, TwoEndedQueue()).append((next(self._numbers), connection))
            self._num_waiting += 1
            if self._num_waiting > self._max_waiting():
                self._take(max(self._waiting, key=lambda each: len(self._waiting[each])), is_oldest=True)[1].close()
        self._set_up_some()

    def _set_up_some(self) -> None:
        if self._next_turn:
            self._next_turn.cancel()
        now, due_at = self._loop.time(), self._pacer.due_at
        for _ in range(_SET_UPS_PER_TURN):
            if (address := next((each for each in self._waiting if due_at(each) <= now), None)) is None:
                break
            self._pacer.charge(address, _SET_UP_S, now)
            task = self._loop.create_task(self._set_up(*self._take(address)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        if self._waiting:
            self._next_turn = self._loop.call_at(min(map(due_at, self._waiting)), self._set_up_some)

    def _take(self, address: str, *, is_oldest: bool = False) -> tuple[int, socket.socket]:
        queue = self._waiting.pop(address)
        taken = queue.popleft() if is_oldest else queue.take_turn()
        self._num_waiting -= 1
        if queue:
            self._waiting[address] = queue
        return taken

    async def _set_up(self, number: int, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: self._new_protocol(number), connection)
        except OSError:  # its peer has reset it already
            connection.close()
