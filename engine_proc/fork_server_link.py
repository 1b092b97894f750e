"""The engine's end of its connection to the fork server."""

import contextlib
import socket
from collections import deque
from collections.abc import Callable

import msgspec

from engine_wire.client_messages import Failure, Notice
from engine_wire.errors import StartupError
from engine_wire.launch import MAX_PACKET_BYTES, Fork, Forked, FromForkServer, Prepared, RankLaunch
from engine_wire.processes import describe_exit, look_at, spawn
from engine_wire.reactor import Reactor

_SILENCE_TIMEOUT_S = 180.0  # for the imports, or for compiling one kernel
_STOPPED_TIMEOUT_S = 2.0


class ForkServerLink:
    def __init__(self, reactor: Reactor, launch: RankLaunch, notify: Callable[[Notice], None]) -> None:
        """Start the server, and wait until it has done the imports and compiled the kernels."""
        self._reactor = reactor
        self._notify = notify
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # Importing NumPy starts a thread unless OpenBLAS is told that it has one.
            variables = {"OPENBLAS_NUM_THREADS": "1"}
            self._process = spawn("workers", launch, stdin=theirs.fileno(), fds=launch.files.all(), variables=variables)
        self._messages: deque[FromForkServer] = deque()
        self._seen_running_at = reactor.ticks
        reactor.watch(self._socket.fileno(), self._read)
        prepared = self._await_answer()
        assert isinstance(prepared, Prepared)
        self.backends = prepared.backends

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, rank: int, epoch: int) -> int:
        """Start a rank, which becomes a child of this process, and return its pid."""
        with contextlib.suppress(OSError):  # it has died, which the wait reports
            self._socket.send(msgspec.msgpack.encode(Fork(rank, epoch)))
        forked = self._await_answer()
        assert isinstance(forked, Forked)
        return forked.pid

    def kill(self) -> None:
        self._process.kill()
        self._reactor.run_until(lambda: not self.is_alive, _STOPPED_TIMEOUT_S)

    def _read(self) -> None:
        with contextlib.suppress(ConnectionResetError):
            if packet := self._socket.recv(MAX_PACKET_BYTES):
                self._messages.append(msgspec.msgpack.decode(packet, type=FromForkServer))
                return
        self._reactor.unwatch(self._socket.fileno())
        self._socket.close()

    def _await_answer(self) -> Prepared | Forked:
        while True:
            self._seen_running_at = self._reactor.ticks
            if not self._reactor.run_until(self._has_spoken, _SILENCE_TIMEOUT_S):
                raise self._error(f"has made no progress for {_SILENCE_TIMEOUT_S:.0f} s")
            message = self._messages.popleft()
            if isinstance(message, Failure):
                raise StartupError(message.message)
            if not isinstance(message, Notice):
                return message
            self._notify(message)

    def _has_spoken(self) -> bool:
        if self._messages:
            return True
        if not self.is_alive:
            raise self._error(describe_exit(self._process.returncode))
        if not look_at(self._process.pid).is_stopped:
            self._seen_running_at = self._reactor.ticks
        if self._reactor.seconds_since(self._seen_running_at) >= _STOPPED_TIMEOUT_S:
            raise self._error("is stopped")
        return False

    def _error(self, what: str) -> StartupError:
        return StartupError(f"The process that starts the ranks (pid {self._process.pid}) {what}.")
