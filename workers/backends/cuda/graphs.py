"""CUDA graphs for decoding, where launching the kernels one by one takes longer than running them."""

import bisect
from collections.abc import Sequence

from engine_wire.messages.rank_messages import Row

_SIZES = (1, 2, 4, *range(8, 128, 8), *range(128, 513, 32))


def graph_sizes(max_rows: int) -> list[int]:
    """Rising. A step is padded to the next of these."""
    largest = min(max_rows, _SIZES[-1])
    return [size for size in _SIZES if size < largest] + [largest]


def size_for(rows: Sequence[Row], sizes: Sequence[int]) -> int | None:
    """The graph that can run these rows, if any. It depends on the plan alone, so all ranks choose alike."""
    index = bisect.bisect_left(sizes, len(rows))
    if index == len(sizes) or any(len(row.token_ids) > 1 for row in rows):
        return None
    return sizes[index]
