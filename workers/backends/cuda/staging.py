"""Named arrays of int32 at fixed places in one buffer, which goes up to the GPU in one copy."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from workers.backends.cuda.mirror import Mirror

_ALIGNMENT_WORDS = 4


class Staging:
    def __init__(self, capacities: Mapping[str, int], place: torch.device) -> None:
        """The copy stops where the last array's contents end, so that should be the emptiest."""
        self._places: dict[str, slice] = {}
        end = 0
        for name, capacity in capacities.items():
            self._places[name] = slice(end, end + capacity)
            end += capacity + -capacity % _ALIGNMENT_WORDS
        self._buffer = Mirror((end,), torch.int32, place)
        self._end = 0

    def put(self, name: str, *runs: Iterable[int]) -> None:
        values, place = np.fromiter(itertools.chain(*runs), np.int32), self._places[name]
        self._buffer.host[place][: len(values)] = values
        self._end = max(self._end, place.start + len(values))

    def upload(self) -> None:
        self._buffer.upload(self._end)
        self._end = 0

    def get(self, name: str) -> torch.Tensor:
        return self._buffer.device[self._places[name]]
