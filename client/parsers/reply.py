"""Splits one choice's generated text into reasoning, content and tool calls, however the text is chunked."""

from msgspec import Struct

from .events import Piece, Text, ToolCall
from .tools.plan import ToolCallPlan


class ReplyPlan(Struct, frozen=True):
    """What the parser needs to know of a request. An input worker sends it to the HTTP process."""

    tool_calls: ToolCallPlan | None = None


class ReplyParser:
    def __init__(self, plan: ReplyPlan) -> None:
        self._calls = plan.tool_calls.reader() if plan.tool_calls else None

    @property
    def is_in_arguments(self) -> bool:
        """Whether the text ends inside a call's arguments."""
        return self._calls is not None and self._calls.is_in_arguments

    def push(self, text: str, *, is_last: bool = False, cut_before: str | None = None) -> list[Piece]:
        """Parse more text, and return its pieces in order, none of them empty.

        If the output was truncated, `cut_before` is what is known of the text that would follow.
        """
        if self._calls is None:
            return [Text(text)] if text else []
        parts = self._calls.push(text, is_last=is_last, cut_before=cut_before)
        calls = (ToolCall(each.index, each.id, each.name, each.arguments) for each in parts.calls)
        return [*([Text(parts.content)] if parts.content else []), *calls]
