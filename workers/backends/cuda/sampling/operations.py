"""The device forms of the samplers in workers/sampling/operations.py. A dropped token's score is minus infinity.

Each operation is some reductions over the row, and then one rewrite of it. A TERM or a RULE is a small function of one
block's ids and scores, and of a tuple of other arguments.
"""

import enum

import triton
import triton.language as tl

from engine_wire.options.sampler_settings import MIN_TEMPERATURE
from workers.backends.cuda.sampling.passes import (
    INFINITY,
    INFINITY_BITS,
    highest_of,
    is_within,
    nth_float,
    read,
    shortest_prefix,
    weight_of,
)
from workers.sampling.candidates import MAX_SCORE


class Opcode(enum.IntEnum):
    """An operation is its opcode and three numbers. A set of tokens is the offset of its bits, in bytes."""

    KEEP = 0  # a set
    REPETITION_PENALTY = 1  # a set, the repetition penalty
    MINUS = 2  # the offset of some ids and then their amounts, their count
    TEMPERATURE = 3
    DYNATEMP = 4
    SMOOTHING = 5
    MIN_P = 6
    TOP_A = 7
    EPSILON = 8
    ETA = 9
    TOP_NSIGMA = 10
    TYPICAL = 11
    TOP_K = 12
    TOP_P = 13
    XTC = 14


OPERATION_WORDS = tl.constexpr(4)

_KEEP, _REPETITION_PENALTY, _MINUS, _TEMPERATURE, _DYNATEMP, _SMOOTHING = map(tl.constexpr, range(6))
_MIN_P, _TOP_A, _EPSILON, _ETA, _TOP_NSIGMA, _TYPICAL, _TOP_K, _TOP_P, _XTC = map(tl.constexpr, range(6, len(Opcode)))
_MAX_SCORE, _MIN_TEMPERATURE = tl.constexpr(MAX_SCORE), tl.constexpr(MIN_TEMPERATURE)
_TINY = tl.constexpr(2.0**-125)  # a float32 that is not flushed to zero


