"""The native thread pool that runs a kernel's tasks, with work stealing and without the GIL.

Numba's parallel loops start OpenMP, which does not survive a fork. These kernels are serial code to Numba, so the fork
server can load them once for all ranks.

The caller posts a job (a function and a task count) and works on it too. Each thread runs its share of the tasks in
order, so it reads memory as one stream. It then steals from the ends of other shares, so a descheduled thread delays at
most one task.

The pool also holds state that outlasts a job: the weights to prefetch while waiting, the graph being captured
(graphs.py), and a collective's fault, which ends a replay (exchange.py).
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from workers.backends.cpu.jit import I64, CodegenContext, Ints, at, fetch, kernel, primitive, routine, word_at
from workers.backends.cpu.waiting import (
    CACHE_LINE_WORDS,
    advance,
    atomic_load,
    atomic_store,
    compare_and_swap,
    sleep_until,
    wait_until,
)

ROWS_IN_A_TASK = 24  # for per-token operations

# Words of a pool. _POSTED and _FINISHED count jobs and tasks, and never decrease.
_POSTED, _FUNCTION, _ARGUMENTS, _LAST_TASK, _AHEAD, _AHEAD_BYTES = 0, 2, 3, 4, 5, 6
_FINISHED = CACHE_LINE_WORDS
THREADS, _WORK_ADDRESS, GRAPH, FAULT = range(2 * CACHE_LINE_WORDS, 2 * CACHE_LINE_WORDS + 4)
_UNWATCHED_WORK = 3 * CACHE_LINE_WORDS
# Then each thread has a cache line. _SHARE holds its first unclaimed task, and in the high half their end.
_LINES = 4 * CACHE_LINE_WORDS
_SHARE, _NO_YIELDS_BEFORE, _FETCHING, _FETCHED = range(4)
_END = 2**32

_MAX_FETCH_BYTES, _FETCH_STEP_BYTES = 2**19, 1024  # half of L2
_TASK_TYPE = ir.FunctionType(ir.VoidType(), [I64, I64, I64])


def start_pool(num_threads: int, work_counter: Ints | None = None) -> Ints:
    """Start the threads, which live as long as the process.

    Every task increments `work_counter`, so that a long kernel shows progress. The pool keeps only its address.
    """
    memory = np.zeros(_LINES + (num_threads + 1) * CACHE_LINE_WORDS, np.int64)
    pool = memory[-memory.ctypes.data // 8 % CACHE_LINE_WORDS :]
    pool[THREADS] = num_threads
    pool[_WORK_ADDRESS] = (pool[_UNWATCHED_WORK:] if work_counter is None else work_counter).ctypes.data
    for thread in range(1, num_threads):
        threading.Thread(target=serve, args=(pool, thread), name="kernels", daemon=True).start()
    return pool


@routine
def rows_of(task: int, num_rows: int) -> range:
    return range(task * ROWS_IN_A_TASK, min(num_rows, (task + 1) * ROWS_IN_A_TASK))


@primitive()
def _call(codegen: CodegenContext, function: ir.Value, *arguments: ir.Value) -> None:
    codegen.builder.call(codegen.builder.inttoptr(function, _TASK_TYPE.as_pointer()), arguments)


@routine
def _work(pool: Ints, thread: int) -> None:
    """Claim and run tasks. The job is read only after a claim, which keeps it from ending meanwhile."""
    num_done = 0
    for hop in range(pool[THREADS]):
        word = at(pool, _LINES + (thread + hop) % pool[THREADS] * CACHE_LINE_WORDS + _SHARE)
        share = atomic_load(word)
        while share % _END < share // _END:
            task, rest = (share // _END - 1, share - _END) if hop else (share % _END, share + 1)
            if compare_and_swap(word, share, rest):
                _call(pool[_FUNCTION], task, thread, pool[_ARGUMENTS])
                word_at(pool[_WORK_ADDRESS])[0] += 1
                num_done += 1
            share = atomic_load(word)
    if num_done:
        advance(at(pool, _FINISHED), num_done, pool[_LAST_TASK])


@routine
def fetch_ahead(pool: Ints, thread: int) -> bool:
    """Prefetch a little of an idle thread's share of the next weights. Return False when done."""
    own, share_bytes = at(pool, _LINES + thread * CACHE_LINE_WORDS), pool[_AHEAD_BYTES] // pool[THREADS]
    if own[_FETCHING] != pool[_AHEAD]:
        own[_FETCHING], own[_FETCHED] = pool[_AHEAD], 0
    if own[_FETCHED] >= min(share_bytes, _MAX_FETCH_BYTES):
        return False
    fetch(own[_FETCHING] + thread * share_bytes + own[_FETCHED], _FETCH_STEP_BYTES)
    own[_FETCHED] += _FETCH_STEP_BYTES
    return True


