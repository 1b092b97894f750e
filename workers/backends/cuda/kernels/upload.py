"""Weight upload to the GPU, which is most of a replacement rank's startup time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from workers.weights.checkpoint import Weight

_BUFFER_BYTES = 64 * 2**20
_MAX_THREADS = 8


class Uploader:
    """Copies the mapped checkpoint into pinned memory on several threads, for the GPU to read at bus speed."""

    def __init__(self, device: torch.device, num_threads: int) -> None:
        self._buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._num_threads = min(num_threads, _MAX_THREADS)
        self._pool = ThreadPoolExecutor(self._num_threads, "upload")

    def fill(self, target: torch.Tensor, weight: Weight) -> None:
        for start, part in weight.pieces(_BUFFER_BYTES // target.itemsize):
            staged = self._buffer[: part.nbytes]
            shares = np.array_split(staged.numpy().view(part.dtype).reshape(part.shape), self._num_threads)
            list(self._pool.map(np.copyto, shares, np.array_split(part, self._num_threads)))
            target[start : start + len(part)].copy_(staged.view(target.dtype).view(part.shape))
