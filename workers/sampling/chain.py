"""The sampler chain: one request's logits processors, in its order, and the seeded draw.

Randomness is a pure function of the request's seed, the choice and the token's position, so a step can be
run again. Rows are sampled one at a time, so nothing in a result can depend on the batch.

Stages do not see the logits. Each yields operations on them, which either the host or a GPU applies.
"""

import collections
import functools
import hashlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from engine_wire.messages.rank_messages import SamplingMetadata
from engine_wire.messages.row_results import Sample, Sampled, SequenceState
from engine_wire.options.sampler_settings import SAMPLERS, SamplerSpec
from engine_wire.options.sampling_params import SamplingParams
from engine_wire.text.bad_words import BannedSequence, digest_factors
from engine_wire.text.thoughts import ThoughtRules
from workers.backends.kernels import HostFloats
from workers.sampling import operations, repetition
from workers.sampling.candidates import Candidates, TokenIds
from workers.sampling.logprobs import logprobs_of
from workers.sampling.thoughts import Bias, ThoughtTracker, allow_offers, likeliest

MAX_BIAS = 100.0
_PLAIN = [each for each in SAMPLERS if each.on_gpu == "plain"]


def _no_tokens() -> TokenIds:
    return np.empty(0, np.intp)


@dataclass
class SamplingContext:
    """The state of a sequence at one draw. Its tokens are filled in only if a sampler reads them."""

    position: int
    choice: int = 0
    prompt: TokenIds = field(default_factory=_no_tokens)
    output: TokenIds = field(default_factory=_no_tokens)
    state: SequenceState | None = None
    allowed_by_grammar: TokenIds | None = None

    @functools.cached_property
    def history(self) -> TokenIds:
        return np.concatenate([self.prompt, self.output])

    @property
    def is_closing(self) -> bool:
        """Whether this draw must lead on to the end of a thought."""
        return self.state is not None and self.state.closing_at == self.position


class Operation(NamedTuple):
    function: Callable[..., Candidates]
    arguments: tuple[Any, ...]  # after the candidates


Stage = Callable[[SamplingContext], Iterable[Operation]]


def uniform(seed: int, choice: int, position: int, *, purpose: bytes = b"") -> float:
    """Return a number in [0, 1)."""
    digest = hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=8, salt=purpose).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


