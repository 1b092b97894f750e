"""Faults at random moments, alone or during the recovery from another, and the check of each verdict."""

import contextlib
import random
import time
from collections import Counter

import msgspec
import psutil

from benchmarks.servers import Server
from engine_wire.faults.incidents import IncidentSummary
from launcher.drill.scenarios import NAMES, Name, Strike, aim, incidents_of, status_of
from launcher.drill.streams import Story

_POISONS: tuple[Name, ...] = ("raise", "crash", "nan", "hang", "engine_raise")
_RECOVERED_FROM = [name for name in NAMES if name not in ("nan", "slow", "poison")]
_CHANCE_OF_A_SECOND = 0.3
_LAYER_DELAY_S = 0.05


class Striker:
    def __init__(self, server: Server, rng: random.Random, poison_token: int, misses: list[str]) -> None:
        self.counts: Counter[str] = Counter()
        self.num_during_recovery = 0
        self.processes: set[psutil.Process] = set()  # all that the server has had
        self._server = server
        self._rng = rng
        self._poison_token = poison_token
        self._misses = misses
        self._seen = {each.id for each in incidents_of(server)}
        self._turns: list[str] = []

    def strike(self) -> None:
        """Cause the next fault, and return when the server has dealt with it."""
        self.processes |= set(self._server.processes)
        self._turns = self._turns or self._rng.sample([*NAMES, "kill_fork_server", "fail_control"], len(NAMES) + 2)
        name = self._turns.pop()
        self.counts[name] += 1
        if name == "poison":
            self._poison()
        elif name == "fail_control":
            self._fail_canary()
        elif name == "kill_fork_server":
            self._await_process("lockstep-forks", set()).kill()
        else:
            self._strike(msgspec.convert(name, Name))

    def finish(self) -> None:
        self._judge("The end", "none", "; ".join(each.summary for each in self._incidents()) or "none")

    def _strike(self, name: Name) -> None:
        server, rng, old = self._server, self._rng, set(self._server.processes)
        strikes = [aim(name, server, rng)]
        witnesses = [self._deliver(strikes[0])]
        if name in _RECOVERED_FROM and rng.random() < _CHANCE_OF_A_SECOND:
            server.wait_for(self._incidents, f"a verdict on {name}")
            strikes.append(self._aim_during_recovery(rng.choice(_RECOVERED_FROM), old))
            witnesses.append(self._deliver(strikes[1]))
            self.counts[strikes[1].name] += 1
        for story in witnesses:
            self._expect_answer(story)
        incidents = self._await_recovery()
        if len(strikes) == len(incidents) == 2:
            first, second = incidents
            self.num_during_recovery += second.created < first.created + (first.recovered_after_s or 0)
        expected = "; ".join(each.expected for each in strikes)
        self._judge(" and ".join(each.name for each in strikes), expected, strikes[0].verdict_of(incidents), incidents)

    def _deliver(self, strike: Strike) -> Story:
        return strike.deliver(self._server, _LAYER_DELAY_S, self._rng.getrandbits(32))

    def _aim_during_recovery(self, name: Name, old: set[psutil.Process]) -> Strike:
        """A signal goes to a process as soon as it has been started."""
        rank = None if "engine" in name else self._rng.randrange(4)
        if name not in ("kill", "stop", "kill_engine", "stop_engine"):
            return Strike(name, rank)
        self._await_process("lockstep-rank0", old)
        victim = (
            self._await_process("lockstep-engine", set())
            if rank is None
            else self._await_process(f"lockstep-rank{rank}", old)
        )
        return Strike(name, rank, victim.pid)

    def _poison(self) -> None:
        server, kind = self._server, self._rng.choice(_POISONS)
        strike = aim(kind, server, self._rng)
        server.json("/faults", {"kind": kind, "rank": strike.rank, "token": self._poison_token})
        story = Story(server, self._rng.getrandbits(32), 1, 4, prompt=[*server.common_tokens[:3], self._poison_token])
        story.answer()
        incidents = self._await_recovery()
        server.json("/faults", method="DELETE")
        *faults, last = [strike.verdict_of([each]) for each in incidents] or ["none"]
        is_right = set(faults) <= {strike.expected} and last == "bad_request"
        is_told = is_right and (story.error or {}).get("incident") == incidents[-1].id
        self._judge(f"A poison of {kind}", "True", str(is_told), incidents)

    def _fail_canary(self) -> None:
        """A crash that comes three times takes a step, its rerun and the control after them."""
        strike = aim("crash", self._server, self._rng)
        for story in [self._deliver(strike) for _ in range(3)]:
            self._expect_answer(story)
        incidents = self._await_recovery()
        self._judge("Three crashes", "; ".join([strike.expected] * 3), strike.verdict_of(incidents), incidents)

    def _expect_answer(self, story: Story) -> None:
        story.answer()
        if story.error:
            self._misses.append(f"An innocent request failed: {story.error}")

    def _judge(self, what: str, expected: str, found: str, incidents: list[IncidentSummary] | None = None) -> None:
        if found != expected:
            summaries = "".join(f"\n    {each.id}: {each.summary}" for each in incidents or ())
            self._misses.append(f"{what}: expected {expected}, found {found}{summaries}")

    def _await_process(self, name: str, but_for: set[psutil.Process]) -> psutil.Process:
        def find() -> psutil.Process | None:
            for process in set(self._server.processes) - but_for:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.name() == name and process.status() != psutil.STATUS_ZOMBIE:
                        return process
            return None

        return self._server.wait_for(find, name)

    def _await_recovery(self) -> list[IncidentSummary]:
        self._server.wait_for(lambda: status_of(self._server).state == "serving", "the recovery")
        time.sleep(0.1)  # for any last incident
        incidents = self._incidents()
        self._seen |= {each.id for each in incidents}
        return incidents

    def _incidents(self) -> list[IncidentSummary]:
        """The new ones."""
        return [each for each in incidents_of(self._server) if each.id not in self._seen]
