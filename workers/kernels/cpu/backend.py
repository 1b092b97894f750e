"""The Kernels interface over the compiled CPU kernels."""

from typing import Any, NamedTuple

import numpy as np

from engine_wire.model_spec import DType
from workers.batch import Batch
from workers.checkpoint import NUMPY_DTYPES, Weight
from workers.kernels import AttentionShape
from workers.kernels.cpu import attention, linear, norm
from workers.kernels.cpu.arena import Arena
from workers.kernels.cpu.jit import Array, Floats, Ints
from workers.kernels.cpu.threads import THREADS
from workers.kernels.cpu.vectors import LANES

_FLOAT32 = np.dtype(np.float32)
# Numba has no 16-bit floats, so each format borrows an integer type.
STORAGE: dict[DType, np.dtype[Any]] = {
    "bfloat16": np.dtype(np.uint16),
    "float16": np.dtype(np.int16),
    "float32": _FLOAT32,
}


class Packed(NamedTuple):
    panels: Array
    num_outputs: int


class CpuKernels:
    def __init__(self, dtype: DType, pool: Ints, weights: Arena, cache_fd: int) -> None:
        self._dtype = NUMPY_DTYPES[dtype]
        self._storage = STORAGE[dtype]
        self._pool = pool
        self._weights = weights
        self._cache_fd = cache_fd
        self._cache: Array
        self._scratch = np.empty((pool[THREADS], linear.BLOCK_ROWS, linear.GROUP), _FLOAT32)

    def load_vector(self, weight: Weight) -> Floats:
        vector = self._weights.allocate(weight.shape, _FLOAT32)
        if not self._weights.is_filled:
            vector[:] = weight.read()
        return vector

    def load_matrix(self, *weights: Weight) -> Packed:
        num_outputs = sum(weight.shape[0] for weight in weights)
        panels = self._weights.allocate(
            linear.packed_shape(num_outputs, weights[0].shape[1], gated=False), self._storage
        )
        if not self._weights.is_filled:
            parts = [weight.read().view(self._storage) for weight in weights]
            linear.pack([np.concatenate(parts) if len(parts) > 1 else parts[0]], panels)
        return Packed(panels, num_outputs)

    def load_gated_matrix(self, gate: Weight, up: Weight) -> Packed:
        panels = self._weights.allocate(linear.packed_shape(*gate.shape, gated=True), self._storage)
        if not self._weights.is_filled:
            linear.pack([gate.read().view(self._storage), up.read().view(self._storage)], panels)
        return Packed(panels, gate.shape[0])

    def finish_loading(self) -> None:
        self._weights.mark_filled()

    def allocate_cache(
        self, shape: AttentionShape, num_layers: int, num_blocks: int, num_swap_blocks: int = 0
    ) -> list[Array]:
        size = (num_layers, 2, shape.num_kv_heads, num_blocks + num_swap_blocks, shape.block_size * shape.head_size)
        arena = Arena(self._cache_fd, int(np.prod(size)) * self._storage.itemsize)
        self._cache = arena.allocate(size, self._storage)
        return list(self._cache)

    def move_block(self, source: int, target: int) -> None:
        self._cache[..., target, :] = self._cache[..., source, :]

    def prepare_attention(
        self, shape: AttentionShape, batch: Batch, cos: Floats, sin: Floats
    ) -> tuple[int, attention.Inputs]:
        return shape.num_heads * shape.head_size, attention.prepare(shape, batch, cos, sin, len(self._scratch))

    def embed(self, table: Packed, indices: Ints) -> Floats:
        inside = np.minimum(np.maximum(indices, 0), table.num_outputs - 1)
        rows: Floats = table.panels[inside // LANES, :, inside % LANES].view(self._dtype).astype(_FLOAT32, order="C")
        rows[inside != indices] = 0
        return rows

    def add_norm(self, x: Floats, residual: Floats | None, weight: Floats, eps: float) -> tuple[Floats, Floats]:
        if residual is None:
            residual = np.zeros(x.shape, _FLOAT32)
        norm.add_norm(self._pool, x, residual, weight, eps)
        return x, residual

    def linear(self, x: Floats, matrix: Packed) -> Floats:
        out = np.empty((len(x), matrix.num_outputs), _FLOAT32)
        linear.linear(self._pool, x, matrix.panels, out, self._scratch, False)
        return out

    def gated_linear(self, x: Floats, matrix: Packed) -> Floats:
        out = np.empty((len(x), matrix.num_outputs), _FLOAT32)
        linear.linear(self._pool, x, matrix.panels, out, self._scratch, True)
        return out

    def attention(self, qkv: Floats, cache: Array, inputs: tuple[int, attention.Inputs]) -> Floats:
        width, arrays = inputs
        out = np.empty((len(qkv), width), _FLOAT32)
        attention.attention(self._pool, qkv, cache, out, *arrays)
        return out

    def to_host(self, x: Floats) -> Floats:
        return x
