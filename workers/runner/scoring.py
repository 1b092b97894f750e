"""Prompt logprobs. Logits are computed for a few positions at a time, to bound memory."""

import functools
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from engine_wire.messages.rank_messages import Row
from engine_wire.messages.row_results import RowError, RowResult
from workers.backends.kernels import HostFloats, Tensor
from workers.runner.owned_rows import OwnedRows
from workers.sampling.sampler import SequenceSampler, not_finite

_POSITIONS_AT_ONCE = 32


def score_prompts(
    owned: OwnedRows, hidden: Tensor, head: Callable[[Tensor], Tensor], to_host: Callable[[Tensor], HostFloats]
) -> None:
    """Add prompt logprobs to the owned rows' results. The head is sharded, so every rank runs it for every row."""
    end_in_step = 0
    for index, row in enumerate(owned.rows):
        end_in_step += len(row.token_ids)
        if not row.logprob_range:
            continue
        positions, offset = range(*row.logprob_range), end_in_step - row.end
        for first in positions[::_POSITIONS_AT_ONCE]:
            logits = head(hidden[offset + first : offset + min(first + _POSITIONS_AT_ONCE, positions.stop)])
            if index in owned.results:
                owned.for_each([index], functools.partial(_add_scores, owned, first, to_host(logits)))
            owned.count_work()


def _add_scores(
    owned: OwnedRows, first: int, logits: HostFloats, index: int, row: Row, sampler: SequenceSampler
) -> RowResult:
    if not np.isfinite(logits).all():
        return not_finite("output", row)
    if isinstance(result := owned.results[index], RowError):
        return result
    scores = (sampler.score(position, each) for position, each in enumerate(logits, first))
    return replace(result, prompt_logprobs=(*result.prompt_logprobs, *scores))
