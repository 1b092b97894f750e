"""Each fault of a drill: how it is caused, and the verdict that it should get."""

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
from launcher.drill.streams import Story

Name = Literal[FaultKind, "poison", "kill", "stop", "kill_engine", "stop_engine"]
NAMES: tuple[Name, ...] = get_args(Name)

_VERDICTS: dict[Name, IncidentKind | None] = {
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
    """This server cannot be struck so."""


@dataclass(frozen=True)
class Strike:
    name: Name
    rank: int | None  # None for the engine
    pid: int | None = None  # if it takes a signal

    @property
    def expected(self) -> str:
        """NaN reaches every rank through the next all-reduce, so none can be named for it."""
        is_named = self.rank is not None and self.name not in ("nan", "poison")
        kind = _VERDICTS[self.name]
        return _spell(kind, [self.rank] * is_named) if kind else "none"

    def deliver(self, server: Endpoint, layer_delay_s: float, seed: int) -> Story:
        """Cause the fault, and return a request that cannot end before the server has dealt with it."""
        if self.pid:
            os.kill(self.pid, _SIGNALS[self.name.removesuffix("_engine")])
        elif self.name == "poison":
            token = server.unused_token()
            server.json("/faults", {"kind": "raise", "rank": self.rank, "token": token})
            return Story(server, seed, 1, 1, prompt=[*server.common_tokens[:3], token])
        else:
            seconds = layer_delay_s if self.name == "slow" else None
            server.json("/faults", {"kind": self.name, "rank": self.rank, "seconds": seconds})
        return Story(server, seed, 1, 1)

    def verdict_of(self, incidents: Sequence[IncidentSummary]) -> str:
        """In the form of `expected`. The faults by which a poison request is found are left out."""
        verdicts = [_spell(each.kind, each.ranks) for each in incidents]
        if self.name == "poison" and "bad_request" in verdicts:
            verdicts = list(itertools.dropwhile(_spell("rank_error", [self.rank]).__eq__, verdicts))
        return "; ".join(verdicts) or "none"


def aim(name: Name, server: Endpoint, rng: random.Random) -> Strike:
    status = status_of(server)
    if name == "skip_collective" and len(status.ranks) == 1:
        raise NotApplicableError("A single rank has no collectives.")
    if name.removesuffix("_engine") not in _SIGNALS:
        return Strike(name, None if name == "engine_raise" else rng.choice(status.ranks).rank)
    # Just after a recovery, the status may still list the old processes.
    strike = server.wait_for(lambda: _aim_signal(name, status_of(server), rng), "the status to list live processes")
    assert strike is not None
    return strike


def status_of(server: Endpoint) -> Status:
    return msgspec.convert(server.json("/status"), Status)


def incidents_of(server: Endpoint) -> list[IncidentSummary]:
    """Without reports of stragglers, which a busy host may earn at any time."""
    return [
        each for each in msgspec.convert(server.json("/incidents"), list[IncidentSummary]) if each.kind != "straggler"
    ]


def _aim_signal(name: Name, status: Status, rng: random.Random) -> Strike | None:
    """A pid means nothing on another host, and is signalled only if it bears the name that it should."""
    if name.endswith("_engine"):
        strike, process_name = Strike(name, None, status.engine.pid), "lockstep-engine"
    elif local := [each for each in status.ranks if each.host == socket.gethostname()]:
        victim = rng.choice(local)
        strike, process_name = Strike(name, victim.rank, victim.pid), f"lockstep-rank{victim.rank}"
    else:
        raise NotApplicableError("Ranks that Ray has placed get no signals.")
    with contextlib.suppress(OSError):
        if Path(f"/proc/{strike.pid}/comm").read_text().strip() == process_name[:15]:
            return strike
    return None


def _spell(kind: str, ranks: Sequence[int | None]) -> str:
    return " ".join([kind, *map(str, ranks)])
