"""A plain chain as one Triton kernel, with a program for each row. It follows `Chain`, ties included.

For any other chain it only copies the row's logits to where the host will fetch them.

Nothing is sorted. Take the tokens in order of falling logit, then rising id: top-k and top-p each keep a
prefix of that order, and a prefix is known by its last logit (`floor`) and last id. The floor is found by
bisecting the bits of a float, with one pass over the row for each bit.
"""

import torch
import triton
import triton.language as tl

from engine_wire.sampling_params import MAX_LIKELIEST
from workers.sampling.candidates import MAX_SCORE
from workers.sampling.logprobs import MIN_LOGPROB

# Both are rows of float64. An order is 1 / temperature (0 for greedy), top-k, top-p, the random number, and the
# count of likeliest tokens (-1 for no logprobs). A result is pairs of token and logprob: the one drawn, then those.
ORDER_WORDS, RESULT_WORDS = 5, 2 * (1 + MAX_LIKELIEST)
SKIP, HAND_OVER = -1, -2  # in place of 1 / temperature. The second is followed by the row to copy to.
NOT_FINITE = -1  # in place of the token

_ORDER_WORDS, _RESULT_WORDS = tl.constexpr(ORDER_WORDS), tl.constexpr(RESULT_WORDS)
_SKIP, _HAND_OVER, _NOT_FINITE = tl.constexpr(SKIP), tl.constexpr(HAND_OVER), tl.constexpr(NOT_FINITE)
_MIN_LOGPROB, _MIN_SHIFTED = tl.constexpr(MIN_LOGPROB), tl.constexpr(-MAX_SCORE)
_INFINITY, _INFINITY_BITS = tl.constexpr(float("inf")), tl.constexpr(0x7F800000)
_SPARE_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}  # always zero, once widened to float32
_MAX_WIDTH = 8192


