"""Typed messages over ZeroMQ, between a parent that binds and children that connect.

- Nothing is dropped. Queues have no limit, because each protocol bounds what it has in flight. A
  send to a peer that has gone raises, and so does a message that cannot be decoded.
- A send never blocks. Whoever expects an answer waits in a reactor, with a deadline.
- Addresses are abstract Unix sockets. The kernel frees them, no other host can reach them, and the
  listener admits only our own user.
"""

import os
import secrets
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
import zmq

Outgoing = TypeVar("Outgoing")
Incoming = TypeVar("Incoming")
_MORE_NOW = int(zmq.SNDMORE | zmq.DONTWAIT)


class PeerGoneError(ConnectionError):
    pass


def _close(socket: zmq.Socket[bytes], context: zmq.Context[zmq.Socket[bytes]]) -> None:
    socket.close()
    context.term()


class _End(Generic[Outgoing, Incoming]):
    def __init__(self, socket_type: int, incoming: Any) -> None:
        context = zmq.Context()
        self.socket = context.socket(socket_type)
        # Left to the garbage collector, a context can wait for ever for its own socket to close.
        self.close = weakref.finalize(self, _close, self.socket, context)
        self.close.atexit = False  # a daemon thread may still be using it
        self.socket.sndhwm = self.socket.rcvhwm = self.socket.linger = 0
        self._encode = msgspec.msgpack.Encoder().encode
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)

    def _has_message(self) -> bool:
        events = self.socket.getsockopt(zmq.EVENTS)
        assert isinstance(events, int)
        return bool(events & int(zmq.POLLIN))


class Listener(_End[Outgoing, Incoming]):
    """The parent's end. A child can be written to once it has spoken."""

    def __init__(self, incoming: Any) -> None:
        super().__init__(zmq.ROUTER, incoming)
        self.address = f"ipc://@lockstep-{secrets.token_hex(16)}"
        self.socket.router_mandatory = True
        self.socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        self.socket.bind(self.address)

    def send(self, peer: bytes, message: Outgoing) -> None:
        data = self._encode(message)
        try:
            self.socket.send(peer, _MORE_NOW)
        except zmq.ZMQError as error:
            raise PeerGoneError(f"cannot send {type(message).__name__}: {error}") from None
        self.socket.send(data, zmq.DONTWAIT)

    def receive(self) -> Iterator[tuple[bytes, Incoming]]:
        """The messages that have arrived, each with its sender."""
        while self._has_message():
            yield self.socket.recv(), self._decoder.decode(self.socket.recv())


class Dialer(_End[Outgoing, Incoming]):
    """The child's end."""

    def __init__(self, address: str, incoming: Any) -> None:
        super().__init__(zmq.DEALER, incoming)
        self.socket.connect(address)

    def send(self, message: Outgoing) -> None:
        self.socket.send(self._encode(message), zmq.DONTWAIT)

    def receive(self) -> Iterator[Incoming]:
        while self._has_message():
            yield self._decoder.decode(self.socket.recv())

    def wait(self) -> Incoming:
        """Block until the next message. Only for a child with nothing to do, which dies with its parent."""
        return self._decoder.decode(self.socket.recv())
