"""The residual sum and RMS norm, repeated on every rank."""

from workers.checkpoint import Checkpoint
from workers.kernels import Tensor
from workers.layers import RankContext


class AddNorm:
    def __init__(self, context: RankContext, checkpoint: Checkpoint, name: str) -> None:
        spec = context.shard.spec
        self._kernels, self._eps = context.kernels, spec.norm_eps
        self._weight = self._kernels.load_vector(checkpoint.weight(f"{name}.weight", (spec.hidden_size,)))

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._kernels.add_norm(x, residual, self._weight, self._eps)
