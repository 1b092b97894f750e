"""The output of the tool call parser: content and calls, in order."""

import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import replace

from ..events import Text, ToolCall
from .value_types import Signature


class Output:
    def __init__(self, signatures: Mapping[str, Signature], new_id: Callable[[str, int], str]) -> None:
        self.signatures = signatures
        self.num_calls = 0
        self.follows_call = False  # no content has come since the last call began
        self.follows_marker = False  # the call being read came after its format's marker
        self.is_in_arguments = False
        self._new_id = new_id
        self._pieces: list[Text | ToolCall] = []

    def may_call(self, name: str) -> bool:
        """Without a marker, only the name tells a call from text that looks like one."""
        return bool(name) and name.isprintable() and (self.follows_marker or name in self.signatures)

    def add_content(self, text: str) -> None:
        if text:
            self.follows_call = self.follows_marker = False
            self._pieces.append(Text(text))

    def open_call(self, name: str, arguments: str = "{") -> None:
        self._pieces.append(ToolCall(self.num_calls, self._new_id(name, self.num_calls), name, arguments))
        self.num_calls += 1
        self.follows_call = True

    def add_arguments(self, text: str) -> None:
        if text:
            self._pieces.append(ToolCall(self.num_calls - 1, arguments=text))

    def add_to_string(self, text: str) -> None:
        """Add text to a JSON string that the arguments have opened."""
        self.add_arguments(quoted(text)[1:-1])

    def pop_pieces(self) -> list[Text | ToolCall]:
        """Return what was added since the last time, with neighbouring pieces of the same thing joined."""
        pieces, self._pieces = self._pieces, []
        runs = itertools.groupby(pieces, lambda each: each.index if isinstance(each, ToolCall) else None)
        return [_joined(list(run)) for _, run in runs]


def quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(pieces: list[Text | ToolCall]) -> Text | ToolCall:
    text = "".join(each.text if isinstance(each, Text) else each.arguments for each in pieces)
    return Text(text) if isinstance(pieces[0], Text) else replace(pieces[0], arguments=text)
