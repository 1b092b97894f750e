"""Times out idle and stalled HTTP connections, which uvicorn would keep forever."""

import asyncio
import fcntl
import socket
import termios
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

_KEEPALIVE_PROBES = 3


class WatchedConnection(H11Protocol):
    """A connection that is aborted after a whole period with no request, or in which no queued output was read.

    TCP keepalive detects a peer that vanishes while it waits for a response.
    """

    def __init__(self, *arguments: Any, period_s: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._period_s = period_s
        self._last_seen: tuple[object, bool, int, bytes] = (None, True, 0, b"")

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        seconds, sock = min(max(1, round(self._period_s)), 3600), transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, seconds)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _KEEPALIVE_PROBES)
        self._timer = self.loop.call_later(self._period_s, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _kernel_queue(self) -> bytes:
        return fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))

    def _check(self) -> None:
        is_idle, num_queued = not self.cycle or self.cycle.response_complete, self.transport.get_write_buffer_size()
        # A slow reader shows first in the kernel's queue, which can hold megabytes.
        seen = (self.cycle, is_idle, num_queued, self._kernel_queue() if num_queued else b"")
        if seen == self._last_seen and (is_idle or num_queued):
            self.transport.abort()
        else:
            self._last_seen, self._timer = seen, self.loop.call_later(self._period_s, self._check)
