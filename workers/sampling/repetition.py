"""Stages that read the tokens so far. Each takes time linear in their number, and keeps nothing between draws."""

import numpy as np

from workers.sampling.candidates import Amounts, Candidates, Mask, TokenIds

MAX_DRY_RUN = 50  # as in DRY's first implementation: longer runs count as this long
MIN_PENALTY = 1e-30  # so that a score times this is still a float32, on a GPU too


def repetition_penalty(candidates: Candidates, seen: TokenIds, penalty: float) -> Candidates:
    places, _ = candidates.find(seen)
    scores = candidates.scores[places].astype(np.float64)  # a tiny penalty would overflow float32
    return candidates.with_scores_at(places, np.where(scores > 0, scores / penalty, scores * penalty))


def count_penalties(output: TokenIds, presence: float, frequency: float) -> tuple[TokenIds, Amounts]:
    token_ids, counts = np.unique(output, return_counts=True)
    return token_ids, presence + frequency * counts.astype(np.float64)


def repeating_ngram(history: TokenIds, size: int) -> TokenIds:
    """The tokens that would complete a run of `size` for the second time."""
    return history if size == 1 else history[_run_lengths(history, size - 1) == size - 1]


def dry_penalties(
    history: TokenIds, breakers: TokenIds, multiplier: float, base: float, allowed: int
) -> tuple[TokenIds, Amounts]:
    """`breakers` is sorted. A run has at least one token, even where none is allowed."""
    breaks = np.flatnonzero(_is_among(history[::-1][:MAX_DRY_RUN], breakers))
    lengths = _run_lengths(history, int(breaks[0]) if len(breaks) else MAX_DRY_RUN)
    places = np.flatnonzero(lengths >= max(allowed, 1))
    places = places[~_is_among(history[places], breakers)]
    if not len(places):
        return places, np.empty(0)
    token_ids, owners = np.unique(history[places], return_inverse=True)
    longest = np.zeros(len(token_ids), np.intp)
    np.maximum.at(longest, owners, lengths[places])
    return token_ids, multiplier * np.float64(base) ** (longest - allowed)


def _run_lengths(history: TokenIds, most: int) -> TokenIds:
    """For each place, how many of the tokens before it match the end of the history, up to `most`.

    Each round compares one token further back, at the places that have matched so far. In text they are soon none.
    """
    lengths = np.zeros(len(history), np.intp)
    places = np.flatnonzero(history[:-1] == history[-1]) + 1
    for length in range(1, most + 1):
        lengths[places] = length
        if len(places) and places[0] == length:  # its run has reached the start
            places = places[1:]
        if not len(places):
            break
        places = places[history[places - (length + 1)] == history[-length - 1]]
    return lengths


def _is_among(token_ids: TokenIds, members: TokenIds) -> Mask:
    return np.searchsorted(members, token_ids, side="right") > np.searchsorted(members, token_ids)
