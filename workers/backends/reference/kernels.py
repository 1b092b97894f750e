"""Plain PyTorch: the definition of each operation, and the path where Numba or Triton cannot run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from engine_wire.messages.rank_messages import BlockCopy
from engine_wire.model.spec import DType
from workers.backends.kernels import FP8_MAX, AttentionShape, HostFloats
from workers.backends.reference.block_store import BlockStore, image_places
from workers.backends.reference.torch_encoder import TorchEncoder
from workers.backends.reference.torch_weights import Int8Matrix, TorchLoraStack, as_tensor
from workers.models.cross_attention_mask import CrossAttentionMask, Exposure
from workers.runner.batch import Batch
from workers.weights.checkpoint import INT8_PEAK, ZERO_ROW_SCALE, Weight

_GPU_WORKING_BYTES = 2**30
_SPAN_TOKENS = 256

_Matrix = torch.Tensor | Int8Matrix
_Optional = torch.Tensor | None


@dataclass(frozen=True)
class _Span:
    tokens: slice  # of one row, by their place in the batch
    slots: torch.Tensor  # the cache slot of each position of its sequence so far
    positions: torch.Tensor  # [tokens, 1]

    def visible(self, window: int) -> torch.Tensor:
        distances = self.positions - torch.arange(len(self.slots), device=self.slots.device)
        return (distances >= 0) & (distances < (window or len(self.slots)))


@dataclass(frozen=True)
class _AttentionInputs:
    shape: AttentionShape
    spans: list[_Span]
    new_slots: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor


@dataclass(frozen=True)
class _ImageInputs:
    shape: AttentionShape
    views: list[
        tuple[slice, torch.Tensor, torch.Tensor]
    ]  # tokens, and the plane and the slot of each key that they see
    exposures: torch.Tensor


class ReferenceKernels(TorchEncoder):
    def __init__(
        self, dtype: DType, device: str, count_work: Callable[[], None], gpu_memory_utilization: float = 1.0
    ) -> None:
        self._cache_dtype: torch.dtype = getattr(torch, dtype)
        # Half-precision products are many times slower than float32 on most CPUs.
        super().__init__(
            torch.float32 if device == "cpu" else self._cache_dtype, torch.device(device), _fill, count_work
        )
        self._store: BlockStore
        self._gpu_memory_utilization = gpu_memory_utilization

    def finish_loading(self) -> int | None:
        if self._device.type == "cpu":
            return None
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self._device)
        return free - int(total * (1 - self._gpu_memory_utilization)) - _GPU_WORKING_BYTES

    def allocate_cache(
        self, shape: AttentionShape, num_planes: int, num_blocks: int, num_swap_blocks: int = 0
    ) -> torch.Tensor:
        self._store = BlockStore(shape, num_planes, num_blocks, self._cache_dtype, self._device)
        return self._store.slots

    def copy_blocks(self, block_copies: Iterable[BlockCopy]) -> None:
        for block_copy in block_copies:
            self._store.block_copy(block_copy)

    def prepare_attention(
        self, shape: AttentionShape, batch: Batch, cos: HostFloats, sin: HostFloats
    ) -> _AttentionInputs:
        spans, new_slots, first = [], [], 0
        for row in batch.rows:
            positions = torch.arange(row.end, device=self._device)
            blocks = torch.tensor(row.block_ids, device=self._device)[positions // shape.block_size]
            slots = blocks * shape.block_size + positions % shape.block_size
            for start in range(row.start, row.end, _SPAN_TOKENS):
                end = min(start + _SPAN_TOKENS, row.end)
                tokens = slice(first + start - row.start, first + end - row.start)
                spans.append(_Span(tokens, slots[:end], positions[start:end, None]))
            new_slots.append(slots[row.start :])
            first += len(row.token_ids)
        return _AttentionInputs(
            shape, spans, torch.cat(new_slots), self.from_host(cos)[:, None], self.from_host(sin)[:, None]
        )

    def prepare_images(self, shape: AttentionShape, mask: CrossAttentionMask) -> _ImageInputs:
        views, num_blocks = [], mask.shape.blocks
        for row, first, count, fills in mask.views:
            tables = torch.tensor(mask.tables[row], device=self._device).view(-1, num_blocks)
            places = [image_places(table, shape.block_size, fill) for table, fill in zip(tables, fills, strict=True)]
            planes, slots = map(torch.cat, zip(*places, strict=True))
            views.append((slice(first, first + count), planes, slots))
        return _ImageInputs(shape, views, torch.from_numpy(mask.exposures).to(self._device))

    def prepare_tiles(self, tiles: Sequence[tuple[int, int, int]]) -> Sequence[tuple[int, int, int]]:
        return tiles

    def embed(self, table: torch.Tensor, indices: NDArray[np.int64]) -> torch.Tensor:
        wanted = torch.from_numpy(indices).to(self._device)
        inside = wanted.clamp(0, len(table) - 1)
        return table[inside].masked_fill((inside != wanted)[:, None], 0)

    def add_norm(
        self, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        total = x if residual is None else x + residual
        return functional.rms_norm(total.float(), weight.shape, eps=eps).to(self._dtype) * weight, total

    def norm_heads(self, x: torch.Tensor, weights: torch.Tensor, eps: float) -> None:
        heads = x[:, : weights.numel()].view(-1, *weights.shape)
        heads.copy_(functional.rms_norm(heads.float(), weights.shape[1:], eps=eps) * weights)

    def row_scales(self, x: torch.Tensor) -> torch.Tensor:
        return x.abs().amax(1, keepdim=True).float() / INT8_PEAK

    def linear(
        self, x: torch.Tensor, matrix: _Matrix, addend: _Optional = None, scales: _Optional = None
    ) -> torch.Tensor:
        if isinstance(matrix, Int8Matrix):
            scales = self.row_scales(x) if scales is None else scales
            scales = scales.masked_fill(scales == 0, ZERO_ROW_SCALE)
            codes = _saturated((x.float() / scales).round(), -128, 127)
            # float64 holds these sums exactly, and unlike int32 it has a product on every device.
            out = (self._multiply(codes.double(), matrix.values).float() * (scales * matrix.scales)).to(x.dtype)
        else:
            out = self._multiply(_rounded_for(self._cache_dtype, x), matrix)
        return out if addend is None else out + addend

    def exact_linear(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, matrix)

    def gated_linear(
        self, x: torch.Tensor, matrix: _Matrix, addend: _Optional = None, scales: _Optional = None
    ) -> torch.Tensor:
        return self.join([self.linear(x, matrix, None, scales)], addend, gated=True)

    def join(self, products: Sequence[torch.Tensor], addend: _Optional, *, gated: bool) -> torch.Tensor:
        out = torch.cat(list(products), 1) + (0 if addend is None else addend)
        return functional.silu(out.chunk(2, 1)[0]) * out.chunk(2, 1)[1] if gated else out

    def shrink(self, x: torch.Tensor, stack: TorchLoraStack, tiles: Sequence[tuple[int, int, int]]) -> torch.Tensor:
        shape, lora_ranks = stack.shape, stack.lora_ranks.tolist()
        low = x.new_zeros((len(x), len(shape.part_sizes), shape.max_rank), dtype=torch.float32)
        for slot, first, count in tiles:
            own = x[first : first + count, shape.inputs.start : shape.inputs.stop]
            for part, lora_rank in enumerate(lora_ranks[slot]):
                if lora_rank:
                    low[first : first + count, part, :lora_rank] = (
                        own @ stack.a[slot, part, :lora_rank].T * stack.scales[slot, part]
                    )
        return low.flatten(1)

    def expand(
        self, low: torch.Tensor, stack: TorchLoraStack, tiles: Sequence[tuple[int, int, int]], bias: _Optional
    ) -> torch.Tensor:
        shape, lora_ranks = stack.shape, stack.lora_ranks.tolist()
        out = low.new_zeros((len(low), shape.width), dtype=self._dtype)
        for slot, first, count in tiles:
            own = low[first : first + count].view(count, -1, shape.max_rank).to(self._dtype)
            for part, (lora_rank, start, stop) in enumerate(
                zip(lora_ranks[slot], shape.edges, shape.edges[1:], strict=False)
            ):
                if lora_rank:
                    b = stack.b[slot, start - shape.first_output : stop - shape.first_output, :lora_rank]
                    out[first : first + count, start:stop] = own[:, part, :lora_rank] @ b.T
        return out if bias is None else out + bias

    def attention(
        self, qkv: torch.Tensor, cache: torch.Tensor, inputs: _AttentionInputs, scales: torch.Tensor, window: int = 0
    ) -> torch.Tensor:
        shape = inputs.shape
        counts = [shape.num_heads, shape.num_kv_heads, shape.num_kv_heads]
        queries, keys, values = qkv.view(len(qkv), -1, shape.head_size).split_with_sizes(counts, dim=1)
        queries = _rounded_for(cache.dtype, _rotate(queries, inputs.cos, inputs.sin))
        new = torch.stack([_rotate(keys, inputs.cos, inputs.sin), values], 1)
        cache[:, inputs.new_slots] = _as_stored(new, scales, cache.dtype).transpose(0, 1)

        out = torch.empty_like(queries)
        for span in inputs.spans:
            visible = span.visible(window)
            num_heads = max(1, self._piece_work // (2 * visible.numel() * shape.head_size))
            for heads in (slice(head, head + num_heads) for head in range(0, shape.num_heads, num_heads)):
                self._count_work()
                kv_heads = torch.tensor(shape.kv_head_of[heads], device=self._device)
                stored = cache[:, span.slots, kv_heads[:, None]]  # [2, heads, positions, head_size]
                stored = (_widened(stored) * scales.view(2, -1)[:, kv_heads, None, None]).to(self._dtype)
                asking = queries[None, span.tokens, heads].transpose(1, 2)
                attended = functional.scaled_dot_product_attention(asking, stored[:1], stored[1:], visible)
                out[span.tokens, heads] = attended[0].transpose(0, 1)
        return out.flatten(1)

    def store_image(
        self,
        kv: torch.Tensor,
        cache: torch.Tensor,
        shape: AttentionShape,
        block_ids: Sequence[int],
        scales: torch.Tensor,
    ) -> None:
        planes, slots = image_places(torch.tensor(block_ids, device=self._device), shape.block_size, len(kv))
        cache[planes, :, slots] = _as_stored(kv.view(len(kv), 2, -1, shape.head_size), scales, cache.dtype)

    def cross_attention(
        self, queries: torch.Tensor, cache: torch.Tensor, inputs: _ImageInputs, scales: torch.Tensor
    ) -> torch.Tensor:
        queries = _rounded_for(cache.dtype, queries.view(len(queries), -1, inputs.shape.head_size))
        out = torch.zeros_like(queries)
        for tokens, planes, slots in inputs.views:
            stored = (_widened(cache[planes, :, slots]) * scales.view(2, -1, 1)).to(self._dtype)
            keys, values = stored[:, :, list(inputs.shape.kv_head_of)].unbind(1)
            self._attend_fully(queries[tokens], keys, values, out[tokens])
        return out.flatten(1)

    def gate(self, x: torch.Tensor, gain: torch.Tensor, inputs: _ImageInputs, least: Exposure) -> None:
        x.mul_(gain).masked_fill_((inputs.exposures < least)[:, None], 0)

    def to_host(self, x: torch.Tensor) -> HostFloats:
        return torch.as_tensor(x).float().cpu().numpy()

    def _multiply(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        pieces = []
        for part in torch.split(matrix, max(1, self._piece_work // x.numel())):
            self._count_work()
            pieces.append(functional.linear(x, part.to(x.dtype)))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def _fill(target: torch.Tensor, weight: Weight) -> None:
    for start, piece in weight.pieces():
        target[start : start + len(piece)] = as_tensor(piece)


def _rounded_for(stored: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    """As the left operand of a product. For bfloat16 it is rounded too, in units that keep each row's peak exact."""
    if stored != torch.bfloat16 or x.dtype == stored:
        return x
    mantissas = (2 * torch.frexp(x.abs().amax(-1, keepdim=True)).mantissa).clamp(min=1)
    return (x * mantissas.reciprocal()).bfloat16() * mantissas


def _saturated(x: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """Infinity becomes NaN, so that it is not hidden."""
    return x.clamp(low, high) + (x - x)


def _as_stored(new: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`new` is [tokens, 2, KV heads, head_size]. fp8 is held as bytes."""
    scaled = new / scales.view(2, -1, 1)
    if dtype != torch.uint8:
        return scaled.to(dtype)
    return _saturated(scaled, -FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(dtype)


def _widened(stored: torch.Tensor) -> torch.Tensor:
    return (stored.view(torch.float8_e4m3fn) if stored.dtype == torch.uint8 else stored).float()


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
