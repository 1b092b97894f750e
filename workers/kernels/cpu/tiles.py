"""The one matrix product under linear layers and attention.

Each output element is a chain of fused multiply-adds over k, in order. A tile only decides which
chains advance side by side, so neither its shape nor the number of rows changes a bit. With
int8 operands the sums are integers, and exact.
"""

from llvmlite import ir
from numba.core import cgutils, types

from workers.kernels.cpu import int8
from workers.kernels.cpu.jit import FEATURES, I32, I64, Pointer, Site, primitive, routine, shift
from workers.kernels.cpu.vectors import FLOATS, LANES, WORDS, emit_fma, emit_load, emit_store

TILE_ROWS = 6
_MAX_SUMS = 24 if "avx512f" in FEATURES else 6  # vectors that fit in three quarters of the registers
_PREFETCH_BYTES = 1024


def _emit_tile(site: Site, rows: int, width: int, start: ir.Value, *operands: ir.Value) -> None:
    """`rows` rows of `width` vectors from vector `start`, with the sums held in registers."""
    builder = site.builder
    c, c_row, a, a_row, b, b_vector, b_step, depth, accumulate = operands
    vectors = [builder.add(start, I64(index)) for index in range(width)]
    a_rows = [builder.gep(a, [builder.mul(a_row, I64(row))]) for row in range(rows)]
    is_int8 = site.types[2].dtype != types.float32
    if is_int8:
        a_rows = [builder.bitcast(each, I32.as_pointer()) for each in a_rows]
    b_columns = [builder.gep(b, [builder.mul(b_vector, vector)]) for vector in vectors]

    targets, sums = {}, {}
    for row in range(rows):
        for column, vector in enumerate(vectors):
            offset = builder.add(builder.mul(c_row, I64(row)), builder.mul(vector, I64(LANES)))
            targets[row, column] = builder.gep(c, [offset])
            sums[row, column] = cgutils.alloca_once_value(builder, (WORDS if is_int8 else FLOATS)(None))
    with builder.if_then(accumulate):
        for key, total in sums.items():
            builder.store(builder.load(builder.bitcast(targets[key], total.type), align=1), total)

    with cgutils.for_range(builder, depth) as k:
        loaded = []
        for column_start in b_columns:
            source = builder.gep(column_start, [builder.mul(k.index, b_step)])
            ahead = builder.gep(builder.bitcast(source, cgutils.voidptr_t), [I64(_PREFETCH_BYTES)])
            site.call("llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))
            loaded.append(
                int8.emit_load(builder, source) if is_int8 else emit_load(builder, source, site.types[4].dtype)
            )
        for row, row_start in enumerate(a_rows):
            factor = builder.load(builder.gep(row_start, [k.index]))
            for column, vector in enumerate(loaded):
                total = sums[row, column]
                builder.store(
                    (int8.emit_step if is_int8 else emit_fma)(site, factor, vector, builder.load(total)), total
                )

    for key, total in sums.items():
        emit_store(builder, targets[key], builder.bitcast(builder.load(total), FLOATS))


@primitive()
def _strip(site: Site, *arguments: ir.Value) -> None:
    """Up to TILE_ROWS rows across all vectors, in the widest tiles that the registers hold."""
    builder = site.builder
    *operands, rows, vectors = arguments
    for height in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            widest = max(width for width in (1, 2, 4) if height * width <= _MAX_SUMS)
            done = I64(0)
            for width in sorted({widest, 1}, reverse=True):
                end = builder.sub(vectors, builder.srem(vectors, I64(width)))
                with cgutils.for_range_slice(builder, done, end, I64(width)) as (start, _):
                    _emit_tile(site, height, width, start, *operands)
                done = end


@routine
def multiply(
    c: tuple[Pointer, int],
    a: tuple[Pointer, int],
    b: tuple[Pointer, int, int],
    shape: tuple[int, int, int],
    accumulate: bool,
) -> None:
    """c[rows, vectors * 16] = a[rows, depth] @ b[depth, vectors * 16], or += with `accumulate`.

    c and a are (address, row stride) of float32. b is (address, stride between vectors, stride
    between steps of depth), in any stored format. `shape` is (rows, depth, vectors).
    If a holds int8 codes, a step of depth takes int8.STEP of them, and c gets the bits of int32 sums.
    """
    rows, depth, vectors = shape
    for row in range(0, rows, TILE_ROWS):
        c_rows, a_rows = shift(c[0], row * c[1]), shift(a[0], row * a[1])
        height = min(TILE_ROWS, rows - row)
        _strip(c_rows, c[1], a_rows, a[1], b[0], b[1], b[2], depth, accumulate, height, vectors)
