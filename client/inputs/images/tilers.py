"""Resizes and tiles images for the encoder, matching transformers' image processors pixel for pixel.

Those import torch, which takes seconds, and would convert every pixel to a float in this process.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image as Pillow

from engine_wire.model.images import Image, VisionSpec

from .settings import Idefics3Settings, MllamaSettings

_IDEFICS3_MAX_EDGE = 4096
_IDEFICS3_FRAME = "<fake_token_around_image>"


class Picture(NamedTuple):
    images: Sequence[Image]  # with no position yet
    replacement: str  # the text that replaces its placeholder in the prompt


class Idefics3Tiler:
    """Produces a grid of tiles, if splitting is on, followed by the whole image resized to one tile."""

    def __init__(self, settings: Idefics3Settings, vision: VisionSpec, placeholder: str) -> None:
        self.tokens_per_image = (vision.side // vision.merged_side) ** 2
        self._settings, self._vision = settings, vision
        self._run = placeholder * self.tokens_per_image

    def cut(self, picture: Pillow.Image, *, is_one_tile: bool) -> Picture:
        settings, size = self._settings, self._vision.tile_size
        if settings.do_resize:
            picture = picture.resize(_with_longest_edge(picture.size, settings.size.longest_edge), settings.resample)
        tiles, text = [], ""
        if settings.do_image_splitting and not is_one_tile:
            columns, rows = _whole_tiles(picture.size, size)
            picture = picture.resize((columns * size, rows * size), settings.resample)
            if rows * columns > 1:
                tiles = _tiles_of(picture, rows, columns, size)
                for row in range(1, rows + 1):
                    text += "".join(f"{_IDEFICS3_FRAME}<row_{row}_col_{n + 1}>{self._run}" for n in range(columns))
                    text += "\n"
                text += "\n"
        tiles.append(picture.resize((size, size), settings.resample).tobytes())
        images = [_image(tile, self.tokens_per_image, self._vision) for tile in tiles]
        return Picture(images, f"{text}{_IDEFICS3_FRAME}<global-img>{self._run}{_IDEFICS3_FRAME}")


class MllamaTiler:
    """Fits the image, with its aspect ratio kept, into the corner of a black grid of tiles."""

    tokens_per_image = 1

    def __init__(self, settings: MllamaSettings, vision: VisionSpec, placeholder: str, num_slots: int) -> None:
        self._settings, self._vision = settings, vision
        self._placeholder = placeholder
        self._num_slots = num_slots

    def cut(self, picture: Pillow.Image, *, is_one_tile: bool) -> Picture:
        vision, size, (width, height) = self._vision, self._vision.tile_size, picture.size

        def misfit(grid: tuple[int, int]) -> tuple[float, ...]:
            """Rank a grid: the least upscaling, or else the least downscaling, and then the fewest tiles."""
            scale = min(grid[0] * size / height, grid[1] * size / width)
            return scale < 1, scale if scale >= 1 else -scale, math.prod(grid)

        max_tiles = 1 if is_one_tile else self._settings.max_image_tiles
        rows, columns = grid = min((each for each in vision.grids if math.prod(each) <= max_tiles), key=misfit)
        # A picture is enlarged to fill one tile, but no further.
        new_width, new_height = min(max(width, size), columns * size), min(max(height, size), rows * size)
        if new_width / width < new_height / height:
            new_height = min(int(height * (new_width / width)) or 1, new_height)
        else:
            new_width = min(int(width * (new_height / height)) or 1, new_width)
        tiles = _tiles_of(picture.resize((new_width, new_height), self._settings.resample), rows, columns, size)
        image = _image(b"".join(tiles), self._num_slots, vision, len(tiles), vision.grids.index(grid))
        return Picture([image], self._placeholder)


def _image(pixels: bytes, num_slots: int, vision: VisionSpec, num_tiles: int = 1, grid: int = 0) -> Image:
    digest = hashlib.sha256(pixels).digest() + grid.to_bytes(2)
    return Image(0, num_slots, vision.vectors_per_image, digest, pixels, num_tiles, grid)


def _tiles_of(picture: Pillow.Image, rows: int, columns: int, size: int) -> list[bytes]:
    """Cut the image into tiles, padded with black."""
    corners = [(column * size, row * size) for row in range(rows) for column in range(columns)]
    return [picture.crop((left, top, left + size, top + size)).tobytes() for left, top in corners]


def _with_longest_edge(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """Scale a size. The shorter edge is made even, unless it must shrink again."""
    size = _in_proportion(size, edge)
    shorter = max(min(size) + min(size) % 2, 1)
    size = (edge, shorter) if size[0] >= size[1] else (shorter, edge)
    if max(size) > _IDEFICS3_MAX_EDGE:
        size = _in_proportion(size, _IDEFICS3_MAX_EDGE)
    return max(size[0], 1), max(size[1], 1)


def _whole_tiles(size: tuple[int, int], tile_size: int) -> tuple[int, int]:
    """Return columns and rows. The longer edge is rounded up to whole tiles first."""
    width, height = _in_proportion(size, -(-max(size) // tile_size) * tile_size)
    return max(1, -(-width // tile_size)), max(1, -(-height // tile_size))


def _in_proportion(size: tuple[int, int], longest: int) -> tuple[int, int]:
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)
