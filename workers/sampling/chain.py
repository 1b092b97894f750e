"""One request's way from logits to a token: the stages that are on, in its order, and then the draw.

Randomness is a pure function of the request's seed, the choice and the token's position, so a step can be
run again. Rows are sampled one at a time, so nothing in a result can depend on the batch.

Stages do not see the logits. Each says what is to be done to them, so that either the host or a GPU can do it.
"""

import functools
import hashlib
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from engine_wire.messages.rank_messages import SamplingMetadata
from engine_wire.messages.row_results import (
    Sample,
    Sampled,
    SequenceState,
)
from workers.backends.kernels import HostFloats
from workers.sampling import filters, repetition, shaping
from workers.sampling.candidates import Candidates, TokenIds
from workers.sampling.logprobs import logprobs_of

MAX_BIAS = 100.0
_IDLE_WHEN_GREEDY = frozenset(["temperature", "top_k", "top_p", "top_a", "min_p"])
_PLAIN_STAGES = ["temperature", "top_k", "top_p"]


def _no_tokens() -> TokenIds:
    return np.empty(0, np.intp)


@dataclass(frozen=True)
class SamplingContext:
    """Where a sequence stands when a token is drawn for it. Its tokens are given only if a sampler reads them."""

    position: int
    choice: int = 0
    prompt: TokenIds = field(default_factory=_no_tokens)
    output: TokenIds = field(default_factory=_no_tokens)
    state: SequenceState | None = None
    allowed_by_grammar: TokenIds | None = None

    @functools.cached_property
    def history(self) -> TokenIds:
        return np.concatenate([self.prompt, self.output])


class Operation(NamedTuple):
    function: Callable[..., Candidates]
    arguments: tuple[Any, ...]  # after the candidates


Stage = Callable[[SamplingContext], Iterable[Operation]]


def uniform(seed: int, choice: int, position: int, *, purpose: bytes = b"") -> float:
    """A number in [0, 1)."""
    digest = hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=8, salt=purpose).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


