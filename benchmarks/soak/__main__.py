"""Serve every feature at once at --tp 4 with a small cache, and cause faults of all kinds at random moments.

    python -m benchmarks.soak [--minutes 30] [--profile text|int8|images|tiny] [--seed 0]

It exits with 1 if a response changes, a diagnosis is wrong, an innocent request fails, or anything leaks.
"""

import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import parser_for
from benchmarks.derived import write_adapter
from benchmarks.servers import Server, launch
from benchmarks.soak import workload
from benchmarks.soak.callers import Callers
from benchmarks.soak.faults import FaultInjector
from engine_wire.options.config import DEFAULT_MODEL
from launcher.drill.scenarios import status_of
from tests.support.checkpoints import write_checkpoint
from tests.support.vision_checkpoints import write_vision_checkpoint

_NUM_REQUESTS = 48
_LONGEST_GAP_S = 3.0
_MEMORY_ALLOWANCE = 1.05  # the server keeps its incidents, and a quarter of an hour of statistics
_FLAGS = "--tp 4 --enable-fault-injection --hang-timeout 1 --num-kv-blocks 32 --max-num-batched-tokens 64"
_SWAP_GIB = {"text": 2e-3, "int8": 1e-3, "images": 5e-5, "tiny": 5e-5}  # for some of what is preempted


class Levels(NamedTuple):
    blocks: int
    processes: int
    descriptors: int
    memory_mib: dict[str, int]  # by the name of the process


def _levels(server: Server) -> Levels:
    def is_idle() -> bool:
        counts = status_of(server).requests
        return not (counts.running or counts.waiting or counts.swapped)

    server.wait_for(is_idle, "the server to be idle")
    blocks = status_of(server).kv.used_blocks
    server.wait_for(lambda: len(server.launcher.net_connections("tcp")) == 1, "the connections to close")
    processes = server.processes
    memory_mib = {each.name().removeprefix("lockstep-"): each.memory_full_info().pss // 2**20 for each in processes}
    return Levels(blocks, len(processes), sum(each.num_fds() for each in processes), memory_mib)


def _flags_for(profile: str, folder: Path) -> list[str]:
    flags = [*_FLAGS.split(), "--preemption-mode", "swap", "--swap-space", str(_SWAP_GIB[profile])]
    if profile == "images":
        return [*flags, "--model", str(write_vision_checkpoint(folder, "mllama", encoder={"attention_heads": 5}))]
    model = write_checkpoint(folder) if profile == "tiny" else Path(DEFAULT_MODEL)
    flags += ["--chat-template", "{% for message in messages %}{{ message.content }}{% endfor %}"] * (profile == "tiny")
    modules = [f"{name}={write_adapter(model, folder / name, seed, 0.01)}" for seed, name in enumerate("abc")]
    flags += ["--model", str(model), "--enable-lora", "--max-loras", "2", "--lora-modules", *modules]
    return flags + ["--quantization", "int8", "--kv-cache-dtype", "fp8"] * (profile == "int8")


def soak(server: Server, minutes: float, seed: int, profile: str) -> list[str]:
    """Return the misses."""
    rng, models = random.Random(seed), [each["id"] for each in server.json("/v1/models")["data"]]
    misses: list[str] = []
    requests = workload.valid(rng, _NUM_REQUESTS, server.common_tokens, models, profile)
    poison_token = server.unused_token(each.body["messages"] for each in requests if each.path == workload.CHAT)
    callers, injector = Callers(server, requests, misses), FaultInjector(server, rng, poison_token, misses)
    before, start, num_printed = _levels(server), time.monotonic(), 0
    with callers.calling(seed):
        while time.monotonic() - start < 60 * minutes:
            time.sleep(rng.uniform(0, _LONGEST_GAP_S))
            injector.inject_next()
            for miss in misses[num_printed:]:
                print(f"At {time.monotonic() - start:.0f} s: {miss}", flush=True)
                num_printed += 1
        injector.settle()
    callers.ask_again()
    injector.finish()
    after, status = _levels(server), status_of(server)
    growth = sum(after.memory_mib.values()) / sum(before.memory_mib.values())
    if after[:3] != before[:3] or growth > _MEMORY_ALLOWANCE:
        misses.append("Something has leaked.")
    if left := [each.pid for each in injector.processes - set(server.processes) if _lives(each)]:
        misses.append(f"Old processes still run: {left}")
    if not 0 < status.requests.swaps < status.requests.preemptions:
        misses.append("The load did not force both swaps and recomputes.")

    print(*misses[num_printed:], sep="\n")
    print(f"Requests: {dict(callers.counts)}, in {status.step:,} steps")
    print(f"Preemptions: {status.requests.preemptions:,}, of which {status.requests.swaps:,} were swaps")
    print(f"Faults: {injector.counts.total()}, {injector.num_during_recovery} during recovery: {dict(injector.counts)}")
    print(f"Before: {before}\nAfter:  {after}\nMisses: {len(misses)}")
    return misses


def _lives(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--profile", choices=_SWAP_GIB, default="text", help="images and tiny have random weights")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="a file for the server's log")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        open(arguments.log or Path(folder, "log"), "wb") as log,
        launch(_flags_for(arguments.profile, Path(folder, "model")), log) as server,
    ):
        return bool(soak(server, arguments.minutes, arguments.seed, arguments.profile))


if __name__ == "__main__":
    sys.exit(main())
