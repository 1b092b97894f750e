"""Image inputs and the vision encoder's spec. Models take images in one of two ways:

- Inline (Idefics3). Each tile is encoded by itself, and its vectors replace the embeddings of a run of tokens.
- By cross-attention (Mllama). An image's tiles are encoded together, and some layers attend to the result. Those
  keys and values take whole blocks at the start of the block table, like tokens before position 0.
"""

from typing import Literal

from msgspec import Struct


class Image(Struct, frozen=True, array_like=True, gc=False):
    """The input of one run of the encoder."""

    position: int  # of its first placeholder token in the prompt
    num_slots: int  # in the KV cache
    cost: int  # against a step's token budget
    digest: bytes
    pixels: bytes  # [tiles, height, width, RGB]
    num_tiles: int = 1
    grid: int = 0  # how the tiles are arranged: an index of VisionSpec.grids

    def __repr__(self) -> str:
        return f"<image {self.digest.hex()[:8]} at {self.position}>"


class VisionSpec(Struct, frozen=True, kw_only=True):
    family: Literal["idefics3", "mllama"]
    token_id: int  # the image placeholder
    tile_size: int  # in pixels
    patch_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    norm_eps: float
    has_tanh_gelu: bool
    is_loaded: bool = True  # false if no prompt may have an image
    # By channel: the encoder takes pixel * scale + shift.
    pixel_scales: tuple[float, ...] = (1.0,) * 3
    pixel_shifts: tuple[float, ...] = (0.0,) * 3

    # Idefics3
    merged_side: int = 1  # a square of this many patches a side becomes one token

    # Mllama
    cross_layers: tuple[int, ...] = ()  # of the decoder
    max_tiles: int = 1  # an image with fewer is padded
    num_gated_layers: int = 0  # at the end of the encoder
    tapped_layers: tuple[int, ...] = ()  # their outputs are projected along with the last layer's

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def side(self) -> int:
        """A tile's side, in patches."""
        return self.tile_size // self.patch_size

    @property
    def vectors_per_tile(self) -> int:
        """A tile's length in the encoder. Mllama has a class vector before the patches."""
        return self.side**2 + (self.family == "mllama")

    @property
    def vectors_per_image(self) -> int:
        return self.max_tiles * self.vectors_per_tile

    @property
    def grids(self) -> list[tuple[int, int]]:
        """The possible (rows, columns) of tiles, in the order of the model's embeddings for them."""
        most = self.max_tiles
        return [(rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1)]
