"""A child of the supervisor that is watched, and replaced when it dies or hangs, with an incident."""

import contextlib
import os
import subprocess
from collections.abc import Callable

import msgspec

from engine_wire.errors import EngineFailedError
from engine_wire.faults.incident_tracker import IncidentTracker
from engine_wire.faults.incidents import Incident, new_id
from engine_wire.system.stacks import create_stack_file
from engine_wire.transport.reactor import Reactor

from ..incidents.http_ids import listed
from ..supervisor.child_watch import ChildWatch, ProcessLoss, Role
from ..supervisor.supervisor import Supervisor
from .heartbeat import ChildFiles

MAX_FAILED_STARTS = 3
_SPAWN_TIMEOUT_S = 60.0
_SPAWN_RETRY_S = 0.5
_REAP_TIMEOUT_S = 2.0

Spawn = Callable[[ChildFiles], subprocess.Popen[bytes]]
OnLost = Callable[[int, str], list[str]]


class _Process:
    """One process, with the supervisor's ends of its files."""

    def __init__(self, reactor: Reactor, role: Role, spawn: Spawn, on_heartbeat: Callable[[], None]) -> None:
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, stack_file := create_stack_file())
            reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            self._pipe = opened.enter_context(open(reader, "rb", buffering=0))
            with open(writer, "wb"):
                self.popen = spawn(ChildFiles(writer, stack_file))
            self._files = opened.pop_all()
        self.watch = ChildWatch(reactor, role, self.popen, stack_file)
        self._reactor = reactor
        self._on_heartbeat = on_heartbeat
        reactor.watch(reader, self._read)

    def fence(self) -> None:
        """Close the pipe, after which the child takes no new work, even if it wakes."""
        if not self._pipe.closed:
            self._reactor.unwatch(self._pipe.fileno())
            self._pipe.close()

    def close(self) -> None:
        self.fence()
        self.popen.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(_REAP_TIMEOUT_S)
        self._files.close()

    def _read(self) -> None:
        if self._pipe.read(4096) == b"":
            self.fence()
        else:
            self.watch.on_heartbeat()
            self._on_heartbeat()


class Child:
    """Its first heartbeat says that it serves. Only for the main thread, since a child dies with its thread."""

    def __init__(
        self, reactor: Reactor, supervisor: Supervisor, role: Role, spawn: Spawn, on_lost: OnLost = lambda *_: []
    ) -> None:
        """`on_lost` gets a lost process's pid and its incident's id. It aborts its calls, and returns their ids."""
        self.loss: ProcessLoss | None = None  # call `replace` once it is set
        self._reactor = reactor
        self._supervisor = supervisor
        self._role = role
        self._spawn = spawn
        self._on_lost = on_lost
        self._incidents = IncidentTracker(supervisor.publish)
        self._num_failed_starts = 0
        self._process = self._start(timeout_s=0)
        reactor.every(1, self._check)

    @property
    def pid(self) -> int:
        return self._process.popen.pid

    @property
    def has_exited(self) -> bool:
        return self._process.popen.poll() is not None

    def replace(self) -> None:
        """Start a new process, and then record how the old one was lost. Raise if new ones keep failing."""
        loss, lost = self.loss, self._process
        assert loss is not None
        lost.fence()
        http_ids = self._on_lost(lost.popen.pid, incident_id := new_id())
        with contextlib.closing(lost):
            self._process, self.loss = self._start(_SPAWN_TIMEOUT_S), None
            lost.watch.examine(loss)
        self._incidents.open(self._incident(incident_id, loss, http_ids), loss.detected_at)
        self._incidents.note(f"Started a new process (pid {self.pid}).")
        has_failed_to_start = not lost.watch.has_spoken and not loss.is_from_outside
        self._num_failed_starts = self._num_failed_starts + 1 if has_failed_to_start else 0
        if self._num_failed_starts == MAX_FAILED_STARTS:
            incident = self._incidents.give_up(f"Gave up: {MAX_FAILED_STARTS} in a row have failed to start.")
            raise EngineFailedError(incident.summary, incident=incident)

    def close(self) -> None:
        self._process.close()

    def _start(self, timeout_s: float) -> _Process:
        start = self._reactor.ticks
        while True:
            try:
                return _Process(self._reactor, self._role, self._spawn, self._on_heartbeat)
            except OSError as error:
                if self._reactor.seconds_since(start) >= timeout_s:
                    raise EngineFailedError(f"{self._role.name} cannot be started: {error}") from None
                self._reactor.run_until(lambda: False, _SPAWN_RETRY_S)

    def _check(self) -> None:
        self.loss = self.loss or self._process.watch.check()

    def _on_heartbeat(self) -> None:
        if self._incidents.is_open:
            self._incidents.close("Replaced it", self._supervisor.num_outstanding)

    def _incident(self, incident_id: str, loss: ProcessLoss, http_ids: list[str]) -> Incident:
        status, count = self._supervisor.snapshot(), len(http_ids)
        consequences = f" Its {count} call{' was' if count == 1 else 's were'} aborted." if count else ""
        return Incident(
            id=incident_id,
            kind=loss.kind,
            ranks=(),
            epoch=status.epoch,
            step=status.step,
            summary=loss.summary + consequences,
            detected_after_s=loss.detected_after_s,
            http_ids=listed(http_ids),
            engine_stack=loss.stack,
            config=msgspec.to_builtins(self._supervisor.config),  # never the server's, which holds the API keys
        )
