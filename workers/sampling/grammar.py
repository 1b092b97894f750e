"""Structured output: the mask of tokens that a grammar allows next, from llguidance."""

import contextlib
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from engine_wire.model.spec import ModelSpec
from engine_wire.text.grammars import load_tokenizer, matcher_error, new_matcher
from workers.sampling.candidates import TokenIds


class DeadEndError(Exception):
    """The grammar allows nothing more, or computing its mask exceeds llguidance's limits."""


class Grammars:
    """The grammar compiler. The fork server builds it: in a step, loading the tokenizer would look like a hang."""

    def __init__(self, spec: ModelSpec) -> None:
        self._tokenizer: LLTokenizer | None = None
        with contextlib.suppress(ValueError, OSError):  # then the client, which fails likewise, rejects grammars
            self._tokenizer = load_tokenizer(spec)

    def compile(self, grammar: str) -> LLMatcher:
        """Compile for one request only: even deep copies share a lexer, and one that exhausts it breaks them all."""
        assert self._tokenizer is not None
        return new_matcher(self._tokenizer, grammar)


class GrammarMatcher:
    """One sequence's position in a grammar. It is a cache: it catches up with whatever output it has not seen."""

    def __init__(self, start: LLMatcher, eos_token_ids: frozenset[int]) -> None:
        self._matcher = start.deep_copy()
        self._eos_token_ids = eos_token_ids
        self._num_seen = 0

    def allowed_after(self, output: TokenIds, count_work: Callable[[], None] = lambda: None) -> TokenIds:
        """Return the tokens allowed after `output`. An ignored EOS token is not text, so it is not consumed."""
        unseen, self._num_seen = output[self._num_seen :].tolist(), len(output)
        for token_id in unseen:
            if token_id not in self._eos_token_ids:
                self._matcher.consume_token(token_id)
                count_work()
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise DeadEndError(f"after {len(output)} tokens, {matcher_error(self._matcher)}")
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little").view(bool))
        # The matcher knows only the EOS tokens in the model's config, and the tokenizer may name another.
        others = [each for each in self._eos_token_ids if each not in allowed] if self._matcher.is_accepting() else []
        return np.union1d(allowed, others) if others else allowed
