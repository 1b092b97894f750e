"""Choosing kernels and collectives. Each is imported only if chosen: torch takes seconds, and others may be absent."""

import functools
import importlib
import os
import shutil
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from engine_wire.errors import StartupError
from engine_wire.faults.progress import ProgressSlot, ProgressTable
from engine_wire.messages.client_messages import Notice
from engine_wire.messages.launch import RankLaunch
from engine_wire.messages.status import Backends
from engine_wire.model.sharding import Shard, shards_of
from engine_wire.model.spec import ITEM_BYTES
from workers.backends.kernels import HostKernels, Kernels
from workers.collectives import Collectives, Transport
from workers.layers import RankContext
from workers.runner.doctor import DoctorRunner
from workers.runner.model_runner import HostRunner, Runner

if TYPE_CHECKING:
    from workers.backends.cpu.jit import Ints
    from workers.backends.cuda.device import Gpu

# The engine's watchdog ends a wait in seconds. This is the backstop, and a slow peer may still be healthy.
_MIN_WAIT_TIMEOUT_S = 600.0
_PADDING_BYTES = 64 * 2**20


def prepare_backends(launch: RankLaunch, notify: Callable[[Notice], None]) -> Backends:
    """In the fork server: import and compile, but start no thread and touch no device."""
    config = launch.config
    wants_triton = config.kernels == "triton" or (launch.device == "cuda" and config.kernels == "auto")
    may_share_memory = config.collectives != "gloo" and config.distributed_executor_backend == "mp"
    needs_no_numba = wants_triton or (config.kernels == "reference" and not may_share_memory)
    has_triton = wants_triton and _prepare_triton(launch, notify)
    has_numba = launch.device == "cpu" and not needs_no_numba and _prepare_numba(launch, notify)
    default_collectives = "nccl" if launch.device == "cuda" else "shm" if has_numba and may_share_memory else "gloo"
    backends = Backends(
        launch.device,
        "triton" if has_triton else "numba" if has_numba and config.kernels != "reference" else "reference",
        default_collectives if config.collectives == "auto" else config.collectives,  # type: ignore[arg-type]
    )
    if backends.kernels == "reference":
        importlib.import_module("workers.backends.reference.kernels")
    if config.tp > 1:
        importlib.import_module(
            f"workers.collectives.{'shared_memory' if backends.collectives == 'shm' else 'distributed'}"
        )
    return backends


def _prepare_numba(launch: RankLaunch, notify: Callable[[Notice], None]) -> bool:
    try:
        from workers.backends.cpu.compilation import Formats, compile_kernels

        compile_kernels(Formats.of(launch.spec, launch.config), lambda text: notify(Notice(text)))
    except Exception as error:  # a missing library, an old CPU, a compiler error
        problem = f"Numba cannot run here ({type(error).__name__}: {str(error)[:300]})"
        if launch.config.kernels == "numba" or launch.config.collectives == "shm":
            raise StartupError(f"{problem}, and --kernels numba and --collectives shm need it.") from None
        consequence = "Using the PyTorch reference kernels and gloo: slower, and output may vary with the batch."
        notify(Notice(f"{problem}. {consequence}", is_warning=True))
        return False
    return True


def _prepare_triton(launch: RankLaunch, notify: Callable[[Notice], None]) -> bool:
    try:
        from triton.runtime.cache import triton_key

        for module in (
            "workers.backends.cuda.runner",
            "workers.backends.cuda.progress",
            "workers.backends.cuda.kernels.backend",
        ):
            importlib.import_module(module)
        if launch.device == "cuda":
            if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
                raise FileNotFoundError("it needs a C compiler, and found neither gcc nor clang")
            triton_key()  # a hash of the whole compiler, which each new rank would otherwise compute
    except Exception as error:
        problem = f"Triton cannot run here ({type(error).__name__}: {str(error)[:300]})"
        if launch.config.kernels == "triton":
            raise StartupError(f"{problem}, and --kernels triton needs it.") from None
        notify(Notice(f"{problem}. Using the PyTorch reference kernels, which are far slower.", is_warning=True))
        return False
    return True