class SamplerChain:
    def __init__(self, metadata: SamplingMetadata) -> None:
        self._metadata = metadata
        self._params = params = metadata.params
        self._limits = self._build_limits()
        available = self._build_stages()
        names = [name for name in params.stage_order() if not (params.is_greedy and name in _IDLE_WHEN_GREEDY)]
        self._stages = {name: stage for name in names if (stage := available[name])}

    @functools.cached_property
    def is_plain(self) -> bool:
        """It is no more than a temperature, then top-k, then top-p."""
        params = self._params
        has_more = self._limits or self._metadata.rules.grammar or params.skew or params.mirostat_mode
        in_order = [name for name in _PLAIN_STAGES if name in self._stages]
        return not (has_more or params.has_dynatemp) and list(self._stages) == in_order

    @property
    def needs_sorting(self) -> bool:
        """It looks at all tokens in order of probability."""
        return "tfs" in self._stages or bool(self._params.skew and not self._params.is_greedy)

    def sample(self, logits: HostFloats, context: SamplingContext) -> Sampled:
        """`logits` must be finite. Among equals, the lowest token id counts as the likeliest."""
        token_id, state = (
            (int(logits.argmax()), None) if self._is_argmax else self._draw(self.narrow(logits, context), context)
        )
        if (num_likeliest := self._params.num_likeliest) is None:
            return Sampled(Sample(token_id), state)
        return Sampled(Sample(token_id, *logprobs_of(logits, token_id, num_likeliest)), state)

    def narrow(self, logits: HostFloats, context: SamplingContext) -> Candidates:
        """What is left to draw from."""
        candidates = Candidates.of(logits)
        with np.errstate(over="ignore"):  # what overflows is clipped
            for function, arguments in self.operations(context):
                candidates = function(candidates, *arguments)
        return candidates

    def operations(self, context: SamplingContext) -> Iterator[Operation]:
        """All that comes before the draw. The grammar is first, so that nothing can overrule it."""
        if context.allowed_by_grammar is not None:
            yield Operation(Candidates.only, (context.allowed_by_grammar,))
        for stage in (*self._limits, *self._stages.values()):
            yield from stage(context)
        if (bound := self._surprise_bound(context.state)) is not None:
            yield Operation(filters.within_surprise, (bound,))

    def state_after(self, state: SequenceState | None, surprise_bits: float) -> SequenceState | None:
        """The sampler's next state, once a token has been drawn with this surprise."""
        params, bound = self._params, self._surprise_bound(state)
        return (
            None
            if bound is None
            else SequenceState(bound - params.mirostat_eta * (surprise_bits - params.mirostat_tau))
        )

    @functools.cached_property
    def _is_argmax(self) -> bool:
        return self._params.is_greedy and self.is_plain

    def _surprise_bound(self, state: SequenceState | None) -> float | None:
        if self._params.is_greedy or not self._params.mirostat_mode:
            return None
        return 2 * self._params.mirostat_tau if state is None else state.mirostat_mu

    def _draw(self, candidates: Candidates, context: SamplingContext) -> tuple[int, SequenceState | None]:
        """The token, and the sampler's next state."""
        if self._params.is_greedy:
            return int(candidates.token_ids[candidates.scores.argmax()]), None
        place, state = self._pick(candidates.weights, self._uniform(context)), None
        if self._params.mirostat_mode:
            state = self.state_after(context.state, math.log2(candidates.total / float(candidates.weights[place])))
        return int(candidates.token_ids[place]), state

    def _pick(self, weights: HostFloats, point: float) -> int:
        """A token whose weight is 0 is never picked."""
        skew = self._params.skew
        order = np.argsort(-weights, kind="stable") if skew else None
        edges = (weights if order is None else weights[order]).cumsum(dtype=np.float64)
        target = min(point ** math.exp(-skew) * edges[-1], np.nextafter(edges[-1], 0))
        place = int(np.searchsorted(edges, target, side="right"))
        return place if order is None else int(order[place])

    def _uniform(self, context: SamplingContext, purpose: bytes = b"") -> float:
        assert self._params.seed is not None
        return uniform(self._params.seed, context.choice, context.position, purpose=purpose)

    def _build_limits(self) -> list[Stage]:
        """They come before all stages. One that would leave no token gives way to those before it."""
        params, metadata = self._params, self._metadata
        limits: list[Stage] = []
        if params.allowed_token_ids:
            limits.append(_simply(Candidates.only, _distinct(params.allowed_token_ids)))
        if params.custom_token_bans:
            limits.append(_simply(Candidates.without, _distinct(params.custom_token_bans)))
        if metadata.rules.banned_sequences:
            limits.append(_BannedSequences(metadata.rules.banned_sequences))
        if params.ban_eos_token:
            limits.append(_simply(Candidates.without, _distinct(metadata.eos_token_ids)))
        if min_tokens := params.min_tokens:
            ends = _distinct([*metadata.eos_token_ids, *(params.stop_token_ids or ())])
            limits.append(
                lambda context: [Operation(Candidates.without, (ends,))] if len(context.output) < min_tokens else []
            )
        if params.logit_bias:
            biases = np.fromiter(params.logit_bias.values(), np.float64).clip(-MAX_BIAS, MAX_BIAS)
            limits.append(_simply(Candidates.minus, np.fromiter(params.logit_bias, np.intp), -biases))
        return limits

    def _build_stages(self) -> dict[str, Stage | None]:
        """By name, and None where it is off."""
        params, on = self._params, set(self._params.switched_on())

        def tuned(switch: str, function: Callable[..., Candidates], *tuning: float) -> Stage | None:
            return _simply(function, getattr(params, switch), *tuning) if switch in on else None

        has_penalties = on & {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        dynamic = params.dynatemp_min, params.dynatemp_max, params.dynatemp_exponent
        return {
            "dry": self._dry if params.dry_multiplier else None,
            "penalties": self._penalties if has_penalties else None,
            "no_repeat_ngram": self._no_repeat_ngram if params.no_repeat_ngram_size else None,
            "temperature": (
                _simply(shaping.dynamic_temperature, *dynamic)
                if params.has_dynatemp
                else tuned("temperature", shaping.temperature)
            ),
            "top_nsigma": tuned("nsigma", filters.top_nsigma),
            "top_k": tuned("top_k", filters.top_k),
            "top_p": tuned("top_p", filters.top_p),
            "top_a": tuned("top_a", filters.top_a),
            "min_p": tuned("min_p", filters.min_p),
            "tfs": tuned("tfs", filters.tail_free),
            "eta_cutoff": tuned("eta_cutoff", filters.eta),
            "epsilon_cutoff": tuned("epsilon_cutoff", filters.epsilon),
            "typical_p": tuned("typical_p", filters.typical),
            "quadratic": tuned("smoothing_factor", shaping.smoothing, params.smoothing_curve),
            "xtc": self._xtc if params.xtc_probability else None,
        }

    @functools.cached_property
    def _breakers(self) -> TokenIds:
        return _distinct(self._metadata.rules.dry_breaker_ids)

    def _dry(self, context: SamplingContext) -> Iterator[Operation]:
        params, history = self._params, _last(context.history, self._params.dry_range)
        tuning = params.dry_multiplier, params.dry_base, params.dry_allowed_length
        yield Operation(Candidates.minus, repetition.dry_penalties(history, self._breakers, *tuning))

    def _penalties(self, context: SamplingContext) -> Iterator[Operation]:
        params, window = self._params, self._params.repetition_penalty_range
        if params.repetition_penalty not in (None, 1):
            penalty = max(params.repetition_penalty or 0, repetition.MIN_PENALTY)
            yield Operation(repetition.repetition_penalty, (_last(context.history, window), penalty))
        amounts = params.presence_penalty or 0.0, params.frequency_penalty or 0.0
        if any(amounts):
            yield Operation(Candidates.minus, repetition.count_penalties(_last(context.output, window), *amounts))

    def _no_repeat_ngram(self, context: SamplingContext) -> Iterator[Operation]:
        size = self._params.no_repeat_ngram_size or 0
        yield Operation(Candidates.without, (repetition.repeating_ngram(context.history, size),))

    def _xtc(self, context: SamplingContext) -> Iterator[Operation]:
        if self._uniform(context, b"xtc") < self._params.xtc_probability:
            yield Operation(filters.exclude_top_choices, (self._params.xtc_threshold,))


class _BannedSequences:
    def __init__(self, sequences: Iterable[tuple[int, ...]]) -> None:
        self._last_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in sequences:
            self._last_after[tuple(start)].append(last)
        self._lengths = {len(start) for start in self._last_after}

    def __call__(self, context: SamplingContext) -> Iterator[Operation]:
        end = tuple(context.history[-max(self._lengths) - 1 :].tolist())
        starts = (end[len(end) - length :] for length in self._lengths if length <= len(end))
        banned = _distinct(each for start in starts for each in self._last_after.get(start, ()))
        yield Operation(Candidates.without, (banned,))


def _simply(function: Callable[..., Candidates], *settings: Any) -> Stage:
    return lambda _: [Operation(function, settings)]


def _distinct(token_ids: Iterable[int]) -> TokenIds:
    return np.unique(np.fromiter(token_ids, np.intp))


def _last(token_ids: TokenIds, count: int) -> TokenIds:
    return token_ids[-count:] if count > 0 else token_ids
