"""The engine's connection to the placer process."""

import contextlib
from collections.abc import Callable

from engine_proc.executor.ray.messages import Acquired, Declined, FreeSlots, FromPlacer, Joined, PlacerLaunch, ToPlacer
from engine_wire.errors import StartupError
from engine_wire.messages.client_messages import Failure
from engine_wire.messages.launch import EngineLaunch
from engine_wire.system.processes import describe_exit, spawn
from engine_wire.transport.channel import Listener, PeerGoneError
from engine_wire.transport.reactor import Reactor

_JOIN_TIMEOUT_S = 60.0


class PlacerLink:
    def __init__(
        self, reactor: Reactor, launch: EngineLaunch, receive: Callable[[FreeSlots | Acquired | Declined], None]
    ) -> None:
        """Start the placer, and wait until it has joined the cluster."""
        self._reactor = reactor
        self._receive = receive
        self._channel: Listener[ToPlacer, FromPlacer] = Listener(FromPlacer)
        self._greeting: Joined | Failure | None = None
        self._peer = b""
        own_launch = PlacerLaunch(self._channel.address, launch.spec.weight_files, launch.config.network_interface)
        self._process = spawn("engine_proc.executor.ray", own_launch, variables={"RAY_USAGE_STATS_ENABLED": "0"})
        reactor.watch(self._channel.socket, self._read)
        reactor.run_until(lambda: self._greeting or self.has_ended, _JOIN_TIMEOUT_S)
        if not isinstance(self._greeting, Joined):
            exit_code = self._process.poll()
            self.close()
            what = f"got no answer in {_JOIN_TIMEOUT_S:.0f} s" if exit_code is None else describe_exit(exit_code)
            advice = f"The process that joins the Ray cluster {what}. Check `ray status` on this host."
            raise StartupError(self._greeting.message if self._greeting else advice)
        self.joined: Joined = self._greeting

    @property
    def has_ended(self) -> bool:
        return self._channel.socket.closed or self._process.poll() is not None

    def send(self, message: ToPlacer) -> None:
        if not self.has_ended:
            with contextlib.suppress(PeerGoneError):  # whoever waits for a reply will see `has_ended`
                self._channel.send(self._peer, message)

    def close(self) -> None:
        self._process.kill()
        if not self._channel.socket.closed:
            self._reactor.unwatch(self._channel.socket)
            self._channel.close()

    def _read(self) -> None:
        for peer, message in self._channel.receive():
            self._peer = peer
            if isinstance(message, Joined | Failure):
                self._greeting = message
            else:
                self._receive(message)
