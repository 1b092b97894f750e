"""One engine process as the client sees it: spawning it, its socket, and detecting that it has died or hung."""

import contextlib
import os
import subprocess
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from engine_wire.faults.incidents import MAX_ERROR_CHARS, IncidentKind
from engine_wire.messages.client_messages import ClientHeartbeat, Failure, FromEngine, Shutdown, ToEngine
from engine_wire.messages.launch import EngineLaunch
from engine_wire.system.processes import ProcessState, describe_exit, process_state, spawn
from engine_wire.system.resources import OomMonitor
from engine_wire.system.stacks import StackDump, StackTarget, create_stack_file, innermost_line, read_crash_dump
from engine_wire.transport.channel import Listener, PeerGoneError
from engine_wire.transport.reactor import HEARTBEAT_TICKS, TICK_S, Reactor

_SUSPECT_S = 0.5
_MIN_SILENCE_S = 2.5
_STARVED_SILENCE_S = 30.0  # while it imports, or waits for a core or the disk
_SHUTDOWN_TIMEOUT_S = 2.0
_REAP_TIMEOUT_S = 5.0
_OOM_TICKS = 10
_SPARE_DESCRIPTORS = 24


@dataclass
class EngineLoss:
    """How an engine ended."""

    kind: IncidentKind
    summary: str
    detected_after_s: float
    stack: str | None = None
    is_from_outside: bool = False
    failure: Failure | None = None  # if the engine reported it
    detected_at: float = field(default_factory=time.monotonic)


def _check_for_spare_descriptors() -> None:
    """Raise OSError where libzmq would abort the process."""
    with contextlib.ExitStack() as opened:
        for _ in range(_SPARE_DESCRIPTORS):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


class EngineProcess:
    def __init__(self, reactor: Reactor, launch: EngineLaunch, receive: Callable[[FromEngine], None]) -> None:
        self.loss: EngineLoss | None = None  # once it is set, `receive` hears nothing more
        self._reactor = reactor
        self._receive = receive
        self._silence_s = max(_MIN_SILENCE_S, launch.config.hang_timeout or 0)
        _check_for_spare_descriptors()
        self._oom_monitor = OomMonitor()
        self._channel: Listener[ToEngine, FromEngine] = Listener(FromEngine)
        self._stack_file = create_stack_file()
        self._close_stack_file = weakref.finalize(self, os.close, self._stack_file)
        self._close_stack_file.atexit = False
        launch = replace(launch, client_address=self._channel.address, stack_file=self._stack_file)
        fds = [self._stack_file, launch.adapters_fd, launch.spec.tokenizer_fd]
        self._process = spawn("engine_proc", launch, fds=fds)
        self.pid = self._process.pid
        self._peer: bytes | None = None
        self._heard_at = reactor.ticks
        self._when_suspected: ProcessState | None = None
        reactor.watch(self._channel.socket, self._read)
        reactor.every(1, self._check)
        reactor.every(HEARTBEAT_TICKS, lambda: self.send(ClientHeartbeat()))
        reactor.every(_OOM_TICKS, self._oom_monitor.poll)

    @property
    def has_spoken(self) -> bool:
        return self._peer is not None

    def send(self, message: ToEngine) -> None:
        """Send a message. If the engine has died, the next tick reports that, and the journal makes up for it."""
        if self._peer is not None:
            with contextlib.suppress(PeerGoneError):
                self._channel.send(self._peer, message)

    def examine(self) -> EngineLoss:
        """Add the stack of a hung engine to its loss, and kill it."""
        loss = self.loss
        assert loss is not None
        if loss.kind == "engine_hung":
            subjects = {"engine": StackTarget(self.pid, self._stack_file)}
            loss.stack = StackDump(self._reactor, subjects, may_wake=True).wait()["engine"]
            self._process.kill()
            if line := innermost_line(loss.stack):
                loss.summary += f" It is in `{line}`."
        return loss

    def close(self) -> None:
        """Shut the engine down. It reaps its ranks, so their memory is free on return; else they die with it."""
        if self._peer is not None:
            self.send(Shutdown())
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SHUTDOWN_TIMEOUT_S)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_REAP_TIMEOUT_S)
        self._channel.close()
        self._close_stack_file()

    def _read(self) -> None:
        for peer, message in self._channel.receive():
            self._peer, self._heard_at = peer, self._reactor.ticks
            if self.loss:
                continue
            if isinstance(message, Failure):
                summary = f"The engine (pid {self.pid}) cannot go on. {message.message}"
                self.loss = EngineLoss("engine_dead", summary, 0.0, failure=message)
            else:
                self._receive(message)

    def _check(self) -> None:
        if self.loss:
            return
        silence_s = self._reactor.seconds_since(self._heard_at)
        if self._process.poll() is not None:
            self.loss = self._death(self._process.returncode)
        elif silence_s < _SUSPECT_S:
            self._when_suspected = None
        else:
            try:
                process = process_state(self.pid)
            except OSError:  # no descriptor to spare, and so no telling whether it is only starved
                process = ProcessState(self.pid, "D")
            self._when_suspected = self._when_suspected or process
            is_held_up = process.state == "D" or process.is_starved(self._when_suspected, self._silence_s)
            may_be_starved = not process.is_stopped and (self._peer is None or is_held_up)
            if silence_s >= max(self._silence_s, _STARVED_SILENCE_S if may_be_starved else 0):
                state = "is stopped, and " if process.is_stopped else ""
                summary = f"The engine (pid {self.pid}) {state}has sent no heartbeat for {silence_s:.1f} s."
                self.loss = EngineLoss("engine_hung", summary, round(silence_s, 3), is_from_outside=process.is_stopped)

    def _death(self, exit_code: int) -> EngineLoss:
        process = ProcessState(self.pid, "X", 0.0, exit_code, self._oom_monitor.explains(exit_code))
        stack = read_crash_dump(self._stack_file)
        what = describe_exit(exit_code, near_oom_kill=process.near_oom_kill)
        if stack.startswith("Traceback"):
            what = f"raised {stack.splitlines()[-1][:MAX_ERROR_CHARS].rstrip('.')}"
        summary = f"The engine (pid {self.pid}) {what}."
        return EngineLoss("engine_dead", summary, TICK_S, stack, process.was_signalled_from_outside)
