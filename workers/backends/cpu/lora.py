"""LoRA slots on CPU, and the shrink kernel, A(x). The expand, B, is fused into linear.py.

A slot holds each A and B as panels packed at the adapter's own LoRA rank, so a small adapter costs no more in a large
slot. B's outputs use the same groups and lanes as the layer's weight, with zeros in the other lanes.
"""

from typing import Any

import numpy as np

from workers.backends.cpu.jit import Array, Floats, Ints, at, kernel
from workers.backends.cpu.linear import GROUP, pack
from workers.backends.cpu.threads import parallel
from workers.backends.cpu.tiles import multiply
from workers.backends.cpu.vectors import LANES
from workers.backends.kernels import LoraShape


class CpuLoraStack:
    def __init__(self, shape: LoraShape, storage: np.dtype[Any]) -> None:
        slots, parts, rank_vectors = shape.num_slots, len(shape.part_sizes), -(-shape.max_rank // LANES)
        self.shape = shape
        self.low_width = parts * rank_vectors * LANES
        self._lanes = GROUP // 2 if shape.gated else GROUP  # per part in a group
        self._starts = [0, 0] if shape.gated else shape.edges[:-1]
        ends = np.add(self._starts, shape.part_sizes)
        self.groups = np.stack([np.floor_divide(self._starts, self._lanes), -(-ends // self._lanes)], 1)
        # Their pages take memory only once they are written.
        self.a = np.zeros((slots, parts, rank_vectors, len(shape.inputs), LANES), storage)
        self.b = np.zeros((slots, parts, np.diff(self.groups).max() * self._lanes * shape.max_rank), storage)
        self.lora_ranks = np.zeros((slots + 1, parts), np.int64)
        self.scales = np.zeros((slots + 1, parts), np.float32)

    def fill(self, lora_slot: int, part: int, a: Array, b: Array, scale: float) -> None:
        lora_rank, num_lanes = len(a), (self.groups[part, 1] - self.groups[part, 0]) * self._lanes
        self.lora_ranks[lora_slot, part], self.scales[lora_slot, part] = lora_rank, scale
        panels = self.b[lora_slot, part, : num_lanes * lora_rank].reshape(num_lanes // LANES, lora_rank, LANES)
        panels[:] = 0
        pack(a.view(self.a.dtype), np.arange(lora_rank), self.a[lora_slot, part])
        pack(b.view(self.b.dtype), self._starts[part] % self._lanes + np.arange(len(b)), panels)


@parallel
def _shrink(
    task: int,
    thread: int,
    tiles: Ints,
    x: Floats,
    first_input: int,
    a: Array,
    lora_ranks: Ints,
    scales: Floats,
    low: Floats,
) -> None:
    tile, part = divmod(task, a.shape[1])
    lora_slot, first, count = tiles[tile]
    lora_rank, depth, left = lora_ranks[lora_slot, part], a.shape[3], part * a.shape[2] * LANES
    if lora_rank:
        source, weights = (at(x, first, first_input), x.shape[1]), (at(a, lora_slot, part), depth * LANES, LANES)
        shape = (count, depth, -(-lora_rank // LANES))
        multiply((at(low, first, left), low.shape[1]), source, weights, shape, False, weights[0])
    for token in range(first, first + count):
        target = at(low, token, left)
        for i in range(a.shape[2] * LANES):
            target[i] = target[i] * scales[lora_slot, part] if i < lora_rank else np.float32(0)


@kernel
def shrink(
    pool: Ints, tiles: Ints, x: Floats, first_input: int, a: Array, lora_ranks: Ints, scales: Floats, low: Floats
) -> None:
    _shrink(pool, len(tiles) * a.shape[1], tiles, x, first_input, a, lora_ranks, scales, low)
