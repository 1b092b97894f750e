"""RMS norms: of the residual sum, in one pass over each row, and of attention heads."""

import numpy as np

from workers.kernels.cpu.jit import Floats, Ints, Pointer, at, kernel, routine, shift
from workers.kernels.cpu.threads import parallel
from workers.kernels.cpu.vectors import LANES, fma, lane_sum, load, splat

_TASK_ROWS = 32


@routine
def _normalise(source: Pointer, target: Pointer, weight: Pointer, size: int, eps: float) -> None:
    whole = size - size % LANES
    squares = splat(0.0)
    for i in range(0, whole, LANES):
        values = load(shift(source, i))
        squares = fma(values, values, squares)
    total = lane_sum(squares)
    for i in range(whole, size):
        total += source[i] * source[i]
    scale = np.float32(1 / np.sqrt(total / size + eps))
    for i in range(size):
        target[i] = source[i] * scale * weight[i]


@parallel
def _add_norm(task: int, thread: int, x: Floats, residual: Floats, weight: Floats, eps: float) -> None:
    size = len(weight)
    for row in range(task * _TASK_ROWS, min(len(x), (task + 1) * _TASK_ROWS)):
        for i in range(size):
            residual[row, i] += x[row, i]
        _normalise(at(residual, row), at(x, row), at(weight), size, eps)


@kernel
def add_norm(pool: Ints, x: Floats, residual: Floats, weight: Floats, eps: float) -> None:
    """residual += x; x = norm(residual) * weight"""
    _add_norm(pool, -(-len(x) // _TASK_ROWS), x, residual, weight, eps)


@parallel
def _norm_heads(task: int, thread: int, x: Floats, weights: Floats, eps: float) -> None:
    size = weights.shape[1]
    for row in range(task * _TASK_ROWS, min(len(x), (task + 1) * _TASK_ROWS)):
        for head in range(len(weights)):
            _normalise(at(x, row, head * size), at(x, row, head * size), at(weights, head), size, eps)


@kernel
def norm_heads(pool: Ints, x: Floats, weights: Floats, eps: float) -> None:
    _norm_heads(pool, -(-len(x) // _TASK_ROWS), x, weights, eps)
