"""The native half of the shared-memory collectives: a barrier that checks its peers, and a sum.

Ranks meet in rounds, and alternate between two sets of buffers. A rank reaches round r + 2 only
after all have arrived at r + 1, so by then nobody is still reading round r.
"""

from engine_wire.faults.progress import Collective
from workers.backends.cpu import progress
from workers.backends.cpu.jit import Floats, Ints, at, kernel
from workers.backends.cpu.threads import FAULT, fetch_ahead, parallel
from workers.backends.cpu.waiting import CACHE_LINE_WORDS, advance, atomic_load, wait_until

_ABORTED, _TIMED_OUT, _OUT_OF_STEP = 1, 2, 3
_PROBLEMS = {
    _ABORTED: "a peer failed",
    _TIMED_OUT: "a peer never arrived",
    _OUT_OF_STEP: "a peer is in another collective, or has another size",
}
_ALL_MAX = int(Collective.ALL_MAX)
ROUND_FLOATS = 2**16  # of a sum, so that they stay in the second-level cache

# Words of a rank's private state.
RANK, MAX_SLEEPS, ROUND, _NO_YIELDS_BEFORE = range(4)
STATE_WORDS = 4


def control_shape(tp: int) -> tuple[int, int]:
    """A cache line for the count of arrivals, and one for each rank's two latest calls."""
    return tp + 1, CACHE_LINE_WORDS


def check(pool: Ints) -> None:
    if fault := pool[FAULT]:
        raise ConnectionError(_PROBLEMS[fault])


@kernel
def meet(control: Ints, state: Ints, abort_flag: Ints, number: int, kind: int, size: int, pool: Ints) -> None:
    """Finish a round, or set the pool's fault. The caller has written to the buffers numbered state[ROUND] % 2."""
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
            pool[FAULT] = _OUT_OF_STEP


@parallel
def _all_reduce(
    task: int,
    thread: int,
    pool: Ints,
    control: Ints,
    state: Ints,
    abort_flag: Ints,
    slot_words: Ints,
    buffers: Floats,
    x: Floats,
    kind: int,
) -> None:
    number = progress.enter(slot_words, kind, x.size)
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
    progress.leave(slot_words)


@kernel
def all_reduce(
    pool: Ints, control: Ints, state: Ints, abort_flag: Ints, slot_words: Ints, buffers: Floats, x: Floats, kind: int
) -> None:
    """Sum x over the ranks in place, adding in rank order, or take its maximum. buffers: [2, tp, capacity]."""
    _all_reduce(pool, 1, pool, control, state, abort_flag, slot_words, buffers, x, kind)
