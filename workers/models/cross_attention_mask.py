"""The cross-attention mask: which images each token of a step attends to.

A token sees the last image before it and any adjacent to that one, but not their padding tiles. As in transformers, a
token before the first image sees all images, padding included, and skips only the layers' MLPs.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_wire.messages.rank_messages import Row
from engine_wire.model.spec import ModelSpec


class Exposure(enum.IntEnum):
    """Where a token stands relative to its sequence's images, which decides how its layers are gated."""

    NO_IMAGES = 0
    BEFORE_IMAGES = 1
    AFTER_AN_IMAGE = 2


class ImageShape(NamedTuple):
    """An image's KV layout in one layer: `blocks` blocks of the first plane, the same of the next, and so on."""

    planes: int
    blocks: int

    @classmethod
    def of(cls, spec: ModelSpec, block_size: int) -> "ImageShape":
        return cls(spec.planes_per_cross_layer, spec.blocks_per_image(block_size))


class View(NamedTuple):
    """Consecutive tokens of one row that attend to the same vectors."""

    row: int
    first_token: int  # index in the step
    num_tokens: int
    fills: tuple[int, ...]  # by image of the row: how many of its leading vectors are visible


@dataclass(frozen=True)
class CrossAttentionMask:
    shape: ImageShape
    tables: Sequence[Sequence[int]]  # by row: the blocks of its images
    views: Sequence[View]
    exposures: NDArray[np.int64]  # [tokens]

    @classmethod
    def of(cls, rows: Sequence[Row], shape: ImageShape, vectors_per_tile: int, max_tiles: int) -> "CrossAttentionMask":
        views, exposures = [], np.zeros(sum(len(row.token_ids) for row in rows), np.int64)
        end_in_step = 0
        for index, row in enumerate(rows):
            end_in_step += len(row.token_ids)
            edges = [0, *(position for position, _ in row.cross_images), row.end] if row.cross_images else []
            for num_passed in range(len(edges) - 1):
                start, end = max(row.start, edges[num_passed]), min(row.end, edges[num_passed + 1])
                if start < end:
                    first = end_in_step - row.end + start
                    fills = tuple(vectors_per_tile * count for count in _tiles_seen(row, num_passed, max_tiles))
                    views.append(View(index, first, end - start, fills))
                    exposure = Exposure.AFTER_AN_IMAGE if num_passed else Exposure.BEFORE_IMAGES
                    exposures[first : first + end - start] = exposure
        return cls(shape, [row.block_ids[: len(row.cross_images) * shape.blocks] for row in rows], views, exposures)


def _tiles_seen(row: Row, num_passed: int, max_tiles: int) -> list[int]:
    """Return how many tiles of each image are visible to a token that follows `num_passed` images."""
    if not num_passed:
        return [max_tiles] * len(row.cross_images)
    last_position = row.cross_images[num_passed - 1][0]
    return [
        num_tiles if index < num_passed and last_position - position == num_passed - 1 - index else 0
        for index, (position, num_tiles) in enumerate(row.cross_images)
    ]
