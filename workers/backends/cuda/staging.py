"""Persistent buffers: GPU memory at a fixed address, as CUDA graphs need, with a pinned copy on the host."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np
import torch

_ALIGNMENT_WORDS = 4


class CpuGpuBuffer:
    """Copies are queued on the stream, so `host` must not be touched until the step's wait is over."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._pinned = torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")
        self.host = self._pinned.numpy()
        self.device = torch.zeros(shape, dtype=dtype, device=device)

    def upload(self, end: int) -> None:
        self.device[:end].copy_(self._pinned[:end], non_blocking=True)

    def download(self, end: int, start: int = 0) -> None:
        self._pinned[start:end].copy_(self.device[start:end], non_blocking=True)


class Staging:
    """Named int32 arrays at fixed offsets in one buffer, which is uploaded in one copy."""

    def __init__(self, capacities: Mapping[str, int], device: torch.device) -> None:
        """The copy stops where the last array's contents end, so that should be the emptiest."""
        self._spans: dict[str, slice] = {}
        end = 0
        for name, capacity in capacities.items():
            self._spans[name] = slice(end, end + capacity)
            end += capacity + -capacity % _ALIGNMENT_WORDS
        self._buffer = CpuGpuBuffer((end,), torch.int32, device)
        self._end = 0

    def put(self, name: str, *runs: Iterable[int]) -> None:
        values, span = np.fromiter(itertools.chain(*runs), np.int32), self._spans[name]
        self._buffer.host[span][: len(values)] = values
        self._end = max(self._end, span.start + len(values))

    def upload(self) -> None:
        self._buffer.upload(self._end)
        self._end = 0

    def get(self, name: str) -> torch.Tensor:
        return self._buffer.device[self._spans[name]]
