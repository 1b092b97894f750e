"""The engine's end of its connection to the client."""

from collections import deque
from collections.abc import Callable

from engine_proc.executor.protocols import PendingStackDump
from engine_wire.messages.client_messages import (
    ClientHeartbeat,
    Command,
    EngineOutputs,
    FromEngine,
    Shutdown,
    Stacks,
    StacksWanted,
    ToEngine,
)
from engine_wire.messages.status import Status
from engine_wire.transport.channel import Dialer
from engine_wire.transport.reactor import HEARTBEAT_TICKS, Reactor

_CLIENT_SILENCE_S = 3.0


class ShutdownRequested(BaseException):
    """Raised out of whatever the engine is waiting for."""


class ClientLink:
    """Sends heartbeats and stacks, and queues the client's commands, whatever the engine is waiting for."""

    def __init__(
        self, reactor: Reactor, address: str, status: Callable[[], Status], dump_stacks: Callable[[], PendingStackDump]
    ) -> None:
        self.commands: deque[Command] = deque()
        self._dump_stacks = dump_stacks
        self._dump: PendingStackDump | None = None
        self._reactor = reactor
        self._status = status
        self._channel: Dialer[FromEngine, ToEngine] = Dialer(address, ToEngine)
        self._heard_at = reactor.ticks
        reactor.watch(self._channel.socket, self._read)
        reactor.every(HEARTBEAT_TICKS, self._send_heartbeat)
        reactor.every(1, self._send_stacks)

    @property
    def is_listening(self) -> bool:
        """Whether the client has spoken lately. If not, the engine pauses, so that output does not pile up unread.

        Silence is no fault: the client is at a breakpoint or holds its GIL. A dead one takes the engine with it.
        """
        return self._reactor.seconds_since(self._heard_at) < _CLIENT_SILENCE_S

    def send(self, message: FromEngine) -> None:
        self._channel.send(message)

    def _read(self) -> None:
        for message in self._channel.receive():
            self._heard_at = self._reactor.ticks
            if isinstance(message, Shutdown):
                raise ShutdownRequested
            if isinstance(message, StacksWanted):
                self._dump = self._dump or self._dump_stacks()
                self._send_stacks()
            elif not isinstance(message, ClientHeartbeat):
                self.commands.append(message)

    def _send_stacks(self) -> None:
        if self._dump and self._dump.is_done():
            self.send(Stacks(self._dump.stacks))
            self._dump = None

    def _send_heartbeat(self) -> None:
        if self.is_listening:
            self.send(EngineOutputs(self._status()))
