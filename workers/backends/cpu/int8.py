"""Exact W8A8 matmul: int8 weights and activations ("codes"), summed in int32.

Each lane takes STEP products at a time: four with VNNI, otherwise two as 16-bit pairs (AVX2's byte product saturates).
VNNI needs one unsigned operand, so weights are stored plus 128. That adds 128 times the sum of a token's codes to each
of its results, which `true_sums` subtracts.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from workers.backends.cpu.jit import (
    FEATURES,
    I32,
    Array,
    CodegenContext,
    Floats,
    Ints,
    Pointer,
    at,
    kernel,
    primitive,
    routine,
)
from workers.backends.cpu.threads import ROWS_IN_A_TASK, parallel, rows_of
from workers.backends.cpu.vectors import FLOATS, LANES, VECTOR, WORDS, Term, emit_word, peak_bits, spread
from workers.weights.checkpoint import INT8_PEAK, ZERO_ROW_SCALE

_VNNI_BITS = 512 if "avx512vnni" in FEATURES else 256 if "avxvnni" in FEATURES else 0
STEP = 4 if _VNNI_BITS else 2
CODES = np.dtype(np.int8 if _VNNI_BITS else np.int16)  # of activations: STEP of them fill 32 bits
PACKED = np.dtype(f"u{STEP}")  # STEP weights of one output
SCALE, CODE_SUM = range(2)  # columns of the per-token stats

_OFFSET = 128
_ROUNDER = np.float32(1.5 * 2**23)
_INFINITY_BITS = 0x7F800000


def unsigned(weights: Array) -> Array:
    return weights.view(np.uint8) ^ _OFFSET


def _emit_weights(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Load one k-step of weights for 16 outputs."""
    stored = WORDS if _VNNI_BITS else ir.VectorType(ir.IntType(8), LANES * STEP)
    return builder.load(builder.bitcast(pointer, stored.as_pointer()), align=1)


def _emit_step(codegen: CodegenContext, codes: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
    """Add one k-step to the sums. `codes` is 32 bits of one token."""
    builder, codes = codegen.builder, spread(codegen.builder, codes)

    def lanes(first: ir.Value, second: ir.Value, chosen: range) -> ir.Value:
        return builder.shuffle_vector(first, second, ir.VectorType(I32, len(chosen))(list(chosen)))

    if _VNNI_BITS == 512:
        return codegen.call("llvm.x86.avx512.vpdpbusd.512", WORDS, sums, weights, codes)
    if _VNNI_BITS:
        halves = [[lanes(each, each, half) for each in (sums, weights, codes)] for half in (range(8), range(8, 16))]
        low, high = (codegen.call("llvm.x86.avx512.vpdpbusd.256", half[0].type, *half) for half in halves)
        return lanes(low, high, range(LANES))
    # LLVM knows this pattern as pmaddwd.
    narrow, wide = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(builder.bitcast(codes, narrow), wide), builder.zext(weights, wide))
    even, odd = (lanes(products, products, range(first, 2 * LANES, 2)) for first in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def _emit_add(codegen: CodegenContext, codes: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
    return codegen.builder.bitcast(_emit_step(codegen, codes, weights, codegen.builder.bitcast(sums, WORDS)), FLOATS)


TERMS = [Term(emit_word, _emit_weights, _emit_add)]


@primitive(VECTOR)
def true_sums(codegen: CodegenContext, sums: ir.Value, code_sum: ir.Value) -> ir.Value:
    """Convert a tile's int32 sums to floats, less the weights' offset."""
    builder = codegen.builder
    excess = builder.mul(builder.fptosi(code_sum, I32), I32(_OFFSET))
    return builder.sitofp(builder.sub(builder.bitcast(sums, WORDS), spread(builder, excess)), FLOATS)


@routine
def _dynamic_scale(row: Pointer, size: int) -> Any:
    peak = peak_bits(row, size)
    return np.int32(peak).view(np.float32) / np.float32(INT8_PEAK) if peak < _INFINITY_BITS else np.float32(np.nan)


@parallel
def _quantize(task: int, thread: int, x: Floats, scales: Floats, codes: Array, stats: Floats) -> None:
    size = x.shape[1]
    for row in rows_of(task, len(x)):
        source, target = at(x, row), at(codes, row)
        scale = _dynamic_scale(source, size)
        if len(scales) and not np.isnan(scale):
            scale = scales[row % len(scales), 0]
        if scale == 0:
            scale = np.float32(ZERO_ROW_SCALE)
        total = np.int32(0)
        for i in range(size):
            value = source[i] / scale
            value = value if value > np.float32(-128) else np.float32(-128)
            value = value if value < np.float32(127) else np.float32(127)
            code = np.int32((value + _ROUNDER) - _ROUNDER)
            target[i], total = code, np.int32(total + code)
        for i in range(size, codes.shape[1]):
            target[i] = 0
        stats[row, SCALE], stats[row, CODE_SUM] = scale, total


@routine
def quantize(pool: Ints, x: Floats, scales: Floats, codes: Array, stats: Floats) -> None:
    """Quantize x to `codes`. If `scales` is empty, each row gets a dynamic scale."""
    _quantize(pool, -(-len(x) // ROWS_IN_A_TASK), x, scales, codes, stats)


@parallel
def _row_scales(task: int, thread: int, x: Floats, out: Floats) -> None:
    for row in rows_of(task, len(x)):
        out[row, 0] = _dynamic_scale(at(x, row), x.shape[1])


@kernel
def row_scales(pool: Ints, x: Floats, out: Floats) -> None:
    _row_scales(pool, -(-len(x) // ROWS_IN_A_TASK), x, out)
