"""Tensor-parallel layers, shared by all model families."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine_wire.progress import Slot
from engine_wire.sharding import Shard
from workers.collectives import Collectives
from workers.kernels import Kernels


@dataclass(frozen=True)
class RankContext:
    """What a layer is built from."""

    rank: int
    shards: Sequence[Shard]
    kernels: Kernels
    collectives: Collectives
    slot: Slot

    @property
    def shard(self) -> Shard:
        return self.shards[self.rank]

    def has_turn_at(self, row_index: int) -> bool:
        """All ranks get all the logits, and the rows are dealt out to them for sampling."""
        return row_index % len(self.shards) == self.rank
