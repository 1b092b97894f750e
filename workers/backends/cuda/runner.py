"""One rank's part of a step on a GPU: copy the inputs up, queue the kernels or replay their graph, and wait."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import triton

from engine_wire.faults.injection import PlannedFault
from engine_wire.messages.rank_messages import BlockCopy, Row, StepPlan
from engine_wire.messages.row_results import Prefilled
from engine_wire.model.sharding import split
from engine_wire.model.spec import ITEM_BYTES
from workers.backends.cuda.device import Device, Work
from workers.backends.cuda.graphs import graph_sizes, size_for
from workers.backends.cuda.image_inputs import ImageExtent, StepImages
from workers.backends.cuda.inputs import Extent, Limits, StepInputs
from workers.backends.cuda.kernels.tiling import Tiling
from workers.backends.cuda.sampling.sampler import DeviceSampler
from workers.backends.kernels import AttentionShape, HostFloats, LayerCache, Tensor
from workers.layers import RankContext, StepContext
from workers.layers.rotary import Rotary
from workers.models.cross_attention_mask import ImageShape
from workers.models.decoder import Decoder
from workers.models.vision import MultimodalBatch, load_vision
from workers.runner.injection import injected
from workers.runner.lora_slots import LoraSlots, has_adapters
from workers.runner.model_runner import Share
from workers.runner.scoring import score_prompts
from workers.sampling.sampler import SequenceSampler

_GRAPH_BYTES_PER_LAYER = 2**18  # the driver's own, for the nodes of one graph


class GpuRunner:
    def __init__(self, context: RankContext, device: Device, adapters_fd: int, *, use_graphs: bool) -> None:
        config, spec, progress_slot = context.config, context.shard.spec, context.progress_slot
        triton.knobs.runtime.jit_post_compile_hook = lambda **_: progress_slot.count_work()
        self._context = context
        self._device = device
        self._utilization = config.gpu_memory_utilization
        self._model = Decoder(context)
        self._adapters = LoraSlots(context, self._model.low_ranks(), adapters_fd)
        self._vision = load_vision(context, self._model)
        # A step without adapters, or without images to attend to, skips their kernels. No model has both.
        self._modes = [True, False] if config.enable_lora or spec.cross_layers else [False]
        self._shape = AttentionShape.of(context.shard, config.block_size)
        self._caches: list[LayerCache] = []

        max_rows = min(config.max_num_seqs, config.max_num_batched_tokens)
        context_len = config.max_model_len or spec.context_len
        max_tokens = min(config.max_num_batched_tokens, max_rows * context_len)
        self._limits = Limits(max_rows, max_tokens, context_len, config.max_loras)
        window = max(spec.windows, default=0) if all(spec.windows) else 0
        tiling = Tiling(self._shape, ITEM_BYTES[spec.dtype], device.num_processors, window)
        self._inputs = StepInputs(tiling, self._limits, Rotary(spec.rope, spec.head_size), device.place)
        if spec.cross_layers:
            shape, max_images = ImageShape.of(spec, config.block_size), max(1, config.max_images)
            self._images = StepImages(tiling, shape, max_rows, max_tokens, max_images, device.place)
        self._sampler = DeviceSampler(max_rows, spec.vocab_size, context.rank, len(context.shards), device.place)
        self._graph_sizes = graph_sizes(max_rows) if use_graphs else []
        self._graphs: dict[tuple[int, bool], Work] = {}

    def finish_loading(self) -> int | None:
        """Run the largest steps on a cache of one block, and see what they leave. torch keeps the memory they took."""
        limits = self._limits
        self._allocate(1, 0)
        self._sampler.warm_up()
        for mode in self._modes:
            self._warm_up([len(run) for run in split(limits.num_tokens, limits.num_rows)], mode)
        decode_bytes = self._device.peak_bytes(lambda: self._warm_up([1] * limits.num_rows, self._modes[0]))
        spare_bytes = self._device.spare_bytes(self._utilization)
        if spare_bytes is None or not self._graph_sizes:
            return spare_bytes
        # Graphs have an allocator of their own, which fragments.
        num_graphs = len(self._graph_sizes) * (3 if len(self._modes) > 1 else 1)  # adapters double the nodes
        return spare_bytes - 2 * decode_bytes - num_graphs * len(self._model.layers) * _GRAPH_BYTES_PER_LAYER

    def allocate_cache(self, num_blocks: int, num_swap_blocks: int) -> None:
        """Then compile and capture all that a step can need, for the addresses of this cache."""
        self._allocate(num_blocks, num_swap_blocks)
        self.copy_blocks([BlockCopy(0, 0)])
        for mode in self._modes:
            self._warm_up([min(2, self._limits.num_tokens)], mode)
            for size in reversed(self._graph_sizes or [1]):  # the smaller ones fit in the memory of the largest
                launch = self._warm_up([1] * size, mode)
                if self._graph_sizes:
                    self._graphs[size, mode] = self._device.capture(launch)

    def copy_blocks(self, block_copies: Iterable[BlockCopy]) -> None:
        """They are queued on the stream, ahead of the step."""
        self._context.kernels.copy_blocks(block_copies)

    def run(self, plan: StepPlan, samplers: Sequence[SequenceSampler]) -> Share:
        context, progress_slot, waited_ns = (
            self._context,
            self._context.progress_slot,
            self._context.progress_slot.waited_ns,
        )
        faults = [planned for planned in plan.faults if planned.fault.rank == context.rank]
        with self._device.timing(), self._waiting_on_error():  # the host's clock would count its work on the samplers
            mm_batch = self._vision.encode_images(plan.rows, faults, self._caches)
            hidden = self._queue_model(plan, mm_batch, faults, samplers) if mm_batch.rows else None
        if not (rows := mm_batch.rows):
            self._device.wait()
            return Share(dict.fromkeys(filter(context.owns_row, range(len(plan.rows))), Prefilled()), 0.0)
        self._sampler.finish(rows, samplers, progress_slot.count_work)
        self._device.wait()
        busy_s = self._device.timed_s() - (progress_slot.waited_ns - waited_ns) / 1e9
        samples = self._sampler.collect(rows, samplers, progress_slot.count_work)
        results = score_prompts(context, self._model.head, self._to_host, hidden, plan.rows, samplers, samples)
        return Share(results, busy_s)

    def _allocate(self, num_blocks: int, num_swap_blocks: int) -> None:
        num_planes = self._context.shard.spec.num_cache_planes
        planes = self._context.kernels.allocate_cache(self._shape, num_planes, num_blocks, num_swap_blocks)
        self._caches = self._model.caches_in(planes)
        with self._waiting_on_error():
            self._vision.warm_up(self._caches)

    def _queue_model(
        self,
        plan: StepPlan,
        mm_batch: MultimodalBatch,
        faults: Sequence[PlannedFault],
        samplers: Sequence[SequenceSampler],
    ) -> Tensor | None:
        rows = mm_batch.rows
        # A graph keeps no hidden states, and runs no Python that a fault could strike. If one rank skips it, all must.
        needs_python = plan.faults or mm_batch.inserts or any(row.scored for row in rows)
        with_adapters = has_adapters(rows)
        if not needs_python and (size := size_for(rows, self._graph_sizes)):
            self._stage(mm_batch, samplers, with_adapters, size - len(rows))
            self._graphs[size, with_adapters or mm_batch.mask is not None]()
            return None
        with injected(faults, self._model.layers, [len(row.token_ids) for row in plan.rows], self._context.collectives):
            return self._stage(mm_batch, samplers, with_adapters)()

    def _to_host(self, x: Tensor) -> HostFloats:
        self._device.wait()  # the copy would wait too, but with no deadline
        floats: HostFloats = x.float().cpu().numpy()
        return floats

    def _stage(
        self, mm_batch: MultimodalBatch, samplers: Sequence[SequenceSampler], with_adapters: bool, num_padding: int = 0
    ) -> Work:
        """Queue the inputs, and return what launches the kernels."""
        rows, mask = mm_batch.rows, mm_batch.mask
        self._sampler.stage(rows, samplers, num_padding)
        tiles = self._adapters.tiles_for(rows, num_padding) if with_adapters else []
        seen = self._images.stage(mask, [len(row.token_ids) for row in rows], num_padding) if mask else None
        return functools.partial(self._launch, mm_batch, self._inputs.stage(rows, num_padding, tiles), seen)

    def _launch(self, mm_batch: MultimodalBatch, extent: Extent, seen: ImageExtent | None) -> Tensor:
        """Return the last hidden states."""
        model, inputs = self._model, self._inputs.for_attention(extent)
        images = self._images.for_attention(seen, inputs.division) if seen else None
        step, last_tokens = StepContext(inputs, self._inputs.adapter_tiles(extent), images), inputs.division.last_tokens
        embeddings = mm_batch.insert_into(model.embedding.embed(self._inputs.token_ids(extent)))
        hidden = model.forward(embeddings, self._caches, step)
        last = hidden.index_select(0, last_tokens)
        if extent.num_tiles:  # under a window, a NaN that a chunk has stored need not reach its last token
            num_bad = (~hidden.isfinite().all(1)).cumsum(0).index_select(0, last_tokens)
            last.masked_fill_((num_bad.diff(prepend=num_bad.new_zeros(1)) > 0)[:, None], math.nan)
        self._sampler.launch(model.head.logits(last))
        return hidden

    @contextlib.contextmanager
    def _waiting_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            # The GPU may still be in an earlier collective, where this error would pass for the echo of a peer's.
            with contextlib.suppress(Exception):
                self._device.wait()
            raise

    def _warm_up(self, lengths: Sequence[int], mode: bool) -> Work:
        """A step of rows with these many tokens, all in block 0, before any request owns it."""
        config, size = self._context.config, self._shape.block_size
        image_blocks = self._context.shard.spec.blocks_per_image(size) if mode else 0
        attended = ((0, 1),) if image_blocks else ()
        rows = [Row("", 0, (0,) * n, (0,) * (image_blocks + -(-n // size)), attended=attended) for n in lengths]
        launch = self._stage(self._vision.encode_images(rows, (), self._caches), (), mode and config.enable_lora)
        with self._waiting_on_error():
            launch()
        self._device.wait()
        self._context.progress_slot.count_work()
        return launch
