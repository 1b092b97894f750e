"""Splits one choice's generated text into reasoning, content and tool calls, however the text is chunked."""

import itertools

from msgspec import Struct

from engine_wire.text.thoughts import ReasoningPlan

from .events import Piece, Reasoning, Text, ToolCall
from .reasoning.formats import THINK
from .reasoning.harmony import HarmonyReader
from .reasoning.reader import MarkerReader, ThoughtReader
from .tools.plan import ToolCallPlan


class ReplyPlan(Struct, frozen=True):
    """What the parser needs to know of a request. An input worker sends it to the HTTP process."""

    tool_calls: ToolCallPlan | None = None
    reasoning: ReasoningPlan | None = None


class ReplyParser:
    """Takes out the thoughts first, and looks for calls in what is left."""

    def __init__(self, plan: ReplyPlan) -> None:
        self._thoughts: ThoughtReader | None = None
        if reasoning := plan.reasoning:
            self._thoughts = (HarmonyReader if reasoning.form.has_channels else MarkerReader)(reasoning)
        form = reasoning.form if reasoning and not reasoning.form.has_channels else THINK
        self._calls = plan.tool_calls.reader(form) if plan.tool_calls else None

    @property
    def is_reasoning(self) -> bool:
        """Whether the text ends inside a thought."""
        return self._thoughts is not None and self._thoughts.is_reasoning

    @property
    def is_in_arguments(self) -> bool:
        """Whether the text ends inside a call's arguments."""
        return self._calls is not None and self._calls.is_in_arguments

    def push(self, text: str, *, is_last: bool = False, cut_before: str | None = None) -> list[Piece]:
        """Parse more text, and return its pieces in order, none of them empty.

        If the output was truncated, `cut_before` is what is known of the text that would follow.
        """
        parts = self._thoughts.push(text, is_last=is_last, cut_before=cut_before) if self._thoughts else [Text(text)]
        pieces: list[Piece] = []
        for part in parts:
            pieces += self._read_calls(part.text) if isinstance(part, Text) else [part]
        if is_last:
            pieces += self._read_calls("", is_last=True, cut_before=None if self.is_reasoning else cut_before)
        return _joined(pieces)

    def _read_calls(self, text: str, *, is_last: bool = False, cut_before: str | None = None) -> list[Piece]:
        if self._calls is None:
            return [Text(text)]
        return [*self._calls.push(text, is_last=is_last, cut_before=cut_before)]


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Drop the empty pieces, and join each run of text or of reasoning."""
    pieces = [each for each in pieces if isinstance(each, ToolCall) or each.text]
    if len(pieces) < 2:
        return pieces
    joined: list[Piece] = []
    for kind, run in itertools.groupby(pieces, type):
        if kind is Text or kind is Reasoning:
            joined.append(kind("".join(each.text for each in run if not isinstance(each, ToolCall))))
        else:
            joined += run
    return joined
