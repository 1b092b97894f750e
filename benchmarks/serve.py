"""Start Lockstep at several sizes and measure it, beside the bare matrix products of one token.

    python -m benchmarks.serve [--tp 1 2 4] [-- further launcher flags]

The servers take turns within each round, so that a noisy machine slows them alike.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable

import numpy as np

from benchmarks.load import WORKLOADS, Measurement, median_of
from benchmarks.servers import launch
from client.model_config import describe_model
from client.model_files import ModelFiles
from engine_wire.config import DEFAULT_MODEL, EngineConfig
from engine_wire.model_spec import ITEM_BYTES
from engine_wire.resources import usable_cores
from engine_wire.sharding import shards_of
from workers.checkpoint import NUMPY_DTYPES, Weight
from workers.kernels.cpu.arena import Arena
from workers.kernels.cpu.backend import CpuKernels
from workers.kernels.cpu.threads import start_pool

_IDLE_S = 10


def bare_products(model: str) -> Callable[[], float]:
    """A function that gives the milliseconds of one token's matrix products, on all cores."""
    spec = describe_model(ModelFiles(model), EngineConfig(model=model))
    q_size, kv_size = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    hidden, mlp = spec.hidden_size, spec.mlp_size
    layer = [(q_size + 2 * kv_size, hidden), (hidden, q_size), (2 * mlp, hidden), (hidden, mlp)]
    shapes = [*layer * spec.num_layers, (spec.vocab_size, hidden)]
    arena = Arena(os.memfd_create("weights"), 2 * shards_of(spec, 1)[0].num_weights * ITEM_BYTES[spec.dtype])
    kernels = CpuKernels(spec.dtype, start_pool(usable_cores()), arena, os.memfd_create("cache"))

    def ones(shape: tuple[int, int]) -> Weight:
        return Weight.of(np.ones(shape, NUMPY_DTYPES[spec.dtype]))

    calls = [(np.ones((1, shape[1]), np.float32), kernels.load_matrix(ones(shape))) for shape in shapes]
    kernels.finish_loading()

    def run_once() -> float:
        start = time.perf_counter()
        for x, matrix in calls:
            kernels.linear(x, matrix)
        return 1000 * (time.perf_counter() - start)

    return lambda: statistics.median(run_once() for _ in range(64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 101), metavar="N")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()

    with contextlib.ExitStack() as running:
        flags = ["--model", arguments.model, *arguments.flags]
        servers = {tp: running.enter_context(launch([*flags, "--tp", str(tp)])) for tp in arguments.tp}
        time_products, bare_ms = bare_products(arguments.model), []
        results: dict[str, dict[int, list[Measurement]]] = {name: {} for name in arguments.workloads}
        for _ in range(arguments.rounds):
            bare_ms.append(time_products())
            for name, by_tp in results.items():
                for tp, server in servers.items():
                    by_tp.setdefault(tp, []).append(server.target.measure(WORKLOADS[name]))
        busy_s = [server.cpu_s() for server in servers.values()]
        time.sleep(_IDLE_S)
        idle = [(server.cpu_s() - before) / _IDLE_S for server, before in zip(servers.values(), busy_s, strict=True)]
        memory = [sum(each.memory_full_info().pss for each in server.processes) for server in servers.values()]

    rates = {name: [median_of(each).tokens_per_s for each in by_tp.values()] for name, by_tp in results.items()}
    table = {"": [f"tp {tp}" for tp in servers]}
    table |= {f"{name}, tokens/s": [f"{rate:.0f}" for rate in rates[name]] for name in rates}
    if "single" in rates:
        bare = statistics.median(bare_ms)
        table[f"single, over bare products ({bare:.1f} ms)"] = [f"{1000 / rate / bare:.2f}" for rate in rates["single"]]
    table["launch to first answer, s"] = [f"{server.first_answer_s:.1f}" for server in servers.values()]
    table["idle, % of a core"] = [f"{100 * share:.1f}" for share in idle]
    table["memory (PSS), MiB"] = [f"{size / 2**20:.0f}" for size in memory]
    for label, cells in table.items():
        print(f"{label:<42}" + "".join(f"{cell:>8}" for cell in cells))


if __name__ == "__main__":
    main()