class SamplerChain:
    """Turns one row of logits into a token, with one request's settings."""

    def __init__(self, metadata: SamplingMetadata) -> None:
        self._metadata, self._params = metadata, metadata.params
        self._thought = _ThoughtLimits(metadata, metadata.rules.thought) if metadata.rules.thought else None
        self._bias = _bias_of(self._params.logit_bias) if self._params.logit_bias else None
        active, limits = self._params.active_samplers(), self._build_bans_and_biases()
        self._stages = limits + [self._build_stage(each) for each in active if each.stage]
        # The plain GPU kernel runs its samplers in their default order.
        self.is_plain = not (limits or metadata.rules.grammar) and active == [s for s in _PLAIN if s in active]
        self.needs_host = any(each.on_gpu == "host" for each in active)
        self._is_argmax = self._params.is_greedy and self.is_plain

    def sample(self, logits: HostFloats, context: SamplingContext) -> Sampled:
        """Draw a token from finite logits. Ties go to the lowest token id."""
        token_id, state = (int(logits.argmax()), None) if self._is_argmax else self._draw(logits, context)
        closer = self.closer_instead_of(token_id, context)
        if closer is not None or (self._thought and self._thought.is_unwanted(logits, self._bias, context)):
            token_id = token_id if closer is None else closer
            state = SequenceState(state.mirostat_mu if state else None, context.position + 1)
        if (num_top_logprobs := self._params.num_top_logprobs) is None:
            return Sampled(Sample(token_id), state)
        return Sampled(Sample(token_id, *logprobs_of(logits, token_id, num_top_logprobs)), state)

    def closer_instead_of(self, token_id: int, context: SamplingContext) -> int | None:
        """Return the token of a thought's end marker that takes the place of the one drawn, if any does."""
        return self._thought.closer_instead_of(token_id, context) if self._thought else None

    def narrow(self, logits: HostFloats, context: SamplingContext) -> Candidates:
        """Apply the operations, and return what is left to draw from."""
        candidates = Candidates.of(logits)
        with np.errstate(over="ignore"):  # what overflows is clipped
            for function, arguments in self.operations(context):
                candidates = function(candidates, *arguments)
        return candidates

    def operations(self, context: SamplingContext) -> Iterator[Operation]:
        """Yield all that precedes the draw. The grammar mask is first, so that nothing can overrule it."""
        if (allowed := context.allowed_by_grammar) is not None:
            if self._thought and (offers := self._thought.offers(context)):
                yield Operation(allow_offers, (allowed, _distinct(offers), self._bias))
            else:
                yield Operation(Candidates.only, (allowed,))
        for stage in self._stages:
            yield from stage(context)
        if (bound := self._surprise_bound(context.state)) is not None:
            yield Operation(operations.epsilon, (2 ** -max(bound, 0.0),))

    def state_after(self, state: SequenceState | None, surprise_bits: float) -> SequenceState | None:
        """Return Mirostat's next state, once a token has been drawn with this surprise."""
        if (bound := self._surprise_bound(state)) is None:
            return None
        return SequenceState(bound - self._params.mirostat_eta * (surprise_bits - self._params.mirostat_tau))

    def uniform_at(self, choice: int, position: int) -> float:
        assert self._params.seed is not None
        return uniform(self._params.seed, choice, position)

    def _surprise_bound(self, state: SequenceState | None) -> float | None:
        if self._params.is_greedy or not self._params.mirostat_mode:
            return None
        return 2 * self._params.mirostat_tau if state is None else state.mirostat_mu

    def _draw(self, logits: HostFloats, context: SamplingContext) -> tuple[int, SequenceState | None]:
        candidates = self.narrow(logits, context)
        if self._params.is_greedy:
            return int(candidates.token_ids[candidates.scores.argmax()]), None
        index, state = self._pick(candidates.weights, self.uniform_at(context.choice, context.position)), None
        if self._params.mirostat_mode:
            state = self.state_after(context.state, math.log2(candidates.total / float(candidates.weights[index])))
        return int(candidates.token_ids[index]), state

    def _pick(self, weights: HostFloats, point: float) -> int:
        """A token whose weight is 0 is never picked."""
        skew = self._params.skew
        order = np.argsort(-weights, kind="stable") if skew else None
        edges = (weights if order is None else weights[order]).cumsum(dtype=np.float64)
        target = min(point ** math.exp(-skew) * edges[-1], np.nextafter(edges[-1], 0))
        index = int(np.searchsorted(edges, target, side="right"))
        return index if order is None else int(order[index])

    def _build_bans_and_biases(self) -> list[Stage]:
        """Return the bans and biases. One that would leave no token is skipped, so the earlier ones win."""
        params, metadata = self._params, self._metadata
        limits: list[Stage] = [self._thought] if self._thought else []
        if params.allowed_token_ids:
            limits.append(_fixed(Candidates.only, _distinct(params.allowed_token_ids)))
        if params.custom_token_bans:
            limits.append(_fixed(Candidates.without, _distinct(params.custom_token_bans)))
        if metadata.rules.banned_sequences:
            limits.append(_BannedSequences(metadata.rules.banned_sequences))
        if params.ban_eos_token:
            limits.append(_fixed(Candidates.without, _distinct(metadata.eos_token_ids)))
        if min_tokens := params.min_tokens:
            ends = _distinct([*metadata.eos_token_ids, *(params.stop_token_ids or ())])
            ban = Operation(Candidates.without, (ends,))
            limits.append(lambda context: [ban] if len(context.output) < min_tokens else [])
        if self._bias:
            limits.append(_fixed(Candidates.minus, *self._bias))
        return limits

    def _build_stage(self, sampler: SamplerSpec) -> Stage:
        if (function := _FUNCTIONS.get(sampler.name)) is None:
            stage: Stage = getattr(ContextSamplers(self._metadata, self._params), sampler.name)
            return stage
        names = *sampler.switches, *sampler.tuning
        return _fixed(function, *(getattr(self._params, name) * sampler.unit for name in names))


@dataclass
class ContextSamplers:
    """CPU implementations of the samplers that depend on the sequence. Each has its name in `SAMPLERS`."""

    metadata: SamplingMetadata
    params: SamplingParams

    @functools.cached_property
    def _breakers(self) -> TokenIds:
        return _distinct(self.metadata.rules.dry_breaker_ids)

    def dry(self, context: SamplingContext) -> Iterator[Operation]:
        params, history = self.params, _last(context.history, self.params.dry_range)
        tuning = params.dry_multiplier, params.dry_base, params.dry_allowed_length
        yield Operation(Candidates.minus, repetition.dry_penalties(history, self._breakers, *tuning))

    def repetition_penalty(self, context: SamplingContext) -> Iterator[Operation]:
        seen = _last(context.history, self.params.repetition_penalty_range)
        penalty = max(self.params.repetition_penalty or 0, repetition.MIN_PENALTY)
        yield Operation(operations.repetition_penalty, (seen, penalty))

    def counts(self, context: SamplingContext) -> Iterator[Operation]:
        output = _last(context.output, self.params.repetition_penalty_range)
        amounts = self.params.presence_penalty or 0.0, self.params.frequency_penalty or 0.0
        yield Operation(Candidates.minus, repetition.count_penalties(output, *amounts))

    def no_repeat_ngram(self, context: SamplingContext) -> Iterator[Operation]:
        size = self.params.no_repeat_ngram_size or 0
        yield Operation(Candidates.without, (repetition.repeating_ngram(context.history, size),))

    def xtc(self, context: SamplingContext) -> Iterator[Operation]:
        assert self.params.seed is not None
        if uniform(self.params.seed, context.choice, context.position, purpose=b"xtc") < self.params.xtc_probability:
            yield Operation(operations.xtc, (self.params.xtc_threshold,))


