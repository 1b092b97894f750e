"""Vision encoder operations in torch. They work on thousands of vectors, so launch overhead is negligible."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import attention, functional

from workers.backends.kernels import HostFloats
from workers.backends.reference.torch_weights import Fill, TorchLoader

# Operations run in pieces of about this many multiply-adds, so that a long one shows progress.
_PIECE_WORK_ON_CPU, _PIECE_WORK_ON_GPU = 2**31, 2**41
# Not cuDNN's, which compiles a kernel for each new shape.
_BACKENDS = [attention.SDPBackend.FLASH_ATTENTION, attention.SDPBackend.EFFICIENT_ATTENTION, attention.SDPBackend.MATH]


class TorchEncoder(TorchLoader):
    """The base class of the reference and Triton kernels."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, fill: Fill, count_work: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(dtype, device, fill)
        self._count_work = count_work
        self._piece_work = _PIECE_WORK_ON_CPU if device.type == "cpu" else _PIECE_WORK_ON_GPU

    def from_host(self, values: HostFloats) -> Tensor:
        return self._send(torch.from_numpy(values)).to(self._dtype)

    def keep(self, x: Tensor) -> Tensor:
        return x

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def gelu(self, x: Tensor, with_tanh: bool) -> Tensor:
        return functional.gelu(x, approximate="tanh" if with_tanh else "none")

    def encoder_attention(self, qkv: Tensor, head_size: int, num_real: int) -> Tensor:
        queries, keys, values = qkv.view(len(qkv), 3, -1, head_size).unbind(1)
        out = queries.new_empty(queries.shape)
        self._attend_fully(queries[:num_real], keys, values, out[:num_real])
        self._attend_fully(queries[num_real:], keys[:num_real], values[:num_real], out[num_real:])
        return out.flatten(1)

    def _attend_fully(self, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        """Attend without a mask. All tensors are [vectors, heads, head_size]."""
        num_queries = max(1, self._piece_work // (2 * keys.numel()))
        for start in range(0, len(queries), num_queries):
            self._count_work()
            q, k, v = (each.transpose(0, 1)[None] for each in (queries[start : start + num_queries], keys, values))
            with attention.sdpa_kernel(_BACKENDS):
                out[start : start + num_queries] = functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)

    def _send(self, values: Tensor) -> Tensor:
        """Upload asynchronously. torch does not reuse the pinned memory until the stream has read it."""
        return (values.pin_memory() if self._device.type == "cuda" else values).to(self._device, non_blocking=True)
