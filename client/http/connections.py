"""Limits on HTTP connections, which uvicorn lacks: their number, their share of the event loop, and their timeouts."""

import asyncio
import fcntl
import os
import resource
import socket
import struct
import termios
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from .budget import Budget, Holding
from .pacing import Pacer
from .selector import FairSelector

MAX_CONNECTIONS = 8192
_RESERVED_DESCRIPTORS = 64  # for the link to the supervisor, input workers and downloads
_KEEPALIVE_PROBES = 3
_READ_BYTES = 2**15  # in one turn of the event loop
_MAX_UNPARSED_BYTES = 2**18  # pipelined requests
_MAX_UNSENT_BYTES = 2**17  # in the kernel, which would otherwise queue megabytes for a reader who has stalled
_FREE_UNREAD_BYTES = 2**16
_FREE_S = 0.002  # of a new connection's work, so that a probe is never paced
_REQUEST_S, _BYTE_S = 3e-4, 1e-9  # the costs that fall outside the parser: the application's, and the kernel's
_TCP_INFO = struct.Struct("B119xQQ")  # tcpi_state, tcpi_bytes_acked and tcpi_bytes_received
_ESTABLISHED = 1
_RESET, _FLUSH = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)  # values of SO_LINGER


@dataclass
class _Peers:
    """The connections of one address, oldest first."""

    all: dict["WatchedConnection", None] = field(default_factory=dict)
    idle: dict["WatchedConnection", None] = field(default_factory=dict)


