"""The residual sum and RMS norm, in one pass over each row."""

import numpy as np

from workers.kernels.cpu.jit import Floats, Ints, at, kernel
from workers.kernels.cpu.threads import parallel
from workers.kernels.cpu.vectors import LANES, fma, lane_sum, load, splat

_TASK_ROWS = 32


@parallel
def _normalise(task: int, thread: int, x: Floats, residual: Floats, weight: Floats, eps: float) -> None:
    size = len(weight)
    whole = size - size % LANES
    for row in range(task * _TASK_ROWS, min(len(x), (task + 1) * _TASK_ROWS)):
        for i in range(size):
            residual[row, i] += x[row, i]
        squares = splat(0.0)
        for i in range(0, whole, LANES):
            values = load(at(residual, row, i))
            squares = fma(values, values, squares)
        total = lane_sum(squares)
        for i in range(whole, size):
            total += residual[row, i] * residual[row, i]
        scale = np.float32(1 / np.sqrt(total / size + eps))
        for i in range(size):
            x[row, i] = residual[row, i] * scale * weight[i]


@kernel
def add_norm(pool: Ints, x: Floats, residual: Floats, weight: Floats, eps: float) -> None:
    """residual += x; x = norm(residual) * weight"""
    _normalise(pool, -(-len(x) // _TASK_ROWS), x, residual, weight, eps)