_FUNCTIONS = {s.name: getattr(operations, s.name) for s in SAMPLERS if s.stage and not hasattr(ContextSamplers, s.name)}


class _ThoughtLimits:
    """The stage that ends a thought at its budget, and keeps a constrained reply from ending inside one."""

    def __init__(self, metadata: SamplingMetadata, rules: ThoughtRules) -> None:
        budget = metadata.params.thinking_token_budget
        self._budget = math.inf if budget is None or budget < 0 else budget
        self._delays_grammar, self._eos_token_ids = rules.delays_grammar, metadata.eos_token_ids
        self._trackers = collections.defaultdict[int, ThoughtTracker](lambda: ThoughtTracker(rules))

    def offers(self, context: SamplingContext) -> tuple[int, ...]:
        """Return the tokens that may come though the grammar forbids them."""
        return self._trackers[context.choice].after(context.output).state.offers if self._delays_grammar else ()

    def closer_instead_of(self, token_id: int, context: SamplingContext) -> int | None:
        """EOS ends only the thought, since the answer is still owed. A model that is just denied it rambles on."""
        if not (self._delays_grammar and (context.is_closing or token_id in self._eos_token_ids)):
            return None
        return next(iter(self._trackers[context.choice].after(context.output).state.closers), None)

    def is_unwanted(self, logits: HostFloats, bias: Bias | None, context: SamplingContext) -> bool:
        """Return whether the reply must go on with a start marker, though the model only began like one.

        Its tokens cannot be taken back, so the marker is finished and the thought closed at once.
        """
        if not self._delays_grammar or context.allowed_by_grammar is None or len(context.allowed_by_grammar):
            return False
        state = self._trackers[context.choice].after(context.output).state
        is_wanted = not context.is_closing and likeliest(Candidates.of(logits), bias) in state.moves
        return not (state.needs_header or is_wanted)

    def __call__(self, context: SamplingContext) -> Iterator[Operation]:
        state, num_thought_tokens, has_thought, _ = self._trackers[context.choice].after(context.output)
        if num_thought_tokens >= self._budget:
            if state.closers:  # a grammar that describes the thought may not allow the best
                yield Operation(Candidates.only, (_distinct(state.closers),))
                yield Operation(Candidates.only, (_distinct(state.closers[:1]),))
            if state.reopeners and has_thought:
                yield Operation(Candidates.without, (_distinct(state.reopeners),))
        if state.overruns and self._delays_grammar:
            yield Operation(Candidates.without, (_distinct(state.overruns),))


class _BannedSequences:
    """The stage for `bad_words`."""

    def __init__(self, sequences: Iterable[BannedSequence]) -> None:
        digests, lengths, last_ids = zip(*sequences, strict=True)
        self._digests, self._last_ids = np.array(digests, np.uint64), np.array(last_ids, np.intp)
        self._factors = np.array(digest_factors(max(lengths)), np.uint64)

    def __call__(self, context: SamplingContext) -> Iterator[Operation]:
        end = context.history[::-1][: len(self._factors)].astype(np.uint64)
        digests = np.zeros(len(end) + 1, np.uint64)  # by length, from the empty end
        np.cumsum((end + 1) * self._factors[: len(end)], out=digests[1:])
        yield Operation(Candidates.without, (self._last_ids[repetition.is_among(self._digests, np.sort(digests))],))


def _bias_of(logit_bias: dict[int, float]) -> Bias:
    biases = np.fromiter(logit_bias.values(), np.float64).clip(-MAX_BIAS, MAX_BIAS)
    token_ids = np.fromiter(logit_bias, np.intp)
    order = token_ids.argsort()  # sorted ids are far quicker to find among the candidates
    return token_ids[order], -biases[order]


def _fixed(function: Callable[..., Candidates], *settings: Any) -> Stage:
    return lambda _: [Operation(function, settings)]


def _distinct(token_ids: Iterable[int]) -> TokenIds:
    """Sort, and drop duplicates. `np.unique` hashes, which takes twenty times as long for a whole vocabulary."""
    ordered = np.sort(np.fromiter(token_ids, np.intp))
    return ordered[np.diff(ordered, prepend=-1) > 0]


def _last(token_ids: TokenIds, count: int) -> TokenIds:
    return token_ids[-count:] if count > 0 else token_ids
