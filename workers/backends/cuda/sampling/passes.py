"""Reductions and searches over one row of logits, for both sampling kernels.

Nothing is sorted. Take the tokens in order of falling logit, then rising id: top-k and top-p each keep a
prefix of that order, and a prefix is known by its last logit (`floor`) and last id. The floor is found by
bisecting the bits of a float, with one pass over the row for each bit.
"""

import triton
import triton.language as tl

from workers.sampling.candidates import MAX_SCORE
from workers.sampling.logprobs import MIN_LOGPROB

INFINITY, INFINITY_BITS = tl.constexpr(float("inf")), tl.constexpr(0x7F800000)
_MIN_LOGPROB, _MIN_SHIFTED = tl.constexpr(MIN_LOGPROB), tl.constexpr(-MAX_SCORE)
_MAX_WIDTH = 8192


def launch_settings(vocab_size: int) -> dict[str, int]:
    width = min(triton.next_power_of_2(vocab_size), _MAX_WIDTH)
    return {"VOCAB": vocab_size, "WIDTH": width, "num_warps": max(1, width // 256)}


@triton.jit
def store_logprobs(
    row: tl.tensor,
    best: tl.tensor,
    best_id: tl.tensor,
    token_id: tl.tensor,
    num_top: tl.tensor,
    result: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    log_total = tl.log(weigh(row, best, 1.0, -INFINITY, VOCAB, VOCAB, WIDTH))
    tl.store(result + 1, tl.maximum(tl.load(row + token_id).to(tl.float32) - best - log_total, _MIN_LOGPROB))
    logit, likely_id = best, best_id
    for index in range(1, num_top + 1):
        tl.store(result + 2 * index, likely_id)
        tl.store(result + 2 * index + 1, tl.maximum(logit - best - log_total, _MIN_LOGPROB))
        logit, likely_id = next_likeliest(row, logit, likely_id, VOCAB, WIDTH)


@triton.jit
def next_likeliest(
    row: tl.tensor, floor: tl.tensor, last_id: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the logit and id that follow a prefix. Any logit that is not finite counts as infinity."""
    highest, highest_ids = tl.full([WIDTH], -INFINITY, tl.float32), tl.zeros([WIDTH], tl.int32)
    for start in range(0, VOCAB, WIDTH):
        ids, logits = read(row, start, VOCAB, WIDTH)
        logits = tl.where((tl.abs(logits) < INFINITY) | (ids >= VOCAB), logits, INFINITY)
        higher = (logits > highest) & ~is_within(logits, ids, floor, last_id)
        highest, highest_ids = tl.where(higher, logits, highest), tl.where(higher, ids, highest_ids)
    logit = tl.max(highest)
    return logit, tl.min(tl.where(highest == logit, highest_ids, VOCAB))


@triton.jit
def shortest_prefix(
    row: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    wanted: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    SPARE_BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the floor and last id of the shortest prefix that weighs at least `wanted`."""
    high = tl.full([], INFINITY_BITS >> SPARE_BITS, tl.int64)
    low, above = -high, tl.full([], 0, tl.float32)  # the logits from `high` up weigh `above`, which is too little
    while high - low > 1:
        middle = (low + high) >> 1
        weight = weigh(row, best, scale, nth_float(middle, SPARE_BITS), VOCAB, VOCAB, WIDTH)
        if weight >= wanted:
            low = middle
        else:
            high, above = middle, weight
    floor = nth_float(low, SPARE_BITS)
    num_ties = tl.ceil((wanted - above) / weight_of(floor, best, scale))
    return floor, first_past(row, best, 0.0, floor, VOCAB, floor, num_ties - 0.5, VOCAB, WIDTH)


@triton.jit
def weigh(
    row: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    last_id: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    totals = tl.zeros([WIDTH], tl.float32)
    for start in range(0, VOCAB, WIDTH):
        ids, logits = read(row, start, VOCAB, WIDTH)
        totals += tl.where(is_within(logits, ids, floor, last_id), weight_of(logits, best, scale), 0.0)
    return tl.sum(totals)


@triton.jit
def first_past(
    row: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    last_id: tl.tensor,
    ceiling: tl.tensor,
    target: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Sum the weights of a prefix's tokens up to `ceiling`, by id. Return the id that passes `target`, or VOCAB."""
    found, start, left = tl.full([], VOCAB, tl.int32), tl.full([], 0, tl.int32), target.to(tl.float64)
    while (found == VOCAB) & (start < VOCAB):
        ids, logits = read(row, tl.multiple_of(start, WIDTH), VOCAB, WIDTH)
        counted = is_within(logits, ids, floor, last_id) & (logits <= ceiling)
        weights = tl.where(counted, weight_of(logits, best, scale), 0.0)
        total = tl.sum(weights)
        if total > left:
            found = tl.min(tl.where((tl.cumsum(weights) > left.to(tl.float32)) & (weights > 0), ids, VOCAB))
        left -= total
        start += WIDTH
    return found


@triton.jit
def read(row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    ids = start + tl.arange(0, WIDTH)
    return ids, tl.where(ids < VOCAB, tl.load(row + ids, ids < VOCAB).to(tl.float32), -INFINITY)


@triton.jit
def is_within(logits: tl.tensor, ids: tl.tensor, floor: tl.tensor, last_id: tl.tensor) -> tl.tensor:
    return (logits > floor) | ((logits == floor) & (ids <= last_id))


@triton.jit
def weight_of(logits: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.exp(tl.maximum(logits - best, _MIN_SHIFTED) * scale)


@triton.jit
def nth_float(n: tl.tensor, SPARE_BITS: tl.constexpr) -> tl.tensor:
    """Return the nth float from zero. Floats of one sign are ordered as their bits are."""
    magnitude = (tl.abs(n) << SPARE_BITS).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(n < 0, -magnitude, magnitude)


@triton.jit
def highest_of(row: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    highest = tl.full([WIDTH], -INFINITY, tl.float32)
    for start in range(0, VOCAB, WIDTH):
        highest = tl.maximum(highest, read(row, start, VOCAB, WIDTH)[1])
    return tl.max(highest)
