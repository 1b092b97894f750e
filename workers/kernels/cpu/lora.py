"""The two products of LoRA, for tiles of tokens that each have one adapter.

A slot holds each A and B as panels, packed at the adapter's own rank, so a small adapter costs no more in a large
slot. Lanes beyond a rank or a part's width are stale. What they give is overwritten, or never read.
"""

from typing import Any

import numpy as np

from workers.kernels import LoraShape
from workers.kernels.cpu.jit import Array, Floats, Ints, at, kernel
from workers.kernels.cpu.linear import pack
from workers.kernels.cpu.threads import parallel
from workers.kernels.cpu.tiles import multiply
from workers.kernels.cpu.vectors import LANES


class CpuLoraStack:
    def __init__(self, shape: LoraShape, storage: np.dtype[Any]) -> None:
        slots, parts = shape.num_slots, len(shape.part_sizes)
        self.shape = shape
        self.rank_stride = _vectors(shape.max_rank) * LANES
        # Their pages take memory only once they are written.
        self.a = np.zeros((slots, parts, _vectors(shape.max_rank), len(shape.inputs), LANES), storage)
        self.b = np.zeros((slots, parts, _vectors(max(shape.part_sizes)) * shape.max_rank * LANES), storage)
        self.ranks = np.zeros((slots + 1, parts), np.int64)
        self.scales = np.zeros((slots + 1, parts), np.float32)
        self.edges = np.array(shape.edges)

    def fill(self, slot: int, part: int, a: Array, b: Array, scale: float) -> None:
        rank, vectors = len(a), _vectors(len(b))
        self.ranks[slot, part], self.scales[slot, part] = rank, scale
        panels = self.b[slot, part, : vectors * rank * LANES].reshape(vectors, rank, LANES)
        pack(a.view(self.a.dtype), np.arange(rank), self.a[slot, part])
        pack(b.view(self.b.dtype), np.arange(len(b)), panels)


def _vectors(size: int) -> int:
    return -(-size // LANES)


@parallel
def _shrink(
    task: int, thread: int, tiles: Ints, x: Floats, first_input: int, a: Array, ranks: Ints, scales: Floats, low: Floats
) -> None:
    tile, part = divmod(task, a.shape[1])
    slot, first, count = tiles[tile]
    rank, depth, left = ranks[slot, part], a.shape[3], part * a.shape[2] * LANES
    if rank:
        source, weights = (at(x, first, first_input), x.shape[1]), (at(a, slot, part), depth * LANES, LANES)
        multiply((at(low, first, left), low.shape[1]), source, weights, (count, depth, -(-rank // LANES)), False)
    for token in range(first, first + count):
        target = at(low, token, left)
        for i in range(a.shape[2] * LANES):
            target[i] = target[i] * scales[slot, part] if i < rank else np.float32(0)


@kernel
def shrink(
    pool: Ints, tiles: Ints, x: Floats, first_input: int, a: Array, ranks: Ints, scales: Floats, low: Floats
) -> None:
    _shrink(pool, len(tiles) * a.shape[1], tiles, x, first_input, a, ranks, scales, low)


@parallel
def _expand(
    tile: int, thread: int, tiles: Ints, low: Floats, b: Array, ranks: Ints, edges: Ints, bias: Floats, out: Floats
) -> None:
    slot, first, count = tiles[tile]
    for part in range(b.shape[1]):
        rank, vectors = ranks[slot, part], -(-(edges[part + 1] - edges[part]) // LANES)
        source = (at(low, first, part * low.shape[1] // b.shape[1]), low.shape[1])
        weights = (at(b, slot, part), rank * LANES, LANES)
        multiply((at(out, first, edges[part]), out.shape[1]), source, weights, (count, rank, vectors), False)
    for token in range(first, first + count):
        target = at(out, token)
        for i in range(edges[0]):
            target[i] = 0
        for i in range(edges[-1], out.shape[1]):
            target[i] = 0
        for i in range(bias.size):
            target[i] += bias[0, i]


@kernel
def expand(pool: Ints, tiles: Ints, low: Floats, b: Array, ranks: Ints, edges: Ints, bias: Floats, out: Floats) -> None:
    """The rows of `out` have a vector to spare."""
    _expand(pool, len(tiles), tiles, low, b, ranks, edges, bias, out)
