"""Tokenizes a rendered chat, so that only the control tokens that the template wrote get their ids."""

import secrets
from typing import Any

import tokenizers

from ..tokenizer import encoding_of
from .control_tokens import MARK, ControlTokens, unmarked


class PromptEncoder:
    """Uses a second tokenizer for a prompt in which the caller's text contains a control token.

    That tokenizer shares the model, normalizer and pre-tokenizer, but knows control tokens only by secret aliases.
    The prompt is still encoded in one piece, so spaces around tokens come out the same.
    """

    def __init__(self, wrapper: Any, tokens: ControlTokens) -> None:
        self._backend = backend = wrapper.backend_tokenizer
        self._tokens = tokens
        self._control_ids = set(tokens.ids.values()) - {wrapper.unk_token_id}  # plain text may produce unk
        self._aliased = tokenizers.Tokenizer(backend.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            if (value := getattr(backend, step)) is not None:
                setattr(self._aliased, step, value)
        secret = secrets.randbits(128)
        self._aliases = {text: f"<{secret}-{token_id}>" for text, token_id in tokens.ids.items()}
        added = {token_id: self._renamed(token) for token_id, token in backend.get_added_tokens_decoder().items()}
        self._aliased.add_tokens(list(added.values()))
        self._real_ids = {self._aliased.token_to_id(token.content): token_id for token_id, token in added.items()}

    def encode(self, prompt: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize the result of ChatTemplate.render."""
        if MARK not in prompt:
            encoding = encoding_of(self._backend, prompt, add_special_tokens)
            if self._has_only_written_tokens(prompt, encoding):
                return list(encoding.ids)
        text = unmarked(self._tokens.pattern.sub(lambda match: self._aliases[match[0]], prompt))
        encoding, token_ids = encoding_of(self._aliased, text, add_special_tokens), []
        for token_id, is_post_processed in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if is_post_processed:
                token_ids.append(token_id)
            elif token_id in self._control_ids and token_id not in self._real_ids:
                token_ids += self._by_character(token_id)
            else:
                token_ids.append(self._real_ids.get(token_id, token_id))
        return token_ids

    def _by_character(self, token_id: int) -> list[int]:
        """Split a control token, which the base vocabulary may produce from plain text."""
        model = self._backend.model
        return [piece.id for character in model.id_to_token(token_id) for piece in model.tokenize(character)]

    def _has_only_written_tokens(self, prompt: str, encoding: Any) -> bool:
        """Check that the normalizer made no control token from other text, such as capitals or full-width brackets."""
        written = (self._tokens.ids[each] for each in self._tokens.pattern.findall(prompt))
        pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        found = (each for each, is_post_processed in pairs if each in self._control_ids and not is_post_processed)
        return all(each in written for each in found)  # each search resumes where the last one ended

    def _renamed(self, token: Any) -> Any:
        if (alias := self._aliases.get(token.content)) is None:
            return token
        return tokenizers.AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
