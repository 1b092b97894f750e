"""Atomic counters, and spin-yield-futex waits on them, between threads or processes.

Yielding is the quickest way to hand a core to a peer that shares it, but next to an unrelated busy process each yield
loses a whole time slice. So after one slow yield, a waiter skips yielding for a while.
"""

from llvmlite import ir
from numba.core import cgutils, types

from workers.backends.cpu.jit import (
    CACHE_LINE_BYTES,
    I32,
    I64,
    MACHINE,
    CodegenContext,
    Pointer,
    primitive,
    routine,
    shift,
)

CACHE_LINE_WORDS = CACHE_LINE_BYTES // 8
SLEEP_NS = 100_000_000
_SPINS = 32
_YIELD_FOR_NS = 1_000_000
_SLOW_YIELD_NS = 1_000_000
_YIELD_BACKOFF_NS = 20_000_000

_SYS_FUTEX = 98 if MACHINE == "aarch64" else 202
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_CLOCK_MONOTONIC = 1
_TIMESPEC = ir.LiteralStructType([I64, I64])


@primitive(types.int64)
def atomic_load(codegen: CodegenContext, word: ir.Value) -> ir.Value:
    return codegen.builder.load_atomic(word, "seq_cst", 8)


@primitive()
def atomic_store(codegen: CodegenContext, word: ir.Value, value: ir.Value) -> None:
    codegen.builder.store_atomic(value, word, "release", 8)


@primitive(types.int64)
def atomic_add(codegen: CodegenContext, word: ir.Value, amount: ir.Value) -> ir.Value:
    """Add, and return the old value."""
    return codegen.builder.atomic_rmw("add", word, amount, "seq_cst")


@primitive(types.boolean)
def compare_and_swap(codegen: CodegenContext, word: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    return codegen.builder.extract_value(codegen.builder.cmpxchg(word, old, new, "seq_cst"), 1)


@primitive()
def _relax(codegen: CodegenContext) -> None:
    if MACHINE == "x86_64":
        codegen.call("llvm.x86.sse2.pause", ir.VoidType())


@primitive()
def _yield_core(codegen: CodegenContext) -> None:
    codegen.call("sched_yield", I32)


@primitive(types.int64)
def now_ns(codegen: CodegenContext) -> ir.Value:
    builder = codegen.builder
    time = cgutils.alloca_once(builder, _TIMESPEC)
    codegen.call("clock_gettime", I32, I32(_CLOCK_MONOTONIC), time)
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(time), 2)
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@primitive()
def _futex(codegen: CodegenContext, word: ir.Value, operation: ir.Value, value: ir.Value) -> None:
    """Call futex(2). Linux compares the word's low half, which comes first on both architectures."""
    timeout = cgutils.alloca_once_value(codegen.builder, _TIMESPEC([0, SLEEP_NS]))
    codegen.call("syscall", I64, I64(_SYS_FUTEX), word, operation, value, timeout, fixed=1)


@routine
def advance(counter: Pointer, amount: int, awaited: int) -> None:
    """Add to a counter, and wake its sleepers if it reaches `awaited`. A counter's second word counts them."""
    if atomic_add(counter, amount) + amount == awaited and atomic_load(shift(counter, 1)) > 0:
        _futex(counter, _FUTEX_WAKE, 2**31 - 1)


@routine
def sleep_until(counter: Pointer, awaited: int) -> bool:
    """Sleep for at most SLEEP_NS, and return whether the counter has reached `awaited`."""
    atomic_add(shift(counter, 1), 1)
    value = atomic_load(counter)
    if value < awaited:
        _futex(counter, _FUTEX_WAIT, value)
    atomic_add(shift(counter, 1), -1)
    return bool(atomic_load(counter) >= awaited)


@routine
def wait_until(counter: Pointer, awaited: int, no_yields_before_ns: Pointer) -> bool:
    """Like `sleep_until`, but spin and yield first. The last argument is private to the waiter."""
    for _ in range(_SPINS):
        if atomic_load(counter) >= awaited:
            return True
        _relax()
    start = now = now_ns()
    while now - start < _YIELD_FOR_NS and now >= no_yields_before_ns[0]:
        _yield_core()
        before, now = now, now_ns()
        if now - before > _SLOW_YIELD_NS:
            no_yields_before_ns[0] = now + _YIELD_BACKOFF_NS
        if atomic_load(counter) >= awaited:
            return True
    return sleep_until(counter, awaited)
