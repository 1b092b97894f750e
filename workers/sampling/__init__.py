"""From rows of logits to tokens, and to the scores of a prompt.

Every rank follows every sequence, because ranks take turns at the rows. What a rank keeps is only a cache: it
forgets a sequence that is missing from one plan, and the next plan with that sequence says all again.
"""

import functools
import os
import traceback

import numpy as np

from engine_wire.rank_messages import Briefing, Row, Sample, Score, StepPlan
from workers.kernels import HostFloats
from workers.sampling.candidates import TokenIds
from workers.sampling.chain import Chain, Turn
from workers.sampling.grammar import Follower, Grammars
from workers.sampling.logprobs import logprobs_of, rank_of


class RequestSampler:
    """What the choices of a request share. It is built on first use, where a failure costs only that row."""

    def __init__(self, briefing: Briefing) -> None:
        self.briefing = briefing

    @functools.cached_property
    def chain(self) -> Chain:
        return Chain(self.briefing)

    @functools.cached_property
    def prompt(self) -> TokenIds:
        return np.array(self.briefing.prompt_token_ids, np.intp)


class SequenceSampler:
    def __init__(self, request: RequestSampler, row: Row, grammars: Grammars | None) -> None:
        self.request = request
        self.output = np.array(row.output, np.intp)
        self._grammars = grammars
        self._follower: Follower | None = None

    def note(self, row: Row) -> None:
        """Of a sequence that was in the last plan, only the token sampled there can be new."""
        briefing = self.request.briefing
        if briefing.reads_history and row.end > len(briefing.prompt_token_ids) + len(self.output):
            self.output = np.append(self.output, row.token_ids[-1])

    def sample(self, row: Row, logits: HostFloats) -> Sample | str:
        if not np.isfinite(logits).all():
            return not_finite("output", row)
        try:
            turn = Turn(row.end, row.choice, self.request.prompt, self.output, row.sampler_state, self._allowed())
            return self.request.chain.sample(logits, turn)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return f"The sampler raised {error!r} in {os.path.basename(frame.filename)}:{frame.lineno}."

    def score(self, position: int, logits: HostFloats) -> Score:
        """The prompt's token after `position`, by that position's logits."""
        briefing = self.request.briefing
        token_id = briefing.prompt_token_ids[position + 1]
        logprob, likeliest = logprobs_of(logits, token_id, briefing.params.prompt_logprobs or 0)
        return Score(logprob, rank_of(logits, token_id), likeliest)

    def _allowed(self) -> TokenIds | None:
        if (grammar := self.request.briefing.rules.grammar) is None:
            return None
        assert self._grammars is not None
        self._follower = self._follower or self._grammars.follow(grammar, self.request.briefing.eos_token_ids)
        return self._follower.allowed_after(self.output)


class Samplers:
    def __init__(self, grammars: Grammars | None = None) -> None:
        self._grammars = grammars
        self._last: dict[tuple[str, int], SequenceSampler] = {}

    def follow(self, plan: StepPlan) -> list[SequenceSampler]:
        """One for each row. It must see every plan, as the engine sent it."""
        briefed = {request_id: RequestSampler(briefing) for request_id, briefing in plan.briefings.items()}
        samplers = []
        for row in plan.rows:
            if row.num_kept_blocks:
                (sampler := self._last[row.request_id, row.choice]).note(row)
            else:
                sampler = SequenceSampler(briefed[row.request_id], row, self._grammars)
            samplers.append(sampler)
        self._last = {(row.request_id, row.choice): each for row, each in zip(plan.rows, samplers, strict=True)}
        return samplers


def not_finite(what: str, row: Row) -> str:
    """Why a row has no token."""
    return f"The model's {what} at position {row.end - 1:,} is not finite. (In float16, try --dtype bfloat16.)"
