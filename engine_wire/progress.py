"""Progress slots: each rank's position in shared memory, readable without that rank's help.

A rank writes only its own slot, one aligned word at a time. A reader may see words from two moments,
which is harmless: a verdict is made only on slots that have stopped changing.
"""

import enum
import mmap
import os
import time

from msgspec import Struct


class Phase(enum.IntEnum):
    STARTING = 0
    LOADING = 1
    IDLE = 2
    FORWARD = 3
    SAMPLING = 4


class Collective(enum.IntEnum):
    NONE = 0
    ALL_REDUCE = 1
    ALL_GATHER = 2


class Progress(Struct, frozen=True):
    epoch: int = 0
    step: int = 0
    phase: str = "starting"
    layer: int = 0
    entered: int = 0  # collectives entered in this epoch, which is the number of the latest
    left: int = 0
    collective: str = "none"
    collective_size: int = 0
    entered_ns: int = 0  # on the rank's monotonic clock
    work: int = 0  # rises inside long operations

    @property
    def in_collective(self) -> bool:
        return self.entered > self.left


_EPOCH, _STEP, _PHASE, _LAYER, _ENTERED, _LEFT, _COLLECTIVE, _SIZE, _ENTERED_NS, _WORK, _HEARTBEATS = range(11)
_SLOT_WORDS = 16  # whole cache lines


class Slot:
    def __init__(self, words: memoryview) -> None:
        self._words = words
        self.work_counter = words[_WORK : _WORK + 1]

    def begin(self, epoch: int, step: int, phase: Phase) -> None:
        self._words[_EPOCH], self._words[_STEP], self._words[_LAYER] = epoch, step, 0
        self.set_phase(phase)

    def set_phase(self, phase: Phase) -> None:
        self._words[_PHASE] = phase

    def set_layer(self, layer: int) -> None:
        self._words[_LAYER] = layer

    def enter(self, collective: Collective, size: int) -> int:
        """Record entering the next collective, and return its number."""
        words = self._words
        words[_COLLECTIVE], words[_SIZE], words[_ENTERED_NS] = collective, size, time.monotonic_ns()
        words[_ENTERED] += 1
        return words[_ENTERED]

    def leave(self) -> None:
        self._words[_LEFT] = self._words[_ENTERED]

    def count_work(self) -> None:
        self._words[_WORK] += 1

    def beat(self) -> None:
        self._words[_HEARTBEATS] += 1

    @property
    def heartbeats(self) -> int:
        return self._words[_HEARTBEATS]

    def read(self) -> Progress:
        epoch, step, phase, layer, entered, left, collective, size, entered_ns, work = self._words[:_HEARTBEATS]
        phase_name = Phase(phase).name.lower()
        collective_name = Collective(collective).name.lower().replace("_", "-")
        return Progress(epoch, step, phase_name, layer, entered, left, collective_name, size, entered_ns, work)


class Board:
    """Every rank's slot, and a flag that tells ranks to stop waiting for each other."""

    def __init__(self, fd: int, tp: int) -> None:
        size = 8 * _SLOT_WORDS * (tp + 1)
        os.ftruncate(fd, size)
        self._memory = mmap.mmap(fd, size)
        words = memoryview(self._memory).cast("q")
        self.slots = [Slot(words[rank * _SLOT_WORDS : (rank + 1) * _SLOT_WORDS]) for rank in range(tp)]
        self.abort_flag = words[-1:]

    def clear(self) -> None:
        self._memory[:] = bytes(len(self._memory))