@triton.jit
def apply(
    row: tl.tensor, operation: tl.tensor, words: tl.tensor, octets: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """`words` and `octets` are the same memory."""
    code = tl.load(operation).to(tl.int32)
    first, second, third = tl.load(operation + 1), tl.load(operation + 2), tl.load(operation + 3)
    if code == _KEEP:
        members = (octets + first.to(tl.int32), VOCAB)
        if _sum(row, _is_member, members, tl.float32, VOCAB, WIDTH) > 0:
            _rewrite(row, _if_member, members, VOCAB, WIDTH)
    elif code == _REPETITION_PENALTY:
        _rewrite(row, _penalized, (octets + first.to(tl.int32), VOCAB, second.to(tl.float32)), VOCAB, WIDTH)
    elif code == _MINUS:
        _subtract(row, words + first.to(tl.int32), second.to(tl.int32), WIDTH)
    elif code == _TEMPERATURE:
        _rewrite(row, _divided, (tl.maximum(first.to(tl.float32), _MIN_TEMPERATURE),), VOCAB, WIDTH)
    else:
        _apply_by_probability(row, code, first, second, third, VOCAB, WIDTH)


@triton.jit
def _apply_by_probability(
    row: tl.tensor,
    code: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    best = highest_of(row, VOCAB, WIDTH)
    count, total, mean = _measure(row, best, VOCAB, WIDTH)
    entropy = tl.log(total) - mean
    if code == _DYNATEMP:
        if count > 1:
            uncertainty = tl.minimum(tl.maximum(entropy / tl.log(count), 0.0), 1.0).to(tl.float64)
            temperature = (first + (second - first) * tl.exp(tl.log(uncertainty) * third)).to(tl.float32)
            _rewrite(row, _divided, (tl.maximum(temperature, _MIN_TEMPERATURE),), VOCAB, WIDTH)
    elif code == _SMOOTHING:
        _rewrite(row, _smoothed, (best, first, second), VOCAB, WIDTH)
    elif code <= _ETA:
        share = first.to(tl.float32)
        share = tl.where(code == _ETA, tl.minimum(share, tl.sqrt(share) * tl.exp(-entropy)), share)
        share = tl.where(code == _MIN_P, share, tl.where(code == _TOP_A, share / total, share * total))
        _rewrite(row, _if_heavy, (best, tl.minimum(share, 1.0)), VOCAB, WIDTH)
    elif code == _TOP_NSIGMA:
        average = _sum(row, _shifted, (best,), tl.float64, VOCAB, WIDTH) / count
        variance = _sum(row, _squared_distance, (best, average), tl.float64, VOCAB, WIDTH) / count
        _rewrite(row, _if_near, (best, 0.0, (first * tl.sqrt(variance)).to(tl.float32)), VOCAB, WIDTH)
    elif code == _TYPICAL:
        radius = _least_radius(row, best, mean, tl.maximum((first * total).to(tl.float32), _TINY), VOCAB, WIDTH)
        _rewrite(row, _if_near, (best, mean, radius), VOCAB, WIDTH)
    else:
        _cut_at_prefix(row, code, first, best, total, VOCAB, WIDTH)


@triton.jit
def _cut_at_prefix(
    row: tl.tensor,
    code: tl.tensor,
    setting: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Top-k and top-p keep the likeliest tokens, and XTC drops them. At a scale of 0, every token weighs 1."""
    wanted = tl.where(code == _TOP_K, setting, setting * total).to(tl.float32)
    if code == _XTC:
        wanted = _sum(row, _weighs_at_least, (best, wanted), tl.float32, VOCAB, WIDTH) - 1
    if (code != _XTC) | (wanted > 0):
        scale = (code == _TOP_P).to(tl.float32)
        floor, last_id = shortest_prefix(row, best, scale, tl.maximum(wanted, 1.0), VOCAB, WIDTH, 0)
        last_id = tl.where(code == _TOP_K, VOCAB, last_id)
        _rewrite(row, _if_on_side, (floor, last_id, code != _XTC), VOCAB, WIDTH)


@triton.jit
def _measure(
    row: tl.tensor, best: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the number of tokens left, their total weight, and the weighted mean of their shifted scores."""
    zeros = tl.zeros([WIDTH], tl.float32)
    counts, totals, moments = zeros, zeros, zeros
    for start in range(0, VOCAB, WIDTH):
        scores = read(row, start, VOCAB, WIDTH)[1]
        weights = weight_of(scores, best, 1.0)
        counts += (scores > -INFINITY).to(tl.float32)
        totals += weights
        moments += weights * tl.maximum(scores - best, -_MAX_SCORE)
    total = tl.sum(totals)
    return tl.sum(counts), total, tl.sum(moments) / total


@triton.jit
def _least_radius(
    row: tl.tensor, best: tl.tensor, centre: tl.tensor, wanted: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return the smallest radius around a shifted score that holds this much weight."""
    low, high = tl.full([], -1, tl.int64), tl.full([], INFINITY_BITS, tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        if _sum(row, _weight_if_near, (best, centre, nth_float(middle, 0)), tl.float32, VOCAB, WIDTH) >= wanted:
            high = middle
        else:
            low = middle
    return nth_float(high, 0)


@triton.jit
def _subtract(row: tl.tensor, token_ids: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> None:
    for start in range(0, count, WIDTH):
        indices = start + tl.arange(0, WIDTH)
        targets = row + tl.load(token_ids + indices, indices < count, 0).to(tl.int32)
        scores, amounts = tl.load(targets, indices < count), tl.load(token_ids + count + indices, indices < count)
        tl.store(targets, clipped((scores - amounts).to(tl.float32)), (indices < count) & (scores > -INFINITY))


@triton.jit
def _sum(
    row: tl.tensor, TERM: tl.constexpr, args: tl.tuple, DTYPE: tl.constexpr, VOCAB: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    totals = tl.zeros([WIDTH], DTYPE)
    for start in range(0, VOCAB, WIDTH):
        ids, scores = read(row, start, VOCAB, WIDTH)
        totals += tl.where(scores > -INFINITY, TERM(ids, scores, args).to(DTYPE), 0.0)
    return tl.sum(totals)


@triton.jit
def _rewrite(row: tl.tensor, RULE: tl.constexpr, args: tl.tuple, VOCAB: tl.constexpr, WIDTH: tl.constexpr) -> None:
    for start in range(0, VOCAB, WIDTH):
        ids, scores = read(row, start, VOCAB, WIDTH)
        tl.store(row + ids, RULE(ids, scores, args), scores > -INFINITY)


@triton.jit
def clipped(scores: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(scores, -_MAX_SCORE), _MAX_SCORE)


@triton.jit
def _is_member(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    octets, vocab_size = args[0], args[1]
    return (tl.load(octets + ids // 8, ids < vocab_size, 0).to(tl.int32) >> ids % 8 & 1) != 0


@triton.jit
def _if_member(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    return tl.where(_is_member(ids, scores, args), scores, -INFINITY)


@triton.jit
def _penalized(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    penalty = args[2]
    changed = clipped(tl.where(scores > 0, tl.div_rn(scores, penalty), scores * penalty))
    return tl.where(_is_member(ids, scores, args), changed, scores)


@triton.jit
def _divided(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    return clipped(tl.div_rn(scores, args[0]))


@triton.jit
def _smoothed(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    best, factor, curve = args
    below = _shifted(ids, scores, args)
    return clipped((best - factor * below * below * ((3 - curve) / 2 - (curve - 1) / 2 * below)).to(tl.float32))


@triton.jit
def _shifted(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    """Return the distance from the best score in float64, where its cube cannot overflow."""
    return (scores - args[0]).to(tl.float64)


@triton.jit
def _squared_distance(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    distance = _shifted(ids, scores, args) - args[1]
    return distance * distance


@triton.jit
def _weighs_at_least(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    best, least = args
    return weight_of(scores, best, 1.0) >= least


@triton.jit
def _if_heavy(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    return tl.where(_weighs_at_least(ids, scores, args), scores, -INFINITY)


@triton.jit
def _if_near(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    best, centre, radius = args
    return tl.where(tl.abs(centre - (scores - best)) <= radius, scores, -INFINITY)


@triton.jit
def _weight_if_near(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    return weight_of(_if_near(ids, scores, args), args[0], 1.0)


@triton.jit
def _if_on_side(ids: tl.tensor, scores: tl.tensor, args: tl.tuple) -> tl.tensor:
    floor, last_id, keeps_prefix = args
    return tl.where(is_within(scores, ids, floor, last_id) == keeps_prefix, scores, -INFINITY)
