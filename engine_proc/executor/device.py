"""Device selection (CPU or CUDA), without importing torch into the engine."""

import os

from engine_wire.errors import StartupError
from engine_wire.messages.launch import GpuProbe
from engine_wire.messages.status import Device
from engine_wire.options.config import EngineConfig
from engine_wire.system.processes import spawn
from engine_wire.system.resources import has_gpu_driver
from engine_wire.transport.reactor import Reactor

_PROBE_TIMEOUT_S = 120.0


def choose_device(config: EngineConfig, reactor: Reactor, num_cluster_gpus: int | None = None) -> Device:
    needs_cpu = config.device == "cpu" or config.kernels == "numba" or config.collectives == "shm"
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # Triton's kernels then run on a CPU, for tests
    needs_triton_gpus = config.kernels == "triton" and (not is_interpreted or config.collectives == "shm")
    needs_gpus = config.device == "cuda" or config.collectives == "nccl" or needs_triton_gpus
    if needs_cpu and needs_gpus:
        raise StartupError(
            f"--device {config.device}, --kernels {config.kernels} and --collectives {config.collectives} conflict: "
            "numba and shm run on CPU, and triton and nccl on GPUs."
        )
    num_gpus = 0 if needs_cpu else _count_gpus(reactor) if num_cluster_gpus is None else num_cluster_gpus
    if num_gpus == 0 and not needs_gpus:
        return "cpu"
    if num_cluster_gpus is None and num_gpus < (needed := -(-config.tp // config.ranks_per_gpu)):
        raise StartupError(
            f"--tp {config.tp} on CUDA needs {needed} GPU{'s' * (needed > 1)}, and torch sees {num_gpus}. "
            "Lower --tp, or use --device cpu with --collectives shm or gloo."
        )
    return "cuda"


def _count_gpus(reactor: Reactor) -> int:
    if not has_gpu_driver():
        return 0
    with open(os.memfd_create("gpus"), "rb") as result:
        probe = spawn("workers.backends.cuda.count_gpus", GpuProbe(result.fileno()), fds=[result.fileno()])
        if not reactor.run_until(lambda: probe.poll() is not None, _PROBE_TIMEOUT_S) or probe.returncode:
            probe.kill()
            raise StartupError("torch could not count the GPUs. Check the driver with nvidia-smi, or use --device cpu.")
        return int(os.pread(result.fileno(), 32, 0))
