"""From one row of logits to a token.

Rows are sampled one at a time, so nothing in a result can depend on the batch. Randomness is a pure
function of the request's seed, the choice and the token's position, so a step can be run again.
"""

import hashlib
import struct

import numpy as np

from engine_wire.rank_messages import Row, Sample
from engine_wire.sampling_params import SamplingParams
from workers.kernels import HostFloats
from workers.sampling.filters import keep_top_k, keep_top_p, likeliest

MIN_TEMPERATURE = 1e-6  # below it, dividing could overflow and the draw is greedy anyway
MIN_SHIFTED = -1e30  # far enough from overflow to be divided by any temperature
MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def sample(logits: HostFloats, params: SamplingParams, position: int, choice: int = 0) -> Sample:
    """`logits` must be finite. Among equals, the lowest token id counts as the likeliest."""
    token_id, num_likeliest = int(logits.argmax()), params.num_likeliest
    if params.temperature < MIN_TEMPERATURE and num_likeliest is None:
        return Sample(token_id)

    with np.errstate(over="ignore"):
        shifted = (logits - logits[token_id]).clip(min=MIN_SHIFTED)
    if params.temperature >= MIN_TEMPERATURE:
        assert params.seed is not None
        token_id = _draw(shifted, params, uniform(params.seed, choice, position))
    if num_likeliest is None:
        return Sample(token_id)
    log_total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))

    def logprob(candidate: int) -> float:
        return max(float(shifted[candidate]) - log_total, MIN_LOGPROB)

    top = sorted(likeliest(shifted, num_likeliest).tolist(), key=lambda each: -shifted[each])
    return Sample(token_id, logprob(token_id), tuple((each, logprob(each)) for each in top))


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1)."""
    digest = hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def not_finite(what: str, row: Row) -> str:
    """Why a row has no token."""
    return f"The model's {what} at position {row.end - 1:,} is not finite. (In float16, try --dtype bfloat16.)"


def _draw(shifted: HostFloats, params: SamplingParams, point: float) -> int:
    token_ids, scores = np.arange(len(shifted)), shifted / np.float32(params.temperature)
    if 0 < params.top_k < len(scores):
        token_ids, scores = keep_top_k(token_ids, scores, params.top_k)
    if params.top_p < 1:
        token_ids, scores = keep_top_p(token_ids, scores, params.top_p)
    edges = np.exp(scores).cumsum(dtype=np.float64)
    return int(token_ids[np.searchsorted(edges, point * edges[-1], side="right")])
