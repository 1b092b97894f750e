"""The register-tiled matmul (GEMM microkernel) under linear layers and attention.

Each output element is a chain of FMAs over k, in a fixed order. A tile only decides which chains advance together, so
neither its shape nor the number of rows changes a bit. int8 sums are exact. A k-step is the values along k that one
element of the right operand packs: one float, two bfloat16, or int8.STEP.

The right operand usually comes from main memory. Each k-step prefetches a little of the next matmul's, so that reads
overlap with arithmetic for any number of rows.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from workers.backends.cpu import bfloat16, int8
from workers.backends.cpu.jit import (
    FEATURES,
    I64,
    CodegenContext,
    Pointer,
    address_of,
    emit_fetch,
    primitive,
    routine,
    shift,
)
from workers.backends.cpu.vectors import FLOATS, LANES, Term, emit_element, emit_fma, emit_load, emit_store

TILE_ROWS, TILE_VECTORS = 6, 4
# Tile width in vectors, by number of rows. The sums and one k-step of the right operand must fit the registers.
_WIDTHS = dict(enumerate((4, 4, 4, 4, 4, 4) if "avx512f" in FEATURES else (4, 2, 1, 1, 1, 1), 1))
ROWS_IN_ONE_PASS = max(rows for rows, width in _WIDTHS.items() if width == TILE_VECTORS)


def _terms(a: Any, b: Any) -> Sequence[Term]:
    """Return what one k-step adds to a sum, given the operands' element types."""
    if b == bfloat16.PAIR:
        return bfloat16.terms_for(a)
    if a != types.float32:
        return int8.TERMS
    return [Term(emit_element, lambda builder, pointer: emit_load(builder, pointer, b), emit_fma)]


def _emit_tile(codegen: CodegenContext, rows: int, width: int, start: ir.Value, *operands: ir.Value) -> None:
    """Emit a tile of `rows` by `width` vectors from vector `start`, with its sums in registers."""
    builder = codegen.builder
    c, c_row, c_vector, a, a_row, b, b_vector, b_step, table, depth, accumulate, ahead, pace = operands
    is_paged = isinstance(codegen.types[8], types.CPointer)

    def times(left: ir.Value, right: ir.Value | int) -> ir.Value:
        return builder.mul(left, I64(right) if isinstance(right, int) else right)

    def column(index: int) -> ir.Value:
        vector = builder.add(start, I64(index))
        return builder.gep(b, [times(b_vector, builder.load(builder.gep(table, [vector])) if is_paged else vector)])

    a_rows = [builder.gep(a, [times(a_row, row)]) for row in range(rows)]
    b_columns = [column(index) for index in range(width)]
    later_columns = [column(index + TILE_VECTORS) for index in range(width if is_paged else 0)]
    first_fetch = times(start, depth)

    targets, sums = {}, {}
    for row in range(rows):
        for index in range(width):
            offset = builder.add(times(c_row, row), times(c_vector, builder.add(start, I64(index))))
            targets[row, index] = builder.gep(c, [offset])
            sums[row, index] = cgutils.alloca_once_value(builder, FLOATS(None))
    with builder.if_then(accumulate):
        for key, total in sums.items():
            builder.store(emit_load(builder, targets[key], types.float32), total)

    with cgutils.for_range(builder, depth) as k:
        step = times(k.index, b_step)
        for index in range(width):
            if is_paged:
                emit_fetch(codegen, builder.gep(later_columns[index], [step]))
            else:
                fetch_index = builder.add(first_fetch, builder.add(times(k.index, width), I64(index)))
                emit_fetch(codegen, builder.add(ahead, times(fetch_index, pace)))
        for term in _terms(codegen.types[3].dtype, codegen.types[5].dtype):
            vectors = [term.right(builder, builder.gep(each, [step])) for each in b_columns]
            for row, row_start in enumerate(a_rows):
                factor = term.left(builder, row_start, k.index)
                for index, vector in enumerate(vectors):
                    builder.store(term.add(codegen, factor, vector, builder.load(sums[row, index])), sums[row, index])

    for key, total in sums.items():
        emit_store(builder, targets[key], builder.load(total))


@primitive()
def _strip(codegen: CodegenContext, *arguments: ir.Value) -> None:
    """Multiply up to TILE_ROWS rows across all vectors, in the widest tiles that fit the registers."""
    builder = codegen.builder
    *operands, rows, vectors = arguments
    for height, widest in _WIDTHS.items():
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            done = I64(0)
            for width in sorted({widest, 1}, reverse=True):
                end = builder.sub(vectors, builder.srem(vectors, I64(width)))
                with cgutils.for_range_slice(builder, done, end, I64(width)) as (start, _):
                    _emit_tile(codegen, height, width, start, *operands)
                done = end


@primitive(types.int64)
def _vector_bytes(codegen: CodegenContext, pointer: ir.Value) -> ir.Value:
    return I64(LANES * codegen.types[0].dtype.bitwidth // 8)


@routine
def multiply(
    c: tuple[Pointer, int],
    a: tuple[Pointer, int],
    b: tuple[Pointer, int, int],
    shape: tuple[int, int, int],
    accumulate: bool,
    next_b: Pointer,
) -> None:
    """c[rows, vectors * 16] = a[rows, depth] @ b[depth, vectors * 16], or += with `accumulate`.

    c and a are (address, row stride). b is (address, vector stride, k-step stride), in any stored format. `shape` is
    (rows, depth, vectors). As many bytes as b has are prefetched from `next_b`.

    c and a are float32, unless b is packed by bfloat16.py or int8.py. Then a holds their codes, several per k-step.
    With int8, c gets the bits of int32 sums.
    """
    rows, depth, vectors = shape
    pace, ahead = -(-_vector_bytes(b[0]) // -(-rows // TILE_ROWS)), address_of(next_b)
    for row in range(0, rows, TILE_ROWS):
        c_rows, a_rows = shift(c[0], row * c[1]), shift(a[0], row * a[1])
        height = min(TILE_ROWS, rows - row)
        _strip(
            c_rows, c[1], LANES, a_rows, a[1], b[0], b[1], b[2], None, depth, accumulate, ahead, pace, height, vectors
        )
        ahead += pace * depth * vectors


@routine
def multiply_paged(
    c: tuple[Pointer, int, int],
    a: tuple[Pointer, int],
    b: tuple[Pointer, int, int],
    table: Pointer,
    shape: tuple[int, int, int],
) -> None:
    """Like `multiply`, but b's nth vector is table[n] strides from its address.

    c has a vector stride too, and each row is written left to right. Prefetching b's later vectors reads TILE_VECTORS
    more entries of the table.
    """
    rows, depth, vectors = shape
    for row in range(0, rows, TILE_ROWS):
        c_rows, a_rows = shift(c[0], row * c[1]), shift(a[0], row * a[1])
        height = min(TILE_ROWS, rows - row)
        _strip(c_rows, c[1], c[2], a_rows, a[1], b[0], b[1], b[2], table, depth, False, 0, 0, height, vectors)
