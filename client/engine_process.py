"""One engine process as the client sees it: its socket, its heartbeats and its end."""

import contextlib
import subprocess
from collections.abc import Callable

from engine_wire.channel import Listener, PeerGoneError
from engine_wire.client_messages import ClientHeartbeat, Failure, FromEngine, Report, Shutdown, ToEngine
from engine_wire.config import EngineConfig
from engine_wire.incidents import Incident, IncidentKind
from engine_wire.launch import EngineLaunch
from engine_wire.model_spec import ModelSpec
from engine_wire.processes import ProcessState, describe_exit, look_at, spawn
from engine_wire.reactor import HEARTBEAT_TICKS, TICK_S, Reactor
from engine_wire.status import Status

_SUSPECT_S = 0.5
_MIN_SILENCE_S = 2.5
_STARVED_SILENCE_S = 30.0  # while it imports, or waits for a core or the disk
_SHUTDOWN_TIMEOUT_S = 2.0
_REAP_TIMEOUT_S = 5.0


class EngineProcess:
    """If the engine dies or falls silent, `receive` gets a Failure as if the engine had sent it."""

    def __init__(
        self, reactor: Reactor, config: EngineConfig, spec: ModelSpec, receive: Callable[[FromEngine], None]
    ) -> None:
        self._reactor = reactor
        self._receive = receive
        self._silence_s = max(_MIN_SILENCE_S, config.hang_timeout or 0)
        self._channel: Listener[ToEngine, FromEngine] = Listener(FromEngine)
        self._process = spawn("engine_proc", EngineLaunch(config, spec, self._channel.address))
        self._peer: bytes | None = None
        self._heard_at = reactor.ticks
        self._when_suspected: ProcessState | None = None
        self._status = Status()
        reactor.watch(self._channel.socket, self._read)
        reactor.every(1, self._check)
        reactor.every(HEARTBEAT_TICKS, self._send_heartbeat)

    def send(self, message: ToEngine) -> None:
        assert self._peer is not None, "the engine speaks first"
        # Only its death breaks the connection. The next tick reports that, and fails every request.
        with contextlib.suppress(PeerGoneError):
            self._channel.send(self._peer, message)

    def close(self) -> None:
        """Let it reap its ranks, so that their memory is free on return. Failing that, they die with it."""
        if self._peer is not None:
            self.send(Shutdown())
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SHUTDOWN_TIMEOUT_S)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_REAP_TIMEOUT_S)
        self._channel.close()

    def _read(self) -> None:
        for peer, message in self._channel.receive():
            self._peer, self._heard_at = peer, self._reactor.ticks
            if isinstance(message, Report):
                self._status = message.status
            self._receive(message)

    def _send_heartbeat(self) -> None:
        if self._peer is not None:
            self.send(ClientHeartbeat())

    def _check(self) -> None:
        silence_s = self._reactor.seconds_since(self._heard_at)
        if self._process.poll() is not None:
            self._fail("engine_dead", describe_exit(self._process.returncode), TICK_S)
        elif silence_s < _SUSPECT_S:
            self._when_suspected = None
        else:
            process = look_at(self._process.pid)
            self._when_suspected = self._when_suspected or process
            is_held_up = process.state == "D" or process.is_starved(self._when_suspected, self._silence_s)
            has_excuse = not process.is_stopped and (self._peer is None or is_held_up)
            if silence_s >= max(self._silence_s, _STARVED_SILENCE_S if has_excuse else 0):
                state = "is stopped, and " if process.is_stopped else ""
                self._fail("engine_hung", f"{state}has sent no heartbeat for {silence_s:.1f} s", silence_s)

    def _fail(self, kind: IncidentKind, what: str, after_s: float) -> None:
        self._process.kill()
        summary = f"The engine (pid {self._process.pid}) {what}."
        epoch, step = self._status.epoch, self._status.step
        incident = Incident(
            kind=kind, ranks=(), epoch=epoch, step=step, summary=summary, detected_after_s=round(after_s, 3)
        )
        self._receive(Failure(summary, incident))
