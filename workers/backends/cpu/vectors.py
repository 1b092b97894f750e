"""A SIMD vector of 16 floats as a Numba type, with loads, stores, dtype conversions and exp.

The width is the same on every CPU, and LLVM splits it into the target's registers. So the order of additions does not
depend on the instruction set.

NumPy arrays reach kernels as float32, uint16 (bfloat16), int16 (float16) or uint8 (fp8 e4m3).
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from workers.backends.cpu.jit import I32, I64, CodegenContext, Pointer, define, primitive, routine
from workers.backends.kernels import FP8_MAX

LANES = 16
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
Vector = Any


class VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = VectorType("float32x16")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


class Term(NamedTuple):
    """The emitters with which a matmul adds one term to 16 sums."""

    left: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]  # (row, k-step) -> scalar
    right: Callable[[ir.IRBuilder, ir.Value], ir.Value]  # pointer -> vector
    add: Callable[[CodegenContext, ir.Value, ir.Value, ir.Value], ir.Value]  # (scalar, vector, sums) -> sums


def emit_element(builder: ir.IRBuilder, row: ir.Value, index: ir.Value) -> ir.Value:
    return builder.load(builder.gep(row, [index]))


def emit_word(builder: ir.IRBuilder, row: ir.Value, index: ir.Value) -> ir.Value:
    return emit_element(builder, builder.bitcast(row, I32.as_pointer()), index)


def emit_words(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(pointer, WORDS.as_pointer()), align=1)


def spread(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Broadcast a scalar to all lanes, rounding a double to float32. A vector passes through."""
    if isinstance(value.type, ir.VectorType):
        return value
    if isinstance(value.type, ir.DoubleType):
        value = builder.fptrunc(value, ir.FloatType())
    empty = ir.VectorType(value.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, value, I32(0)), empty, WORDS(None))


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, element: Any) -> ir.Value:
    stored = ir.VectorType(ir.IntType(element.bitwidth), LANES)
    bits = builder.load(builder.bitcast(pointer, stored.as_pointer()), align=1)
    if element == types.uint8:
        return _emit_from_fp8(builder, bits)
    if element == types.int16:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    if element == types.uint16:
        bits = builder.shl(builder.zext(bits, WORDS), WORDS([16] * LANES))
    return builder.bitcast(bits, FLOATS)


def _emit_from_fp8(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """Decode fp8: shifted into a float16 whose top exponent bit is clear, it reads as 1/256 of its value.

    The shift leaves a copy of the sign in that bit. Adding one ulp flips it only in a NaN, which thus stays NaN.
    """
    shorts = ir.VectorType(ir.IntType(16), LANES)
    moved = builder.shl(builder.sext(bits, shorts), shorts([7] * LANES))
    stray = builder.and_(builder.add(moved, shorts([0x80] * LANES)), shorts([0x4000] * LANES))
    halves = builder.bitcast(builder.xor(moved, stray), ir.VectorType(ir.HalfType(), LANES))
    return builder.fmul(builder.fpext(halves, FLOATS), FLOATS([256.0] * LANES))


def _emit_to_fp8(codegen: CodegenContext, value: ir.Value) -> ir.Value:
    """Encode fp8, saturating, but infinity becomes NaN. Adding a large power of two rounds to whole ulps."""
    builder, single = codegen.builder, ir.FloatType()
    size = codegen.call("llvm.fabs.f32", single, value)
    is_finite = builder.fcmp_ordered("<", size, single(math.inf))
    size = builder.select(builder.fcmp_ordered("<", size, single(FP8_MAX)), size, single(FP8_MAX))
    lowest = I32(127 - 6)  # the exponent of the subnormal numbers
    exponent = codegen.call("llvm.umax.i32", I32, builder.lshr(builder.bitcast(size, I32), I32(23)), lowest)
    rounder = builder.shl(builder.add(exponent, I32(20)), I32(23))
    ulps = builder.sub(builder.bitcast(builder.fadd(size, builder.bitcast(rounder, single)), I32), rounder)
    code = builder.add(builder.shl(builder.sub(exponent, lowest), I32(3)), ulps)
    sign = builder.and_(builder.lshr(builder.bitcast(value, I32), I32(24)), I32(0x80))
    return builder.trunc(builder.select(is_finite, builder.or_(code, sign), I32(0x7F)), ir.IntType(8))


def emit_to_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    bits = builder.bitcast(value, I32)
    odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, I32(0x7FFF))), I32(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, I32(0x7FC0), rounded), ir.IntType(16))


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, builder.bitcast(pointer, FLOATS.as_pointer()), align=1)


def emit_fma(codegen: CodegenContext, *operands: ir.Value) -> ir.Value:
    """a * b + c, rounded once."""
    return codegen.call("llvm.fma.v16f32", FLOATS, *(spread(codegen.builder, each) for each in operands))


fma = primitive(VECTOR)(emit_fma)


@primitive(VECTOR)
def load(codegen: CodegenContext, pointer: ir.Value) -> ir.Value:
    """Load 16 elements as float32."""
    return emit_load(codegen.builder, pointer, codegen.types[0].dtype)


@primitive(VECTOR)
def load_first(codegen: CodegenContext, pointer: ir.Value, count: ir.Value) -> ir.Value:
    """Load at most `count` floats, padded with zeros."""
    builder = codegen.builder
    vector = cgutils.alloca_once_value(builder, FLOATS(None))
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(emit_load(builder, pointer, types.float32), vector)
        with part, cgutils.for_range(builder, count) as lane:
            element = emit_element(builder, pointer, lane.index)
            builder.store(builder.insert_element(builder.load(vector), element, lane.index), vector)
    return builder.load(vector)


