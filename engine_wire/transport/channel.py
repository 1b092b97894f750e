"""Typed messages over ZeroMQ, between a parent that binds and children that connect.

- Nothing is dropped. Queues have no limit, because each protocol bounds what it has in flight. A
  send to a peer that has gone raises, and so does a message that cannot be decoded.
- A send never blocks. Whoever expects a reply waits in a reactor, with a deadline.
- Within a host, addresses are abstract Unix sockets. The kernel frees them, no other host can reach
  them, and the listener admits only our own user.
- Between hosts it is TCP under CURVE, and the listener admits only the keys that it has been given. A
  connection that breaks stays broken, since a new one would hide the loss of messages.
"""

import os
import secrets
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
import zmq
from zmq.utils import z85

from engine_wire.transport.reactor import Reactor

Outgoing = TypeVar("Outgoing")
Incoming = TypeVar("Incoming")
_MORE_NOW = int(zmq.SNDMORE | zmq.DONTWAIT)
_MAX_TCP_MESSAGE_BYTES = 2**30  # also limits the size that an unauthenticated peer may announce


class PeerGoneError(ConnectionError):
    pass


class Keys(msgspec.Struct, frozen=True):
    """The listener's public key, and a dialer's own pair."""

    listener: bytes
    public: bytes
    secret: bytes


def _close(sockets: list[zmq.Socket[bytes]], context: zmq.Context[zmq.Socket[bytes]]) -> None:
    for socket in sockets:
        socket.close()
    context.term()


class _End(Generic[Outgoing, Incoming]):
    def __init__(self, socket_type: int, incoming: Any) -> None:
        context = zmq.Context()
        self.socket = context.socket(socket_type)
        self._sockets = [self.socket]
        # Left to the garbage collector, a context can wait forever for its own socket to close.
        self.close = weakref.finalize(self, _close, self._sockets, context)
        self.close.atexit = False  # a daemon thread may still be using it
        self.socket.sndhwm = self.socket.rcvhwm = self.socket.linger = 0
        self._encode = msgspec.msgpack.Encoder().encode
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)

    def _has_message(self) -> bool:
        events = self.socket.getsockopt(zmq.EVENTS)
        assert isinstance(events, int)
        return bool(events & int(zmq.POLLIN))


class Listener(_End[Outgoing, Incoming]):
    """The parent's end (ROUTER). It can send to a child only after receiving from it."""

    def __init__(self, incoming: Any) -> None:
        super().__init__(zmq.ROUTER, incoming)
        self.socket.router_mandatory = True
        self.address = self._bind()

    def send(self, peer: bytes, message: Outgoing) -> None:
        data = self._encode(message)
        try:
            self.socket.send(peer, _MORE_NOW)
        except zmq.ZMQError as error:
            raise PeerGoneError(f"cannot send {type(message).__name__}: {error}") from None
        self.socket.send(data, zmq.DONTWAIT)

    def receive(self) -> Iterator[tuple[bytes, Incoming]]:
        """Yield the messages that have arrived, each with its sender."""
        while self._has_message():
            yield self.socket.recv(), self._decoder.decode(self.socket.recv())

    def _bind(self) -> str:
        self.socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        self.socket.bind(address := f"ipc://@lockstep-{secrets.token_hex(16)}")
        return address


class TcpListener(Listener[Outgoing, Incoming]):
    """A listener on a free TCP port at the IP address `host`, with its own CURVE key pair."""

    def __init__(self, incoming: Any, reactor: Reactor, host: str) -> None:
        self.admitted: set[bytes] = set()  # public keys. Removing one does not close its connection.
        self.public_key, self._secret_key = zmq.curve_keypair()
        self._host = host
        self._reactor = reactor
        super().__init__(incoming)

    def _bind(self) -> str:
        # Without a ZAP handler at this address, libzmq would admit any key (ZeroMQ RFC 27).
        self._zap = self.socket.context.socket(zmq.REP)
        self._zap.linger = 0
        self._zap.bind("inproc://zeromq.zap.01")
        self._sockets.append(self._zap)
        self._reactor.watch(self._zap, self._check_key)
        self.socket.curve_secretkey, self.socket.curve_server = self._secret_key, True
        self.socket.maxmsgsize = _MAX_TCP_MESSAGE_BYTES
        self.socket.ipv6 = is_ipv6 = ":" in self._host
        self.socket.bind(f"tcp://[{self._host}]:*" if is_ipv6 else f"tcp://{self._host}:*")
        return self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _check_key(self) -> None:
        version, number, _, _, _, mechanism, *credentials = self._zap.recv_multipart()
        is_known = mechanism == b"CURVE" and z85.encode(credentials[0]) in self.admitted
        self._zap.send_multipart([version, number, b"200" if is_known else b"400", b"", b"", b""])


class Dialer(_End[Outgoing, Incoming]):
    """The child's end (DEALER)."""

    def __init__(self, address: str, incoming: Any, keys: Keys | None = None) -> None:
        """Connect to a listener. A TcpListener requires `keys`."""
        super().__init__(zmq.DEALER, incoming)
        if keys:
            self.socket.curve_serverkey = keys.listener
            self.socket.curve_publickey, self.socket.curve_secretkey = keys.public, keys.secret
            self.socket.ipv6, self.socket.reconnect_ivl = "[" in address, -1
        self.socket.connect(address)

    def send(self, message: Outgoing) -> None:
        try:
            self.socket.send(self._encode(message), zmq.DONTWAIT)
        except zmq.Again:
            raise PeerGoneError(f"cannot send {type(message).__name__}: the connection has ended") from None

    def receive(self) -> Iterator[Incoming]:
        while self._has_message():
            yield self.wait()

    def wait(self) -> Incoming:
        """Block until the next message. Only for an idle child, which dies with its parent."""
        return self._decoder.decode(self.socket.recv())
