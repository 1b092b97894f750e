"""bfloat16 matmul: inputs are rounded to bfloat16 ("codes"), and sums stay float32.

An input row often has one outlier, whose rounding would dominate the error. So the row is divided by the mantissa of
its largest element, which makes that element exact, and the sums are multiplied by it again.

Weights are packed in pairs along k. AVX-512's dot product takes a pair per instruction, and is defined as two FMAs,
second element first. Other CPUs emulate that and get the same bits, subnormals aside.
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

# Only AMD has SSE4a. The dot product is twice as fast there, and has not been measured on Intel.
HAS_DOT = {"avx512bf16", "sse4a"} <= FEATURES
STEP = 2
PACKED, PAIR = np.dtype(np.int32), types.int32
CODES = np.dtype(np.uint16 if HAS_DOT else np.float32)  # of activations
_MANTISSA_BITS, _BITS_OF_ONE = 0x7FFFFF, 0x3F800000

llvmlite.binding.initialize_native_asmparser()


def _emit_dot(codegen: CodegenContext, pair: ir.Value, pairs: ir.Value, sums: ir.Value) -> ir.Value:
    """Emit vdpbf16ps as assembly, since llvmlite cannot express the type that LLVM's intrinsic takes."""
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
    """Return the terms of one k-step, for a left operand of bfloat16 codes or of any float32 values."""
    if left == types.float32:
        return [_half_of_a_pair(1), _half_of_a_pair(0)]
    return [Term(emit_word, emit_words, _emit_dot)]


@primitive(types.uint16 if HAS_DOT else types.float32)
def _code(codegen: CodegenContext, value: ir.Value) -> ir.Value:
    builder, bits = codegen.builder, emit_to_bfloat16(codegen.builder, value)
    return bits if HAS_DOT else builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), ir.FloatType())


@routine
def encode_row(source: Pointer, target: Pointer, size: int) -> np.float32:
    """Round a row to bfloat16, and return the mantissa that it was divided by."""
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
