"""The tokens that are still in the running for one draw."""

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
    """At least one token id, in rising order, and a finite score for each. Neither array is ever changed."""

    token_ids: TokenIds
    scores: HostFloats

    @classmethod
    def of(cls, logits: HostFloats) -> "Candidates":
        return cls(_all_ids(len(logits)), logits.clip(-MAX_SCORE, MAX_SCORE))

    def __len__(self) -> int:
        return len(self.token_ids)

    @functools.cached_property
    def shifted(self) -> HostFloats:
        """The scores, less the highest."""
        return self.scores - float(self.scores.max())

    @functools.cached_property
    def weights(self) -> HostFloats:
        """The probabilities, over the highest."""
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
        """By a mask, or by rising places. What would leave nothing has no effect."""
        places = np.flatnonzero(kept) if kept.dtype == bool else kept
        return Candidates(self.token_ids[places], self.scores[places]) if 0 < len(places) < len(self) else self

    def only(self, token_ids: TokenIds) -> "Candidates":
        """`token_ids` is rising."""
        return self.keep(self.find(token_ids)[0])

    def without(self, token_ids: TokenIds) -> "Candidates":
        if not len(token_ids):
            return self
        kept = np.ones(len(self), bool)
        kept[self.find(token_ids)[0]] = False
        return self.keep(kept)

    def minus(self, token_ids: TokenIds, amounts: Amounts) -> "Candidates":
        """`token_ids` has no duplicates."""
        places, found = self.find(token_ids)
        return self.with_scores_at(places, self.scores[places] - amounts[found]) if len(places) else self

    def with_scores_at(self, places: TokenIds, values: Amounts) -> "Candidates":
        scores = self.scores.copy()
        scores[places] = values.clip(-MAX_SCORE, MAX_SCORE)
        return Candidates(self.token_ids, scores)

    def find(self, token_ids: TokenIds) -> tuple[TokenIds, Mask]:
        """The places of those that are candidates, and which of them they are. No id is used as an index unchecked."""
        if self.token_ids[-1] == len(self) - 1:  # none is missing
            found = token_ids < len(self)
            return token_ids[found], found
        places = np.searchsorted(self.token_ids, token_ids).clip(max=len(self) - 1)
        found = self.token_ids[places] == token_ids
        return places[found], found


def highest(values: HostFloats, count: int) -> TokenIds:
    """The places of the `count` highest values, in rising order. Ties go to the lowest place."""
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