def create_runner(launch: RankLaunch, backends: Backends, rank: int, progress_table: ProgressTable) -> Runner:
    """In a rank."""
    config, shards, progress_slot = launch.config, shards_of(launch.spec, launch.config.tp), progress_table.slots[rank]

    def context_of(kernels: Kernels, progress_slot: ProgressSlot, pool: "Ints | None" = None) -> RankContext:
        transport = _transport(launch, backends, rank, progress_slot, progress_table, pool) if len(shards) > 1 else None
        return RankContext(config, rank, shards, kernels, Collectives(transport), progress_slot)

    if not launch.spec.weight_files:
        return _checkup(launch, backends, rank, progress_table)
    if backends.kernels == "numba":
        from workers.backends.cpu.graphs import CpuGraphs
        from workers.backends.cpu.progress import CapturedProgressSlot
        from workers.backends.cpu.threads import start_pool

        pool = start_pool(launch.num_threads, np.frombuffer(progress_slot.work_counter, np.int64))
        kernels = _cpu_kernels(launch, rank, shards[rank], pool)
        can_capture = not config.enforce_eager and (config.tp == 1 or backends.collectives == "shm")
        graph = functools.partial(CpuGraphs, pool) if can_capture else None
        return HostRunner(
            context_of(kernels, CapturedProgressSlot(progress_slot, pool), pool), kernels, launch.adapters_fd, graph
        )

    import torch

    from workers.backends.cuda.device import Interpreter, SyncingProgressSlot

    torch.set_num_threads(launch.num_threads)
    gpu = _open_gpu(launch, rank, shards[rank]) if launch.device == "cuda" else None
    if backends.kernels == "reference":
        from workers.backends.reference.kernels import ReferenceKernels

        kernels = ReferenceKernels(
            launch.spec.dtype, launch.device, progress_slot.count_work, config.gpu_memory_utilization
        )
        return HostRunner(
            context_of(kernels, SyncingProgressSlot(progress_slot, gpu) if gpu else progress_slot),
            kernels,
            launch.adapters_fd,
        )

    from workers.backends.cuda.kernels.backend import TritonKernels
    from workers.backends.cuda.progress import StreamProgressSlot
    from workers.backends.cuda.runner import GpuRunner

    device = gpu or Interpreter()
    context = context_of(
        TritonKernels(launch.spec.dtype, device.place, launch.num_threads), StreamProgressSlot(progress_slot, device)
    )
    goes_through_host = gpu is not None and config.tp > 1 and backends.collectives == "gloo"  # no graph can hold that
    return GpuRunner(context, device, launch.adapters_fd, use_graphs=not (config.enforce_eager or goes_through_host))


def _checkup(launch: RankLaunch, backends: Backends, rank: int, progress_table: ProgressTable) -> DoctorRunner:
    gpu, progress_slot = None, progress_table.slots[rank]
    if launch.device == "cuda":
        from workers.backends.cuda.device import Gpu, SyncingProgressSlot

        gpu = Gpu(launch.device_index(rank), _timeout_s(launch))
        progress_slot = SyncingProgressSlot(progress_slot, gpu)
    transport = (
        _transport(launch, backends, rank, progress_slot, progress_table, None) if launch.config.tp > 1 else None
    )
    return DoctorRunner(launch, rank, Collectives(transport), gpu)


def _open_gpu(launch: RankLaunch, rank: int, shard: Shard) -> "Gpu":
    from workers.backends.cuda.device import Gpu

    gpu = Gpu(launch.device_index(rank), _timeout_s(launch))
    gpu.require_bytes(shard.weight_bytes(ITEM_BYTES[launch.spec.dtype]) + shard.adapter_bytes(launch.config))
    return gpu


def _cpu_kernels(launch: RankLaunch, rank: int, shard: Shard, pool: "Ints") -> HostKernels:
    from workers.backends.cpu.arena import Arena
    from workers.backends.cpu.kernels import CpuKernels

    # Room for any padding, which costs nothing where it goes unused.
    capacity_bytes = 2 * shard.num_weights * ITEM_BYTES[launch.spec.dtype] + _PADDING_BYTES
    return CpuKernels(
        launch.spec.dtype, pool, Arena(launch.files.weights[rank], capacity_bytes), launch.files.caches[rank]
    )


def _transport(
    launch: RankLaunch,
    backends: Backends,
    rank: int,
    progress_slot: ProgressSlot,
    progress_table: ProgressTable,
    pool: "Ints | None",
) -> Transport:
    timeout_s = _timeout_s(launch)
    if backends.collectives == "shm":
        from workers.backends.cpu.threads import start_pool
        from workers.collectives.shared_memory import SharedMemoryTransport

        pool = start_pool(1) if pool is None else pool
        return SharedMemoryTransport(
            launch.files.exchange,
            rank,
            launch.config.tp,
            progress_slot,
            pool,
            max_columns=launch.spec.vocab_size,
            abort_flag=progress_table.abort_flag,
            timeout_s=timeout_s,
        )
    import torch

    from workers.collectives.distributed import DistributedTransport

    torch.set_num_threads(launch.num_threads if backends.kernels == "reference" else 1)
    return DistributedTransport(launch, rank, progress_slot, backend=backends.collectives, timeout_s=timeout_s)


def _timeout_s(launch: RankLaunch) -> float:
    return max(_MIN_WAIT_TIMEOUT_S, 10 * (launch.config.hang_timeout or 0))
