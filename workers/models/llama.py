"""Llama."""

from collections.abc import Sequence

from workers.checkpoint import Checkpoint
from workers.kernels import AttentionInputs, LayerCache, Tensor
from workers.layers import RankContext
from workers.layers.attention import Attention
from workers.layers.mlp import GatedMlp
from workers.layers.norm import AddNorm
from workers.layers.token_table import TokenTable


class DecoderLayer:
    def __init__(self, context: RankContext, checkpoint: Checkpoint, name: str) -> None:
        self.attention_norm = AddNorm(context, checkpoint, f"{name}.input_layernorm")
        self.attention = Attention(context, checkpoint, f"{name}.self_attn")
        self.mlp_norm = AddNorm(context, checkpoint, f"{name}.post_attention_layernorm")
        self.mlp = GatedMlp(context, checkpoint, f"{name}.mlp")

    def forward(
        self, x: Tensor, residual: Tensor | None, cache: LayerCache, inputs: AttentionInputs
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm.forward(x, residual)
        x, residual = self.mlp_norm.forward(self.attention.forward(x, cache, inputs), residual)
        return self.mlp.forward(x), residual


class Llama:
    def __init__(self, context: RankContext, checkpoint: Checkpoint) -> None:
        spec = context.shard.spec
        self._slot = context.slot
        self.embedding = TokenTable(context, checkpoint, "model.embed_tokens")
        self.layers = []
        for index in range(spec.num_layers):
            self._slot.set_layer(index)
            self.layers.append(DecoderLayer(context, checkpoint, f"model.layers.{index}"))
        self.norm = AddNorm(context, checkpoint, "model.norm")
        self.head = self.embedding if spec.tied_embeddings else TokenTable(context, checkpoint, "lm_head")

    def forward(self, x: Tensor, caches: Sequence[LayerCache], inputs: AttentionInputs) -> Tensor:
        """From embeddings to the last hidden states, both [tokens, hidden]."""
        residual = None
        for index, layer in enumerate(self.layers):
            self._slot.set_layer(index)
            x, residual = layer.forward(x, residual, caches[index], inputs)
        return self.norm.forward(x, residual)[0]
