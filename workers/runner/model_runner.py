"""One rank's part of a step: the forward pass, then its share of the sampling."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from engine_wire.faults.progress import Phase
from engine_wire.messages.rank_messages import BlockCopy, Row, StepPlan
from engine_wire.messages.row_results import (
    Prefilled,
    RowResult,
)
from workers.backends.kernels import AttentionShape, HostFloats, HostKernels, LayerCache, Tensor
from workers.layers import RankContext, StepContext
from workers.layers.rotary import Rotary
from workers.models.decoder import Decoder
from workers.models.vision import MultimodalBatch, load_vision
from workers.runner.batch import Batch
from workers.runner.injection import injected
from workers.runner.lora_slots import LoraSlots, has_adapters
from workers.runner.scoring import score_prompts
from workers.sampling.sampler import SequenceSampler, not_finite, sample_rows

Layers = Callable[[Tensor, StepContext], Tensor]


class Share(NamedTuple):
    """What one rank has to say of a step, for the rows of its turn."""

    results: dict[int, RowResult]
    busy_s: float  # in the forward pass, outside collectives


class Runner(Protocol):
    def finish_loading(self) -> int | None:
        """Return the device memory left for the cache, or None if the cache lives on the host."""

    def allocate_cache(self, num_blocks: int, num_swap_blocks: int) -> None: ...

    def copy_blocks(self, block_copies: Iterable[BlockCopy]) -> None: ...

    def run(self, plan: StepPlan, samplers: Sequence[SequenceSampler]) -> Share: ...


class HostRunner:
    """It prepares each step and samples on the host. workers/backends/cuda has the other runner."""

    def __init__(
        self,
        context: RankContext,
        kernels: HostKernels,
        adapters_fd: int,
        graph: Callable[[Layers], Layers] | None = None,
    ) -> None:
        """`tape` makes a function that repeats the kernels of another without its Python."""
        spec = context.shard.spec
        self._context = context
        self._kernels = kernels
        self._model = Decoder(context)
        self._vision = load_vision(context, self._model)
        self._adapters = LoraSlots(context, self._model.low_ranks(), adapters_fd)
        self._rotary = Rotary(spec.rope, spec.head_size)
        self._shape = AttentionShape.of(context.shard, context.config.block_size)
        self._caches: list[LayerCache] = []
        self._graph = graph
        self._graphed_layers: Layers = self._layers

    def finish_loading(self) -> int | None:
        return self._kernels.finish_loading()

    def allocate_cache(self, num_blocks: int, num_swap_blocks: int) -> None:
        num_planes = self._context.shard.spec.num_cache_planes
        planes = self._kernels.allocate_cache(self._shape, num_planes, num_blocks, num_swap_blocks)
        self._caches = self._model.caches_in(planes)
        if self._graph:  # only now, since tapes hold the caches by address
            self._graphed_layers = self._graph(self._layers)

    def copy_blocks(self, block_copies: Iterable[BlockCopy]) -> None:
        self._kernels.copy_blocks(block_copies)

    def run(self, plan: StepPlan, samplers: Sequence[SequenceSampler]) -> Share:
        context, progress_slot = self._context, self._context.progress_slot
        start_ns = time.monotonic_ns() - progress_slot.waited_ns
        faults = [planned for planned in plan.faults if planned.fault.rank == context.rank]
        mm_batch = self._vision.encode_images(plan.rows, faults, self._caches)
        if not (rows := mm_batch.rows):
            return Share(dict.fromkeys(filter(context.owns_row, range(len(plan.rows))), Prefilled()), 0.0)
        if faults:
            with injected(faults, self._model.layers, [len(row.token_ids) for row in plan.rows], context.collectives):
                hidden, logits = self._forward(mm_batch, self._layers)
        else:
            hidden, logits = self._forward(mm_batch, self._graphed_layers)
        busy_s = (time.monotonic_ns() - progress_slot.waited_ns - start_ns) / 1e9

        progress_slot.set_phase(Phase.SAMPLING)
        samples = self._sample(rows, samplers, hidden, logits)
        results = score_prompts(context, self._model.head, self._kernels.to_host, hidden, plan.rows, samplers, samples)
        return Share(results, busy_s)

    def _layers(self, x: Tensor, step: StepContext) -> Tensor:
        return self._model.forward(x, self._caches, step)

    def _forward(self, mm_batch: MultimodalBatch, layers: Layers) -> tuple[Tensor, HostFloats]:
        """Fill the cache. Return the last hidden states, and logits [rows that sample, vocabulary]."""
        kernels, model, batch = self._kernels, self._model, Batch.of(mm_batch.rows)
        inputs = kernels.prepare_attention(self._shape, batch, *self._rotary.cos_sin(batch.positions))
        tiles = kernels.prepare_tiles(self._adapters.tiles_for(batch.rows)) if has_adapters(batch.rows) else None
        images = kernels.prepare_images(self._shape, mm_batch.mask) if mm_batch.mask else None
        hidden = layers(
            mm_batch.insert_into(model.embedding.embed(batch.token_ids)), StepContext(inputs, tiles, images)
        )
        if not batch.sampled_tokens:
            return hidden, np.empty((0, 0), np.float32)
        return hidden, kernels.to_host(model.head.logits(hidden[batch.sampled_tokens]))

    def _sample(
        self, rows: Sequence[Row], samplers: Sequence[SequenceSampler], hidden: Tensor, logits: HostFloats
    ) -> dict[int, RowResult]:
        samples: dict[int, RowResult] = {}
        own_logits, end, num_sampling = {}, 0, 0
        for index, row in enumerate(rows):
            end, num_sampling = end + len(row.token_ids), num_sampling + row.samples
            if not self._context.owns_row(index):
                continue
            # Under a window, a NaN that a chunk has stored need not reach its last token. Logits are checked anyway.
            start, stop = end - len(row.token_ids), end - row.samples
            if start < stop and not np.isfinite(self._kernels.to_host(hidden[start:stop])).all():
                samples[index] = not_finite("hidden state", row)
            elif row.samples:
                own_logits[index] = logits[num_sampling - 1]
        return samples | sample_rows(rows, samplers, own_logits, self._context.progress_slot.count_work)
