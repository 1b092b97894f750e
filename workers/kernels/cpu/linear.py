"""Linear layers over packed weights.

A weight [outputs, inputs] is stored as panels [outputs / 16, inputs, 16], so that a product reads
it in order. Outputs are padded with zeros to whole groups of four panels, the widest tile. A gated
weight has two panels of the gate, then the same two of the up projection, in each group.
"""

import numpy as np

from workers.kernels.cpu import int8
from workers.kernels.cpu.jit import Array, Floats, Ints, Pointer, at, kernel, routine
from workers.kernels.cpu.threads import THREADS, expect_reads, parallel
from workers.kernels.cpu.tiles import TILE_ROWS, multiply
from workers.kernels.cpu.vectors import LANES, exp, load, store

_GROUP_PANELS = 4
GROUP = _GROUP_PANELS * LANES
_HALF = GROUP // 2
BLOCK_ROWS = 16 * TILE_ROWS  # their inputs stay in the second-level cache while the weights stream by
_TASKS_PER_THREAD = 2
_MAX_TASK_GROUPS = 64

# What adapters add: the tiles of tokens, their A(x), and from lora.py the Bs, their ranks and their runs of groups.
Update = tuple[Ints, Floats, Array, Ints, Ints]


def packed_shape(outputs: int, inputs: int, *, gated: bool) -> tuple[int, int, int]:
    groups = -(-outputs // (_HALF if gated else GROUP))
    return groups * _GROUP_PANELS, inputs, LANES


def places_of(sizes: list[int], *, gated: bool) -> list[Ints]:
    """For each output of each part, its lane, counted through all panels."""
    if not gated:
        return np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1]))
    gate = np.arange(sizes[0]) // _HALF * _HALF + np.arange(sizes[0])
    return [gate, gate + _HALF]


def pack(rows: Array, places: Ints, panels: Array) -> None:
    panels[places // LANES, :, places % LANES] = rows


@routine
def _split(pool: Ints, rows: int, panels: int) -> tuple[int, int]:
    """The number of tasks, and how many of them share one block of rows."""
    groups = panels // _GROUP_PANELS
    spans = min(groups, max(pool[THREADS] * _TASKS_PER_THREAD, groups // _MAX_TASK_GROUPS))
    return spans * -(-rows // BLOCK_ROWS), spans


@routine
def _add(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        target[i] += source[i]


@routine
def _add_update(sums: Floats, top: int, rows: int, group: int, gated: bool, update: Update) -> None:
    tiles, low, b, ranks, groups = update
    lanes = _HALF if gated else GROUP
    for tile in range(len(tiles)):
        slot, first, stop = tiles[tile, 0], max(top, tiles[tile, 1]), min(top + rows, tiles[tile, 1] + tiles[tile, 2])
        for part in range(len(groups) if first < stop else 0):
            rank, place = ranks[slot, part], group - groups[part, 0]
            if rank > 0 and place >= 0 and group < groups[part, 1]:
                target = (at(sums, first - top, part * _HALF if gated else 0), GROUP)
                source = (at(low, first, part * low.shape[1] // len(groups)), low.shape[1])
                weights = (at(b, slot, part, place * lanes * rank), rank * LANES, LANES)
                multiply(target, source, weights, (stop - first, rank, lanes // LANES), True)


@parallel
def _project(
    task: int,
    thread: int,
    spans: int,
    x: Array,
    w: Array,
    addend: Floats,
    update: Update | None,
    out: Floats,
    scratch: Floats,
    gated: bool,
    int8_parts: tuple[Floats, Floats] | None,
) -> None:
    block, span = divmod(task, spans)
    groups, depth = len(w) // _GROUP_PANELS, w.shape[1]
    top = block * BLOCK_ROWS
    rows = min(BLOCK_ROWS, len(x) - top)
    width = _HALF if gated else GROUP
    sums = scratch[thread]
    for group in range(groups * span // spans, groups * (span + 1) // spans):
        weights = (at(w, group * _GROUP_PANELS), depth * LANES, LANES)
        multiply((at(sums), GROUP), (at(x, top), x.shape[1]), weights, (rows, depth, _GROUP_PANELS), False)
        left = group * width
        count = min(width, out.shape[1] - left)
        if int8_parts is not None:
            notes, w_scales = int8_parts
            for row in range(rows):
                for lane in range(0, GROUP, LANES):
                    scales = load(at(w_scales, group * GROUP + lane)) * notes[top + row, int8.SCALE]
                    exact = int8.true_sums(load(at(sums, row, lane)), notes[top + row, int8.CODE_SUM])
                    store(at(sums, row, lane), exact * scales)
        if update is not None:
            _add_update(sums, top, rows, group, gated, update)
        for row in range(rows):
            if len(addend):
                own = top + row if len(addend) > 1 else 0
                _add(at(sums, row), at(addend, own, left), count)
                if gated:
                    _add(at(sums, row, _HALF), at(addend, own, out.shape[1] + left), count)
            if gated:
                for lane in range(0, _HALF, LANES):
                    gate, up = load(at(sums, row, lane)), load(at(sums, row, _HALF + lane))
                    store(at(sums, row, lane), gate * up / (exp(gate * -1.0) + 1.0))
            source, target = at(sums, row), at(out, top + row, left)
            for column in range(count):
                target[column] = source[column]


@kernel
def linear(
    pool: Ints, x: Floats, w: Array, addend: Floats, update: Update | None, out: Floats, scratch: Floats, gated: bool
) -> None:
    """out = x @ w.T + update + any addend, or the gate of that. scratch: [threads, BLOCK_ROWS, GROUP]."""
    num_tasks, spans = _split(pool, len(x), len(w))
    expect_reads(pool, at(w, len(w)))
    _project(pool, num_tasks, spans, x, w, addend, update, out, scratch, gated, None)


@kernel
def int8_linear(
    pool: Ints,
    x: Floats,
    w: Array,
    addend: Floats,
    update: Update | None,
    out: Floats,
    scratch: Floats,
    gated: bool,
    w_scales: Floats,
    x_scales: Floats,
    codes: Array,
    notes: Floats,
) -> None:
    """The last two are room for x once it is quantized."""
    int8.quantize(pool, x, x_scales, codes, notes)
    num_tasks, spans = _split(pool, len(x), len(w))
    expect_reads(pool, at(w, len(w)))
    _project(pool, num_tasks, spans, codes, w, addend, update, out, scratch, gated, (notes, w_scales))