@routine
def _wait(pool: Ints, thread: int, counter: int, awaited: int) -> bool:
    while atomic_load(at(pool, counter)) < awaited and fetch_ahead(pool, thread):
        pass
    return wait_until(at(pool, counter), awaited, at(pool, _LINES + thread * CACHE_LINE_WORDS + _NO_YIELDS_BEFORE))


@kernel
def serve(pool: Ints, thread: int) -> None:
    seen = 0
    while seen >= 0:  # for ever, but Numba needs a way out
        is_posted = _wait(pool, thread, _POSTED, seen + 1)
        while not is_posted:
            is_posted = sleep_until(at(pool, _POSTED), seen + 1)
        seen = atomic_load(at(pool, _POSTED))
        _work(pool, thread)


@routine
def run_job(pool: Ints, num_tasks: int, function: int, arguments: int) -> None:
    if num_tasks == 1:
        _call(function, 0, 0, arguments)
        word_at(pool[_WORK_ADDRESS])[0] += 1
        return
    pool[_FUNCTION], pool[_ARGUMENTS] = function, arguments
    pool[_LAST_TASK] += num_tasks
    for thread in range(pool[THREADS]):
        first, end = num_tasks * thread // pool[THREADS], num_tasks * (thread + 1) // pool[THREADS]
        atomic_store(at(pool, _LINES + thread * CACHE_LINE_WORDS + _SHARE), first + end * _END)
    advance(at(pool, _POSTED), 1, pool[_POSTED] + 1)
    _work(pool, 0)
    # Other threads still read the arguments, so only the watchdog may end this wait.
    while not _wait(pool, 0, _FINISHED, pool[_LAST_TASK]):
        pass


# A graph is its length and capacity in words, then its jobs. A job is three words, then its arguments.
GRAPH_LENGTH, GRAPH_CAPACITY, FIRST_JOB = range(3)
JOB_TASKS, JOB_FUNCTION, JOB_LENGTH, JOB_ARGUMENTS = range(4)


@routine
def _capture_and_run(pool: Ints, num_tasks: int, function: int, arguments: int, num_bytes: int) -> None:
    if pool[GRAPH]:
        graph, length = word_at(pool[GRAPH]), JOB_ARGUMENTS + -(-num_bytes // 8)
        job = word_at(pool[GRAPH] + 8 * graph[GRAPH_LENGTH])
        graph[GRAPH_LENGTH] += length
        if graph[GRAPH_LENGTH] <= graph[GRAPH_CAPACITY]:
            job[JOB_TASKS], job[JOB_FUNCTION], job[JOB_LENGTH] = num_tasks, function, length
            for i in range(length - JOB_ARGUMENTS):
                job[JOB_ARGUMENTS + i] = word_at(arguments)[i]
    run_job(pool, num_tasks, function, arguments)


def _call_routine(codegen: CodegenContext, function: Any, kinds: tuple[Any, ...], values: list[ir.Value]) -> Any:
    function.compile(kinds)
    compiled = function.overloads[kinds]
    codegen.context.add_linking_libs([compiled.library])
    return codegen.context.call_internal_no_propagate(codegen.builder, compiled.fndesc, compiled.signature, values)


def parallel(task: Callable[..., None]) -> Callable[..., None]:
    """Turn `task(index, thread, *arguments)` into `run(pool, num_tasks, *arguments)` for kernels."""
    compiled_task = routine(task)

    @primitive()
    def run(codegen: CodegenContext, pool: ir.Value, num_tasks: ir.Value, *arguments: ir.Value) -> None:
        builder, module = codegen.builder, codegen.builder.module
        frame = cgutils.alloca_once_value(builder, cgutils.pack_struct(builder, arguments))

        entry = ir.Function(module, _TASK_TYPE, module.get_unique_name(task.__name__))
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        index, thread, frame_address = entry.args
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(frame_address, frame.type)))
        kinds = (types.int64, types.int64, *codegen.types[2:])
        _call_routine(CodegenContext(codegen.context, inner, kinds), compiled_task, kinds, [index, thread, *unpacked])
        inner.ret_void()

        addresses = [builder.ptrtoint(each, I64) for each in (entry, frame)]
        job = [pool, num_tasks, *addresses, I64(codegen.context.get_abi_sizeof(frame.type.pointee))]
        _call_routine(codegen, _capture_and_run, (codegen.types[0], *[types.int64] * 4), job)

    return run


@parallel
def expect_reads(task: int, thread: int, pool: Ints, address: int, num_bytes: int) -> None:
    """Set the weights that waiting threads prefetch. This is a job, so that graphs capture it."""
    pool[_AHEAD], pool[_AHEAD_BYTES] = address, num_bytes
