"""Self-attention, split by heads."""

from workers.checkpoint import Checkpoint
from workers.kernels import AttentionInputs, LayerCache, Tensor
from workers.layers import RankContext


class Attention:
    def __init__(self, context: RankContext, checkpoint: Checkpoint, name: str) -> None:
        shard, spec = context.shard, context.shard.spec
        self._kernels, self._collectives = context.kernels, context.collectives
        q_size, kv_size = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
        q_part = range(shard.heads.start * spec.head_size, shard.heads.stop * spec.head_size)
        kv_part = range(shard.kv_heads.start * spec.head_size, shard.kv_heads.stop * spec.head_size)
        self._qkv = self._kernels.load_matrix(
            checkpoint.weight(f"{name}.q_proj.weight", (q_size, spec.hidden_size), q_part),
            checkpoint.weight(f"{name}.k_proj.weight", (kv_size, spec.hidden_size), kv_part),
            checkpoint.weight(f"{name}.v_proj.weight", (kv_size, spec.hidden_size), kv_part),
        )
        self._out = self._kernels.load_matrix(
            checkpoint.weight(f"{name}.o_proj.weight", (spec.hidden_size, q_size), range(spec.hidden_size), q_part)
        )

    def forward(self, x: Tensor, cache: LayerCache, inputs: AttentionInputs) -> Tensor:
        kernels = self._kernels
        attended = kernels.attention(kernels.linear(x, self._qkv), cache, inputs)
        return self._collectives.all_reduce(kernels.linear(attended, self._out))
