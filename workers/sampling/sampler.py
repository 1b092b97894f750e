"""Sampler state per request and per sequence.

Every rank tracks every sequence, because a sequence's row may have another owner in each step. The state is only a
cache. A sequence's tokens last from one plan to the next. What is costly to build belongs to the request, and lasts for
as long as each plan has a row of it or names it in `kept_requests`.
"""

import functools
from collections.abc import Callable

import numpy as np

from engine_wire.messages.rank_messages import Row, SamplingMetadata, StepPlan
from engine_wire.messages.row_results import PromptLogprob, RowError, RowResult
from workers.backends.kernels import HostFloats
from workers.sampling.candidates import TokenIds
from workers.sampling.chain import SamplerChain, SamplingContext
from workers.sampling.constraint import Constraint
from workers.sampling.grammar import Grammars
from workers.sampling.logprobs import MIN_LOGPROB, logprobs_of, rank_of


class RequestSampler:
    """The state that a request's choices share. Each part is built by the first row that needs it on this rank."""

    def __init__(self, metadata: SamplingMetadata, grammars: Grammars | None) -> None:
        self.metadata, grammar, thought = metadata, metadata.rules.grammar, metadata.rules.thought
        self.constraint = None if grammar is None else Constraint(grammar, metadata.eos_token_ids, grammars, thought)

    @functools.cached_property
    def chain(self) -> SamplerChain:
        return SamplerChain(self.metadata)

    @functools.cached_property
    def prompt(self) -> TokenIds:
        return np.array(self.metadata.prompt_token_ids, np.intp)


class SequenceSampler:
    """One sequence's output tokens."""

    def __init__(self, request: RequestSampler, row: Row) -> None:
        self.request = request
        self.output = np.array(row.output, np.intp)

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
        """Build the context of the row's draw. A grammar mask that nobody has begun is computed now. It may raise."""
        constraint = self.request.constraint
        allowed = constraint.allowed(row.choice, self.output, count_work) if constraint else None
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


class Samplers:
    """A rank's samplers, kept from plan to plan."""

    def __init__(self, grammars: Grammars | None = None) -> None:
        self._grammars = grammars
        self._requests: dict[str, RequestSampler] = {}
        self._last: dict[tuple[str, int], SequenceSampler] = {}

    def for_plan(self, plan: StepPlan) -> list[SequenceSampler]:
        """Return a sampler for each row. It must be called with every plan, as the engine sent it."""
        self._update_requests(plan)
        samplers = []
        for row in plan.rows:
            if row.num_kept_blocks:
                (sampler := self._last[row.request_id, row.choice]).append_token(row)
            else:
                sampler = SequenceSampler(self._requests[row.request_id], row)
            if row.do_sample and sampler.request.constraint:
                sampler.request.constraint.meet(row)
            samplers.append(sampler)
        self._last = {(row.request_id, row.choice): each for row, each in zip(plan.rows, samplers, strict=True)}
        return samplers

    def _update_requests(self, plan: StepPlan) -> None:
        requests = self._requests
        for request_id, metadata in plan.sampling_metadata.items():
            if request_id not in requests or requests[request_id].metadata != metadata:
                requests[request_id] = RequestSampler(metadata, self._grammars)
        for request_id in requests.keys() - {row.request_id for row in plan.rows}.union(plan.kept_requests):
            if constraint := requests.pop(request_id).constraint:
                constraint.cancel()


def not_finite(what: str, row: Row) -> RowError:
    return RowError(
        f"The model's {what} at position {row.end - 1:,} is not finite. (In float16, try --dtype bfloat16.)"
    )
