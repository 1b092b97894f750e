"""Tensor-parallel sharding: which part of a model each rank holds, and its size in memory.

Query heads, MLP columns and the vocabulary (and a vision encoder's heads and MLP columns) are split into ranges whose
sizes differ by at most one. A rank holds every KV head that its query heads read, so some are replicated.
"""

from dataclasses import dataclass

from engine_wire.model.spec import HEAD, ITEM_BYTES, ModelSpec, projections_of
from engine_wire.options.config import EngineConfig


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
    encoder_heads: range
    encoder_mlp: range

    @property
    def embeddings(self) -> range:
        """This rank's embedding rows. The last rank also has the extra ones after the vocabulary."""
        is_last = self.vocab.stop == self.spec.vocab_size
        return range(self.vocab.start, self.vocab.stop + is_last * self.spec.num_extra_embeddings)

    @property
    def kv_head_of(self) -> list[int]:
        """The local KV head of each of this rank's query heads."""
        group = self.spec.num_heads // self.spec.num_kv_heads
        return [head // group - self.heads.start // group for head in self.heads]

    @property
    def kv_heads(self) -> range:
        start = self.heads.start // (self.spec.num_heads // self.spec.num_kv_heads)
        return range(start, start + self.kv_head_of[-1] + 1)

    def projections(self) -> dict[str, tuple[range, range]]:
        """Return this rank's (outputs, inputs) of each linear module of a layer."""
        size = self.spec.head_size
        queries, keys = (range(heads.start * size, heads.stop * size) for heads in (self.heads, self.kv_heads))
        return projections_of(range(self.spec.hidden_size), queries, keys, self.mlp)

    @property
    def num_weights(self) -> int:
        return self.weight_bytes(1)

    def weight_bytes(self, float_bytes: int) -> int:
        """Return the size of this rank's weights, ignoring biases and scales."""
        spec, head = self.spec, len(self.vocab) * self.spec.hidden_size
        sizes = {"embedding": head, HEAD: 0 if spec.tied_embeddings else head}
        sizes["encoder"] = self._num_encoder_weights()
        sizes["norms"] = (2 * spec.num_layers + 1) * spec.hidden_size
        for name, (outputs, inputs) in self.projections().items():
            sizes |= {spec.module_name(index, name): len(outputs) * len(inputs) for index in range(spec.num_layers)}
        return sum(size * (1 if name in spec.int8 else float_bytes) for name, size in sizes.items())

    def adapter_bytes(self, config: EngineConfig) -> int:
        """Return an upper bound on the size of this rank's LoRA slots."""
        widths = sum(len(outputs) + len(inputs) for outputs, inputs in self.projections().values())
        slot_bytes = self.spec.num_layers * widths * config.max_lora_rank * ITEM_BYTES[self.spec.dtype]
        return config.max_loras * slot_bytes if config.enable_lora else 0

    @property
    def cache_bytes_per_token(self) -> int:
        spec = self.spec
        return 2 * spec.num_cache_planes * len(self.kv_heads) * spec.head_size * ITEM_BYTES[spec.cache_dtype]

    def _num_encoder_weights(self) -> int:
        """Count this rank's encoder weights. Embeddings and the projector are replicated."""
        if (vision := self.spec.vision) is None or not vision.is_loaded:
            return 0
        in_layer = 4 * len(self.encoder_heads) * vision.head_size + 2 * len(self.encoder_mlp)
        embeddings = 3 * vision.patch_size**2 + len(vision.grids) * vision.vectors_per_image
        projector = self.spec.hidden_size * (vision.merged_side**2 + len(vision.tapped_layers))
        return vision.hidden_size * (vision.num_layers * in_layer + embeddings + projector)


def shards_of(spec: ModelSpec, tp: int) -> list[Shard]:
    in_encoder = (spec.vision.num_heads, spec.vision.mlp_size) if spec.vision else (0, 0)
    runs = (split(size, tp) for size in (spec.num_heads, spec.mlp_size, spec.vocab_size, *in_encoder))
    return [Shard(spec, *own) for own in zip(*runs, strict=True)]
