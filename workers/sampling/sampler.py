"""From rows of logits to tokens, and to the scores of a prompt.

Every rank follows every sequence, because ranks take turns at the rows. What a rank keeps is only a cache: it
forgets a sequence that is missing from one plan, and the next plan with that sequence says all again.
"""

import functools
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher

from engine_wire.messages.rank_messages import Row, SamplingMetadata, StepPlan
from engine_wire.messages.row_results import (
    DeadEnd,
    PromptLogprob,
    RowError,
    RowResult,
)
from workers.backends.kernels import HostFloats
from workers.sampling.candidates import TokenIds
from workers.sampling.chain import SamplerChain, SamplingContext
from workers.sampling.grammar import DeadEndError, GrammarMatcher, Grammars
from workers.sampling.logprobs import MIN_LOGPROB, logprobs_of, rank_of

_QUICK_S = 0.005  # for one row
_SLOW_ROWS_BUDGET_S = 0.1  # in one step

T = TypeVar("T")


class RequestSampler:
    """What the choices of a request share. Each part is built by the first row that needs it on this rank."""

    def __init__(self, metadata: SamplingMetadata, grammars: Grammars | None) -> None:
        self.metadata = metadata
        self._grammars = grammars

    @functools.cached_property
    def chain(self) -> SamplerChain:
        return SamplerChain(self.metadata)

    @functools.cached_property
    def prompt(self) -> TokenIds:
        return np.array(self.metadata.prompt_token_ids, np.intp)

    @functools.cached_property
    def grammar(self) -> LLMatcher:
        assert self._grammars is not None and self.metadata.rules.grammar is not None
        return self._grammars.compile(self.metadata.rules.grammar)


class SequenceSampler:
    def __init__(self, request: RequestSampler, row: Row) -> None:
        self.request = request
        self.output = np.array(row.output, np.intp)
        self.may_be_slow = request.metadata.rules.grammar is not None  # until its grammar has proved quick
        self.num_waits = 0
        self._matcher: GrammarMatcher | None = None

    def note(self, row: Row) -> None:
        """Of a sequence that was in the last plan, only the token sampled there can be new."""
        metadata = self.request.metadata
        if metadata.reads_history and row.end > len(metadata.prompt_token_ids) + len(self.output):
            self.output = np.append(self.output, row.token_ids[-1])

    def sample(self, row: Row, logits: HostFloats, count_work: Callable[[], None] = lambda: None) -> RowResult:
        if not np.isfinite(logits).all():
            return not_finite("output", row)
        return contained(lambda: self.request.chain.sample(logits, self.context(row, count_work)))

    def context(self, row: Row, count_work: Callable[[], None]) -> SamplingContext:
        """A constraint may be slow here, or raise."""
        allowed = self._allowed(count_work)
        return SamplingContext(row.end, row.choice, self.request.prompt, self.output, row.state, allowed)

    def score(self, position: int, logits: HostFloats) -> PromptLogprob:
        """The prompt's token after `position`, by that position's logits."""
        metadata = self.request.metadata
        token_id = metadata.prompt_token_ids[position + 1]
        is_predictable = token_id < len(logits)  # Mllama's image token has no logit
        logprob, likeliest = logprobs_of(logits, token_id * is_predictable, metadata.params.prompt_logprobs or 0)
        if not is_predictable:
            return PromptLogprob(MIN_LOGPROB, len(logits) + 1, likeliest)
        return PromptLogprob(logprob, rank_of(logits, token_id), likeliest)

    def _allowed(self, count_work: Callable[[], None]) -> TokenIds | None:
        metadata = self.request.metadata
        if metadata.rules.grammar is None:
            return None
        start = time.perf_counter()
        self._matcher = self._matcher or GrammarMatcher(self.request.grammar, metadata.eos_token_ids)
        allowed = self._matcher.allowed_after(self.output, count_work)
        self.may_be_slow = time.perf_counter() - start > _QUICK_S
        return allowed


class Samplers:
    def __init__(self, grammars: Grammars | None = None) -> None:
        self._grammars = grammars
        self._last: dict[tuple[str, int], SequenceSampler] = {}

    def follow(self, plan: StepPlan) -> list[SequenceSampler]:
        """One for each row. It must see every plan, as the engine sent it."""
        requests = {
            request_id: RequestSampler(metadata, self._grammars)
            for request_id, metadata in plan.sampling_metadata.items()
        }
        samplers = []
        for row in plan.rows:
            if row.num_kept_blocks:
                (sampler := self._last[row.request_id, row.choice]).note(row)
            else:
                sampler = SequenceSampler(requests[row.request_id], row)
            samplers.append(sampler)
        self._last = {(row.request_id, row.choice): each for row, each in zip(plan.rows, samplers, strict=True)}
        return samplers


def sample_rows(
    rows: Sequence[Row],
    samplers: Sequence[SequenceSampler],
    logits: Mapping[int, HostFloats],
    count_work: Callable[[], None],
) -> dict[int, RowResult]:
    """Those rows that have logits."""
    samples: dict[int, RowResult] = {}
    for index in within_budget(samplers, logits):
        samples[index] = samplers[index].sample(rows[index], logits[index], count_work)
        count_work()
    return samples


def within_budget(samplers: Sequence[SequenceSampler], indices: Iterable[int]) -> Iterator[int]:
    """Every stream waits for a loop over these rows, so those with slow constraints share a budget of its time.

    A row that finds it spent is put off: it gets no sample, and draws the same token in a later step. Those that
    have waited longest go first.
    """
    spent_s = 0.0
    for index in sorted(indices, key=lambda each: -samplers[each].num_waits):
        sampler, start = samplers[index], time.perf_counter()
        if (may_be_slow := sampler.may_be_slow) and spent_s > _SLOW_ROWS_BUDGET_S:
            sampler.num_waits += 1
            continue
        sampler.num_waits = 0
        yield index
        spent_s += may_be_slow * (time.perf_counter() - start)


def contained(work: Callable[[], T]) -> T | DeadEnd | RowError:
    """Whatever goes wrong in one row's sampling is that row's result."""
    try:
        return work()
    except DeadEndError as error:
        return DeadEnd(str(error))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return RowError(f"The sampler raised {error!r} in {os.path.basename(frame.filename)}:{frame.lineno}.")


def not_finite(what: str, row: Row) -> RowError:
    """Why a row has no token."""
    return RowError(
        f"The model's {what} at position {row.end - 1:,} is not finite. (In float16, try --dtype bfloat16.)"
    )
