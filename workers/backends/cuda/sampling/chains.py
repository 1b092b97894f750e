"""The chain sampling kernel: applies each row's list of operations to its logits, and draws a token."""

import torch
import triton
import triton.language as tl

from workers.backends.cuda.sampling import plain
from workers.backends.cuda.sampling.operations import OPERATION_WORDS, apply, clipped
from workers.backends.cuda.sampling.passes import (
    INFINITY,
    first_past,
    highest_of,
    launch_settings,
    next_likeliest,
    read,
    store_logprobs,
    weigh,
)

# The words begin with a header for each program: its row of the step, its row of the saved logits, the start and
# end of its operations, the random number, and the number of top logprobs (-1 for no logprobs).
HEADER_WORDS = 6
GREEDY = -1  # in place of the random number

_HEADER_WORDS, _GREEDY = tl.constexpr(HEADER_WORDS), tl.constexpr(GREEDY)
_RESULT_WORDS, _NOT_FINITE = tl.constexpr(plain.RESULT_WORDS), tl.constexpr(plain.NOT_FINITE)


def run_programs(
    count: int, words: torch.Tensor, saved: torch.Tensor, scratch: torch.Tensor, results: torch.Tensor
) -> None:
    _run_chain[(count,)](words, words.view(torch.uint8), saved, scratch, results, **launch_settings(saved.shape[1]))


@triton.jit
def _run_chain(
    words: tl.tensor,
    octets: tl.tensor,
    saved: tl.tensor,
    scratch: tl.tensor,
    results: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    header = words + tl.program_id(0) * _HEADER_WORDS
    result, offset = results + tl.load(header).to(tl.int32) * _RESULT_WORDS, tl.load(header + 1).to(tl.int64) * VOCAB
    logits, row = saved + offset, scratch + offset
    point, num_top = tl.load(header + 4), tl.load(header + 5).to(tl.int32)
    if tl.load(result) == _NOT_FINITE:
        return

    for start in range(0, VOCAB, WIDTH):
        ids, scores = read(logits, start, VOCAB, WIDTH)
        tl.store(row + ids, clipped(scores), ids < VOCAB)
    tl.debug_barrier()  # another thread may read what this one has written
    for at in range(tl.load(header + 2).to(tl.int32), tl.load(header + 3).to(tl.int32), OPERATION_WORDS):
        apply(row, words + at, words, octets, VOCAB, WIDTH)
        tl.debug_barrier()

    best = highest_of(row, VOCAB, WIDTH)
    total, token_id = weigh(row, best, 1.0, -INFINITY, VOCAB, VOCAB, WIDTH), tl.full([], VOCAB, tl.int32)
    if point != _GREEDY:
        token_id = first_past(row, best, 1.0, -INFINITY, VOCAB, INFINITY, point * total, VOCAB, WIDTH)
    if token_id == VOCAB:  # also if rounding has left the target out of reach
        token_id = first_past(row, best, 0.0, best, VOCAB, best, tl.zeros_like(point), VOCAB, WIDTH)
    tl.store(result, token_id)
    tl.store(result + _RESULT_WORDS - 1, tl.log(total) + (best - tl.load(row + token_id)))
    if num_top >= 0:
        raw_best, raw_best_id = next_likeliest(logits, INFINITY, -1, VOCAB, WIDTH)
        store_logprobs(logits, raw_best, raw_best_id, token_id, num_top, result, VOCAB, WIDTH)
