"""The Kernels interface over the Triton kernels."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch.nn import functional

from engine_wire.messages.rank_messages import BlockCopy
from engine_wire.model.spec import DType
from workers.backends.cuda.kernels import attention, blocks, gate, int8, lora, norm, rotary
from workers.backends.cuda.kernels.attention import AttentionInputs, ImageInputs
from workers.backends.cuda.kernels.upload import Uploader
from workers.backends.kernels import AttentionShape
from workers.backends.reference.block_store import BlockStore, image_places
from workers.backends.reference.torch_encoder import TorchEncoder
from workers.backends.reference.torch_weights import Int8Matrix, TorchLoraStack
from workers.models.cross_attention_mask import Exposure

_Matrix = torch.Tensor | Int8Matrix
_Optional = torch.Tensor | None


class TritonKernels(TorchEncoder):
    def __init__(self, dtype: DType, device: torch.device, num_threads: int) -> None:
        super().__init__(getattr(torch, dtype), device, Uploader(device, num_threads).fill)
        self._store: BlockStore

    def allocate_cache(
        self, shape: AttentionShape, num_planes: int, num_blocks: int, num_swap_blocks: int = 0
    ) -> torch.Tensor:
        self._store = BlockStore(shape, num_planes, num_blocks, self._dtype, self._device)
        return self._store.slots

    def copy_blocks(self, block_copies: Iterable[BlockCopy]) -> None:
        for is_within_cache, run in itertools.groupby(block_copies, self._store.is_within_cache):
            if is_within_cache:
                blocks.copy_blocks(self._store.halves, list(run))
            else:
                for block_copy in run:
                    self._store.block_copy(block_copy)

    def embed(self, table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        inside = indices.clamp(0, len(table) - 1)
        return table.index_select(0, inside).masked_fill_((inside != indices)[:, None], 0)

    def add_norm(
        self, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return norm.add_norm(x, residual, weight, eps)

    def norm_heads(self, x: torch.Tensor, weights: torch.Tensor, eps: float) -> None:
        norm.norm_heads(x, weights, eps)

    def row_scales(self, x: torch.Tensor) -> torch.Tensor:
        return int8.row_scales(x)

    def linear(
        self, x: torch.Tensor, matrix: _Matrix, addend: _Optional = None, scales: _Optional = None
    ) -> torch.Tensor:
        if isinstance(matrix, Int8Matrix):
            return int8.linear(x, matrix, addend, scales)
        return functional.linear(x, matrix) if addend is None else torch.addmm(addend, x, matrix.T)

    def exact_linear(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, matrix)

    def gated_linear(
        self, x: torch.Tensor, matrix: _Matrix, addend: _Optional = None, scales: _Optional = None
    ) -> torch.Tensor:
        return gate.silu_gate(self.linear(x, matrix, addend, scales))

    def join(self, products: Sequence[torch.Tensor], addend: _Optional, *, gated: bool) -> torch.Tensor:
        joined = torch.cat(list(products), 1)
        if addend is not None:
            joined += addend
        return gate.silu_gate(joined) if gated else joined

    def shrink(self, x: torch.Tensor, stack: TorchLoraStack, tiles: torch.Tensor) -> torch.Tensor:
        return lora.shrink(x, stack, tiles)

    def expand(self, low: torch.Tensor, stack: TorchLoraStack, tiles: torch.Tensor, bias: _Optional) -> torch.Tensor:
        return lora.expand(low, stack, tiles, bias)

    def attention(
        self,
        qkv: torch.Tensor,
        cache: torch.Tensor,
        inputs: AttentionInputs,
        scales: torch.Tensor,
        window: int = 0,
    ) -> torch.Tensor:
        division = inputs.division
        rotary.rotate_and_store(division.tiling.shape, qkv, cache, scales, inputs.slots, inputs.cos, inputs.sin)
        return attention.attend(qkv, cache, division, scales, window)

    def store_image(
        self,
        kv: torch.Tensor,
        cache: torch.Tensor,
        shape: AttentionShape,
        block_ids: Sequence[int],
        scales: torch.Tensor,
    ) -> None:
        """As tokens that are rotated by nothing, in slots that are counted on through the planes."""
        planes, slots = image_places(self._send(torch.tensor(block_ids)), shape.block_size, len(kv))
        cos = kv.new_ones((len(kv), shape.head_size // 2), dtype=torch.float32)
        rotary.rotate_and_store(shape, kv, cache[0], scales, slots + planes * 2 * cache.shape[2], cos, cos * 0)

    def cross_attention(
        self, queries: torch.Tensor, cache: torch.Tensor, inputs: ImageInputs, scales: torch.Tensor
    ) -> torch.Tensor:
        return attention.attend(queries, cache[0], inputs.division, scales, images=inputs)

    def gate(self, x: torch.Tensor, gain: torch.Tensor, inputs: ImageInputs, least: Exposure) -> None:
        gate.gate_by_exposure(x, gain, inputs.exposures, int(least))
