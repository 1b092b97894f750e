"""Measure a server's start-up time, memory and idle CPU use, and its speed on a busy machine.

python -m benchmarks.footprint [--tp 1 2 4] [-- further launcher flags]
"""

import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks import parser_for
from benchmarks.load import WORKLOADS, Workload
from benchmarks.servers import Server, busy_processes, launch
from engine_wire.system.resources import usable_cores

_IDLE_S, _ROUNDS = 10, 3
_WORKLOADS = ("single", "batch", "prefill")


def speed_kept(server: Server, workload: Workload) -> float:
    alone = server.target.measure(workload).tokens_per_s
    with busy_processes(usable_cores()):
        return server.target.measure(workload).tokens_per_s / alone


def memory_mib(server: Server) -> tuple[float, float]:
    """Return the PSS of all the server's processes: without the KV cache, and of the KV cache."""
    mappings = [each for process in server.processes for each in process.memory_maps()]
    cache = sum(each.pss for each in mappings if each.path.startswith("/memfd:") and "cache" in Path(each.path).name)
    return (sum(each.pss for each in mappings) - cache) / 2**20, cache / 2**20


def measure(flags: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as kernels, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=kernels):
        with launch(flags) as server:
            figures = {"first response, compiling the kernels: s": f"{server.first_response_s:.1f}"}
        with launch(flags) as server:
            figures["first response, with them cached: s"] = f"{server.first_response_s:.1f}"
            figures["KV cache resident by then: MiB"] = f"{memory_mib(server)[1]:.0f}"
            for name in _WORKLOADS:
                kept = statistics.median(speed_kept(server, WORKLOADS[name]) for _ in range(_ROUNDS))
                figures[f"speed kept beside busy processes, {name}"] = f"{kept:.0%}"
            figures["memory after that, but for the KV cache: MiB"] = f"{memory_mib(server)[0]:.0f}"
            before_s = server.cpu_s()
            time.sleep(_IDLE_S)
            figures["idle: share of a core"] = f"{(server.cpu_s() - before_s) / _IDLE_S:.1%}"
    return figures


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tp", nargs="+", default=["1", "2", "4"])
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()
    columns = [{"": f"tp {tp}"} | measure(["--tp", tp, *arguments.flags]) for tp in arguments.tp]
    for label in columns[0]:
        print(f"{label:<48}" + "".join(f"{column[label]:>8}" for column in columns))


if __name__ == "__main__":
    main()
