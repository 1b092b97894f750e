"""Products with bfloat16 weights, whose inputs are rounded to bfloat16 too. Sums stay float32.

A row of inputs often has one outlier, whose rounding would be much of the error. So the row is first divided by the
mantissa of its largest element, which makes that one exact, and the sums are multiplied by it again.

Weights are stored in pairs along the depth. AVX-512's dot product takes a pair in one instruction, and is defined as
two fused multiply-adds, the second element first. Other CPUs do just that, and so get the same bits, subnormal numbers
aside.
"""

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba.core import types

from workers.backends.cpu.jit import (
    FEATURES,
    I32,
    I64,
    Array,
    CodegenContext,
    Floats,
    Ints,
    Pointer,
    at,
    primitive,
    routine,
)
from workers.backends.cpu.threads import ROWS_IN_A_TASK, parallel, rows_of
from workers.backends.cpu.vectors import (
    FLOATS,
    LANES,
    WORDS,
    Term,
    emit_element,
    emit_fma,
    emit_to_bfloat16,
    emit_word,
    emit_words,
    peak_bits,
    spread,
)

# Only AMD has SSE4a. There the dot product is known to be twice as fast; on Intel's cores it has not been measured.
HAS_DOT = {"avx512bf16", "sse4a"} <= FEATURES
STEP = 2
PACKED, PAIR = np.dtype(np.int32), types.int32
CODES = np.dtype(np.uint16 if HAS_DOT else np.float32)  # of activations
_MANTISSA_BITS, _BITS_OF_ONE = 0x7FFFFF, 0x3F800000

llvmlite.binding.initialize_native_asmparser()


def _emit_dot(codegen: CodegenContext, pair: ir.Value, pairs: ir.Value, sums: ir.Value) -> ir.Value:
    """In assembly, since llvmlite cannot write the type that LLVM's intrinsic takes."""
    signature = ir.FunctionType(FLOATS, [FLOATS, WORDS, WORDS])
    return codegen.builder.asm(
        signature, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [sums, spread(codegen.builder, pair), pairs], False
    )


def _half_of_a_pair(index: int) -> Term:
    def left(builder: ir.IRBuilder, row: ir.Value, k: ir.Value) -> ir.Value:
        return emit_element(builder, row, builder.add(builder.mul(k, I64(STEP)), I64(index)))

    def right(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
        pairs = emit_words(builder, pointer)
        bits = builder.and_(pairs, WORDS([-(2**16)] * LANES)) if index else builder.shl(pairs, WORDS([16] * LANES))
        return builder.bitcast(bits, FLOATS)

    return Term(left, right, emit_fma)


def terms_for(left: types.Type) -> list[Term]:
    """The left operand is made of codes, or of any float32 numbers."""
    if left == types.float32:
        return [_half_of_a_pair(1), _half_of_a_pair(0)]
    return [Term(emit_word, emit_words, _emit_dot)]


@primitive(types.uint16 if HAS_DOT else types.float32)
def _code(codegen: CodegenContext, value: ir.Value) -> ir.Value:
    builder, bits = codegen.builder, emit_to_bfloat16(codegen.builder, value)
    return bits if HAS_DOT else builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), ir.FloatType())


@routine
def encode_row(source: Pointer, target: Pointer, size: int) -> np.float32:
    """Return the mantissa."""
    mantissa = np.int32(peak_bits(source, size) & _MANTISSA_BITS | _BITS_OF_ONE).view(np.float32)
    inverse = np.float32(1) / mantissa
    for i in range(size):
        target[i] = _code(source[i] * inverse)
    if size % STEP:
        target[size] = 0
    return mantissa


@parallel
def _encode(task: int, thread: int, x: Floats, codes: Array, mantissas: Floats) -> None:
    for row in rows_of(task, len(x)):
        mantissas[row] = encode_row(at(x, row), at(codes, row), x.shape[1])


@routine
def encode(pool: Ints, x: Floats, codes: Array, mantissas: Floats) -> None:
    _encode(pool, -(-len(x) // ROWS_IN_A_TASK), x, codes, mantissas)
