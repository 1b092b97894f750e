"""Which part of a model each rank holds.

Query heads, MLP columns and the vocabulary are split into runs that differ by at most one. A rank
holds every KV head that its query heads read, so a KV head on a boundary is held twice.
"""

from dataclasses import dataclass

from engine_wire.model_spec import ITEM_BYTES, ModelSpec


def split(size: int, parts: int) -> list[range]:
    share, extra = divmod(size, parts)
    edges = [part * share + min(part, extra) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


@dataclass(frozen=True)
class Shard:
    spec: ModelSpec
    heads: range
    mlp: range
    vocab: range

    @property
    def kv_head_of(self) -> list[int]:
        """For each of this rank's query heads, which of its KV heads it reads."""
        group = self.spec.num_heads // self.spec.num_kv_heads
        return [head // group - self.heads.start // group for head in self.heads]

    @property
    def kv_heads(self) -> range:
        start = self.heads.start // (self.spec.num_heads // self.spec.num_kv_heads)
        return range(start, start + self.kv_head_of[-1] + 1)

    @property
    def num_weights(self) -> int:
        spec = self.spec
        per_layer = 2 * (len(self.heads) + len(self.kv_heads)) * spec.head_size + 3 * len(self.mlp) + 2
        tables = len(self.vocab) * (1 if spec.tied_embeddings else 2)
        return spec.hidden_size * (spec.num_layers * per_layer + tables + 1)

    @property
    def cache_bytes_per_token(self) -> int:
        spec = self.spec
        return 2 * spec.num_layers * len(self.kv_heads) * spec.head_size * ITEM_BYTES[spec.dtype]


def shards_of(spec: ModelSpec, tp: int) -> list[Shard]:
    runs = (split(size, tp) for size in (spec.num_heads, spec.mlp_size, spec.vocab_size))
    return [Shard(spec, heads, mlp, vocab) for heads, mlp, vocab in zip(*runs, strict=True)]
