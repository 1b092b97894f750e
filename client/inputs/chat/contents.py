"""Parses the content of a message: a string, or a list of text, image and reasoning parts."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine_wire.errors import InvalidRequestError

from ..images.sources import PART_TYPES

# Takes an image part and its path in the request, and returns its placeholder.
OnImage = Callable[[Mapping[str, Any], str], str]

_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "reasoning_content")


def text_of(content: Any, where: str = "content", on_image: OnImage | None = None) -> str:
    """Return the text parts, one per line, without reasoning. Without `on_image`, an image is rejected."""
    if content is None or isinstance(content, str):
        return content or ""
    pieces, follows_text = [], False
    for index, part in enumerate(_listed(content)):
        match part:
            case {"type": str(kind)} if kind in _REASONING_TYPES:
                continue
            case (
                {"type": "text" | "input_text" | "output_text", "text": str(text)}
                | {"type": "refusal", "refusal": str(text)}
                | str(text)
            ):
                pieces += ["\n" * follows_text, text]
                follows_text = True
            case {"type": str(kind)} if on_image and kind in PART_TYPES:
                pieces.append(on_image(part, f"{where}[{index}]"))
                follows_text = False
            case {"type": str(kind)} if kind not in _TEXT_TYPES:
                readable = "text and images" if on_image else "text"
                message = f"{where} has a part of type {kind[:40]!r}; this model reads only {readable}"
                raise InvalidRequestError(message, "messages")
            case _:
                message = f"{where} must be text or a list of text parts, not {reprlib.repr(part)}"
                raise InvalidRequestError(message, "messages")
    return "".join(pieces)


def reasoning_of(content: Any) -> str:
    """Return the text of the reasoning parts. A redacted or encrypted part has none."""
    texts = []
    for part in _listed(content):
        if isinstance(part, Mapping) and part.get("type") in _REASONING_TYPES:
            thought = next(filter(None, map(part.get, (part["type"], "text", "content", "summary"))), ())
            texts += [each.get("text") if isinstance(each, Mapping) else each for each in _listed(thought)]
    return "\n".join(text for text in texts if isinstance(text, str))


def parts_of(text: str, placeholder: str) -> list[dict[str, str]]:
    """Split a text at its image placeholders into the parts that a vision model's template takes."""
    parts = []
    for index, piece in enumerate(text.split(placeholder) if placeholder else [text]):
        if index:
            parts.append({"type": "image"})
        if piece or not text:
            parts.append({"type": "text", "text": piece})
    return parts


def _listed(content: Any) -> Sequence[Any]:
    return content if isinstance(content, list | tuple) else [content]
