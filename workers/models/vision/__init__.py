"""Image encoding for a step, before the decoder runs. engine_wire/model/images.py describes the two designs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from engine_wire.faults.injection import PlannedFault
from engine_wire.messages.rank_messages import Row
from engine_wire.model.images import Image, VisionSpec
from workers.backends.kernels import AttentionShape, LayerCache, Tensor
from workers.layers import RankContext
from workers.layers.cross_attention import CrossAttentionLayer
from workers.models.cross_attention_mask import CrossAttentionMask, ImageShape
from workers.models.decoder import Decoder
from workers.models.vision.idefics3 import Idefics3Encoder
from workers.models.vision.mllama import MllamaEncoder
from workers.runner.injection import injected
from workers.weights.checkpoint import Checkpoint

Faults = Sequence[PlannedFault]


class MultimodalBatch(NamedTuple):
    """What is left for the decoder."""

    rows: Sequence[Row]  # those with tokens, and with only the blocks of tokens
    inserts: Sequence[tuple[slice, Tensor]] = ()  # tokens of the step, and what replaces their embeddings
    mask: CrossAttentionMask | None = None

    def insert_into(self, embeddings: Tensor) -> Tensor:
        for tokens, vectors in self.inserts:
            embeddings[tokens] = vectors
        return embeddings


class Vision(Protocol):
    def encode_images(self, rows: Sequence[Row], faults: Faults, caches: Sequence[LayerCache]) -> MultimodalBatch:
        """It must see every plan. `faults` are this rank's."""

    def warm_up(self, caches: Sequence[LayerCache]) -> None:
        """Encode an image, and store anything of it in block 0."""


def load_vision(context: RankContext, model: Decoder) -> Vision:
    if (vision := context.shard.spec.vision) is None:
        return _NoImages()
    return _AttendedImages(context, vision, model) if vision.cross_layers else _InlineImages(context, vision)


class _NoImages:
    def encode_images(self, rows: Sequence[Row], faults: Faults, caches: Sequence[LayerCache]) -> MultimodalBatch:
        return MultimodalBatch(rows)

    def warm_up(self, caches: Sequence[LayerCache]) -> None:
        pass


class _Encoding:
    def __init__(self, context: RankContext, vision: VisionSpec) -> None:
        spec = context.shard.spec
        checkpoint = Checkpoint(spec.weight_files, spec.dtype, context.progress_slot.count_work)
        self._context, self._vision = context, vision
        self._encoder = (MllamaEncoder if vision.family == "mllama" else Idefics3Encoder)(context, vision, checkpoint)
        checkpoint.close()

    def blank(self) -> Image:
        return Image(0, 0, 0, b"", bytes(3 * self._vision.tile_size**2))

    def run(self, image: Image, faults: Faults = (), row_index: int = 0) -> Tensor:
        """[vectors, the decoder's hidden size]. A fault that this row sets off strikes here first."""
        context, own = self._context, [replace(each, rows=(0,)) for each in faults if row_index in each.rows]
        with injected(own, self._encoder.layers, [self._vision.vectors_per_image], context.collectives):
            vectors = self._encoder.encode(image)
        context.progress_slot.set_layer(0)
        return vectors


class _InlineImages:
    def __init__(self, context: RankContext, vision: VisionSpec) -> None:
        self._kernels, self._encoding = context.kernels, _Encoding(context, vision)
        self._held: dict[tuple[str, int], dict[int, Tensor]] = {}  # by sequence and position, from the last plan

    def encode_images(self, rows: Sequence[Row], faults: Faults, caches: Sequence[LayerCache]) -> MultimodalBatch:
        before, self._held = self._held, {}
        inserts, end_in_step = [], 0
        for index, row in enumerate(rows):
            end_in_step += len(row.token_ids)
            sequence, shift = (row.request_id, row.choice), end_in_step - row.end
            encoded = before.get(sequence, {})
            for image in row.images:
                encoded[image.position] = self._kernels.keep(self._encoding.run(image, faults, index))
            for position, vectors in encoded.items():
                start, end = max(position, row.start), min(position + len(vectors), row.end)
                if start < end:
                    inserts.append((slice(shift + start, shift + end), vectors[start - position : end - position]))
                    self._held.setdefault(sequence, {})[position] = vectors
        return MultimodalBatch(rows, inserts)

    def warm_up(self, caches: Sequence[LayerCache]) -> None:
        self._encoding.run(self._encoding.blank())


class _AttendedImages:
    def __init__(self, context: RankContext, vision: VisionSpec, model: Decoder) -> None:
        self._vision, self._encoding = vision, _Encoding(context, vision)
        self._attention = AttentionShape.of(context.shard, context.config.block_size)
        self._shape = ImageShape.of(context.shard.spec, context.config.block_size)
        self._layers = {i: layer for i, layer in enumerate(model.layers) if isinstance(layer, CrossAttentionLayer)}

    def encode_images(self, rows: Sequence[Row], faults: Faults, caches: Sequence[LayerCache]) -> MultimodalBatch:
        num_blocks, vision = self._shape.blocks, self._vision
        for index, row in enumerate(rows):
            for image in row.images:
                first = len(row.attended) * num_blocks + row.start // self._attention.block_size
                self._store(self._encoding.run(image, faults, index), caches, row.block_ids[first : first + num_blocks])
        rows = [row for row in rows if row.token_ids]
        if not any(row.attended for row in rows):
            return MultimodalBatch(rows)
        mask = CrossAttentionMask.of(rows, self._shape, vision.vectors_per_tile, vision.max_tiles)
        return MultimodalBatch(
            [replace(row, block_ids=row.block_ids[len(row.attended) * num_blocks :]) for row in rows], (), mask
        )

    def warm_up(self, caches: Sequence[LayerCache]) -> None:
        self._store(self._encoding.run(self._encoding.blank()), caches, [0] * self._shape.blocks)

    def _store(self, vectors: Tensor, caches: Sequence[LayerCache], block_ids: Sequence[int]) -> None:
        for index, layer in self._layers.items():
            layer.store(vectors, caches[index], self._attention, block_ids)
