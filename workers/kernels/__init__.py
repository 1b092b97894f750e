"""The fused operations that model code is written against.

A back end chooses its own tensor type and its own layout of weights and cache. Model code only
passes them on. Activations are [tokens, features].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from workers.batch import Batch
from workers.checkpoint import Weight

Tensor = Any
Matrix = Any
LayerCache = Any
AttentionInputs = Any
HostFloats = NDArray[np.float32]


@dataclass(frozen=True)
class AttentionShape:
    kv_head_of: Sequence[int]  # for each query head; never decreasing
    head_size: int
    block_size: int

    @property
    def num_heads(self) -> int:
        return len(self.kv_head_of)

    @property
    def num_kv_heads(self) -> int:
        return self.kv_head_of[-1] + 1


class Kernels(Protocol):
    def load_vector(self, weight: Weight) -> Tensor: ...

    def load_matrix(self, *weights: Weight) -> Matrix:
        """Weights of [outputs, inputs], joined along their outputs."""

    def load_gated_matrix(self, gate: Weight, up: Weight) -> Matrix: ...

    def allocate_cache(
        self, shape: AttentionShape, num_layers: int, num_blocks: int, num_swap_blocks: int = 0
    ) -> list[LayerCache]:
        """Swap space is on the host, and takes memory only as it is used. Its ids start at `num_blocks`."""

    def move_block(self, source: int, target: int) -> None:
        """Copy a block of every layer, in the cache that was allocated last."""

    def embed(self, table: Matrix, indices: Tensor) -> Tensor:
        """Rows of the table, and zeros for indices outside it."""

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Return the RMS norm of x + residual, and that sum. It may reuse the memory of either."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """silu(gate(x)) * up(x)"""

    def attention(self, qkv: Tensor, cache: LayerCache, inputs: AttentionInputs) -> Tensor:
        """Rotate queries and keys, store keys and values, then attend causally to what the cache holds."""


class HostKernels(Kernels, Protocol):
    """Those whose inputs come from NumPy, and whose logits go back to it."""

    def finish_loading(self) -> int | None:
        """Return the device memory left for the cache, or None if the cache lives on the host."""

    def prepare_attention(
        self, shape: AttentionShape, batch: Batch, cos: HostFloats, sin: HostFloats
    ) -> AttentionInputs:
        """Once for each step. cos and sin are [tokens, head_size / 2]."""

    def to_host(self, x: Tensor) -> HostFloats: ...
