"""The plain sampling kernel: greedy, temperature, top-k and top-p. It also checks every row for NaN and infinity."""

import torch
import triton
import triton.language as tl

from engine_wire.options.sampling_params import MAX_TOP_LOGPROBS
from workers.backends.cuda.sampling.passes import (
    INFINITY,
    first_past,
    is_within,
    launch_settings,
    next_likeliest,
    read,
    shortest_prefix,
    store_logprobs,
    weigh,
)

# Both are rows of float64. The arguments are 1 / temperature (0 for greedy), top-k, top-p, the random number, and the
# number of top logprobs (-1 for no logprobs). A result is pairs of token and logprob, the sampled one first, and its
# last word is the surprise of the draw.
ARGUMENT_WORDS, RESULT_WORDS = 5, 2 * (1 + MAX_TOP_LOGPROBS) + 1
SKIP, SAVE_LOGITS = -1, -2  # in place of 1 / temperature. The second is followed by the row to copy to.
NOT_FINITE = -1  # in place of the token

_ARGUMENT_WORDS, _RESULT_WORDS = tl.constexpr(ARGUMENT_WORDS), tl.constexpr(RESULT_WORDS)
_SKIP, _SAVE_LOGITS, _NOT_FINITE = tl.constexpr(SKIP), tl.constexpr(SAVE_LOGITS), tl.constexpr(NOT_FINITE)
_SPARE_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}  # always zero, once widened to float32


def sample_rows(logits: torch.Tensor, arguments: torch.Tensor, results: torch.Tensor, saved: torch.Tensor) -> None:
    num_rows, vocab_size = logits.shape
    _sample[(num_rows,)](logits, arguments, results, saved, _SPARE_BITS[logits.dtype], **launch_settings(vocab_size))


@triton.jit
def _sample(
    logits: tl.tensor,
    arguments: tl.tensor,
    results: tl.tensor,
    saved: tl.tensor,
    SPARE_BITS: tl.constexpr,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, args, result = logits + index * VOCAB, arguments + index * _ARGUMENT_WORDS, results + index * _RESULT_WORDS
    scale, top_k = tl.load(args).to(tl.float32), tl.load(args + 1).to(tl.float32)
    top_p, point, num_top = tl.load(args + 2), tl.load(args + 3), tl.load(args + 4).to(tl.int32)
    if scale == _SKIP:
        return
    best, best_id = next_likeliest(row, INFINITY, -1, VOCAB, WIDTH)
    if best == INFINITY:
        tl.store(result, _NOT_FINITE)
        return

    token_id = best_id
    if scale == _SAVE_LOGITS:
        _copy(row, saved + top_k.to(tl.int64) * VOCAB, VOCAB, WIDTH)
    elif scale > 0:
        floor, last_id = tl.full([], -INFINITY, tl.float32), tl.full([], VOCAB, tl.int32)
        if top_k < VOCAB:  # at a scale of 0, every token weighs 1. Ties with the last one stay.
            floor, _ = shortest_prefix(row, best, 0.0, top_k, VOCAB, WIDTH, SPARE_BITS)
        if top_p < 1:
            wanted = (top_p * weigh(row, best, scale, floor, last_id, VOCAB, WIDTH)).to(tl.float32)
            p_floor, p_last_id = shortest_prefix(row, best, scale, tl.maximum(wanted, 1.0), VOCAB, WIDTH, SPARE_BITS)
            if is_within(p_floor, p_last_id, floor, last_id):  # only rounding could make it longer
                floor, last_id = p_floor, p_last_id
        target = point * weigh(row, best, scale, floor, last_id, VOCAB, WIDTH)
        drawn = first_past(row, best, scale, floor, last_id, INFINITY, target, VOCAB, WIDTH)
        token_id = tl.where(drawn < VOCAB, drawn, best_id)
    tl.store(result, token_id)
    if num_top >= 0:
        store_logprobs(row, best, best_id, token_id, num_top, result, VOCAB, WIDTH)


@triton.jit
def _copy(row: tl.tensor, target: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr) -> None:
    for start in range(0, VOCAB, WIDTH):
        ids, logits = read(row, start, VOCAB, WIDTH)
        tl.store(target + ids, logits, ids < VOCAB)
