"""Follows a sequence's thought, for its budget and for a grammar that applies only after it.

All of it is a function of the output's tokens, so new ranks find the same place.
"""

import functools
from typing import NamedTuple

import msgspec
import numpy as np

from engine_wire.text.thoughts import ThoughtRules, ThoughtState
from workers.sampling.candidates import Amounts, Candidates, TokenIds
from workers.sampling.grammar import Consume, DeadEndError, GrammarMatcher

Bias = tuple[TokenIds, Amounts]  # the arguments of Candidates.minus


class Progress(NamedTuple):
    state: ThoughtState
    num_thought_tokens: int = 0  # drawn after a start marker, the end marker's included
    has_thought: bool = False
    answer_start: int = 0  # the index in the output of the first token that a grammar sees


class ThoughtTracker:
    """One sequence's progress. It is a cache: it catches up with whatever output it has not seen."""

    def __init__(self, rules: ThoughtRules) -> None:
        self._states = _decoded(rules.automaton)
        self._start = self._progress = Progress(self._states[rules.first_state])
        self._seen: TokenIds = np.empty(0, np.intp)

    def after(self, output: TokenIds) -> Progress:
        if not np.array_equal(self._seen, output[: len(self._seen)]):
            self._progress, self._seen = self._start, output[:0]
        state, num_thought_tokens, has_thought, answer_start = self._progress
        for length, token_id in enumerate(output[len(self._seen) :].tolist(), len(self._seen) + 1):
            if state.is_thinking:
                num_thought_tokens, has_thought, answer_start = num_thought_tokens + 1, True, length
            elif token_id in state.lead_ins:
                answer_start = length
            state = self._states[state.moves.get(token_id, state.otherwise)]
        self._progress, self._seen = Progress(state, num_thought_tokens, has_thought, answer_start), output
        return self._progress


class AnswerMatcher:
    """A sequence's position in a grammar that describes only its answer."""

    def __init__(self, matcher: GrammarMatcher, rules: ThoughtRules) -> None:
        self._matcher, self._tracker = matcher, ThoughtTracker(rules)

    def mask_after(self, output: TokenIds, consume: Consume) -> bytearray | None:
        """Return None inside a thought, and no token if only the state's offers can follow."""
        state, _, _, answer_start = self._tracker.after(output)
        if state.is_thinking:
            return None
        try:
            return bytearray() if state.needs_header else self._matcher.mask_after(output[answer_start:], consume)
        except DeadEndError:
            if not state.offers:
                raise
            return bytearray()  # the output is part of a start marker


def allow_offers(candidates: Candidates, allowed: TokenIds, offers: TokenIds, bias: Bias | None) -> Candidates:
    """Keep what the grammar allows, and the offers too if the model's likeliest token is one of them.

    Were they always kept, the grammar would push a model that meant to answer at once into a thought.
    """
    is_wanted = not len(allowed) or likeliest(candidates, bias) in offers
    return candidates.only(np.union1d(allowed, offers) if is_wanted else allowed)


def likeliest(candidates: Candidates, bias: Bias | None) -> int:
    biased = candidates.minus(*bias) if bias else candidates
    return int(biased.token_ids[biased.scores.argmax()])


@functools.lru_cache(4)
def _decoded(automaton: bytes) -> list[ThoughtState]:
    return msgspec.msgpack.decode(automaton, type=list[ThoughtState])
