"""Input preparation for cross-attention on a GPU: the mask, as metadata for the attention kernel."""

import itertools
from typing import NamedTuple

import torch

from workers.backends.cuda.kernels.attention import AttentionWork, ImageInputs
from workers.backends.cuda.kernels.tiling import NO_SPAN, SPAN_WORDS, Span, Tiling
from workers.backends.cuda.staging import Staging
from workers.models.cross_attention_mask import CrossAttentionMask, ImageShape, View


class ImageSizes(NamedTuple):
    num_tiles: int
    num_pieces: int


class StepImages:
    """Keys are numbered across a row's images as if each had the largest size. `fills` masks the unused ones."""

    def __init__(
        self, tiling: Tiling, shape: ImageShape, max_rows: int, max_tokens: int, max_images: int, device: torch.device
    ) -> None:
        self._tiling, self._shape = tiling, shape
        self._keys_per_image = shape.planes * shape.blocks * tiling.shape.block_size
        capacities = {
            "exposures": max_tokens,
            "piece_edges": max_rows + 1,
            "tiles": SPAN_WORDS * max_tokens,
            "pieces": SPAN_WORDS * tiling.max_pieces(max_rows),
            "block_ids": max_rows * max_images * shape.blocks,
            "fills": max_tokens * max_images,
        }
        self._staging = Staging(capacities, device)

    def stage(self, mask: CrossAttentionMask, lengths: list[int], num_padding: int) -> ImageSizes:
        """`lengths` is each row's number of tokens."""
        tiling, put = self._tiling, self._staging.put
        table_starts = [0, *itertools.accumulate(map(len, mask.tables))]
        fill_starts = itertools.accumulate((len(view.fills) for view in mask.views), initial=0)
        piece_length = tiling.length_for(sum(len(self._keys(view)) for view in mask.views if lengths[view.row] == 1))
        tiles: list[Span] = []
        pieces: list[Span] = []
        counts = [0] * (len(lengths) + num_padding)
        for view, fill_start in zip(mask.views, fill_starts, strict=False):
            keys, offsets = self._keys(view), (fill_start, table_starts[view.row])
            if lengths[view.row] == 1:
                starts = keys[::piece_length]
                pieces += [Span(view.first_token, 1, *offsets, at, min(at + piece_length, keys.stop)) for at in starts]
                counts[view.row] = len(starts)
            else:
                tokens = range(view.first_token, view.first_token + view.num_tokens)
                for first in tokens[:: tiling.tile_tokens]:
                    num_tokens = min(tiling.tile_tokens, tokens.stop - first)
                    tiles.append(Span(first, num_tokens, *offsets, keys.start, keys.stop))
        if pieces:
            pieces += [NO_SPAN] * (tiling.max_pieces(len(counts)) - len(pieces))
        put("exposures", mask.exposures.tolist(), [0] * num_padding)
        put("piece_edges", itertools.accumulate(counts, initial=0))
        put("tiles", *tiles)
        put("pieces", *pieces)
        put("block_ids", *mask.tables)
        put("fills", *(view.fills for view in mask.views))
        self._staging.upload()
        return ImageSizes(len(tiles), len(pieces))

    def for_attention(self, sizes: ImageSizes, of_tokens: AttentionWork) -> ImageInputs:
        get = self._staging.get
        division = of_tokens._replace(
            block_ids=get("block_ids"),
            tiles=get("tiles").view(-1, SPAN_WORDS)[: sizes.num_tiles],
            pieces=get("pieces").view(-1, SPAN_WORDS)[: sizes.num_pieces],
            piece_edges=get("piece_edges"),
        )
        return ImageInputs(division, self._shape, get("fills"), get("exposures"))

    def _keys(self, view: View) -> range:
        seen = [image for image, fill in enumerate(view.fills) if fill]
        return range(seen[0] * self._keys_per_image, seen[-1] * self._keys_per_image + view.fills[seen[-1]])
