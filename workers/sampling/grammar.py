"""Structured output: the mask of tokens that a grammar allows next, from llguidance."""

import contextlib
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from engine_wire.model.spec import ModelSpec
from engine_wire.text.grammars import load_tokenizer, matcher_error, new_matcher
from workers.sampling.candidates import TokenIds

Consume = Callable[[LLMatcher, int], object]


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
        self._start, self._matcher = start, start.deep_copy()
        self._eos_token_ids = eos_token_ids
        self._seen: TokenIds = np.empty(0, np.intp)

    def mask_after(self, output: TokenIds, consume: Consume = LLMatcher.consume_token) -> bytearray:
        """Return a bit for each token: whether it may follow `output`. An ignored EOS token is not text to consume."""
        if not np.array_equal(self._seen, output[: len(self._seen)]):
            self._matcher, self._seen = self._start.deep_copy(), output[:0]
        unseen, self._seen = output[len(self._seen) :].tolist(), output
        for token_id in unseen:
            if token_id not in self._eos_token_ids:
                consume(self._matcher, token_id)
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            raise DeadEndError(f"after {len(output)} tokens, {matcher_error(self._matcher)}")
        # The matcher knows only the EOS tokens in the model's config, and the tokenizer may name another.
        for token_id in self._eos_token_ids if self._matcher.is_accepting() else ():
            mask += bytes(max(0, token_id // 8 + 1 - len(mask)))
            mask[token_id // 8] |= 1 << token_id % 8
        return mask


def tokens_in(mask: bytearray) -> TokenIds:
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").view(bool))
