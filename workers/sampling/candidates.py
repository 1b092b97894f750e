"""The candidate tokens of one draw, and their scores: the logits as the samplers have changed them so far."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workers.backends.kernels import HostFloats

TokenIds = NDArray[np.intp]
Mask = NDArray[np.bool_]
Amounts = NDArray[np.floating]

MAX_SCORE = 1e30  # scores are clipped to it, so that no difference overflows and infinity never meets infinity


@dataclass(frozen=True)
class Candidates:
    """At least one token id, in ascending order, and a finite score for each. Neither array is ever changed."""

    token_ids: TokenIds
    scores: HostFloats

    @classmethod
    def of(cls, logits: HostFloats) -> "Candidates":
        return cls(_all_ids(len(logits)), logits.clip(-MAX_SCORE, MAX_SCORE))

    def __len__(self) -> int:
        return len(self.token_ids)

    @functools.cached_property
    def shifted(self) -> HostFloats:
        """The scores minus the highest."""
        return self.scores - float(self.scores.max())

    @functools.cached_property
    def weights(self) -> HostFloats:
        """The probabilities divided by the highest."""
        return np.exp(self.shifted)

    @functools.cached_property
    def total(self) -> float:
        return float(self.weights.sum(dtype=np.float64))

    @functools.cached_property
    def entropy(self) -> float:
        return float(np.log(self.total) - (self.weights * self.shifted).sum(dtype=np.float64) / self.total)

    def rescored(self, scores: HostFloats) -> "Candidates":
        return Candidates(self.token_ids, scores.clip(-MAX_SCORE, MAX_SCORE))

    def keep(self, kept: Mask | TokenIds) -> "Candidates":
        """Select by a mask or by ascending indices. A selection that would leave nothing has no effect."""
        indices = np.flatnonzero(kept) if kept.dtype == bool else kept
        return Candidates(self.token_ids[indices], self.scores[indices]) if 0 < len(indices) < len(self) else self

    def only(self, token_ids: TokenIds) -> "Candidates":
        """Keep only `token_ids`, which are sorted."""
        return self.keep(self.find(token_ids)[0])

    def without(self, token_ids: TokenIds) -> "Candidates":
        if not len(token_ids):
            return self
        kept = np.ones(len(self), bool)
        kept[self.find(token_ids)[0]] = False
        return self.keep(kept)

    def minus(self, token_ids: TokenIds, amounts: Amounts) -> "Candidates":
        """Subtract from the scores of `token_ids`, which has no duplicates."""
        indices, found = self.find(token_ids)
        return self.with_scores_at(indices, self.scores[indices] - amounts[found]) if len(indices) else self

    def with_scores_at(self, indices: TokenIds, values: Amounts) -> "Candidates":
        scores = self.scores.copy()
        scores[indices] = values.clip(-MAX_SCORE, MAX_SCORE)
        return Candidates(self.token_ids, scores)

    def find(self, token_ids: TokenIds) -> tuple[TokenIds, Mask]:
        """Return the indices of the ids that are candidates, and a mask of those ids. An id may be out of range."""
        if self.token_ids[-1] == len(self) - 1:  # none is missing
            found = token_ids < len(self)
            return token_ids[found], found
        indices = np.searchsorted(self.token_ids, token_ids).clip(max=len(self) - 1)
        found = self.token_ids[indices] == token_ids
        return indices[found], found


def highest(values: HostFloats, count: int) -> TokenIds:
    """Return the indices of the `count` highest values, in ascending order. Ties go to the lowest index."""
    count = min(count, len(values))
    if count <= 1:
        return np.array([values.argmax()][:count], np.intp)
    threshold = np.partition(values, -count)[-count]
    kept = values > threshold
    kept[np.flatnonzero(values == threshold)[: count - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)


@functools.lru_cache(4)
def _all_ids(vocab_size: int) -> TokenIds:
    return np.arange(vocab_size)
