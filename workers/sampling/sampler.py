"""Sampler state per request and per sequence, and the time budget for slow grammars.

Every rank tracks every sequence, because a sequence's row may have another owner in each step. The state is only a
cache: a rank forgets a sequence that is missing from one plan, and the next plan with it sends everything again.
"""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from llguidance import LLMatcher

from engine_wire.messages.rank_messages import Row, SamplingMetadata, StepPlan
from engine_wire.messages.row_results import PromptLogprob, RowError, RowResult
from workers.backends.kernels import HostFloats
from workers.sampling.candidates import TokenIds
from workers.sampling.chain import SamplerChain, SamplingContext
from workers.sampling.grammar import GrammarMatcher, Grammars
from workers.sampling.logprobs import MIN_LOGPROB, logprobs_of, rank_of

_QUICK_S = 0.005  # for one row
_SLOW_ROWS_BUDGET_S = 0.1  # in one step


class RequestSampler:
    """The state that a request's choices share. Each part is built by the first row that needs it on this rank."""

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
    """One sequence's output tokens and grammar matcher."""

    def __init__(self, request: RequestSampler, row: Row) -> None:
        self.request = request
        self.output = np.array(row.output, np.intp)
        self.may_be_slow = request.metadata.rules.grammar is not None  # until its grammar has proved quick
        self.num_deferrals = 0
        self._matcher: GrammarMatcher | None = None

    def append_token(self, row: Row) -> None:
        """Catch up with a row whose sequence was in the last plan. Only the token sampled there can be new."""
        metadata = self.request.metadata
        if metadata.reads_history and row.end > len(metadata.prompt_token_ids) + len(self.output):
            self.output = np.append(self.output, row.token_ids[-1])

    def sample(self, row: Row, logits: HostFloats, count_work: Callable[[], None] = lambda: None) -> RowResult:
        if not np.isfinite(logits).all():
            return not_finite("output", row)
        return self.request.chain.sample(logits, self.context(row, count_work))

    def context(self, row: Row, count_work: Callable[[], None]) -> SamplingContext:
        """Build the context of the row's draw. Its grammar mask may be slow to compute, or raise."""
        allowed = self._allowed(count_work)
        return SamplingContext(row.end, row.choice, self.request.prompt, self.output, row.state, allowed)

    def score(self, position: int, logits: HostFloats) -> PromptLogprob:
        """Return the logprob of the prompt token after `position`, from that position's logits."""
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
    """A rank's sequence samplers, kept from one plan to the next."""

    def __init__(self, grammars: Grammars | None = None) -> None:
        self._grammars = grammars
        self._last: dict[tuple[str, int], SequenceSampler] = {}

    def for_plan(self, plan: StepPlan) -> list[SequenceSampler]:
        """Return a sampler for each row. It must be called with every plan, as the engine sent it."""
        requests = {key: RequestSampler(metadata, self._grammars) for key, metadata in plan.sampling_metadata.items()}
        samplers = []
        for row in plan.rows:
            if row.num_kept_blocks:
                (sampler := self._last[row.request_id, row.choice]).append_token(row)
            else:
                sampler = SequenceSampler(requests[row.request_id], row)
            samplers.append(sampler)
        self._last = {(row.request_id, row.choice): each for row, each in zip(plan.rows, samplers, strict=True)}
        return samplers


def within_budget(samplers: Sequence[SequenceSampler], indices: Iterable[int]) -> Iterator[int]:
    """Yield the rows to sample now. Every stream waits for this loop, so slow grammars share a time budget.

    Once it is spent, such a row is deferred, and draws the same token in a later step. The longest deferred go first.
    """
    spent_s = 0.0
    for index in sorted(indices, key=lambda each: -samplers[each].num_deferrals):
        sampler, start = samplers[index], time.perf_counter()
        if (may_be_slow := sampler.may_be_slow) and spent_s > _SLOW_ROWS_BUDGET_S:
            sampler.num_deferrals += 1
            continue
        sampler.num_deferrals = 0
        yield index
        spent_s += may_be_slow * (time.perf_counter() - start)


def not_finite(what: str, row: Row) -> RowError:
    return RowError(
        f"The model's {what} at position {row.end - 1:,} is not finite. (In float16, try --dtype bfloat16.)"
    )
