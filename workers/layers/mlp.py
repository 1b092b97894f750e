"""The SwiGLU MLP: column-parallel gate and up, row-parallel down."""

from engine_wire.model.spec import GATE_UP, MLP_OUT
from workers.backends.kernels import Tensor
from workers.layers import RankContext, StepContext
from workers.layers.linear import Linear


class GatedMlp:
    def __init__(self, context: RankContext, layer: int) -> None:
        self._collectives = context.collectives
        self.gate_up = Linear(context, layer, GATE_UP, gated=True)
        self.down = Linear(context, layer, [MLP_OUT])

    def forward(self, x: Tensor, step: StepContext) -> Tensor:
        return self._collectives.all_reduce(self.down.forward(self.gate_up.forward(x, step), step))
