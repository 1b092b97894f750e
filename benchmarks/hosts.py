"""Measure how long each fault pauses streams on a Ray cluster of network namespaces. It needs root.

    python -m benchmarks.hosts [--faults 3] [-- further launcher flags]

Four ranks run on two of three nodes. It exits with 1 if a diagnosis is wrong or an output changes.
"""

import functools
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks import parser_for
from benchmarks.recovery import print_headings, print_row
from benchmarks.servers import engine_config
from launcher.drill.endpoint import Endpoint
from launcher.drill.scenarios import Scenario, status_of
from launcher.drill.server import own_server
from launcher.drill.streams import SeededStream
from launcher.drill.trials import Drill, Load
from tests.hosts.cluster import Cluster, obstacle

_VICTIM = 3
_TIMEOUT_S = 300


def _signal_rank(number: int, node: Any) -> None:
    node.processes(f"lockstep-rank{_VICTIM}")[0].send_signal(number)


_FAULTS: dict[str, tuple[Callable[[Any], None], str]] = {
    "a killed rank": (functools.partial(_signal_rank, signal.SIGKILL), "rank_dead"),
    "a stopped rank": (functools.partial(_signal_rank, signal.SIGSTOP), "rank_hung"),
    "a killed node": (lambda node: node.kill(), "host_dead"),
    "a partition": (lambda node: node.cut_off(), "link"),
}


@dataclass(frozen=True, kw_only=True)
class _RemoteScenario(Scenario):
    cause: Callable[[], None]
    verdict: str

    @property
    def expected(self) -> str:
        return self.verdict

    def inject(self, server: Endpoint, layer_delay_s: float, seed: int) -> SeededStream:
        self.cause()
        return SeededStream(server, seed, 1, 1)


def _choose(name: str, server: Endpoint, cluster: Any) -> Scenario:
    (cause, kind), ranks = _FAULTS[name], status_of(server).ranks
    host = ranks[_VICTIM].host
    lost = [_VICTIM] if kind.startswith("rank") else [each.rank for each in ranks if each.host == host]
    verdict = " ".join([kind, *map(str, lost)])
    return _RemoteScenario("kill", _VICTIM, cause=functools.partial(cause, cluster.node_named(host)), verdict=verdict)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--faults", type=int, default=3, help="of each kind")
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()
    if reason := obstacle():
        raise SystemExit(reason)

    config, are_right = engine_config(["--tp", "4", "--distributed-executor-backend", "ray", *arguments.flags]), []
    with Cluster(3, 2) as cluster, own_server(config, _TIMEOUT_S, lambda line: None) as server:
        drill = Drill(server, config, Load())
        print_headings()
        for name in _FAULTS:
            trials = []
            for _ in range(arguments.faults):
                trials.append(drill.run_scenario(_choose(name, server, cluster)))
                if name == "a partition":  # repair it only after the old ranks have exited
                    server.wait_for(
                        lambda: sum(len(each.processes("lockstep-agent")) for each in cluster.workers) == 2, "agents"
                    )
                cluster.mend()
            are_right.append(print_row(name, trials))
    return not all(are_right)


if __name__ == "__main__":
    sys.exit(main())
