"""Collectives through torch.distributed: NCCL on GPUs, gloo otherwise."""

import os
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import distributed
from torch.nn import functional

from workers.kernels import Tensor


class DistributedTransport:
    def __init__(self, fd: int, rank: int, tp: int, *, backend: str, timeout_s: float) -> None:
        """The ranks meet in the empty memory file `fd`: a TCP store would listen on every interface."""
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0")
        timeout = timedelta(seconds=timeout_s)
        store = distributed.FileStore(f"/proc/self/fd/{fd}", tp)  # type: ignore[attr-defined]
        store.set_timeout(timeout)
        device = torch.device("cuda", rank) if backend == "nccl" else None
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=tp, timeout=timeout, device_id=device
        )
        self._tp = tp
        self._backend = backend

    def all_reduce(self, x: Tensor, number: int) -> None:
        tensor = torch.as_tensor(x)
        if self._backend == "nccl":
            distributed.all_reduce(tensor)
            return
        # Beyond two ranks, the order of gloo's own sum depends on an element's place in the tensor.
        first, second, *others = self._gather(tensor)
        torch.add(first, second, out=tensor)
        for part in others:
            tensor += part

    def all_gather(self, x: Tensor, columns: Sequence[range], number: int) -> Tensor:
        padded = functional.pad(torch.as_tensor(x), (0, max(map(len, columns)) - x.shape[1]))
        whole = torch.cat([part[:, : len(run)] for part, run in zip(self._gather(padded), columns, strict=True)], 1)
        return whole if isinstance(x, torch.Tensor) else whole.numpy()

    def _gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self._tp)]
        distributed.all_gather(parts, tensor)
        return parts
