"""Batch sizes of the CUDA graphs for decoding, where launching kernels takes longer than running them."""

import bisect
from collections.abc import Sequence

from engine_wire.messages.rank_messages import Row

_SIZES = (1, 2, 4, *range(8, 128, 8), *range(128, 513, 32))


def graph_sizes(max_rows: int) -> list[int]:
    """Return the sizes to capture, in ascending order. A step is padded to the next one."""
    largest = min(max_rows, _SIZES[-1])
    return [size for size in _SIZES if size < largest] + [largest]


def size_for(rows: Sequence[Row], sizes: Sequence[int]) -> int | None:
    """Return the size of the graph for these rows, if any. It depends only on the plan, so all ranks agree."""
    index = bisect.bisect_left(sizes, len(rows))
    if index == len(sizes) or any(len(row.token_ids) > 1 for row in rows):
        return None
    return sizes[index]
