"""The soak's fault injector: faults alone or during a recovery, and a check of each diagnosis."""

import contextlib
import random
import time
from collections import Counter

import msgspec
import psutil

from benchmarks.servers import Server
from engine_wire.faults.incidents import IncidentSummary
from launcher.drill.scenarios import NAMES, Name, Scenario, choose_scenario, incidents_of, status_of
from launcher.drill.streams import SeededStream

_POISONS: tuple[Name, ...] = ("raise", "crash", "nan", "hang", "engine_raise")
_RECOVERED_FROM = [name for name in NAMES if name not in ("nan", "slow", "poison")]
_CHANCE_OF_A_SECOND = 0.3
_LAYER_DELAY_S = 0.05


class FaultInjector:
    def __init__(self, server: Server, rng: random.Random, poison_token: int, misses: list[str]) -> None:
        self.counts: Counter[str] = Counter()
        self.num_during_recovery = 0
        self.processes: set[psutil.Process] = set()  # all that the server has had
        self._server = server
        self._rng = rng
        self._poison_token = poison_token
        self._misses = misses
        self._seen = {each.id for each in incidents_of(server)}
        self._pending: list[str] = []
        self._last = ""

    def inject_next(self) -> None:
        """Inject the next fault, and return when the server has handled it."""
        self.processes |= set(self._server.processes)
        self._pending = self._pending or self._rng.sample([*NAMES, "kill_fork_server", "fail_canary"], len(NAMES) + 2)
        name = self._last = self._pending.pop()
        self.counts[name] += 1
        if name == "poison":
            self._poison()
        elif name == "fail_canary":
            self._fail_canary()
        elif name == "kill_fork_server":
            self._await_process("lockstep-forks", set()).kill()
        else:
            self._run_scenario(msgspec.convert(name, Name))

    def settle(self) -> None:
        """Restart ranks that have outlived their fork server: they share no pages with the new one, as in a leak."""
        if self._last == "kill_fork_server":
            self._run_scenario("kill")

    def finish(self) -> None:
        self._check("The end", "none", "; ".join(each.summary for each in self._new_incidents()) or "none")

    def _run_scenario(self, name: Name) -> None:
        server, rng, old = self._server, self._rng, set(self._server.processes)
        scenarios = [choose_scenario(name, server, rng)]
        streams = [self._inject(scenarios[0])]
        if name in _RECOVERED_FROM and rng.random() < _CHANCE_OF_A_SECOND:
            server.wait_for(self._new_incidents, f"a diagnosis of {name}")
            scenarios.append(self._choose_during_recovery(rng.choice(_RECOVERED_FROM), old))
            streams.append(self._inject(scenarios[1]))
            self.counts[scenarios[1].name] += 1
        for stream in streams:
            self._expect_success(stream)
        incidents = self._await_recovery()
        if len(scenarios) == len(incidents) == 2:
            first, second = incidents
            self.num_during_recovery += second.created < first.created + (first.recovered_after_s or 0)
        expected = "; ".join(each.expected for each in scenarios)
        names = " and ".join(each.name for each in scenarios)
        self._check(names, expected, scenarios[0].diagnosis_of(incidents), incidents)

    def _inject(self, scenario: Scenario) -> SeededStream:
        return scenario.inject(self._server, _LAYER_DELAY_S, self._rng.getrandbits(32))

    def _choose_during_recovery(self, name: Name, old: set[psutil.Process]) -> Scenario:
        """Choose a second fault. A signal goes to a new process as soon as it has started."""
        rank = None if "engine" in name else self._rng.randrange(4)
        if name not in ("kill", "stop", "kill_engine", "stop_engine"):
            return Scenario(name, rank)
        self._await_process("lockstep-rank0", old)
        if rank is None:
            return Scenario(name, rank, self._await_process("lockstep-engine", set()).pid)
        return Scenario(name, rank, self._await_process(f"lockstep-rank{rank}", old).pid)

    def _poison(self) -> None:
        server, kind = self._server, self._rng.choice(_POISONS)
        scenario = choose_scenario(kind, server, self._rng)
        server.json("/faults", {"kind": kind, "rank": scenario.rank, "token": self._poison_token})
        prompt = [*server.common_tokens[:3], self._poison_token]
        stream = SeededStream(server, self._rng.getrandbits(32), 1, 4, prompt=prompt)
        stream.result()
        incidents = self._await_recovery()
        server.json("/faults", method="DELETE")
        *faults, last = [scenario.diagnosis_of([each]) for each in incidents] or ["none"]
        is_right = set(faults) <= {scenario.expected} and last == "bad_request"
        is_reported = is_right and (stream.error or {}).get("incident") == incidents[-1].id
        self._check(f"A poison of {kind}", "True", str(is_reported), incidents)

    def _fail_canary(self) -> None:
        """Crash three times: in a step, in its retry, and in the canary step after them."""
        scenario = choose_scenario("crash", self._server, self._rng)
        for stream in [self._inject(scenario) for _ in range(3)]:
            self._expect_success(stream)
        incidents = self._await_recovery()
        self._check("Three crashes", "; ".join([scenario.expected] * 3), scenario.diagnosis_of(incidents), incidents)

    def _expect_success(self, stream: SeededStream) -> None:
        stream.result()
        if stream.error:
            self._misses.append(f"An innocent request failed: {stream.error}")

    def _check(self, what: str, expected: str, found: str, incidents: list[IncidentSummary] | None = None) -> None:
        if found != expected:
            summaries = "".join(f"\n    {each.id}: {each.summary}" for each in incidents or ())
            self._misses.append(f"{what}: expected {expected}, found {found}{summaries}")

    def _await_process(self, name: str, excluded: set[psutil.Process]) -> psutil.Process:
        def find() -> psutil.Process | None:
            for process in set(self._server.processes) - excluded:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.name() == name and process.status() != psutil.STATUS_ZOMBIE:
                        return process
            return None

        return self._server.wait_for(find, name)

    def _await_recovery(self) -> list[IncidentSummary]:
        self._server.wait_for(lambda: status_of(self._server).state == "serving", "the recovery")
        time.sleep(0.1)  # for any last incident
        incidents = self._new_incidents()
        self._seen |= {each.id for each in incidents}
        return incidents

    def _new_incidents(self) -> list[IncidentSummary]:
        return [each for each in incidents_of(self._server) if each.id not in self._seen]
