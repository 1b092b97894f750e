"""The log-probabilities of a prompt's own tokens. Logits are made for a few positions at a time, to bound memory."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from engine_wire.messages.rank_messages import Row
from engine_wire.messages.row_results import (
    Deferred,
    Prefilled,
    PromptLogprob,
    RowError,
    RowResult,
)
from workers.backends.kernels import HostFloats, Tensor
from workers.layers import RankContext
from workers.layers.token_table import Head
from workers.sampling.sampler import SequenceSampler, not_finite

_POSITIONS_AT_ONCE = 32


def score_prompts(
    context: RankContext,
    head: Head,
    to_host: Callable[[Tensor], HostFloats],
    hidden: Tensor,
    rows: Sequence[Row],
    samplers: Sequence[SequenceSampler],
    samples: dict[int, RowResult],
) -> dict[int, RowResult]:
    """Every rank helps with the logits, and scores the rows of its turn. A row that fails says so in `samples`."""
    scores: dict[int, list[PromptLogprob]] = {}
    end_in_step = 0
    for index, row in enumerate(rows):
        end_in_step += len(row.token_ids)
        start, end = row.scored or (0, 0)
        for first in range(start, end, _POSITIONS_AT_ONCE):
            positions, offset = range(first, min(first + _POSITIONS_AT_ONCE, end)), end_in_step - row.end
            logits = head.logits(hidden[offset + positions.start : offset + positions.stop])
            if context.owns_row(index):
                if np.isfinite(logits := to_host(logits)).all():
                    scores.setdefault(index, []).extend(map(samplers[index].score, positions, logits))
                else:
                    samples[index] = not_finite("output", row)
            context.progress_slot.count_work()
    results: dict[int, RowResult] = {}
    for index in filter(context.owns_row, range(len(rows))):
        result = samples.get(index) or (Deferred() if rows[index].samples else Prefilled())
        if index in scores and not isinstance(result, RowError):
            result = replace(result, prompt_logprobs=tuple(scores[index]))
        results[index] = result
    return results
