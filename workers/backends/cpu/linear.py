"""Linear layers over packed weights.

A weight [outputs, inputs] is stored as [groups of 64 outputs, steps of depth, 64], so that a product reads it as one
stream. Outputs are padded with zeros. A gated weight has 32 outputs of the gate, then the same 32 of the up projection,
in each group.
"""

from typing import Any

import numpy as np

from workers.backends.cpu import bfloat16, int8
from workers.backends.cpu.jit import Array, Floats, Ints, Pointer, address_of, at, kernel, routine, shift
from workers.backends.cpu.threads import ROWS_IN_A_TASK, expect_reads, parallel, rows_of
from workers.backends.cpu.tiles import ROWS_IN_ONE_PASS, TILE_ROWS, TILE_VECTORS, multiply
from workers.backends.cpu.vectors import LANES, exp, load, store, store_first

GROUP = TILE_VECTORS * LANES
_HALF = GROUP // 2
BLOCK_ROWS = 16 * TILE_ROWS  # their inputs stay in the second-level cache while the weights stream by
_LEAD_STEPS = 16  # for each tile of rows

# What adapters add: the tiles of tokens, their A(x), and from lora.py the Bs, their ranks and their runs of groups.
Update = tuple[Ints, Floats, Array, Ints, Ints]


def packed_shape(outputs: int, steps: int, *, gated: bool) -> tuple[int, int, int]:
    return -(-outputs // (_HALF if gated else GROUP)), steps, GROUP


def places_of(sizes: list[int], *, gated: bool) -> list[Ints]:
    """For each output of each part, its lane, counted through all groups."""
    if not gated:
        return np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1]))
    gate = np.arange(sizes[0]) // _HALF * _HALF + np.arange(sizes[0])
    return [gate, gate + _HALF]


def in_steps(rows: Array, packed: np.dtype[Any]) -> Array:
    """With as many neighbours in each element as it holds, and zeros to fill the last."""
    if missing := -rows.shape[1] % (packed.itemsize // rows.itemsize):
        rows = np.concatenate([rows, np.zeros((len(rows), missing), rows.dtype)], 1)
    return np.ascontiguousarray(rows).view(packed)


def pack(rows: Array, places: Ints, groups: Array) -> None:
    groups[places // groups.shape[2], :, places % groups.shape[2]] = rows


@routine
def _sum_group(sums: Floats, x: Array, top: int, rows: int, w: Array, group: int) -> None:
    """One tile reads the weights as they come, and fetches a little ahead. Several share pieces of depth, each of which
    fetches the next: few rows soon need that, and many have time for a whole group."""
    depth, lead = w.shape[1], _LEAD_STEPS * -(-rows // TILE_ROWS)
    piece = max(1, depth) if rows <= ROWS_IN_ONE_PASS else lead
    codes_in_a_step = x.shape[1] // max(1, depth)
    for start in range(0, max(1, depth), piece):
        steps, weights = min(piece, depth - start), at(w, group, start)
        source, ahead = (at(x, top, start * codes_in_a_step), x.shape[1]), shift(weights, min(lead, depth) * GROUP)
        multiply((at(sums), GROUP), source, (weights, LANES, GROUP), (rows, steps, TILE_VECTORS), start > 0, ahead)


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
                multiply(target, source, weights, (stop - first, rank, lanes // LANES), True, weights[0])


@parallel
def _project(
    task: int,
    thread: int,
    x: Array,
    w: Array,
    addend: Floats,
    update: Update | None,
    out: Floats,
    scratch: Floats,
    gated: bool,
    mantissas: Floats | None,
    int8_parts: tuple[Floats, Floats] | None,
) -> None:
    block, group = divmod(task, len(w))
    top, width = block * BLOCK_ROWS, _HALF if gated else GROUP
    rows, left, sums = min(BLOCK_ROWS, len(x) - top), group * width, scratch[thread]
    count = min(width, out.shape[1] - left)
    _sum_group(sums, x, top, rows, w, group)
    if mantissas is not None:
        for row in range(rows):
            for lane in range(0, GROUP, LANES):
                store(at(sums, row, lane), load(at(sums, row, lane)) * mantissas[top + row])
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
        for lane in range(0, count, LANES):
            result = load(at(sums, row, lane))
            if gated:
                result = result * load(at(sums, row, _HALF + lane)) / (exp(result * -1.0) + 1.0)
            store_first(at(out, top + row, left + lane), result, count - lane)


@routine
def _begin(pool: Ints, x: Floats, w: Array, next_bytes: int) -> int:
    """Return the number of tasks. The weights that follow w in memory are used next."""
    expect_reads(pool, 1, pool, address_of(at(w, len(w))), next_bytes)
    return -(-len(x) // BLOCK_ROWS) * len(w)


@kernel
def linear(
    pool: Ints,
    x: Floats,
    w: Array,
    next_bytes: int,
    addend: Floats,
    update: Update | None,
    out: Floats,
    scratch: Floats,
    gated: bool,
) -> None:
    """out = x @ w.T + update + any addend, or the gate of that. scratch: [threads, BLOCK_ROWS, GROUP]."""
    _project(pool, _begin(pool, x, w, next_bytes), x, w, addend, update, out, scratch, gated, None, None)


@kernel
def bfloat16_linear(
    pool: Ints,
    x: Floats,
    w: Array,
    next_bytes: int,
    addend: Floats,
    update: Update | None,
    out: Floats,
    scratch: Floats,
    gated: bool,
    codes: Array,
    mantissas: Floats,
) -> None:
    """The last two are room for x once it is rounded."""
    bfloat16.encode(pool, x, codes, mantissas)
    _project(pool, _begin(pool, x, w, next_bytes), codes, w, addend, update, out, scratch, gated, mantissas, None)


@kernel
def int8_linear(
    pool: Ints,
    x: Floats,
    w: Array,
    next_bytes: int,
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
    num_tasks = _begin(pool, x, w, next_bytes)
    _project(pool, num_tasks, codes, w, addend, update, out, scratch, gated, None, (notes, w_scales))


@parallel
def _place(task: int, thread: int, part: Floats, bias: Floats, whole: Floats, left: int) -> None:
    for row in rows_of(task, len(part)):
        for i in range(part.shape[1]):
            whole[row, left + i] = part[row, i] + bias[row % len(bias), left + i] if len(bias) else part[row, i]


@kernel
def place(pool: Ints, part: Floats, bias: Floats, whole: Floats, left: int) -> None:
    """Copy a part into the columns of the whole from `left` on, and add any bias of those columns."""
    _place(pool, -(-len(part) // ROWS_IN_A_TASK), part, bias, whole, left)
