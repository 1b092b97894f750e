"""Plain PyTorch: the definition of each operation, and the path where Numba or Triton cannot run."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from engine_wire.model_spec import DType
from workers.batch import Batch
from workers.checkpoint import Weight
from workers.kernels import AttentionShape, HostFloats
from workers.kernels.block_store import BlockStore

_GPU_WORKING_BYTES = 2**30
# Operations run in pieces of about this many multiply-adds, so that a long one is seen to make progress.
_PIECE_WORK = {"cpu": 2**31, "cuda": 2**41}
_SPAN_TOKENS = 256


@dataclass(frozen=True)
class _Span:
    tokens: slice  # of one row, by their place in the batch
    slots: torch.Tensor  # the cache slot of each position of its sequence so far
    visible: torch.Tensor  # [tokens, positions]


@dataclass(frozen=True)
class _AttentionInputs:
    shape: AttentionShape
    spans: list[_Span]
    new_slots: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor


class ReferenceKernels:
    def __init__(
        self, dtype: DType, device: str, count_work: Callable[[], None], gpu_memory_utilization: float = 1.0
    ) -> None:
        self._device = torch.device(device)
        self._cache_dtype: torch.dtype = getattr(torch, dtype)
        # Half-precision products are many times slower than float32 on most CPUs.
        self._dtype = torch.float32 if self._device.type == "cpu" else self._cache_dtype
        self._count_work = count_work
        self._store: BlockStore
        self._piece_work = _PIECE_WORK[self._device.type]
        self._gpu_memory_utilization = gpu_memory_utilization

    def load_vector(self, weight: Weight) -> torch.Tensor:
        return self._upload(weight.read().astype(np.float32))

    def load_matrix(self, *weights: Weight) -> torch.Tensor:
        return torch.cat([self.load_vector(weight) for weight in weights])

    def load_gated_matrix(self, gate: Weight, up: Weight) -> torch.Tensor:
        return self.load_matrix(gate, up)

    def finish_loading(self) -> int | None:
        if self._device.type == "cpu":
            return None
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self._device)
        return free - int(total * (1 - self._gpu_memory_utilization)) - _GPU_WORKING_BYTES

    def allocate_cache(
        self, shape: AttentionShape, num_layers: int, num_blocks: int, num_swap_blocks: int = 0
    ) -> list[torch.Tensor]:
        self._store = BlockStore(shape, num_layers, num_blocks, self._cache_dtype, self._device)
        return list(self._store.slots)

    def move_block(self, source: int, target: int) -> None:
        self._store.move(source, target)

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
                spans.append(_Span(tokens, slots[:end], positions[:end] <= positions[start:end, None]))
            new_slots.append(slots[row.start :])
            first += len(row.token_ids)
        return _AttentionInputs(
            shape, spans, torch.cat(new_slots), self._upload(cos)[:, None], self._upload(sin)[:, None]
        )

    def embed(self, table: torch.Tensor, indices: NDArray[np.int64]) -> torch.Tensor:
        wanted = torch.from_numpy(indices).to(self._device)
        inside = wanted.clamp(0, len(table) - 1)
        return table[inside].masked_fill((inside != wanted)[:, None], 0)

    def add_norm(
        self, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        total = x if residual is None else x + residual
        return functional.rms_norm(total.float(), weight.shape, eps=eps).to(self._dtype) * weight, total

    def linear(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        pieces = []
        for start in range(0, len(matrix), width := max(1, self._piece_work // x.numel())):
            self._count_work()
            pieces.append(functional.linear(x, matrix[start : start + width]))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)

    def gated_linear(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        gate, up = matrix.chunk(2)
        return functional.silu(self.linear(x, gate)) * self.linear(x, up)

    def attention(self, qkv: torch.Tensor, cache: torch.Tensor, inputs: _AttentionInputs) -> torch.Tensor:
        shape = inputs.shape
        counts = [shape.num_heads, shape.num_kv_heads, shape.num_kv_heads]
        queries, keys, values = qkv.view(len(qkv), -1, shape.head_size).split_with_sizes(counts, dim=1)
        queries = _rotate(queries, inputs.cos, inputs.sin)
        cache[:, inputs.new_slots] = torch.stack([_rotate(keys, inputs.cos, inputs.sin), values]).to(cache.dtype)

        out = torch.empty_like(queries)
        for span in inputs.spans:
            num_heads = max(1, self._piece_work // (2 * span.visible.numel() * shape.head_size))
            for heads in (slice(head, head + num_heads) for head in range(0, shape.num_heads, num_heads)):
                self._count_work()
                kv_heads = torch.tensor(shape.kv_head_of[heads], device=self._device)
                stored = cache[:, span.slots, kv_heads[:, None]].to(self._dtype)  # [2, heads, positions, head_size]
                asking = queries[None, span.tokens, heads].transpose(1, 2)
                attended = functional.scaled_dot_product_attention(asking, stored[:1], stored[1:], span.visible)
                out[span.tokens, heads] = attended[0].transpose(0, 1)
        return out.flatten(1)

    def to_host(self, x: torch.Tensor) -> HostFloats:
        return torch.as_tensor(x).float().cpu().numpy()

    def _upload(self, values: HostFloats) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, self._dtype)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
