"""One rank's part of a step: the forward pass, then its share of the sampling."""

import itertools
import os
import time
import traceback
from typing import Protocol

import numpy as np

from engine_wire.progress import Phase
from engine_wire.rank_messages import Move, Row, Sample, StepPlan
from workers.batch import Batch
from workers.checkpoint import Checkpoint
from workers.faults import injected
from workers.kernels import AttentionShape, HostFloats, HostKernels, LayerCache
from workers.layers import RankContext
from workers.layers.rotary import Rotary
from workers.models.llama import Llama
from workers.sampling import not_finite, sample


class Runner(Protocol):
    def finish_loading(self) -> int | None:
        """Return the device memory left for the cache, or None if the cache lives on the host."""

    def allocate_cache(self, num_blocks: int, num_swap_blocks: int) -> None: ...

    def move_block(self, move: Move) -> None: ...

    def run(self, plan: StepPlan) -> tuple[dict[int, Sample | str], float]:
        """This rank's share of the rows, which are dealt out in turn, and how long it was busy outside collectives."""


class HostRunner:
    """It prepares each step and samples on the host. workers/gpu has the other runner."""

    def __init__(self, context: RankContext, kernels: HostKernels, block_size: int) -> None:
        spec = context.shard.spec
        self._context = context
        self._kernels = kernels
        self._model = Llama(context, Checkpoint(spec.weight_files, spec.dtype, context.slot.count_work))
        self._rotary = Rotary(spec.rope, spec.head_size)
        self._shape = AttentionShape(context.shard.kv_head_of, spec.head_size, block_size)
        self._caches: list[LayerCache] = []

    def finish_loading(self) -> int | None:
        return self._kernels.finish_loading()

    def allocate_cache(self, num_blocks: int, num_swap_blocks: int) -> None:
        self._caches = self._kernels.allocate_cache(self._shape, len(self._model.layers), num_blocks, num_swap_blocks)

    def move_block(self, move: Move) -> None:
        self._kernels.move_block(move.source, move.target)

    def run(self, plan: StepPlan) -> tuple[dict[int, Sample | str], float]:
        context, rows, slot = self._context, plan.rows, self._context.slot
        if not rows:
            return {}, 0.0
        start_ns = time.monotonic_ns() - slot.waited_ns
        if faults := [planned for planned in plan.faults if planned.fault.rank == context.rank]:
            with injected(faults, self._model.layers, rows, context.collectives):
                logits, samples = self._forward(Batch.of(rows))
        else:
            logits, samples = self._forward(Batch.of(rows))
        busy_s = (time.monotonic_ns() - slot.waited_ns - start_ns) / 1e9

        slot.set_phase(Phase.SAMPLING)
        sampled_rows = [index for index, row in enumerate(rows) if row.sampling is not None]
        for turn in range(context.rank, len(sampled_rows), len(context.shards)):
            samples[sampled_rows[turn]] = _sample_row(rows[sampled_rows[turn]], logits[turn])
            slot.count_work()
        return samples, busy_s

    def _forward(self, batch: Batch) -> tuple[HostFloats, dict[int, Sample | str]]:
        """Fill the cache. Return logits [rows that sample, vocabulary], and what is wrong with any other row."""
        kernels, model = self._kernels, self._model
        inputs = kernels.prepare_attention(self._shape, batch, *self._rotary.cos_sin(batch.positions))
        hidden = model.forward(model.embedding.embed(batch.token_ids), self._caches, inputs)
        logits = np.empty((0, 0), np.float32)
        if batch.sampled_tokens:
            logits = kernels.to_host(model.head.logits(hidden[batch.sampled_tokens]))
        # A chunk's last token attends to all that the chunk has stored, so any NaN there shows in it.
        ends = itertools.accumulate(len(row.token_ids) for row in batch.rows)
        return logits, {
            index: not_finite("hidden state", row)
            for index, (row, end) in enumerate(zip(batch.rows, ends, strict=True))
            if row.sampling is None and not np.isfinite(kernels.to_host(hidden[end - 1 : end])).all()
        }


def _sample_row(row: Row, logits: HostFloats) -> Sample | str:
    assert row.sampling is not None
    if not np.isfinite(logits).all():
        return not_finite("output", row)
    try:
        return sample(logits, row.sampling, row.end, row.choice)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"The sampler raised {error!r} in {os.path.basename(frame.filename)}:{frame.lineno}."
