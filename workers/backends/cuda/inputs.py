"""A step's rows as the kernels read them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from engine_wire.messages.rank_messages import Row
from workers.backends.cuda.kernels.attention import AttentionInputs, Division
from workers.backends.cuda.kernels.tiling import NO_SPAN, SPAN_WORDS, Span, Tiling
from workers.backends.cuda.staging import Staging
from workers.layers.rotary import Rotary
from workers.runner.lora_slots import Tile, max_tiles

_NO_TILE = (0, 0, 0)


@dataclass(frozen=True)
class Limits:
    """Of any one step."""

    num_rows: int
    num_tokens: int
    context_len: int
    num_adapters: int = 0


@dataclass(frozen=True)
class Extent:
    """All that a step's launches depend on. The rest is in the buffer."""

    num_rows: int
    num_tokens: int
    num_tiles: int
    num_pieces: int
    num_adapter_tiles: int


class StepInputs:
    def __init__(self, tiling: Tiling, limits: Limits, rotary: Rotary, place: torch.device) -> None:
        self._tiling = tiling
        self._frequencies = torch.from_numpy(rotary.frequencies).to(place)
        self._amplitude = rotary.amplitude
        self._num_adapters = limits.num_adapters
        self._first_heads = torch.tensor(tiling.shape.first_heads, dtype=torch.int32, device=place)
        capacities = {
            "token_ids": limits.num_tokens,
            "positions": limits.num_tokens,
            "slots": limits.num_tokens,
            "last_tokens": limits.num_rows,
            "piece_edges": limits.num_rows + 1,
            "tiles": SPAN_WORDS * tiling.max_tiles(limits.num_rows, limits.num_tokens),
            "pieces": SPAN_WORDS * tiling.max_pieces(limits.num_rows),
            "adapter_tiles": len(_NO_TILE) * max_tiles(limits.num_adapters, limits.num_tokens),
            "block_ids": limits.num_rows * -(-limits.context_len // tiling.shape.block_size),
        }
        self._staging = Staging(capacities, place)

    def stage(self, rows: Sequence[Row], num_padding: int = 0, adapter_tiles: Sequence[Tile] = ()) -> Extent:
        """Queue the copy. Padding is rows of one token that store nothing and attend to nothing."""
        last_tokens = [
            end - 1 for end in itertools.accumulate([len(row.token_ids) for row in rows] + [1] * num_padding)
        ]
        tiles, pieces, piece_edges = self._divide(rows)
        if pieces:
            pieces += [NO_SPAN] * (self._tiling.max_pieces(len(last_tokens)) - len(pieces))
        num_adapter_tiles = max_tiles(self._num_adapters, last_tokens[-1] + 1) if adapter_tiles else 0
        assert len(adapter_tiles) <= num_adapter_tiles, "the rows are not sorted by adapter"
        size, put = self._tiling.shape.block_size, self._staging.put
        places = [(row.block_ids, position) for row in rows for position in range(row.start, row.end)]

        put("token_ids", *(row.token_ids for row in rows), [0] * num_padding)
        put("positions", [position for _, position in places], [0] * num_padding)
        put("slots", [blocks[at // size] * size + at % size for blocks, at in places], [-1] * num_padding)
        put("last_tokens", last_tokens)
        put("piece_edges", piece_edges, piece_edges[-1:] * num_padding)
        put("tiles", *tiles)
        put("pieces", *pieces)
        put("adapter_tiles", *adapter_tiles, _NO_TILE * (num_adapter_tiles - len(adapter_tiles)))
        put("block_ids", *(row.block_ids for row in rows))
        self._staging.upload()
        return Extent(len(last_tokens), last_tokens[-1] + 1, len(tiles), len(pieces), num_adapter_tiles)

    def token_ids(self, extent: Extent) -> torch.Tensor:
        return self._staging.get("token_ids")[: extent.num_tokens]

    def adapter_tiles(self, extent: Extent) -> torch.Tensor | None:
        count = extent.num_adapter_tiles
        return self._staging.get("adapter_tiles").view(-1, len(_NO_TILE))[:count] if count else None

    def for_attention(self, extent: Extent) -> AttentionInputs:
        # The product is rounded to float32, as it was when the model was trained.
        angles = self._staging.get("positions")[: extent.num_tokens, None] * self._frequencies
        cos, sin = (each if self._amplitude == 1 else each * self._amplitude for each in (angles.cos(), angles.sin()))
        division = Division(
            self._tiling,
            self._first_heads,
            self._staging.get("block_ids"),
            self._staging.get("tiles").view(-1, SPAN_WORDS)[: extent.num_tiles],
            self._staging.get("pieces").view(-1, SPAN_WORDS)[: extent.num_pieces],
            self._staging.get("piece_edges"),
            self._staging.get("last_tokens")[: extent.num_rows],
        )
        return AttentionInputs(division, cos, sin, self._staging.get("slots"))

    def _divide(self, rows: Sequence[Row]) -> tuple[list[Span], list[Span], list[int]]:
        tiling = self._tiling
        piece_length = tiling.piece_length(row.end for row in rows if len(row.token_ids) == 1)
        tiles: list[Span] = []
        pieces: list[Span] = []
        piece_edges, token, table_start = [0], 0, 0
        for row in rows:
            if len(row.token_ids) == 1:
                pieces += tiling.pieces_of(token, row.end, table_start, piece_length)
            else:
                tiles += tiling.tiles_of(token, row.start, row.end, table_start)
            piece_edges.append(len(pieces))
            token += len(row.token_ids)
            table_start += len(row.block_ids)
        return tiles, pieces, piece_edges
