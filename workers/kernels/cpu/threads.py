"""A pool of threads that run the tasks of a kernel, without the GIL.

Numba's own parallel loops start OpenMP, which does not survive a fork. These kernels are serial
code to Numba, so the fork server can load them once for every rank.

The caller posts a job, a function with a count of tasks, and works on it too. Threads claim tasks
one by one, so a thread that has lost its core holds up at most the task it is in.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from workers.kernels.cpu.jit import I32, I64, Ints, Pointer, Site, at, kernel, primitive, routine
from workers.kernels.cpu.waiting import (
    CACHE_LINE_WORDS,
    advance,
    atomic_add,
    atomic_load,
    compare_and_swap,
    sleep_until,
    wait_until,
)

# Words of a pool. _POSTED and _FINISHED are counters, of jobs and of tasks, and never go back.
_POSTED, _UNCLAIMED, _TASKS, _FUNCTION, _ARGUMENTS, _LAST_TASK = 0, 2, 3, 4, 5, 6
_FINISHED = CACHE_LINE_WORDS
_UNWATCHED_WORK = _FINISHED + 2
THREADS, _WORK_ADDRESS = 2 * CACHE_LINE_WORDS, 2 * CACHE_LINE_WORDS + 1
_AHEAD = 3 * CACHE_LINE_WORDS
_WAITERS = 4 * CACHE_LINE_WORDS
_AHEAD_BYTES, _AHEAD_STEP_BYTES = 2**21, 1024

_TASK_TYPE = ir.FunctionType(ir.VoidType(), [I64, I64, I64])


def start_pool(num_threads: int, work_counter: Ints | None = None) -> Ints:
    """Start the helpers, which live as long as the process.

    `work_counter` rises with every task, so that one long kernel is seen to make progress. The pool
    keeps only its address.
    """
    pool = np.zeros(_WAITERS + num_threads, np.int64)
    pool[THREADS] = num_threads
    pool[_WORK_ADDRESS] = (pool[_UNWATCHED_WORK:] if work_counter is None else work_counter).ctypes.data
    for thread in range(1, num_threads):
        threading.Thread(target=serve, args=(pool, thread), name="kernels", daemon=True).start()
    return pool


@primitive()
def _call(site: Site, function: ir.Value, *arguments: ir.Value) -> None:
    site.builder.call(site.builder.inttoptr(function, _TASK_TYPE.as_pointer()), arguments)


@primitive(types.CPointer(types.int64))
def _word_at(site: Site, address: ir.Value) -> ir.Value:
    return site.builder.inttoptr(address, I64.as_pointer())


@primitive(types.int64)
def _address_of(site: Site, pointer: ir.Value) -> ir.Value:
    return site.builder.ptrtoint(pointer, I64)


@primitive()
def _fetch(site: Site, address: ir.Value) -> None:
    """A hint, so any address will do."""
    pointer = site.builder.inttoptr(address, cgutils.voidptr_t)
    site.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


@routine
def _work(pool: Ints, thread: int) -> None:
    """A job's words are read only after a claim, which keeps the job from ending under us."""
    while True:
        unclaimed = atomic_load(at(pool, _UNCLAIMED))
        if unclaimed == 0:
            return
        if compare_and_swap(at(pool, _UNCLAIMED), unclaimed, unclaimed - 1):
            _call(pool[_FUNCTION], pool[_TASKS] - unclaimed, thread, pool[_ARGUMENTS])
            _word_at(pool[_WORK_ADDRESS])[0] += 1
            advance(at(pool, _FINISHED), pool[_LAST_TASK])


@routine
def expect_reads(pool: Ints, start: Pointer) -> None:
    """The next job that reads much will start here. Until it comes, a helper fetches that into the cache."""
    pool[_AHEAD] = _address_of(start)


@kernel
def serve(pool: Ints, thread: int) -> None:
    seen = ahead = num_fetched = 0
    while seen >= 0:  # for ever, but Numba needs a way out
        if pool[_AHEAD] != ahead:
            ahead, num_fetched = pool[_AHEAD], 0
        while thread == 1 and ahead and num_fetched < _AHEAD_BYTES and atomic_load(at(pool, _POSTED)) == seen:
            for offset in range(num_fetched, num_fetched + _AHEAD_STEP_BYTES, 8 * CACHE_LINE_WORDS):
                _fetch(ahead + offset)
            num_fetched += _AHEAD_STEP_BYTES
        is_posted = wait_until(at(pool, _POSTED), seen + 1, at(pool, _WAITERS + thread))
        while not is_posted:
            is_posted = sleep_until(at(pool, _POSTED), seen + 1)
        seen = atomic_load(at(pool, _POSTED))
        _work(pool, thread)


@routine
def _run(pool: Ints, num_tasks: int, function: int, arguments: int) -> None:
    pool[_TASKS], pool[_FUNCTION], pool[_ARGUMENTS] = num_tasks, function, arguments
    pool[_LAST_TASK] += num_tasks
    atomic_add(at(pool, _UNCLAIMED), num_tasks)
    if num_tasks > 1:
        advance(at(pool, _POSTED), pool[_POSTED] + 1)
    _work(pool, 0)
    # Helpers still read this stack frame, so only the watchdog may end this wait.
    while not wait_until(at(pool, _FINISHED), pool[_LAST_TASK], at(pool, _WAITERS)):
        pass


def _call_routine(site: Site, function: Any, kinds: tuple[Any, ...], values: list[ir.Value]) -> Any:
    function.compile(kinds)
    compiled = function.overloads[kinds]
    site.context.add_linking_libs([compiled.library])
    return site.context.call_internal_no_propagate(site.builder, compiled.fndesc, compiled.signature, values)


def parallel(task: Callable[..., None]) -> Callable[..., None]:
    """Turn `task(index, thread, *arguments)` into `run(pool, num_tasks, *arguments)` for kernels."""
    compiled_task = routine(task)

    @primitive()
    def run(site: Site, pool: ir.Value, num_tasks: ir.Value, *arguments: ir.Value) -> None:
        builder, module = site.builder, site.builder.module
        frame = cgutils.alloca_once_value(builder, cgutils.pack_struct(builder, arguments))

        entry = ir.Function(module, _TASK_TYPE, module.get_unique_name(task.__name__))
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        index, thread, frame_address = entry.args
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(frame_address, frame.type)))
        kinds = (types.int64, types.int64, *site.types[2:])
        _call_routine(Site(site.context, inner, kinds), compiled_task, kinds, [index, thread, *unpacked])
        inner.ret_void()

        job = [pool, num_tasks, builder.ptrtoint(entry, I64), builder.ptrtoint(frame, I64)]
        _call_routine(site, _run, (site.types[0], *[types.int64] * 3), job)

    return run
