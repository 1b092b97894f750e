"""The host forms of the samplers (logits processors), in NumPy. Each leaves at least one token, and finite scores."""

import math

import numpy as np

from engine_wire.options.sampler_settings import MIN_TEMPERATURE
from workers.sampling.candidates import Candidates, TokenIds, highest


def repetition_penalty(candidates: Candidates, seen: TokenIds, penalty: float) -> Candidates:
    indices, _ = candidates.find(seen)
    scores = candidates.scores[indices].astype(np.float64)  # a tiny penalty would overflow float32
    return candidates.with_scores_at(indices, np.where(scores > 0, scores / penalty, scores * penalty))


def temperature(candidates: Candidates, value: float) -> Candidates:
    """The scores are not shifted first, because a repetition penalty that comes later depends on their sign."""
    return candidates.rescored(candidates.scores / np.float32(max(value, MIN_TEMPERATURE)))


def dynatemp(candidates: Candidates, low: float, high: float, exponent: float) -> Candidates:
    if len(candidates) == 1:
        return candidates
    uncertainty = min(max(candidates.entropy / math.log(len(candidates)), 0.0), 1.0)
    return temperature(candidates, low + (high - low) * uncertainty**exponent)


def smoothing(candidates: Candidates, factor: float, curve: float) -> Candidates:
    below = candidates.shifted.astype(np.float64)  # where its cube cannot overflow
    drop = factor * below * below * ((3 - curve) / 2 - (curve - 1) / 2 * below)
    return candidates.rescored((candidates.scores.max() - drop).astype(np.float32))


def top_k(candidates: Candidates, count: int) -> Candidates:
    scores = candidates.scores
    if count >= len(scores):
        return candidates
    return candidates.keep(scores >= (scores.max() if count == 1 else np.partition(scores, -count)[-count]))


def top_p(candidates: Candidates, share: float) -> Candidates:
    # Tokens this light cannot make up the rest of the mass together, so they need not be sorted.
    weights, total = candidates.weights, candidates.total
    heavy = candidates.keep(weights >= (1 - share) * total / (2 * len(weights)))
    mass = np.sort(heavy.weights)[::-1].cumsum(dtype=np.float64)
    return heavy.keep(highest(heavy.scores, int(np.searchsorted(mass, share * total)) + 1))


def min_p(candidates: Candidates, share: float) -> Candidates:
    """`share` is relative to the highest probability, so the likeliest token always stays."""
    return candidates.keep(candidates.weights >= min(share, 1.0))


def top_a(candidates: Candidates, factor: float) -> Candidates:
    return min_p(candidates, factor / candidates.total)


def epsilon(candidates: Candidates, cutoff: float) -> Candidates:
    return min_p(candidates, cutoff * candidates.total)


def eta(candidates: Candidates, cutoff: float) -> Candidates:
    return min_p(candidates, min(cutoff, math.sqrt(cutoff) * math.exp(-candidates.entropy)) * candidates.total)


def top_nsigma(candidates: Candidates, count: float) -> Candidates:
    return candidates.keep(candidates.shifted >= -count * candidates.shifted.std(dtype=np.float64))


def tail_free(candidates: Candidates, share: float) -> Candidates:
    """With fewer than three tokens, or no curvature, there is no tail to find."""
    curvature = np.abs(np.diff(np.sort(candidates.weights)[::-1].astype(np.float64), 2)).cumsum()
    if not (len(curvature) and curvature[-1]):
        return candidates
    count = 1 + int(np.searchsorted(curvature, share * curvature[-1], side="right"))
    return candidates.keep(highest(candidates.scores, count))


def typical(candidates: Candidates, share: float) -> Candidates:
    """The token that crosses the share stays, with any that are as typical."""
    distance = np.abs(np.float32(math.log(candidates.total) - candidates.entropy) - candidates.shifted)
    order = distance.argsort()
    last = np.searchsorted(candidates.weights[order].cumsum(dtype=np.float64), share * candidates.total)
    return candidates.keep(distance <= distance[order[min(int(last), len(order) - 1)]])


def xtc(candidates: Candidates, threshold: float) -> Candidates:
    count = int(np.count_nonzero(candidates.weights >= threshold * candidates.total))
    return candidates.without(candidates.token_ids[highest(candidates.scores, count - 1)]) if count > 1 else candidates
