"""Weights and adapters as torch tensors, for the reference and the Triton kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workers.backends.kernels import LoraShape
from workers.weights.checkpoint import Weight


class Int8Matrix(NamedTuple):
    values: torch.Tensor  # [outputs, inputs]
    scales: torch.Tensor  # [outputs], float32


class TorchLoraStack:
    """What lies beyond an adapter's rank is stale, and never read."""

    def __init__(self, shape: LoraShape, dtype: torch.dtype, device: torch.device) -> None:
        slots, parts = shape.num_slots, len(shape.part_sizes)
        self.shape = shape
        self.a = torch.empty((slots, parts, shape.max_rank, len(shape.inputs)), dtype=dtype, device=device)
        self.b = torch.empty((slots, sum(shape.part_sizes), shape.max_rank), dtype=dtype, device=device)
        self.lora_ranks = torch.zeros((slots + 1, parts), dtype=torch.int32, device=device)
        self.scales = torch.zeros((slots + 1, parts), dtype=torch.float32, device=device)
        self.edges = torch.tensor(shape.edges, dtype=torch.int32, device=device)

    def fill(self, slot: int, part: int, a: NDArray[Any], b: NDArray[Any], scale: float) -> None:
        lora_rank, first = len(a), sum(self.shape.part_sizes[:part])
        self.lora_ranks[slot, part], self.scales[slot, part] = lora_rank, scale
        if lora_rank:
            self.a[slot, part, :lora_rank].copy_(as_tensor(a))
            self.b[slot, first : first + len(b), :lora_rank].copy_(as_tensor(b))


class TorchLoader:
    """The half of the Kernels interface that loads."""

    def __init__(self, dtype: torch.dtype, device: torch.device, fill: Callable[[torch.Tensor, Weight], None]) -> None:
        self._dtype = dtype
        self._device = device
        self._fill = fill

    def load_vector(self, weight: Weight) -> torch.Tensor:
        return self._load([weight], self._dtype)

    def load_scales(self, weight: Weight) -> torch.Tensor:
        return self._load([weight], torch.float32)

    def load_matrix(self, *weights: Weight) -> torch.Tensor | Int8Matrix:
        if scales := [weight.scales for weight in weights if weight.scales]:
            return Int8Matrix(self._load(weights, torch.int8), self._load(scales, torch.float32))
        return self._load(weights, self._dtype)

    def load_gated_matrix(self, gate: Weight, up: Weight) -> torch.Tensor | Int8Matrix:
        return self.load_matrix(gate, up)

    def allocate_lora(self, shape: LoraShape) -> TorchLoraStack:
        return TorchLoraStack(shape, self._dtype, self._device)

    def _load(self, weights: Sequence[Weight], dtype: torch.dtype) -> torch.Tensor:
        lengths = [weight.shape[0] for weight in weights]
        joined = torch.empty((sum(lengths), *weights[0].shape[1:]), dtype=dtype, device=self._device)
        for target, weight in zip(joined.split_with_sizes(lengths), weights, strict=True):
            self._fill(target, weight)
        return joined


def as_tensor(values: NDArray[Any]) -> torch.Tensor:
    """A copy. torch does not take NumPy's bfloat16."""
    bits = torch.from_numpy(np.array(values, order="C").view(f"i{values.itemsize}"))
    return bits.view(getattr(torch, values.dtype.name))