class Connections:
    """What the connections of one process share."""

    def __init__(self, budget: Budget, selector: FairSelector, timeout_s: float) -> None:
        self.budget = budget
        self.timeout_s = timeout_s
        self.pacer = Pacer()
        self._selector = selector
        self._num_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED_DESCRIPTORS
        self._num_descriptors = min(self._num_descriptors, 2 * MAX_CONNECTIONS)
        self._limit = min(MAX_CONNECTIONS, self._num_descriptors * 3 // 4)
        # Grow the descriptor table now. Each doubling stalls a process with threads, and a burst needs several.
        os.close(fcntl.fcntl(0, fcntl.F_DUPFD, self._num_descriptors))
        self._by_address: dict[str, _Peers] = {}

    def num_free_descriptors(self) -> int:
        """Return how many connections may wait to be set up."""
        return self._num_descriptors - len(self._selector.served_in)

    def add(self, connection: "WatchedConnection") -> None:
        """At the limit, cut a connection of the address that has the most: the longest idle, or else its newest."""
        self._by_address.setdefault(connection.address, _Peers()).all[connection] = None
        self.note_activity(connection)
        self._selector.add_connection(connection.fd)
        if len(self._selector.served_in) > self._limit:
            most = max(self._by_address.values(), key=lambda peers: len(peers.all))
            (next(iter(most.idle)) if most.idle else next(reversed(most.all))).cut()

    def serve_as_new(self, connection: "WatchedConnection") -> None:
        """Give its next read the precedence that a first one has."""
        self._selector.add_connection(connection.fd)

    def note_activity(self, connection: "WatchedConnection") -> None:
        if (peers := self._by_address.get(connection.address)) and connection in peers.all:
            peers.idle.pop(connection, None)
            if connection.is_idle:
                peers.idle[connection] = None

    def discard(self, connection: "WatchedConnection") -> None:
        if (peers := self._by_address.get(connection.address)) and connection in peers.all:
            del peers.all[connection], self._selector.served_in[connection.fd]
            peers.idle.pop(connection, None)
            if not peers.all:
                del self._by_address[connection.address]


class WatchedConnection(H11Protocol):
    """A connection that is cut when it has been idle for the timeout, or its body or response has not moved.

    TCP keepalive detects a peer that vanishes while it waits. The application finds this in `scope["state"]`.
    """

    def __init__(self, shared: Connections, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.app_state = {"connection": self}
        self.address = ""
        self._socket: socket.socket
        self._is_cut = False
        self.holding: Holding | None = None  # of the current request
        self.backlog_bytes: Callable[[], int] = int  # the current stream's output that is not written yet
        self._shared = shared
        self._unread: Holding | None = None
        self._spent_s = self._paced_until = 0.0
        self._uncharged_s = 0.0  # spent on data that has not reached the parser yet
        self._resume: asyncio.TimerHandle | None = None
        self._last_seen: object = None
        self._num_still_ticks = 0
        self._tick_s = min(shared.timeout_s / 4, 1.0)

    @property
    def fd(self) -> int:
        return self._socket.fileno()

    @property
    def is_idle(self) -> bool:
        return not self.cycle or self.cycle.response_complete

    def cut(self) -> None:
        """Reset the connection. That frees the kernel's buffers too, and no reader takes it for a response's end."""
        self._shared.discard(self)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        self._is_cut = True
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.max_size = _READ_BYTES  # type: ignore[attr-defined]
        self.address = self.client[0] if self.client else ""
        seconds = min(max(1, round(self._shared.timeout_s)), 3600)
        self._socket = sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, seconds)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVE_PROBES)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
        self._timer = self.loop.call_later(self._tick_s, self._check)
        self._shared.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._timer, self._resume)):
            timer.cancel()
        self._shared.discard(self)
        self._hold_unread(0)
        if self.is_idle and not self._is_cut:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _FLUSH)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._uncharged_s += _BYTE_S * len(data)
        super().data_received(data)
        is_pipelining = self.conn.their_state is h11.DONE and not self.transport.is_closing()
        if is_pipelining and len(self.conn.trailing_data[0]) > _MAX_UNPARSED_BYTES:
            self.cut()

    def handle_events(self) -> None:
        """Parse what has arrived, unless this address has had its share of the time for now."""
        if self._resume or (self._spent_s > _FREE_S and self.loop.time() < self._paced_until):
            self.flow.pause_reading()
            self._resume = self._resume or self.loop.call_at(self._paced_until, self._resume_parsing)
            return
        cycle, start = self.cycle, time.thread_time()
        is_discarding = self.is_idle and self.conn.their_state is h11.SEND_BODY  # the body of a refused request
        super().handle_events()
        cost_s = time.thread_time() - start + self._uncharged_s + _REQUEST_S * (self.cycle is not cycle)
        self._spent_s, self._uncharged_s = self._spent_s + cost_s, 0.0
        self._paced_until = self._shared.pacer.charge((self.address, is_discarding), cost_s, self.loop.time())
        if self.cycle is not cycle:
            self._shared.note_activity(self)
            if self.scope["http_version"] == "1.0":  # a stream then ends with its connection, and a cut must differ
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)

    def on_response_complete(self) -> None:
        self._shared.note_activity(self)
        super().on_response_complete()

    def _resume_parsing(self) -> None:
        self._resume, self._paced_until = None, 0.0
        if not self.transport.is_closing():
            self.flow.resume_reading()
            self.handle_events()

    def _check(self) -> None:
        self._timer = self.loop.call_later(self._tick_s, self._check)
        has_left, num_queued, num_acked, num_received = self._read_socket() if self.cycle else (False, 0, 0, 0)
        awaits_body = not self.is_idle and self.conn.their_state is h11.SEND_BODY and not self.flow.read_paused
        seen = (self.cycle, self.is_idle, num_acked, awaits_body and num_received)
        is_still = seen == self._last_seen and (num_queued or self.is_idle or awaits_body) and not self._resume
        self._last_seen, self._num_still_ticks = seen, self._num_still_ticks + 1 if is_still else 0
        has_timed_out = self._num_still_ticks * self._tick_s >= self._shared.timeout_s
        if self._is_overdrawn(num_queued) or (has_timed_out and num_queued):
            self.cut()
        elif has_timed_out or (has_left and not self.is_idle):  # uvicorn sees no hang-up while its reading is paused
            self.transport.abort()

    def _read_socket(self) -> tuple[bool, int, int, int]:
        """Return whether the peer has hung up, and the bytes that wait for it, that it has taken, and that it sent."""
        [in_kernel] = struct.unpack("i", fcntl.ioctl(self.fd, termios.TIOCOUTQ, bytes(4)))
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        state, num_acked, num_received = _TCP_INFO.unpack(info)
        return state != _ESTABLISHED, in_kernel + self.transport.get_write_buffer_size(), num_acked, num_received

    def _is_overdrawn(self, num_queued: int) -> bool:
        """Check for output over the budget whose reader has stalled, or falls behind a stream."""
        backlog_bytes = self.backlog_bytes() if num_queued else 0
        fits = self._hold_unread(num_queued + backlog_bytes)
        if num_queued and self._num_still_ticks:
            return not fits or bool(self.holding and not self.holding.fits(self.holding.num_bytes))
        return not fits and backlog_bytes > _FREE_UNREAD_BYTES

    def _hold_unread(self, num_bytes: int) -> bool:
        """Charge the output that waits to the budget, and return whether it fits."""
        if self._unread:
            self._unread.force(0)
        if num_bytes <= _FREE_UNREAD_BYTES:
            return True
        tenant = self.holding.tenant if self.holding else self.address.encode()
        self._unread = Holding(self._shared.budget, tenant)
        fits = self._unread.fits(num_bytes)
        self._unread.force(num_bytes)
        return fits
