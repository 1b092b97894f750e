"""The pieces of a model's reply, as the parsers emit them."""

from dataclasses import dataclass

INVALID_JSON = "INVALID_JSON"  # where a call's arguments must be an object, the key for text that is none


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """A piece of one tool call. Only the first piece has an id and a name. Joined, the arguments are JSON."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


Piece = Text | Reasoning | ToolCall
