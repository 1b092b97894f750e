"""Escapes control tokens in messages, so that only the chat template can write them.

Before rendering, a mark is inserted after each character of the caller's text that could start a control token. Any
control token that is intact in the prompt then comes from the template, however it joins, trims or quotes that text.
"""

import itertools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from engine_wire.errors import InvalidRequestError

from ...parsers.tools.formats import FORMATS
from ...parsers.tools.formats.gpt_oss import GPT_OSS
from ...parsers.tools.prompting import Message
from .messages import REASONING_KEYS, SYSTEM_ROLES, TemplateInput

# Digits pass through tojson and every other filter. Only the first is a 9, so the mark cannot overlap itself.
MARK = "9" + "".join(secrets.choice("012345678") for _ in range(19))
MAX_MARKS = 2**20
MAX_VALUES = 2**18  # each is visited in Python, here and at each render

_MARKUP = re.compile(r"\s*(<.*\w.*>|\[.*\w.*\])\s*")
# Gemma's tokenizer adds these as ordinary words.
_HTML = re.compile(
    r"</?([abiu]|h[1-6]|t[dhr]|t(able|body|foot|head)|[ou]l|li|em|su[bp]|div|img|span|code|html|body|strong|iframe"
    r"|footer|caption|blockquote)>"
)
_REASONING_TAG = re.compile("think|thought|channel", re.IGNORECASE)
_CALL_MARKUP = {token for form in FORMATS.values() for token in form.tokens}
# gpt-oss's calls are turns, and have the tokens of turns.
_OUTPUT_MARKUP = {"<think>", "</think>", *_CALL_MARKUP} - set(GPT_OSS.tokens)
_BRACKETS = {"<": ">", "[": "]"}
# Templates and rewrites look these up, so they are never marked.
_PROTOCOL_WORDS = {"type", "function", "name", "id", "arguments", "description", "parameters", "properties", "text"}


class ControlTokens:
    """A tokenizer's special tokens, plus its added tokens that look like markup."""

    def __init__(self, added: Mapping[int, Any], placeholder: str = "") -> None:
        self.ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in added.items()
            if token.content.strip() and (token.special or token.content == placeholder or _is_markup(token.content))
        }
        self.special = {text for text, token_id in self.ids.items() if added[token_id].special or text == placeholder}
        self.pattern = re.compile(f"{_any_of(self.ids)}(?!{MARK})")

    def are_spelled_in(self, prompt: str) -> bool:
        """Return whether removing the marks would turn some of the caller's text into a control token."""
        return MARK in prompt and self.pattern.findall(prompt) != self.pattern.findall(unmarked(prompt))


class Escaper:
    """Marks a conversation. System and assistant messages keep the markup that a model may output, such as <think>."""

    def __init__(self, tokens: ControlTokens, plain_prompt: str) -> None:
        """`plain_prompt` has only plain turns, so it shows the tokens that delimit them."""
        delimiters = tokens.special.union(tokens.pattern.findall(plain_prompt))
        self._turn_tokens = {each for each in delimiters - _OUTPUT_MARKUP if not _REASONING_TAG.search(each)}
        self._tokens = tokens
        self._longest = max(map(len, tokens.ids), default=0)
        starts = [re.escape(bracket) for bracket in _BRACKETS if any(each[0] == bracket for each in tokens.ids)]
        starts += [f"{re.escape(each[0])}(?={re.escape(each[1:])})" for each in tokens.ids if each[0] not in _BRACKETS]
        start = "|".join(starts) or "(?!)"
        self._in_data = re.compile(start)
        self._in_output = re.compile(f"(?!{_any_of({*_OUTPUT_MARKUP, *tokens.ids} - self._turn_tokens)})(?:{start})")

    def turn_tokens_in(self, prompt: str) -> list[str]:
        return [each for each in self._tokens.pattern.findall(prompt) if each in self._turn_tokens]

    def escape(self, given: TemplateInput, variables: Mapping[str, Any]) -> tuple[TemplateInput, dict[str, Any]]:
        """Mark the conversation and the template variables, except those that set a token, such as bos_token."""
        num_removed, num_values = MAX_MARKS, itertools.count(1)

        def text(value: str, starts: re.Pattern[str]) -> str:
            nonlocal num_removed
            marked, count = starts.subn(rf"\g<0>{MARK}", value, num_removed + 1)
            if (num_removed := num_removed - count) < 0:
                raise InvalidRequestError(f"The chat has over {MAX_MARKS} of < and [, the limit", "messages")
            return marked

        def data(value: Any) -> Any:
            if next(num_values) > MAX_VALUES:
                message = f"The calls, tools and documents have over {MAX_VALUES} keys and values, the limit"
                raise InvalidRequestError(message, "messages")
            if isinstance(value, str):
                return self._with_start_marked(text(value, self._in_data))
            if isinstance(value, Mapping):
                return {data(key): data(each) for key, each in value.items()}
            return list(map(data, value)) if isinstance(value, list | tuple) else value

        def turn(fields: Message) -> Message:
            may_hold_markup = fields["role"] in (*SYSTEM_ROLES, "assistant")
            marked = {}
            for key, value in fields.items():
                if isinstance(value, str) and key in ("role", "content", *REASONING_KEYS):
                    marked[key] = text(value, self._in_output if may_hold_markup else self._in_data)
                else:
                    marked[text(str(key), self._in_data)] = data(value)
            return marked

        try:
            escaped = TemplateInput(list(map(turn, given.messages)), data(given.tools), data(given.documents))
            return escaped, {name: each if name.endswith("_token") else data(each) for name, each in variables.items()}
        except RecursionError:
            raise InvalidRequestError("The chat's data is nested too deeply", "messages") from None

    def _with_start_marked(self, text: str) -> str:
        """Mark the first character, in case the template adds the brackets, as Qwen3-Coder's does to schema keys."""
        start = text.strip()[: self._longest]
        candidates = (f"{opener}{slash}{start}{closer}" for opener, closer in _BRACKETS.items() for slash in ("", "/"))
        if start and start not in _PROTOCOL_WORDS and any(map(self._tokens.pattern.match, candidates)):
            return text.replace(start[0], start[0] + MARK, 1)
        return text


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def _is_markup(text: str) -> bool:
    return text in _CALL_MARKUP or (bool(_MARKUP.fullmatch(text)) and not _HTML.fullmatch(text))


def _any_of(texts: Iterable[str]) -> str:
    """Return a regex for the longest text: a trie, since thousands of tokens may share a prefix."""
    branches = []
    for first, group in itertools.groupby(sorted(texts, reverse=True), lambda each: each[:1]):
        branches.append(first and re.escape(first) + _any_of(each[1:] for each in group))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})" if branches else "(?!)"
