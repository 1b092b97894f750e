"""One rank's part of a step: the forward pass, then its share of the sampling."""

from collections.abc import Sequence

import numpy as np

from engine_wire.progress import Phase
from engine_wire.rank_messages import Row, Sample
from workers.batch import Batch
from workers.checkpoint import Checkpoint
from workers.kernels import AttentionShape, HostFloats, LayerCache
from workers.layers import RankContext
from workers.layers.rotary import Rotary
from workers.models.llama import Llama
from workers.sampling import sample


class Runner:
    def __init__(self, context: RankContext, block_size: int) -> None:
        spec = context.shard.spec
        self._context = context
        self._model = Llama(context, Checkpoint(spec.weight_files, spec.dtype, context.slot.count_work))
        self._rotary = Rotary(spec.rope, spec.head_size)
        self._shape = AttentionShape(context.shard.kv_head_of, spec.head_size, block_size)
        self._caches: list[LayerCache] = []

    def allocate_cache(self, num_blocks: int) -> None:
        self._caches = self._context.kernels.allocate_cache(self._shape, len(self._model.layers), num_blocks)

    def run(self, rows: Sequence[Row]) -> dict[int, Sample | str]:
        """Rows that sample are dealt out to the ranks in turn."""
        context = self._context
        logits = self._forward(Batch.of(rows))
        context.slot.set_phase(Phase.SAMPLING)
        sampled_rows = [index for index, row in enumerate(rows) if row.sampling is not None]
        samples = {}
        for turn in range(context.rank, len(sampled_rows), len(context.shards)):
            samples[sampled_rows[turn]] = _sample_row(rows[sampled_rows[turn]], logits[turn])
            context.slot.count_work()
        return samples

    def _forward(self, batch: Batch) -> HostFloats:
        """Fill the cache, and return logits [rows that sample, vocabulary]."""
        kernels, model = self._context.kernels, self._model
        inputs = kernels.prepare_attention(self._shape, batch, *self._rotary.cos_sin(batch.positions))
        hidden = model.forward(model.embedding.embed(batch.token_ids), self._caches, inputs)
        if not batch.sampled_tokens:
            return np.empty((0, 0), np.float32)
        return kernels.to_host(model.head.logits(hidden[batch.sampled_tokens]))


def _sample_row(row: Row, logits: HostFloats) -> Sample | str:
    assert row.sampling is not None
    if not np.isfinite(logits).all():
        return f"The model's logits at position {row.end} are not finite. If it runs in float16, try --dtype bfloat16."
    return sample(logits, row.sampling, row.end)
