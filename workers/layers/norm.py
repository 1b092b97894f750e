"""RMSNorm layers: fused with the residual add (replicated on every rank), and per head for QK norm."""

from workers.backends.kernels import Tensor
from workers.layers import RankContext
from workers.weights.checkpoint import Weight


class AddNorm:
    def __init__(self, context: RankContext, name: str) -> None:
        self._kernels, self._eps = context.kernels, context.spec.norm_eps
        self._weight = context.load_vector(f"{name}.weight", context.spec.hidden_size)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._kernels.add_norm(x, residual, self._weight, self._eps)


class HeadNorm:
    def __init__(self, context: RankContext, name: str, kinds: str = "qk") -> None:
        """`kinds` says what the input rows begin with: queries, keys, or both."""
        shard, spec = context.shard, context.spec
        self._kernels, self._eps = context.kernels, spec.norm_eps
        heads = [kind for kind in kinds for _ in (shard.heads if kind == "q" else shard.kv_heads)]
        by_head = [context.checkpoint.weight(f"{name}.{kind}_norm.weight", (spec.head_size,)) for kind in heads]
        self._weights = self._kernels.load_vector(Weight.joined(by_head)).reshape(-1, spec.head_size)

    def forward(self, qkv: Tensor) -> None:
        self._kernels.norm_heads(qkv, self._weights, self._eps)
