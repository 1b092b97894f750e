"""The Kernels interface over the Triton kernels."""

import torch
from torch.nn import functional

from engine_wire.model_spec import DType
from workers.checkpoint import Weight
from workers.kernels import AttentionShape
from workers.kernels.block_store import BlockStore
from workers.kernels.cuda import attention, gate, norm, rotary
from workers.kernels.cuda.upload import Uploader

KeysAndValues = tuple[torch.Tensor, torch.Tensor]  # each [slots, KV heads, head_size]


class TritonKernels:
    def __init__(self, dtype: DType, device: torch.device, num_threads: int) -> None:
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._device = device
        self._uploader = Uploader(device, num_threads)
        self._store: BlockStore

    def load_vector(self, weight: Weight) -> torch.Tensor:
        return self.load_matrix(weight)

    def load_matrix(self, *weights: Weight) -> torch.Tensor:
        lengths = [weight.shape[0] for weight in weights]
        joined = torch.empty((sum(lengths), *weights[0].shape[1:]), dtype=self._dtype, device=self._device)
        for target, weight in zip(joined.split_with_sizes(lengths), weights, strict=True):
            self._uploader.fill(target, weight)
        return joined

    def load_gated_matrix(self, gate: Weight, up: Weight) -> torch.Tensor:
        return self.load_matrix(gate, up)

    def allocate_cache(
        self, shape: AttentionShape, num_layers: int, num_blocks: int, num_swap_blocks: int = 0
    ) -> list[KeysAndValues]:
        self._store = BlockStore(shape, num_layers, num_blocks, self._dtype, self._device)
        return [(keys, values) for keys, values in self._store.slots]

    def move_block(self, source: int, target: int) -> None:
        self._store.move(source, target)

    def embed(self, table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        inside = indices.clamp(0, len(table) - 1)
        return table.index_select(0, inside).masked_fill_((inside != indices)[:, None], 0)

    def add_norm(
        self, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return norm.add_norm(x, residual, weight, eps)

    def linear(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, matrix)

    def gated_linear(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        return gate.silu_gate(functional.linear(x, matrix))

    def attention(self, qkv: torch.Tensor, cache: KeysAndValues, inputs: attention.AttentionInputs) -> torch.Tensor:
        rotary.rotate_and_store(inputs.tiling.shape, qkv, cache, inputs.slots, inputs.cos, inputs.sin)
        return attention.attend(qkv, cache, inputs)
