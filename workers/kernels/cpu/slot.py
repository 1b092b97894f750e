"""Slot.enter and Slot.leave for kernels. In Python they would cost more than a small all-reduce does."""

from engine_wire.progress import (
    AT_LAYER,
    ENTERED,
    ENTERED_NS,
    KIND,
    LAYER,
    LEFT,
    LEFT_NS,
    RECORD_WORDS,
    RING,
    RING_LENGTH,
    SIZE,
    WAITED_NS,
)
from workers.kernels.cpu.jit import Ints, at, routine
from workers.kernels.cpu.waiting import atomic_add, now_ns


@routine
def enter(words: Ints, kind: int, size: int) -> int:
    number = int(words[ENTERED]) + 1
    record = at(words, RING + number % RING_LENGTH * RECORD_WORDS)
    record[KIND], record[SIZE], record[AT_LAYER], record[ENTERED_NS] = kind, size, words[LAYER], now_ns()
    atomic_add(at(words, ENTERED), 1)
    return number


@routine
def leave(words: Ints) -> None:
    record = at(words, RING + words[ENTERED] % RING_LENGTH * RECORD_WORDS)
    record[LEFT_NS] = now_ns()
    words[WAITED_NS] += record[LEFT_NS] - record[ENTERED_NS]
    atomic_add(at(words, LEFT), 1)
