"""The drill's fault scenarios: how each is injected, and the expected diagnosis."""

import contextlib
import itertools
import os
import random
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import msgspec

from engine_wire.faults.incidents import IncidentKind, IncidentSummary
from engine_wire.faults.injection import FaultKind
from engine_wire.messages.status import Status
from launcher.drill.endpoint import Endpoint
from launcher.drill.streams import SeededStream

Name = Literal[FaultKind, "poison", "kill", "stop", "kill_engine", "stop_engine"]
NAMES: tuple[Name, ...] = get_args(Name)

_EXPECTED_KINDS: dict[Name, IncidentKind | None] = {
    "hang": "rank_hung",
    "spin": "rank_hung",
    "crash": "rank_dead",
    "raise": "rank_error",
    "nan": "rank_error",
    "skip_collective": "desync",
    "slow": None,  # slow is not stuck
    "engine_raise": "engine_dead",
    "poison": "bad_request",
    "kill": "rank_dead",
    "stop": "rank_hung",
    "kill_engine": "engine_dead",
    "stop_engine": "engine_hung",
}
_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}


class NotApplicableError(Exception):
    """The scenario does not apply to this server."""


@dataclass(frozen=True)
class Scenario:
    name: Name
    rank: int | None  # None for the engine
    pid: int | None = None  # if the fault is a signal

    @property
    def expected(self) -> str:
        """The expected diagnosis. NaN reaches every rank through the next all-reduce, so it names no rank."""
        is_named = self.rank is not None and self.name not in ("nan", "poison")
        kind = _EXPECTED_KINDS[self.name]
        return _format(kind, [self.rank] * is_named) if kind else "none"

    def inject(self, server: Endpoint, layer_delay_s: float, seed: int) -> SeededStream:
        """Inject the fault, and return a request that cannot finish before the server has handled it."""
        if self.pid:
            os.kill(self.pid, _SIGNALS[self.name.removesuffix("_engine")])
        elif self.name == "poison":
            token = server.unused_token()
            server.json("/faults", {"kind": "raise", "rank": self.rank, "token": token})
            return SeededStream(server, seed, 1, 1, prompt=[*server.common_tokens[:3], token])
        else:
            seconds = layer_delay_s if self.name == "slow" else None
            server.json("/faults", {"kind": self.name, "rank": self.rank, "seconds": seconds})
        return SeededStream(server, seed, 1, 1)

    def diagnosis_of(self, incidents: Sequence[IncidentSummary]) -> str:
        """Format the incidents like `expected`, without the faults that isolate a poison request."""
        diagnoses = [_format(each.kind, each.ranks) for each in incidents]
        if self.name == "poison" and "bad_request" in diagnoses:
            diagnoses = list(itertools.dropwhile(_format("rank_error", [self.rank]).__eq__, diagnoses))
        return "; ".join(diagnoses) or "none"


def choose_scenario(name: Name, server: Endpoint, rng: random.Random) -> Scenario:
    status = status_of(server)
    if name == "skip_collective" and len(status.ranks) == 1:
        raise NotApplicableError("A single rank has no collectives.")
    if name.removesuffix("_engine") not in _SIGNALS:
        return Scenario(name, None if name == "engine_raise" else rng.choice(status.ranks).rank)
    # Just after a recovery, the status may still list the old processes.
    return server.wait_for(lambda: _choose_signal(name, status_of(server), rng), "/status to list live processes")


def status_of(server: Endpoint) -> Status:
    return msgspec.convert(server.json("/status"), Status)


def incidents_of(server: Endpoint) -> list[IncidentSummary]:
    """Return the incidents except straggler reports, which a busy host may cause at any time."""
    incidents = msgspec.convert(server.json("/incidents"), list[IncidentSummary])
    return [each for each in incidents if each.kind != "straggler"]


def _choose_signal(name: Name, status: Status, rng: random.Random) -> Scenario | None:
    """Pick a process to signal. It must be on this host, and its pid must have the expected process name."""
    if name.endswith("_engine"):
        scenario, process_name = Scenario(name, None, status.engine.pid), "lockstep-engine"
    elif local := [each for each in status.ranks if each.host == socket.gethostname()]:
        victim = rng.choice(local)
        scenario, process_name = Scenario(name, victim.rank, victim.pid), f"lockstep-rank{victim.rank}"
    else:
        raise NotApplicableError("Ranks that Ray has placed get no signals.")
    with contextlib.suppress(OSError):
        if Path(f"/proc/{scenario.pid}/comm").read_text().strip() == process_name[:15]:
            return scenario
    return None


def _format(kind: str, ranks: Sequence[int | None]) -> str:
    return " ".join([kind, *map(str, ranks)])
