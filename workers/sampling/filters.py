"""Filters narrow the candidates: token ids in rising order, and their scores, of which the highest is 0.

A filter always leaves the likeliest token.
"""

import numpy as np
from numpy.typing import NDArray

from workers.kernels import HostFloats

TokenIds = NDArray[np.intp]


def likeliest(scores: HostFloats, count: int) -> TokenIds:
    """The indices of the `count` highest scores, in rising order. Ties go to the lowest index."""
    count = min(count, len(scores))
    if count <= 1:
        return np.array([scores.argmax()][:count], np.intp)
    threshold = np.partition(scores, -count)[-count]
    kept = scores > threshold
    kept[np.flatnonzero(scores == threshold)[: count - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)


def keep_top_k(token_ids: TokenIds, scores: HostFloats, top_k: int) -> tuple[TokenIds, HostFloats]:
    kept = likeliest(scores, top_k)
    return token_ids[kept], scores[kept]


def keep_top_p(token_ids: TokenIds, scores: HostFloats, top_p: float) -> tuple[TokenIds, HostFloats]:
    mass = np.exp(np.sort(scores))[::-1].cumsum(dtype=np.float64)
    return keep_top_k(token_ids, scores, int(np.searchsorted(mass, top_p * mass[-1])) + 1)
