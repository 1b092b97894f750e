"""A step's rows as the kernels read them: arrays at fixed places in one buffer, which goes up in one copy."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from engine_wire.rank_messages import Row
from workers.adapter_slots import Tile, max_tiles
from workers.gpu.mirror import Mirror
from workers.kernels.cuda.attention import AttentionInputs
from workers.kernels.cuda.tiling import Span, Tiling
from workers.layers.rotary import Rotary

_SPAN_WORDS = len(Span._fields)
_NO_SPAN = Span(0, 0, 0, 0, 0, 0)
_NO_TILE = (0, 0, 0)
_ALIGNMENT_WORDS = 4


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
            "tiles": _SPAN_WORDS * tiling.max_tiles(limits.num_rows, limits.num_tokens),
            "pieces": _SPAN_WORDS * tiling.max_pieces(limits.num_rows),
            "adapter_tiles": len(_NO_TILE) * max_tiles(limits.num_adapters, limits.num_tokens),
            # By far the largest and the emptiest, so it comes last, where the copy can stop short.
            "block_ids": limits.num_rows * -(-limits.context_len // tiling.shape.block_size),
        }
        self._places: dict[str, slice] = {}
        end = 0
        for name, capacity in capacities.items():
            self._places[name] = slice(end, end + capacity)
            end += capacity + -capacity % _ALIGNMENT_WORDS
        self._buffer = Mirror((end,), torch.int32, place)

    def stage(self, rows: Sequence[Row], num_padding: int = 0, adapter_tiles: Sequence[Tile] = ()) -> Extent:
        """Queue the copy. Padding is rows of one token that store nothing and attend to nothing."""
        last_tokens = [
            end - 1 for end in itertools.accumulate([len(row.token_ids) for row in rows] + [1] * num_padding)
        ]
        tiles, pieces, piece_edges = self._divide(rows)
        if pieces:
            pieces += [_NO_SPAN] * (self._tiling.max_pieces(len(last_tokens)) - len(pieces))
        num_adapter_tiles = max_tiles(self._num_adapters, last_tokens[-1] + 1) if adapter_tiles else 0
        assert len(adapter_tiles) <= num_adapter_tiles, "the rows are not sorted by adapter"
        size = self._tiling.shape.block_size
        places = [(row.block_ids, position) for row in rows for position in range(row.start, row.end)]

        self._put("token_ids", *(row.token_ids for row in rows), [0] * num_padding)
        self._put("positions", [position for _, position in places], [0] * num_padding)
        self._put("slots", [blocks[at // size] * size + at % size for blocks, at in places], [-1] * num_padding)
        self._put("last_tokens", last_tokens)
        self._put("piece_edges", piece_edges, piece_edges[-1:] * num_padding)
        self._put("tiles", *tiles)
        self._put("pieces", *pieces)
        self._put("adapter_tiles", *adapter_tiles, _NO_TILE * (num_adapter_tiles - len(adapter_tiles)))
        self._buffer.upload(self._put("block_ids", *(row.block_ids for row in rows)))
        return Extent(len(last_tokens), last_tokens[-1] + 1, len(tiles), len(pieces), num_adapter_tiles)

    def token_ids(self, extent: Extent) -> torch.Tensor:
        return self._get("token_ids")[: extent.num_tokens]

    def adapter_tiles(self, extent: Extent) -> torch.Tensor | None:
        count = extent.num_adapter_tiles
        return self._get("adapter_tiles").view(-1, len(_NO_TILE))[:count] if count else None

    def for_attention(self, extent: Extent) -> AttentionInputs:
        # The product is rounded to float32, as it was when the model was trained.
        angles = self._get("positions")[: extent.num_tokens, None] * self._frequencies
        cos, sin = (each if self._amplitude == 1 else each * self._amplitude for each in (angles.cos(), angles.sin()))
        return AttentionInputs(
            self._tiling,
            self._first_heads,
            cos,
            sin,
            self._get("slots"),
            self._get("block_ids"),
            self._get("tiles").view(-1, _SPAN_WORDS)[: extent.num_tiles],
            self._get("pieces").view(-1, _SPAN_WORDS)[: extent.num_pieces],
            self._get("piece_edges"),
            self._get("last_tokens")[: extent.num_rows],
        )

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

    def _put(self, name: str, *runs: Iterable[int]) -> int:
        """Return where in the buffer they end."""
        values, place = np.fromiter(itertools.chain(*runs), np.int32), self._places[name]
        self._buffer.host[place][: len(values)] = values
        return int(place.start) + len(values)

    def _get(self, name: str) -> torch.Tensor:
        return self._buffer.device[self._places[name]]
