"""Which tokens a grammar allows next."""

import contextlib
import functools
from collections.abc import Collection

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from engine_wire.grammars import load_tokenizer, new_matcher
from engine_wire.model_spec import ModelSpec
from workers.sampling.candidates import TokenIds

_NUM_CACHED_GRAMMARS = 16


class GrammarError(Exception):
    pass


class Grammars:
    """Made in the fork server: loading the tokenizer takes long enough to pass for a hang in a step."""

    def __init__(self, spec: ModelSpec) -> None:
        self._tokenizer: LLTokenizer | None = None
        with contextlib.suppress(ValueError, OSError):  # then the client, which fails likewise, refuses constraints
            self._tokenizer = load_tokenizer(spec)
        self._compiled = functools.lru_cache(_NUM_CACHED_GRAMMARS)(self._compile)

    def follow(self, grammar: str, eos_token_ids: Collection[int]) -> "Follower":
        assert self._tokenizer is not None
        return Follower(self._compiled(grammar).deep_copy(), eos_token_ids)

    def _compile(self, grammar: str) -> LLMatcher:
        assert self._tokenizer is not None
        return new_matcher(self._tokenizer, grammar)


class Follower:
    """One sequence's place in a grammar. It is a cache: it catches up with whatever output it has not seen."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: Collection[int]) -> None:
        self._matcher = matcher
        self._eos_token_ids = eos_token_ids
        self._num_seen = 0

    def allowed_after(self, output: TokenIds) -> TokenIds:
        """An end of sequence that was ignored is no part of the text, so the matcher is not told of it."""
        unseen, self._num_seen = output[self._num_seen :].tolist(), len(output)
        self._matcher.consume_tokens([each for each in unseen if each not in self._eos_token_ids])
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise GrammarError(f"the constraint cannot go on after {len(output)} tokens: {self._matcher.stop_reason()}")
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little").view(bool))
        # The matcher knows only the ends in the model's config, and the tokenizer may name another.
        others = [each for each in self._eos_token_ids if each not in allowed] if self._matcher.is_accepting() else []
        return np.union1d(allowed, others) if others else allowed
