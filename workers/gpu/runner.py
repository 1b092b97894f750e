"""One rank's part of a step on a GPU: copy the inputs up, queue the kernels or replay their graph, and wait."""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence

import triton

from engine_wire.model_spec import ITEM_BYTES
from engine_wire.rank_messages import Move, Row, StepPlan
from engine_wire.sharding import split
from workers.adapter_slots import AdapterSlots, has_adapters
from workers.decoder import Decoder
from workers.faults import injected
from workers.gpu.device import Device, Work
from workers.gpu.graphs import graph_sizes, size_for
from workers.gpu.inputs import Extent, Limits, StepInputs
from workers.gpu.sampler import DeviceSampler
from workers.kernels import AttentionShape, HostFloats, LayerCache, Tensor
from workers.kernels.cuda.tiling import Tiling
from workers.layers import RankContext, StepContext
from workers.layers.rotary import Rotary
from workers.runner import Share
from workers.sampling import SequenceSampler
from workers.scoring import score_prompts

_GRAPH_BYTES_PER_LAYER = 2**18  # the driver's own, for the nodes of one graph


class GpuRunner:
    def __init__(self, context: RankContext, device: Device, adapters_fd: int, *, use_graphs: bool) -> None:
        config, spec, slot = context.config, context.shard.spec, context.slot
        triton.knobs.runtime.jit_post_compile_hook = lambda **_: slot.count_work()
        self._context = context
        self._device = device
        self._utilization = config.gpu_memory_utilization
        self._model = Decoder(context)
        self._adapters = AdapterSlots(context, self._model.low_ranks(), adapters_fd)
        self._adapter_modes = [True, False] if config.enable_lora else [False]  # a step with none skips their kernels
        self._shape = AttentionShape.of(context.shard, config.block_size)
        self._caches: list[LayerCache] = []

        max_rows = min(config.max_num_seqs, config.max_num_batched_tokens)
        context_len = config.max_model_len or spec.context_len
        max_tokens = min(config.max_num_batched_tokens, max_rows * context_len)
        self._limits = Limits(max_rows, max_tokens, context_len, config.max_loras)
        window = max(spec.windows, default=0) if all(spec.windows) else 0
        tiling = Tiling(self._shape, ITEM_BYTES[spec.dtype], device.num_processors, window)
        self._inputs = StepInputs(tiling, self._limits, Rotary(spec.rope, spec.head_size), device.place)
        self._sampler = DeviceSampler(max_rows, spec.vocab_size, context.rank, len(context.shards), device.place)
        self._graph_sizes = graph_sizes(max_rows) if use_graphs else []
        self._graphs: dict[tuple[int, bool], Work] = {}

    def finish_loading(self) -> int | None:
        """Run the largest steps on a cache of one block, and see what they leave. torch keeps the memory they took."""
        limits, num_layers = self._limits, len(self._model.layers)
        self._caches = self._context.kernels.allocate_cache(self._shape, num_layers, 1)
        self._sampler.warm_up()
        for mode in self._adapter_modes:
            self._rehearse([len(run) for run in split(limits.num_tokens, limits.num_rows)], mode)
        decode_bytes = self._device.peak_bytes(lambda: self._rehearse([1] * limits.num_rows, self._adapter_modes[0]))
        spare_bytes = self._device.spare_bytes(self._utilization)
        if spare_bytes is None or not self._graph_sizes:
            return spare_bytes
        # Graphs have an allocator of their own, which fragments.
        num_graphs = len(self._graph_sizes) * (3 if len(self._adapter_modes) > 1 else 1)  # adapters double the nodes
        return spare_bytes - 2 * decode_bytes - num_graphs * num_layers * _GRAPH_BYTES_PER_LAYER

    def allocate_cache(self, num_blocks: int, num_swap_blocks: int) -> None:
        """Then compile and capture all that a step can need, for the addresses of this cache."""
        num_layers = len(self._model.layers)
        self._caches = self._context.kernels.allocate_cache(self._shape, num_layers, num_blocks, num_swap_blocks)
        self.move_blocks([Move(0, 0)])
        for mode in self._adapter_modes:
            self._rehearse([min(2, self._limits.num_tokens)], mode)
            for size in reversed(self._graph_sizes or [1]):  # the smaller ones fit in the memory of the largest
                extent = self._rehearse([1] * size, mode)
                if self._graph_sizes:
                    self._graphs[size, mode] = self._device.capture(functools.partial(self._launch, extent))

    def move_blocks(self, moves: Iterable[Move]) -> None:
        """They are queued on the stream, ahead of the step."""
        self._context.kernels.move_blocks(moves)

    def run(self, plan: StepPlan, samplers: Sequence[SequenceSampler]) -> Share:
        context, rows, slot = self._context, plan.rows, self._context.slot
        if not rows:
            self._device.wait()
            return Share({}, 0.0, {})
        waited_ns = slot.waited_ns
        with self._device.timing():  # the host's clock would count its work on the samplers
            hidden = self._queue_model(plan, samplers)
        self._sampler.finish(rows, samplers, slot.count_work)
        self._device.wait()
        busy_s = self._device.timed_s() - (slot.waited_ns - waited_ns) / 1e9
        samples = self._sampler.collect(rows, samplers, slot.count_work)
        scores = score_prompts(context, self._model.head, self._to_host, hidden, rows, samplers, samples)
        return Share(samples, busy_s, scores)

    def _queue_model(self, plan: StepPlan, samplers: Sequence[SequenceSampler]) -> Tensor | None:
        context, rows = self._context, plan.rows
        # A graph keeps no hidden states, and runs no Python that a fault could strike. If one rank skips it, all must.
        needs_python, with_adapters = plan.faults or any(row.scored for row in rows), has_adapters(rows)
        if not needs_python and (size := size_for(rows, self._graph_sizes)):
            self._stage(rows, samplers, with_adapters, size - len(rows))
            self._graphs[size, with_adapters]()
            return None
        faults = [planned for planned in plan.faults if planned.fault.rank == context.rank]
        with injected(faults, self._model.layers, rows, context.collectives):
            return self._launch_eagerly(self._stage(rows, samplers, with_adapters))

    def _to_host(self, x: Tensor) -> HostFloats:
        self._device.wait()  # the copy would wait too, but with no deadline
        floats: HostFloats = x.float().cpu().numpy()
        return floats

    def _stage(
        self, rows: Sequence[Row], samplers: Sequence[SequenceSampler], with_adapters: bool, num_padding: int = 0
    ) -> Extent:
        self._sampler.stage(rows, samplers, num_padding)
        tiles = self._adapters.tiles_for(rows, num_padding) if with_adapters else []
        return self._inputs.stage(rows, num_padding, tiles)

    def _launch(self, extent: Extent) -> Tensor:
        """Return the last hidden states."""
        model, inputs = self._model, self._inputs.for_attention(extent)
        step = StepContext(inputs, self._inputs.adapter_tiles(extent))
        hidden = model.forward(model.embedding.embed(self._inputs.token_ids(extent)), self._caches, step)
        last = hidden.index_select(0, inputs.last_tokens)
        if extent.num_tiles:  # under a window, a NaN that a chunk has stored need not reach its last token
            num_bad = (~hidden.isfinite().all(1)).cumsum(0).index_select(0, inputs.last_tokens)
            last.masked_fill_((num_bad.diff(prepend=num_bad.new_zeros(1)) > 0)[:, None], math.nan)
        self._sampler.launch(model.head.logits(last))
        return hidden

    def _launch_eagerly(self, extent: Extent) -> Tensor:
        try:
            return self._launch(extent)
        except Exception:
            # The GPU may still be in an earlier collective, where this error would pass for the echo of a peer's.
            with contextlib.suppress(Exception):
                self._device.wait()
            raise

    def _rehearse(self, lengths: Sequence[int], with_adapters: bool) -> Extent:
        """A step of rows with these many tokens, all in block 0, before any request owns it."""
        rows = [Row("", 0, (0,) * length, (0,) * -(-length // self._shape.block_size)) for length in lengths]
        extent = self._stage(rows, (), with_adapters)
        self._launch_eagerly(extent)
        self._device.wait()
        self._context.slot.count_work()
        return extent