@primitive()
def store(codegen: CodegenContext, pointer: ir.Value, vector: ir.Value) -> None:
    emit_store(codegen.builder, pointer, vector)


@primitive()
def store_first(codegen: CodegenContext, pointer: ir.Value, vector: ir.Value, count: ir.Value) -> None:
    """Store at most `count` lanes."""
    builder = codegen.builder
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            emit_store(builder, pointer, vector)
        with part, cgutils.for_range(builder, count) as lane:
            builder.store(builder.extract_element(vector, lane.index), builder.gep(pointer, [lane.index]))


@primitive()
def store_rounded(codegen: CodegenContext, pointer: ir.Value, value: ir.Value) -> None:
    """Store one float32 in the pointer's format, rounding to nearest, ties to even."""
    builder, element = codegen.builder, codegen.types[0].dtype
    if element == types.uint8:
        value = _emit_to_fp8(codegen, value)
    elif element == types.int16:
        value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))
    elif element == types.uint16:
        value = emit_to_bfloat16(builder, value)
    builder.store(value, pointer)


@primitive(VECTOR)
def splat(codegen: CodegenContext, value: ir.Value) -> ir.Value:
    return spread(codegen.builder, value)


@primitive(VECTOR)
def between(codegen: CodegenContext, start: ir.Value, stop: ir.Value, vector: ir.Value, filler: ir.Value) -> ir.Value:
    """Keep lanes `start` up to `stop`, and put `filler` in the rest."""
    builder = codegen.builder
    offsets = builder.sub(WORDS(list(range(LANES))), spread(builder, builder.trunc(start, I32)))
    kept = builder.icmp_unsigned("<", offsets, spread(builder, builder.trunc(builder.sub(stop, start), I32)))
    return builder.select(kept, vector, spread(builder, filler))


@primitive(VECTOR)
def at_least(codegen: CodegenContext, vector: ir.Value, floor: ir.Value) -> ir.Value:
    """Return the lane-wise maximum. A NaN in `vector` stays."""
    floor = spread(codegen.builder, floor)
    return codegen.builder.select(codegen.builder.fcmp_ordered("<", vector, floor), floor, vector)


@primitive(VECTOR)
def at_most(codegen: CodegenContext, vector: ir.Value, ceiling: ir.Value) -> ir.Value:
    ceiling = spread(codegen.builder, ceiling)
    return codegen.builder.select(codegen.builder.fcmp_ordered(">", vector, ceiling), ceiling, vector)


@primitive(types.float32)
def lane_sum(codegen: CodegenContext, vector: ir.Value) -> ir.Value:
    """Sum the lanes, folding in halves."""
    builder = codegen.builder
    for half in (8, 4, 2, 1):
        rotated = WORDS([(lane + half) % LANES for lane in range(LANES)])
        vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, rotated))
    return builder.extract_element(vector, I64(0))


@primitive(types.float32)
def lane_max(codegen: CodegenContext, vector: ir.Value) -> ir.Value:
    return codegen.call("llvm.vector.reduce.fmax.v16f32", ir.FloatType(), vector)


@primitive(VECTOR)
def _low_bits_as_exponent(codegen: CodegenContext, vector: ir.Value) -> ir.Value:
    builder = codegen.builder
    return builder.bitcast(builder.shl(builder.bitcast(vector, WORDS), WORDS([23] * LANES)), FLOATS)


@primitive(types.CPointer(types.int32))
def _as_bits(codegen: CodegenContext, pointer: ir.Value) -> ir.Value:
    return codegen.builder.bitcast(pointer, I32.as_pointer())


@routine
def peak_bits(row: Pointer, size: int) -> np.int32:
    """Return the bits of the largest magnitude. Bits order as magnitudes do, NaN last, and LLVM vectorizes this."""
    bits, peak = _as_bits(row), np.int32(0)
    for i in range(size):
        peak = max(peak, np.int32(bits[i] & 0x7FFFFFFF))
    return peak


def _define_operator(key: Any, instruction: str) -> None:
    def emit(codegen: CodegenContext, *operands: ir.Value) -> ir.Value:
        return getattr(codegen.builder, instruction)(*(spread(codegen.builder, each) for each in operands))

    define(key, lambda left, _right: VECTOR if left == VECTOR else None, emit, VECTOR, types.Any)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

# Adding this to a float32 rounds it to a whole n, and leaves n + 127 in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH = float(np.float16(math.log(2)))  # so few bits that its product with n is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_TAYLOR = tuple(1 / math.factorial(power) for power in range(6, -1, -1))
# Keeps results and their products far from subnormals, which are a hundred times slower on many CPUs.
_EXP_RANGE = 60.0


@routine
def exp(x: Vector) -> Vector:
    return exp_of_small(at_most(x, _EXP_RANGE))


@routine
def exp_of_small(x: Vector) -> Vector:
    """Compute e**x as 2**n * e**r, with |r| <= ln(2) / 2. x must not exceed _EXP_RANGE."""
    x = at_least(x, -_EXP_RANGE)
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = splat(_TAYLOR[0])
    for coefficient in _TAYLOR[1:]:
        series = fma(series, r, coefficient)
    return series * _low_bits_as_exponent(shifted)
