"""A TCP probe: a non-blocking connect that shows how a host's kernel responds.

The kernel accepts for a stopped process and refuses for one that has exited. Over a broken link nothing comes back.
"""

import errno
import select
import socket

from engine_proc.core.faults.hosts import ProbeResult
from engine_wire.messages.launch import Address


def listen_at(ip: str) -> socket.socket:
    return socket.create_server((ip, 0), family=_family(ip), backlog=socket.SOMAXCONN)


class TcpProbe:
    def __init__(self, address: Address) -> None:
        self._socket = socket.socket(_family(address[0]))
        self._socket.setblocking(False)
        self._outcome = self._socket.connect_ex(address)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLOUT)

    @property
    def result(self) -> ProbeResult:
        """Return the result so far, without blocking."""
        if self._outcome == errno.EINPROGRESS and self._poller.poll(0):
            self._outcome = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        has_connected = self._outcome in (0, errno.ECONNRESET, errno.EPIPE)
        return "open" if has_connected else "closed" if self._outcome == errno.ECONNREFUSED else "silent"

    def close(self) -> None:
        self._socket.close()


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET
