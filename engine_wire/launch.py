"""What a child process is told when it starts, and what the engine and the fork server say to each other.

The fork server may have no threads, so it talks over a socket pair instead of ZeroMQ.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from engine_wire.client_messages import Failure, Notice
from engine_wire.config import EngineConfig
from engine_wire.model_spec import ModelSpec
from engine_wire.status import Backends, Status

MAX_PACKET_BYTES = 65_536


class Predecessor(Struct, frozen=True):
    """What an engine takes over from the one that it replaces."""

    status: Status  # its counts go on from these
    max_model_len: int  # requests were admitted under it


class EngineLaunch(Struct, frozen=True):
    config: EngineConfig
    spec: ModelSpec
    checkpoint_stamp: str  # at the first start
    predecessor: Predecessor | None
    adapters_fd: int = -1  # the client's store of them, if they are enabled
    client_address: str = ""
    stack_file: int = -1


def stamp_of(paths: Sequence[str]) -> str:
    """It changes if one of these files is rewritten or lost."""
    try:
        stats = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, paths)]
    except OSError:
        return "missing"
    return hashlib.sha256(repr(stats).encode()).hexdigest()


class GpuProbe(Struct, frozen=True):
    answer_fd: int


class SharedFiles(Struct, frozen=True):
    """Descriptors of memory that the engine holds, so that it outlives any rank."""

    board: int
    exchange: int  # the buffers of shared-memory collectives, or torch.distributed's rendezvous
    weights: tuple[int, ...]  # by rank
    caches: tuple[int, ...]
    stacks: tuple[int, ...]
    flight_records: tuple[int, ...]

    def all(self) -> list[int]:
        return [self.board, self.exchange, *self.weights, *self.caches, *self.stacks, *self.flight_records]


class RankLaunch(Struct, frozen=True):
    config: EngineConfig
    spec: ModelSpec
    device: Literal["cpu", "cuda"]
    num_threads: int
    engine_pid: int
    engine_address: str
    files: SharedFiles
    gpus: tuple[int, ...]  # on CUDA, each rank's seat. A GPU has --ranks-per-gpu of them, and so usually one.
    adapters_fd: int = -1

    def device_index(self, rank: int) -> int:
        return self.gpus[rank] // self.config.ranks_per_gpu


class Prepared(Struct, frozen=True, tag="prepared"):
    backends: Backends


class Fork(Struct, frozen=True):
    rank: int
    epoch: int


class Forked(Struct, frozen=True, tag="forked"):
    pid: int


FromForkServer = Notice | Failure | Prepared | Forked
