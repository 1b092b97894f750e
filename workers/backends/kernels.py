"""The fused operations that model code is written against.

A back end chooses its own tensor type and its own layout of weights and cache. Model code only
passes them on. Activations are [tokens, features].
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from engine_wire.messages.rank_messages import BlockCopy
from engine_wire.model.sharding import Shard
from workers.models.cross_attention_mask import CrossAttentionMask, Exposure
from workers.runner.batch import Batch
from workers.weights.checkpoint import Weight

Tensor = Any
Matrix = Any
LayerCache = Any
AttentionInputs = Any
ImageInputs = Any
HostFloats = NDArray[np.float32]

FP8_MAX = 448.0
LORA_TILE_TOKENS = 16


@dataclass(frozen=True)
class AttentionShape:
    kv_head_of: Sequence[int]  # for each query head; never decreasing
    head_size: int
    block_size: int
    is_fp8: bool = False  # the cache; otherwise it has the model's dtype

    @classmethod
    def of(cls, shard: Shard, block_size: int) -> "AttentionShape":
        return cls(shard.kv_head_of, shard.spec.head_size, block_size, shard.spec.has_fp8_cache)

    @property
    def num_heads(self) -> int:
        return len(self.kv_head_of)

    @property
    def num_kv_heads(self) -> int:
        return self.kv_head_of[-1] + 1

    @functools.cached_property
    def first_heads(self) -> list[int]:
        """The query heads from first_heads[k] up to first_heads[k + 1] read KV head k."""
        return [bisect.bisect_left(self.kv_head_of, head) for head in range(self.num_kv_heads + 1)]

    @functools.cached_property
    def group(self) -> int:
        """The most query heads that read one KV head."""
        return max(map(self.kv_head_of.count, range(self.num_kv_heads)))


@dataclass(frozen=True)
class LoraShape:
    """The adapters of one linear layer, whose parts each have an A and a B."""

    num_slots: int
    max_rank: int
    inputs: range  # the features that each A reads
    first_output: int  # from here on the Bs write, side by side
    part_sizes: tuple[int, ...]
    width: int  # of the whole result
    gated: bool = False  # its parts are a gate and an up projection

    @property
    def edges(self) -> list[int]:
        return list(itertools.accumulate(self.part_sizes, initial=self.first_output))


class LoraStack(Protocol):
    def fill(self, slot: int, part: int, a: NDArray[Any], b: NDArray[Any], scale: float) -> None:
        """a is [rank, inputs] and b is [outputs, rank]. The rank may be 0."""


class Kernels(Protocol):
    def load_vector(self, weight: Weight) -> Tensor: ...

    def load_scales(self, weight: Weight) -> Tensor:
        """A vector that stays float32."""

    def load_matrix(self, *weights: Weight) -> Matrix:
        """Weights of [outputs, inputs], joined along their outputs. All are float, or all int8."""

    def load_gated_matrix(self, gate: Weight, up: Weight) -> Matrix: ...

    def allocate_lora(self, shape: LoraShape) -> LoraStack: ...

    def allocate_cache(
        self, shape: AttentionShape, num_planes: int, num_blocks: int, num_swap_blocks: int = 0
    ) -> Tensor:
        """[planes, ...]. One plane is the cache of `attention`, and a slice of them that of `cross_attention`.

        Swap space is on the host, and takes memory only as it is used. Its ids start at `num_blocks`.
        """

    def copy_blocks(self, block_copies: Iterable[BlockCopy]) -> None:
        """In order, each a block of every plane, in the cache that was allocated last."""

    def embed(self, table: Matrix, indices: Tensor) -> Tensor:
        """Rows of the table, and zeros for indices outside it."""

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Return the RMS norm of x + residual, and that sum. It may reuse the memory of either."""

    def norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        """In place, the RMS norm of each of the first heads of x. weights is [heads, head_size]."""

    def row_scales(self, x: Tensor) -> Tensor:
        """[tokens, 1] in float32: the scales with which the rows just fit in int8."""

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None, scales: Tensor | None = None) -> Tensor:
        """x @ matrix.T + addend. For an int8 matrix x is quantized, with `scales` or else with its `row_scales`.
        For a bfloat16 matrix a float32 x is rounded to bfloat16, in units that make the peak of each row exact.

        addend and scales have a row for each token, or one for all. A row that is not finite gives NaN.
        """

    def exact_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """With a float matrix, and without rounding x. It is for logits, whose errors no later layer averages out."""

    def gated_linear(
        self, x: Tensor, matrix: Matrix, addend: Tensor | None = None, scales: Tensor | None = None
    ) -> Tensor:
        """silu(gate) * up, where the two are the halves of what `linear` would give."""

    def join(self, products: Sequence[Tensor], addend: Tensor | None, *, gated: bool) -> Tensor:
        """From the products of its parts, what one of the two above gives for a whole matrix."""

    def shrink(self, x: Tensor, stack: Any, tiles: Tensor) -> Tensor:
        """scale * A(x) of each part, in float32. Each row of `tiles` is a slot, a first token and a count."""

    def expand(self, low: Tensor, stack: Any, tiles: Tensor, bias: Tensor | None) -> Tensor:
        """B(low) + bias, in a form that serves only as an addend."""

    def attention(
        self, qkv: Tensor, cache: LayerCache, inputs: AttentionInputs, scales: Tensor, window: int = 0
    ) -> Tensor:
        """Rotate queries and keys, store keys and values, then attend causally to what the cache holds.

        The cache holds keys and values divided by `scales`: one for each head of the keys, then of the values.
        With a `window`, a token sees only that many positions, its own included. Queries are rounded as in `linear`.
        """

    def store_image(
        self, kv: Tensor, cache: LayerCache, shape: AttentionShape, block_ids: Sequence[int], scales: Tensor
    ) -> None:
        """Fill these blocks with keys and values, in one plane after another."""

    def cross_attention(self, queries: Tensor, cache: LayerCache, inputs: ImageInputs, scales: Tensor) -> Tensor:
        """Attend to stored images, with no rotation. The result is undefined for a token that sees none."""

    def gate(self, x: Tensor, gain: Tensor, inputs: ImageInputs, least: Exposure) -> None:
        """In place, x * gain for the tokens with at least this exposure, and zero for the others."""

    # The rest is for image encoders.

    def from_host(self, values: HostFloats) -> Tensor: ...

    def keep(self, x: Tensor) -> Tensor:
        """The same values, in memory that no later step reuses."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    def gelu(self, x: Tensor, with_tanh: bool) -> Tensor:
        """It may reuse the memory of x."""

    def encoder_attention(self, qkv: Tensor, head_size: int, num_real: int) -> Tensor:
        """The first `num_real` vectors attend to all, and the others only to those."""


class HostKernels(Kernels, Protocol):
    """Those whose inputs come from NumPy, and whose logits go back to it."""

    def finish_loading(self) -> int | None:
        """Return the device memory left for the cache, or None if the cache lives on the host."""

    def prepare_attention(
        self, shape: AttentionShape, batch: Batch, cos: HostFloats, sin: HostFloats
    ) -> AttentionInputs:
        """Once for each step. cos and sin are [tokens, head_size / 2]."""

    def prepare_images(self, shape: AttentionShape, mask: CrossAttentionMask) -> ImageInputs: ...

    def prepare_tiles(self, tiles: Sequence[tuple[int, int, int]]) -> Tensor: ...

    def to_host(self, x: Tensor) -> HostFloats: ...
