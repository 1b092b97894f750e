"""Logprobs, which always come from the raw logits, before any sampler."""

import math

import numpy as np

from workers.backends.kernels import HostFloats
from workers.sampling.candidates import Candidates, highest

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def logprobs_of(logits: HostFloats, token_id: int, num_top: int) -> tuple[float, tuple[tuple[int, float], ...]]:
    """Return one token's logprob, and the top tokens with theirs. Ties go to the lowest id."""
    everything = Candidates.of(logits)
    shifted, log_total = everything.shifted, math.log(everything.total)

    def logprob(candidate: int) -> float:
        return max(float(shifted[candidate]) - log_total, MIN_LOGPROB)

    likeliest = sorted(highest(shifted, num_top).tolist(), key=lambda each: -shifted[each])
    return logprob(token_id), tuple((each, logprob(each)) for each in likeliest)


def rank_of(logits: HostFloats, token_id: int) -> int:
    return 1 + int(np.count_nonzero(logits > logits[token_id]))
