"""Tensor-parallel layers, shared by all model families."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine_wire.faults.progress import ProgressSlot
from engine_wire.model.sharding import Shard
from engine_wire.options.config import EngineConfig
from workers.backends.kernels import AttentionInputs, ImageInputs, Kernels, Tensor
from workers.collectives import Collectives


@dataclass(frozen=True)
class RankContext:
    """What a layer is built from."""

    config: EngineConfig
    rank: int
    shards: Sequence[Shard]
    kernels: Kernels
    collectives: Collectives
    progress_slot: ProgressSlot

    @property
    def shard(self) -> Shard:
        return self.shards[self.rank]

    def owns_row(self, row_index: int) -> bool:
        """All ranks get all the logits, and the rows are dealt out to them for sampling."""
        return row_index % len(self.shards) == self.rank


class StepContext(NamedTuple):
    """What all layers are told of a step."""

    attention: AttentionInputs
    adapter_tiles: Tensor | None  # None if no row has an adapter
    images: ImageInputs | None = None  # None if no row attends to any


class Module(NamedTuple):
    """A linear module of the checkpoint, and this rank's part of it."""

    name: str
    shape: tuple[int, int]
    outputs: range
    inputs: range

    @property
    def has_split_inputs(self) -> bool:
        return len(self.inputs) < self.shape[1]
