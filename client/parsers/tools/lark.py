"""Writes markup and free text in llguidance's Lark.

Two facts shape this. A control token matches only by its id, never as text. And the lexer is greedy and cannot go
back, so free text and the markup that ends it must be one terminal.
"""

import json
import re
from collections.abc import Iterable, Mapping

ANY_TEXT = "/(?s:.*)/"


class Lark:
    def __init__(self, control_ids: Mapping[str, int]) -> None:
        """`control_ids` has the markup that the tokenizer has control tokens for."""
        self._control_ids = control_ids
        self._tokens = re.compile(f"({'|'.join(map(re.escape, control_ids)) or '(?!)'})")
        self.rules: list[str] = []

    def literal(self, text: str) -> str:
        parts = filter(None, self._tokens.split(text))
        return " ".join(f"<[{self._control_ids[p]}]>" if p in self._control_ids else json.dumps(p) for p in parts)

    def text_until(self, name: str, regex: str, markup: str) -> str:
        """Match a regular expression and then markup. This adds a terminal, called after `name`."""
        text, *rest = self._tokens.split(markup)
        self.rules.append(f"{name.upper()}: ({regex}) {json.dumps(text) if text else ''}")
        return f"{name.upper()} {self.literal(''.join(rest))}"


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(json.dumps(each, ensure_ascii=False) for each in texts)})"


def without(markup: Iterable[str]) -> str:
    """Return a regular expression for any text that has none of this markup in it."""
    return f"({ANY_TEXT} & ~({ANY_TEXT} {one_of(markup)} {ANY_TEXT}))"
