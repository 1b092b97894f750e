"""The gated MLP, split by its inner columns."""

from workers.checkpoint import Checkpoint
from workers.kernels import Tensor
from workers.layers import RankContext


class GatedMlp:
    def __init__(self, context: RankContext, checkpoint: Checkpoint, name: str) -> None:
        part, spec = context.shard.mlp, context.shard.spec
        self._kernels, self._collectives = context.kernels, context.collectives
        self._gate_up = self._kernels.load_gated_matrix(
            checkpoint.weight(f"{name}.gate_proj.weight", (spec.mlp_size, spec.hidden_size), part),
            checkpoint.weight(f"{name}.up_proj.weight", (spec.mlp_size, spec.hidden_size), part),
        )
        self._down = self._kernels.load_matrix(
            checkpoint.weight(
                f"{name}.down_proj.weight", (spec.hidden_size, spec.mlp_size), range(spec.hidden_size), part
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        kernels = self._kernels
        return self._collectives.all_reduce(kernels.linear(kernels.gated_linear(x, self._gate_up), self._down))
