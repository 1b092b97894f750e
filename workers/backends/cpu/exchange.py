"""Native kernels for shared-memory collectives: a barrier that detects desyncs, and all-reduce.

Ranks synchronize in rounds, and alternate between two sets of buffers. A rank reaches round r + 2 only after all have
arrived at r + 1, so by then nobody is still reading round r.
"""

from engine_wire.faults.progress import Collective
from workers.backends.cpu import progress
from workers.backends.cpu.jit import Floats, Ints, at, kernel
from workers.backends.cpu.threads import FAULT, fetch_ahead, parallel
from workers.backends.cpu.waiting import CACHE_LINE_WORDS, advance, atomic_load, wait_until

_ABORTED, _TIMED_OUT, _DESYNC = 1, 2, 3
_ERRORS = {
    _ABORTED: "a peer failed",
    _TIMED_OUT: "a peer never arrived",
    _DESYNC: "a peer is in another collective, or has another size",
}
_ALL_MAX = int(Collective.ALL_MAX)
ROUND_FLOATS = 2**16  # per all-reduce round, to stay in L2

# Words of a rank's private state.
RANK, MAX_SLEEPS, ROUND, _NO_YIELDS_BEFORE = range(4)
STATE_WORDS = 4


def control_shape(tp: int) -> tuple[int, int]:
    """Return the barrier's shape: a cache line for the arrival count, and one for each rank's last two calls."""
    return tp + 1, CACHE_LINE_WORDS


def check(pool: Ints) -> None:
    if fault := pool[FAULT]:
        raise ConnectionError(_ERRORS[fault])


@kernel
def meet(control: Ints, state: Ints, abort_flag: Ints, number: int, kind: int, size: int, pool: Ints) -> None:
    """Wait at the barrier, or set the pool's FAULT. The caller has written buffer set state[ROUND] % 2."""
    tp = len(control) - 1
    call = (state[ROUND] % 2) * 3
    own = at(control, 1 + state[RANK], call)
    own[0], own[1], own[2] = number, kind, size
    state[ROUND] += 1

    advance(at(control), 1, state[ROUND] * tp)
    while atomic_load(at(control)) < state[ROUND] * tp and fetch_ahead(pool, 0):
        pass
    sleeps = 0
    while not wait_until(at(control), state[ROUND] * tp, at(state, _NO_YIELDS_BEFORE)):
        sleeps += 1
        is_aborted = atomic_load(at(abort_flag))
        if is_aborted or sleeps > state[MAX_SLEEPS]:
            pool[FAULT] = _ABORTED if is_aborted else _TIMED_OUT
            return
    for rank in range(tp):
        peer = at(control, 1 + rank, call)
        if peer[0] != number or peer[1] != kind or peer[2] != size:
            pool[FAULT] = _DESYNC


@parallel
def _all_reduce(
    task: int,
    thread: int,
    pool: Ints,
    control: Ints,
    state: Ints,
    abort_flag: Ints,
    words: Ints,
    buffers: Floats,
    x: Floats,
    kind: int,
) -> None:
    number = progress.enter(words, kind, x.size)
    for start in range(0, x.size, ROUND_FLOATS):
        count, side = min(ROUND_FLOATS, x.size - start), state[ROUND] % 2
        chunk, own = at(x, 0, start), at(buffers, side, state[RANK])
        for i in range(count):
            own[i] = chunk[i]
        meet(control, state, abort_flag, number, kind, x.size, pool)
        if pool[FAULT]:
            return
        total = at(buffers, side)
        for rank in range(1, buffers.shape[1]):
            addend = at(buffers, side, rank)
            for i in range(count):
                chunk[i] = max(total[i], addend[i]) if kind == _ALL_MAX else total[i] + addend[i]
            total = chunk
    progress.leave(words)


@kernel
def all_reduce(
    pool: Ints, control: Ints, state: Ints, abort_flag: Ints, words: Ints, buffers: Floats, x: Floats, kind: int
) -> None:
    """Sum (or max) x in place, in rank order. `words` is the progress slot. buffers: [2, tp, capacity]."""
    _all_reduce(pool, 1, pool, control, state, abort_flag, words, buffers, x, kind)
