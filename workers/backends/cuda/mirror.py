"""Memory with a fixed address on the GPU, as a graph needs, and a pinned twin on the host."""

import torch


class Mirror:
    """Copies are queued on the stream, so the host's side must be left alone until the step's wait is over."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, place: torch.device) -> None:
        self._pinned = torch.zeros(shape, dtype=dtype, pin_memory=place.type == "cuda")
        self.host = self._pinned.numpy()
        self.device = torch.zeros(shape, dtype=dtype, device=place)

    def upload(self, end: int) -> None:
        self.device[:end].copy_(self._pinned[:end], non_blocking=True)

    def download(self, end: int, start: int = 0) -> None:
        self._pinned[start:end].copy_(self.device[start:end], non_blocking=True)
