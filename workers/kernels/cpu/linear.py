"""Linear layers over packed weights.

A weight [outputs, inputs] is stored as panels [outputs / 16, inputs, 16], so that a product reads
it in order. Outputs are padded with zeros to whole groups of four panels, the widest tile. A gated
weight has two panels of the gate, then the same two of the up projection, in each group.
"""

from workers.kernels.cpu.jit import Array, Floats, Ints, at, kernel, routine
from workers.kernels.cpu.threads import THREADS, parallel
from workers.kernels.cpu.tiles import TILE_ROWS, multiply
from workers.kernels.cpu.vectors import LANES, exp, load, store

_GROUP_PANELS = 4
GROUP = _GROUP_PANELS * LANES
_HALF = GROUP // 2
BLOCK_ROWS = 16 * TILE_ROWS  # their inputs stay in the second-level cache while the weights stream by
_TASKS_PER_THREAD = 2
_MAX_TASK_GROUPS = 64


def packed_shape(outputs: int, inputs: int, *, gated: bool) -> tuple[int, int, int]:
    groups = -(-outputs // (_HALF if gated else GROUP))
    return groups * _GROUP_PANELS, inputs, LANES


def pack(parts: list[Array], packed: Array) -> None:
    """Fill zeroed panels from one weight, or from the gate and up weights of a gated layer."""
    inputs = packed.shape[1]
    by_group = packed.reshape(-1, len(parts), _GROUP_PANELS // len(parts), inputs, LANES)
    for index, weight in enumerate(parts):
        for panel, start in enumerate(range(0, len(weight), LANES)):
            group, within = divmod(panel, by_group.shape[2])
            rows = weight[start : start + LANES]
            by_group[group, index, within, :, : len(rows)] = rows.T


@routine
def _split(pool: Ints, rows: int, panels: int) -> tuple[int, int]:
    """The number of tasks, and how many of them share one block of rows."""
    groups = panels // _GROUP_PANELS
    spans = min(groups, max(pool[THREADS] * _TASKS_PER_THREAD, groups // _MAX_TASK_GROUPS))
    return spans * -(-rows // BLOCK_ROWS), spans


@parallel
def _project(
    task: int, thread: int, spans: int, x: Floats, w: Array, out: Floats, scratch: Floats, gated: bool
) -> None:
    block, span = divmod(task, spans)
    groups, depth = len(w) // _GROUP_PANELS, x.shape[1]
    top = block * BLOCK_ROWS
    rows = min(BLOCK_ROWS, len(x) - top)
    width = _HALF if gated else GROUP
    sums = scratch[thread]
    for group in range(groups * span // spans, groups * (span + 1) // spans):
        weights = (at(w, group * _GROUP_PANELS), depth * LANES, LANES)
        multiply((at(sums), GROUP), (at(x, top), depth), weights, (rows, depth, _GROUP_PANELS), False)
        left = group * width
        for row in range(rows):
            if gated:
                for lane in range(0, _HALF, LANES):
                    gate, up = load(at(sums, row, lane)), load(at(sums, row, _HALF + lane))
                    store(at(sums, row, lane), gate * up / (exp(gate * -1.0) + 1.0))
            source, target = at(sums, row), at(out, top + row, left)
            for column in range(min(width, out.shape[1] - left)):
                target[column] = source[column]


@kernel
def linear(pool: Ints, x: Floats, w: Array, out: Floats, scratch: Floats, gated: bool) -> None:
    """out = x @ w.T, or silu(x @ gate.T) * (x @ up.T). scratch: [threads, BLOCK_ROWS, GROUP]."""
    num_tasks, spans = _split(pool, len(x), len(w))
    _project(pool, num_tasks, spans, x, w, out, scratch, gated)
