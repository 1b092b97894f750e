"""Any chain that needs no sorting: one kernel works through each row's list of operations, and draws."""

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

# The words begin with a head for each program: its row of the step, its row among those set aside, the start and
# end of its operations, the random number, and the count of likeliest tokens (-1 for no logprobs).
HEAD_WORDS = 6
GREEDY = -1  # in place of the random number

_HEAD_WORDS, _GREEDY = tl.constexpr(HEAD_WORDS), tl.constexpr(GREEDY)
_RESULT_WORDS, _NOT_FINITE = tl.constexpr(plain.RESULT_WORDS), tl.constexpr(plain.NOT_FINITE)


def run_programs(
    count: int, words: torch.Tensor, aside: torch.Tensor, scratch: torch.Tensor, results: torch.Tensor
) -> None:
    _run_chain[(count,)](words, words.view(torch.uint8), aside, scratch, results, **launch_settings(aside.shape[1]))


@triton.jit
def _run_chain(
    words: tl.tensor,
    octets: tl.tensor,
    aside: tl.tensor,
    scratch: tl.tensor,
    results: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head = words + tl.program_id(0) * _HEAD_WORDS
    result, offset = results + tl.load(head).to(tl.int32) * _RESULT_WORDS, tl.load(head + 1).to(tl.int64) * VOCAB
    logits, row = aside + offset, scratch + offset
    point, num_likeliest = tl.load(head + 4), tl.load(head + 5).to(tl.int32)
    if tl.load(result) == _NOT_FINITE:
        return

    for start in range(0, VOCAB, WIDTH):
        ids, scores = read(logits, start, VOCAB, WIDTH)
        tl.store(row + ids, clipped(scores), ids < VOCAB)
    tl.debug_barrier()  # another thread may read what this one has written
    for place in range(tl.load(head + 2).to(tl.int32), tl.load(head + 3).to(tl.int32), OPERATION_WORDS):
        apply(row, words + place, words, octets, VOCAB, WIDTH)
        tl.debug_barrier()

    best = highest_of(row, VOCAB, WIDTH)
    total, token_id = weigh(row, best, 1.0, -INFINITY, VOCAB, VOCAB, WIDTH), tl.full([], VOCAB, tl.int32)
    if point != _GREEDY:
        token_id = first_past(row, best, 1.0, -INFINITY, VOCAB, INFINITY, point * total, VOCAB, WIDTH)
    if token_id == VOCAB:  # also if rounding has left the target out of reach
        token_id = first_past(row, best, 0.0, best, VOCAB, best, tl.zeros_like(point), VOCAB, WIDTH)
    tl.store(result, token_id)
    tl.store(result + _RESULT_WORDS - 1, tl.log(total) + (best - tl.load(row + token_id)))
    if num_likeliest >= 0:
        raw_best, raw_best_id = next_likeliest(logits, INFINITY, -1, VOCAB, WIDTH)
        store_logprobs(logits, raw_best, raw_best_id, token_id, num_likeliest, result, VOCAB, WIDTH)