def sample_rows(logits: torch.Tensor, orders: torch.Tensor, results: torch.Tensor, handed: torch.Tensor) -> None:
    num_rows, vocab_size = logits.shape
    width = min(triton.next_power_of_2(vocab_size), _MAX_WIDTH)
    spare_bits = _SPARE_BITS[logits.dtype]
    _sample[(num_rows,)](logits, orders, results, handed, vocab_size, width, spare_bits, num_warps=max(1, width // 256))


@triton.jit
def _sample(
    logits: tl.tensor,
    orders: tl.tensor,
    results: tl.tensor,
    handed: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    SPARE_BITS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, order, result = logits + index * VOCAB, orders + index * _ORDER_WORDS, results + index * _RESULT_WORDS
    scale, top_k = tl.load(order).to(tl.float32), tl.load(order + 1).to(tl.float32)
    top_p, point, num_likeliest = tl.load(order + 2), tl.load(order + 3), tl.load(order + 4).to(tl.int32)
    if scale == _SKIP:
        return
    if scale == _HAND_OVER:
        _copy(row, handed + top_k.to(tl.int64) * VOCAB, VOCAB, WIDTH)
        return
    best, best_id = _next_likeliest(row, _INFINITY, -1, VOCAB, WIDTH)
    if best == _INFINITY:
        tl.store(result, _NOT_FINITE)
        return

    token_id = best_id
    if scale > 0:
        floor, last_id = tl.full([], -_INFINITY, tl.float32), tl.full([], VOCAB, tl.int32)
        if top_k < VOCAB:  # at a scale of 0, every token weighs 1. Ties with the last one stay.
            floor, _ = _shortest_prefix(row, best, 0.0, top_k, VOCAB, WIDTH, SPARE_BITS)
        if top_p < 1:
            wanted = (top_p * _weigh(row, best, scale, floor, last_id, VOCAB, WIDTH)).to(tl.float32)
            p_floor, p_last_id = _shortest_prefix(row, best, scale, tl.maximum(wanted, 1.0), VOCAB, WIDTH, SPARE_BITS)
            if _is_within(p_floor, p_last_id, floor, last_id):  # only rounding could make it longer
                floor, last_id = p_floor, p_last_id
        target = point * _weigh(row, best, scale, floor, last_id, VOCAB, WIDTH)
        drawn = _first_past(row, best, scale, floor, last_id, _INFINITY, target, VOCAB, WIDTH)
        token_id = tl.where(drawn < VOCAB, drawn, best_id)
    tl.store(result, token_id)

    if num_likeliest >= 0:
        log_total = tl.log(_weigh(row, best, 1.0, -_INFINITY, VOCAB, VOCAB, WIDTH))
        tl.store(result + 1, tl.maximum(tl.load(row + token_id).to(tl.float32) - best - log_total, _MIN_LOGPROB))
        logit, likely_id = best, best_id
        for place in range(1, num_likeliest + 1):
            tl.store(result + 2 * place, likely_id)
            tl.store(result + 2 * place + 1, tl.maximum(logit - best - log_total, _MIN_LOGPROB))
            logit, likely_id = _next_likeliest(row, logit, likely_id, VOCAB, WIDTH)


@triton.jit
def _copy(row: tl.tensor, target: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr) -> None:
    for start in range(0, VOCAB, WIDTH):
        ids, logits = _read(row, start, VOCAB, WIDTH)
        tl.store(target + ids, logits, ids < VOCAB)


@triton.jit
def _next_likeliest(
    row: tl.tensor, floor: tl.tensor, last_id: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logit and id that follow a prefix. Any logit that is not finite counts as infinity."""
    highest, highest_ids = tl.full([WIDTH], -_INFINITY, tl.float32), tl.zeros([WIDTH], tl.int32)
    for start in range(0, VOCAB, WIDTH):
        ids, logits = _read(row, start, VOCAB, WIDTH)
        logits = tl.where((tl.abs(logits) < _INFINITY) | (ids >= VOCAB), logits, _INFINITY)
        higher = (logits > highest) & ~_is_within(logits, ids, floor, last_id)
        highest, highest_ids = tl.where(higher, logits, highest), tl.where(higher, ids, highest_ids)
    logit = tl.max(highest)
    return logit, tl.min(tl.where(highest == logit, highest_ids, VOCAB))


@triton.jit
def _shortest_prefix(
    row: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    wanted: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    SPARE_BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The floor and last id of the shortest prefix that weighs at least `wanted`."""
    high = tl.full([], _INFINITY_BITS >> SPARE_BITS, tl.int64)
    low, above = -high, tl.full([], 0, tl.float32)  # the logits from `high` up weigh `above`, which is too little
    while high - low > 1:
        middle = (low + high) >> 1
        weight = _weigh(row, best, scale, _nth_float(middle, SPARE_BITS), VOCAB, VOCAB, WIDTH)
        if weight >= wanted:
            low = middle
        else:
            high, above = middle, weight
    floor = _nth_float(low, SPARE_BITS)
    num_ties = tl.ceil((wanted - above) / _weight_of(floor, best, scale))
    return floor, _first_past(row, best, 0.0, floor, VOCAB, floor, num_ties - 0.5, VOCAB, WIDTH)


@triton.jit
def _weigh(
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
        ids, logits = _read(row, start, VOCAB, WIDTH)
        totals += tl.where(_is_within(logits, ids, floor, last_id), _weight_of(logits, best, scale), 0.0)
    return tl.sum(totals)


@triton.jit
def _first_past(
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
    """Add up, by id, a prefix's tokens no higher than `ceiling`. The id that passes `target`, or else VOCAB."""
    found, start, left = tl.full([], VOCAB, tl.int32), tl.full([], 0, tl.int32), target.to(tl.float64)
    while (found == VOCAB) & (start < VOCAB):
        ids, logits = _read(row, tl.multiple_of(start, WIDTH), VOCAB, WIDTH)
        counted = _is_within(logits, ids, floor, last_id) & (logits <= ceiling)
        weights = tl.where(counted, _weight_of(logits, best, scale), 0.0)
        total = tl.sum(weights)
        if total > left:
            found = tl.min(tl.where((tl.cumsum(weights) > left.to(tl.float32)) & (weights > 0), ids, VOCAB))
        left -= total
        start += WIDTH
    return found


@triton.jit
def _read(row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    ids = start + tl.arange(0, WIDTH)
    return ids, tl.where(ids < VOCAB, tl.load(row + ids, ids < VOCAB).to(tl.float32), -_INFINITY)


@triton.jit
def _is_within(logits: tl.tensor, ids: tl.tensor, floor: tl.tensor, last_id: tl.tensor) -> tl.tensor:
    return (logits > floor) | ((logits == floor) & (ids <= last_id))


@triton.jit
def _weight_of(logits: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.exp(tl.maximum(logits - best, _MIN_SHIFTED) * scale)


@triton.jit
def _nth_float(n: tl.tensor, SPARE_BITS: tl.constexpr) -> tl.tensor:
    """Floats of one sign are in the order of their bits."""
    magnitude = (tl.abs(n) << SPARE_BITS).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(n < 0, -magnitude, magnitude)
