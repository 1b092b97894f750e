"""The embedding and the output head: a vector for each token, split by vocabulary."""

from collections.abc import Callable

from engine_wire.model_spec import HEAD
from workers.checkpoint import Checkpoint
from workers.kernels import Tensor
from workers.layers import Module, RankContext
from workers.layers.linear import Product, load_input_scale


class Embedding:
    def __init__(self, context: RankContext, checkpoint: Checkpoint) -> None:
        part, spec = context.shard.vocab, context.shard.spec
        self._kernels, self._collectives = context.kernels, context.collectives
        self._first_token_id = part.start
        self.table = self._kernels.load_matrix(
            checkpoint.weight(f"{spec.embedding_name}.weight", (spec.vocab_size, spec.hidden_size), part)
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._collectives.all_reduce(self._kernels.embed(self.table, token_ids - self._first_token_id))


class Head:
    def __init__(self, context: RankContext, checkpoint: Checkpoint, embedding: Embedding) -> None:
        spec = context.shard.spec
        self._collectives = context.collectives
        self._parts = [shard.vocab for shard in context.shards]
        self._project: Callable[[Tensor], Tensor]
        if spec.tied_embeddings:
            self._project = lambda x: context.kernels.linear(x, embedding.table)
        else:
            module = Module(HEAD, (spec.vocab_size, spec.hidden_size), context.shard.vocab, range(spec.hidden_size))
            self._project = Product(
                context, checkpoint, [module], load_input_scale(context, checkpoint, module)
            ).forward

    def logits(self, x: Tensor) -> Tensor:
        return self._collectives.all_gather(self._project(x), self._parts)
