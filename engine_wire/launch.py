"""What a child process is told when it starts, and what the engine and the fork server say to each other.

The fork server may have no threads, so it talks over a socket pair instead of ZeroMQ.
"""

from typing import Literal

from msgspec import Struct

from engine_wire.client_messages import Failure, Notice
from engine_wire.config import EngineConfig
from engine_wire.model_spec import ModelSpec
from engine_wire.status import Backends

MAX_PACKET_BYTES = 65_536


class EngineLaunch(Struct, frozen=True):
    config: EngineConfig
    spec: ModelSpec
    client_address: str


class GpuProbe(Struct, frozen=True):
    answer_fd: int


class SharedFiles(Struct, frozen=True):
    """Descriptors of memory that the engine holds, so that it outlives any rank."""

    board: int
    exchange: int  # the buffers of shared-memory collectives, or torch.distributed's rendezvous
    weights: tuple[int, ...]  # by rank
    caches: tuple[int, ...]

    def all(self) -> list[int]:
        return [self.board, self.exchange, *self.weights, *self.caches]


class RankLaunch(Struct, frozen=True):
    config: EngineConfig
    spec: ModelSpec
    device: Literal["cpu", "cuda"]
    num_threads: int
    engine_pid: int
    engine_address: str
    files: SharedFiles


class Prepared(Struct, frozen=True, tag="prepared"):
    backends: Backends


class Fork(Struct, frozen=True):
    rank: int
    epoch: int


class Forked(Struct, frozen=True, tag="forked"):
    pid: int


FromForkServer = Notice | Failure | Prepared | Forked
