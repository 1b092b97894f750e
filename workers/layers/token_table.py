"""A vector for each token, split by vocabulary: the embedding, the output head, or both when tied."""

from workers.checkpoint import Checkpoint
from workers.kernels import Tensor
from workers.layers import RankContext


class TokenTable:
    def __init__(self, context: RankContext, checkpoint: Checkpoint, name: str) -> None:
        part, spec = context.shard.vocab, context.shard.spec
        self._kernels, self._collectives = context.kernels, context.collectives
        self._first_token_id = part.start
        self._parts = [shard.vocab for shard in context.shards]
        self._table = self._kernels.load_matrix(
            checkpoint.weight(f"{name}.weight", (spec.vocab_size, spec.hidden_size), part)
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._collectives.all_reduce(self._kernels.embed(self._table, token_ids - self._first_token_id))

    def logits(self, x: Tensor) -> Tensor:
        return self._collectives.all_gather(self._kernels.linear(x, self._table), self._parts)
