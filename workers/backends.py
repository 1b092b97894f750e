"""Choosing kernels and collectives. Each is imported only if chosen: torch takes seconds, and Numba may be absent."""

import importlib
from collections.abc import Callable

import numpy as np

from engine_wire.client_messages import Notice
from engine_wire.errors import StartupError
from engine_wire.launch import RankLaunch
from engine_wire.model_spec import ITEM_BYTES
from engine_wire.progress import Board, Slot
from engine_wire.sharding import Shard, shards_of
from engine_wire.status import Backends
from workers.collectives import Collectives, Transport
from workers.kernels import Kernels
from workers.layers import RankContext

# The engine's watchdog ends a wait in seconds. This is the backstop, and a slow peer may still be healthy.
_MIN_COLLECTIVE_TIMEOUT_S = 600.0
_PADDING_BYTES = 64 * 2**20


def prepare_backends(launch: RankLaunch, notify: Callable[[Notice], None]) -> Backends:
    """In the fork server: import and compile, but start no thread and touch no device."""
    config = launch.config
    wants_numba = launch.device == "cpu" and (config.kernels != "reference" or config.collectives != "gloo")
    has_numba = wants_numba and _prepare_numba(launch, notify)
    default_collectives = "nccl" if launch.device == "cuda" else "shm" if has_numba else "gloo"
    backends = Backends(
        launch.device,
        "numba" if has_numba and config.kernels != "reference" else "reference",
        default_collectives if config.collectives == "auto" else config.collectives,  # type: ignore[arg-type]
    )
    if backends.kernels == "reference":
        importlib.import_module("workers.kernels.reference")
    if config.tp > 1:
        importlib.import_module(
            f"workers.collectives.{'shared_memory' if backends.collectives == 'shm' else 'distributed'}"
        )
    return backends


def _prepare_numba(launch: RankLaunch, notify: Callable[[Notice], None]) -> bool:
    try:
        from workers.kernels.cpu.compilation import compile_kernels

        compile_kernels(launch.spec.dtype, lambda text: notify(Notice(text)))
    except Exception as error:  # a missing library, an old CPU, a compiler error
        problem = f"Numba cannot run here ({type(error).__name__}: {str(error)[:300]})"
        if launch.config.kernels == "numba" or launch.config.collectives == "shm":
            raise StartupError(f"{problem}, and --kernels numba and --collectives shm need it.") from None
        consequence = "Using the PyTorch reference kernels and gloo: slower, and output may vary with the batch."
        notify(Notice(f"{problem}. {consequence}", is_warning=True))
        return False
    return True


def create_context(launch: RankLaunch, backends: Backends, rank: int, board: Board) -> RankContext:
    """In a rank."""
    shards, slot = shards_of(launch.spec, launch.config.tp), board.slots[rank]
    if backends.kernels == "numba":
        kernels = _cpu_kernels(launch, rank, shards[rank], slot)
    else:
        kernels = _reference_kernels(launch, rank, slot)
    transport = _transport(launch, backends, rank, board) if len(shards) > 1 else None
    return RankContext(rank, shards, kernels, Collectives(transport, slot), slot)


def _cpu_kernels(launch: RankLaunch, rank: int, shard: Shard, slot: Slot) -> Kernels:
    from workers.kernels.cpu.arena import Arena
    from workers.kernels.cpu.backend import CpuKernels
    from workers.kernels.cpu.threads import start_pool

    # Room for any padding, which costs nothing where it goes unused.
    capacity_bytes = 2 * shard.num_weights * ITEM_BYTES[launch.spec.dtype] + _PADDING_BYTES
    pool = start_pool(launch.num_threads, np.frombuffer(slot.work_counter, np.int64))
    return CpuKernels(
        launch.spec.dtype, pool, Arena(launch.files.weights[rank], capacity_bytes), launch.files.caches[rank]
    )


def _reference_kernels(launch: RankLaunch, rank: int, slot: Slot) -> Kernels:
    import torch

    from workers.kernels.reference import ReferenceKernels

    torch.set_num_threads(launch.num_threads)
    if launch.device == "cuda":
        torch.cuda.set_device(rank)
    return ReferenceKernels(launch.spec.dtype, launch.device, slot.count_work, launch.config.gpu_memory_utilization)


def _transport(launch: RankLaunch, backends: Backends, rank: int, board: Board) -> Transport:
    fd, tp = launch.files.exchange, launch.config.tp
    timeout_s = max(_MIN_COLLECTIVE_TIMEOUT_S, 10 * (launch.config.hang_timeout or 0))
    if backends.collectives == "shm":
        from workers.collectives.shared_memory import SharedMemoryTransport

        return SharedMemoryTransport(
            fd, rank, tp, max_columns=launch.spec.vocab_size, abort_flag=board.abort_flag, timeout_s=timeout_s
        )
    import torch

    from workers.collectives.distributed import DistributedTransport

    torch.set_num_threads(launch.num_threads if backends.kernels == "reference" else 1)
    return DistributedTransport(fd, rank, tp, backend=backends.collectives, timeout_s=timeout_s)
