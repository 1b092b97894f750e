"""Validates token ids in sampling parameters, and builds TokenRules from bad words and grammars."""

import bisect
import functools
import itertools
import json
import re
import reprlib
from collections.abc import Collection
from typing import Any, Protocol

from engine_wire.errors import InvalidRequestError
from engine_wire.messages.rank_messages import TokenRules
from engine_wire.options.sampling_params import SamplingParams
from engine_wire.text.bad_words import BannedSequence, banned_sequences

from .tokenizer import Tokenizer

DEFAULT_DRY_BREAKERS = ("\n", ":", '"', "*")
_ID_FIELDS = ("logit_bias", "custom_token_bans", "allowed_token_ids", "stop_token_ids", "preserved_token_ids")
_MARKUP = re.compile(r"(?=(<[^<>]{1,64}>|\[[^\[\]]{1,64}\]))")


def check_token_ids(token_ids: Collection[int], vocab_size: int, field: str) -> None:
    if (bad_id := next((each for each in token_ids if not 0 <= each < vocab_size), None)) is not None:
        message = f"{field} holds the token id {reprlib.repr(bad_id)}, outside 0 to {vocab_size - 1}"
        raise InvalidRequestError(message, field)


def _without_forcing(grammar: str) -> str:
    """Let the model choose the tokens of fixed text.

    llguidance would tokenize it, and for text such as </think> demand a control token, which it then rejects.
    """
    option = '\n%llguidance {"no_forcing": true}'
    if not grammar.startswith("{"):
        return grammar + option
    [wrapped] = json.loads(grammar)["grammars"]  # a regular expression
    return f"{wrapped['lark_grammar']}{option}"


class Grammars(Protocol):
    def compile(self, field: str, guide: Any, *, is_strict: bool = False) -> str:
        """Return the grammar for the value of a guided_* field. `is_strict` applies to guided_json."""


class TokenRulesBuilder:
    def __init__(self, tokenizer: Tokenizer, grammars: Grammars) -> None:
        self._tokenizer = tokenizer
        self._grammars = grammars
        special = (each.decode(errors="replace") for each in tokenizer.vocabulary.special_bytes.values())
        self._control_texts = {*tokenizer.control_ids, *special}
        self._ids_of_breaker = functools.lru_cache(256)(self._find_breaker)

    def rules_for(self, params: SamplingParams) -> TokenRules:
        vocab_size = len(self._tokenizer.token_bytes)
        for field in _ID_FIELDS:
            check_token_ids(getattr(params, field) or (), vocab_size, field)
        allowed = range(vocab_size) if params.allowed_token_ids is None else params.allowed_token_ids
        banned = set(params.custom_token_bans or ())
        if banned.issuperset(allowed):
            field = "custom_token_bans" if allowed else "allowed_token_ids"
            raise InvalidRequestError(f"{field} leaves no token to draw, and must leave at least one", field)
        return TokenRules(self._grammar_for(params), self._breaker_ids(params), self._banned_sequences(params))

    def _grammar_for(self, params: SamplingParams) -> str | None:
        """Compile the constraint, if any. Blocks on another process unless it is cached."""
        if (field := params.guide_field) is None:
            return None
        if not self._tokenizer.vocabulary.eos_token_ids:
            raise InvalidRequestError(f"{field} needs an end-of-sequence token, and the model has none", field)
        grammar = self._grammars.compile(field, getattr(params, field), is_strict=params.guided_json_strict)
        is_spelled = not self._control_texts.isdisjoint(_MARKUP.findall(grammar.replace("\\", "")))
        return _without_forcing(grammar) if is_spelled else grammar

    @functools.cached_property
    def _all_tokens(self) -> tuple[bytes, list[int]]:
        """Return all tokens joined by a byte that UTF-8 never uses, and the offset of each."""
        pieces = self._tokenizer.token_bytes
        return b"\xff".join(pieces), [0, *itertools.accumulate(len(piece) + 1 for piece in pieces)]

    def _breaker_ids(self, params: SamplingParams) -> tuple[int, ...]:
        if not params.dry_multiplier:
            return ()
        breakers = DEFAULT_DRY_BREAKERS if params.dry_sequence_breakers is None else params.dry_sequence_breakers
        return tuple(set().union(*map(self._ids_of_breaker, filter(None, breakers))))

    def _find_breaker(self, breaker: str) -> list[int]:
        """Return the tokens that contain the breaker, or its last token if it spans several."""
        text, starts = self._all_tokens
        found = [bisect.bisect(starts, each.start()) - 1 for each in re.finditer(re.escape(breaker.encode()), text)]
        return found or self._tokenizer.encode(f"a{breaker}", add_special_tokens=False)[-1:]

    def _banned_sequences(self, params: SamplingParams) -> tuple[BannedSequence, ...]:
        """Tokenize each bad word alone, after a space and after a newline, since the ids may differ."""
        line = self._tokenizer.encode("\n", add_special_tokens=False) if params.bad_words else []
        found = set()
        for phrase in filter(None, params.bad_words or ()):
            alone, spaced, in_line = (
                self._tokenizer.encode(start + phrase, add_special_tokens=False) for start in ("", " ", "\n")
            )
            found |= {tuple(alone), tuple(spaced), tuple(in_line[len(line) :] if in_line[: len(line)] == line else ())}
        return banned_sequences(found - {()})
