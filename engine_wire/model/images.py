"""Images, and the part of a model that reads them. There are two ways:

- Inline (Idefics3). Each tile is encoded by itself, and its vectors replace the embeddings of a run of tokens.
- By cross-attention (Mllama). A picture's tiles are encoded together, and some layers attend to the result. Those
  keys and values take whole blocks at the start of the sequence's table, as if they were tokens before position 0.
"""

from typing import Literal

from msgspec import Struct


class Image(Struct, frozen=True, array_like=True, gc=False):
    """What one run of the encoder takes."""

    position: int  # in the prompt, of the first token that stands for it
    num_slots: int  # that it takes in the KV cache
    cost: int  # against a step's budget of tokens
    digest: bytes
    pixels: bytes  # [tiles, height, width, RGB]
    num_tiles: int = 1
    grid: int = 0  # how the tiles are arranged: an index of VisionSpec.grids

    def __repr__(self) -> str:
        return f"<image {self.digest.hex()[:8]} at {self.position}>"


class VisionSpec(Struct, frozen=True, kw_only=True):
    family: Literal["idefics3", "mllama"]
    token_id: int  # that stands for an image in a prompt
    tile_size: int  # in pixels
    patch_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    norm_eps: float
    has_tanh_gelu: bool
    # By channel: the encoder takes pixel * scale + shift.
    pixel_scales: tuple[float, ...] = (1.0,) * 3
    pixel_shifts: tuple[float, ...] = (0.0,) * 3

    # Idefics3
    merged_side: int = 1  # a square of this many patches a side becomes one token

    # Mllama
    cross_layers: tuple[int, ...] = ()  # of the decoder
    max_tiles: int = 1  # a picture with fewer is padded
    num_gated_layers: int = 0  # the last of the encoder's
    tapped_layers: tuple[int, ...] = ()  # their outputs are projected along with the last layer's

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def side(self) -> int:
        """Of a tile, in patches."""
        return self.tile_size // self.patch_size

    @property
    def vectors_per_tile(self) -> int:
        """In the encoder. Mllama has a class vector before the patches."""
        return self.side**2 + (self.family == "mllama")

    @property
    def vectors_per_image(self) -> int:
        return self.max_tiles * self.vectors_per_tile

    @property
    def grids(self) -> list[tuple[int, int]]:
        """The rows and columns that tiles may form, in the order of the model's embeddings for them."""
        most = self.max_tiles
        return [(rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1)]
