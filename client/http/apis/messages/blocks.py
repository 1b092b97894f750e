"""Reads Anthropic's system prompt, messages and content blocks as chat messages."""

from typing import Any, Literal

from msgspec import Struct

from ..sealed_thoughts import unseal
from ..translation import Json, Transcript, as_object, image_part, invalid, numbered, read, text_part, with_empty_texts

_BILLING = "x-anthropic-billing-header"  # Claude Code's; it changes with each request, and would spoil the prefix cache


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _Thinking(Struct):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Struct):
    id: str
    name: str
    input: Json | str = {}


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


def read_system(system: str | list[Any], transcript: Transcript) -> None:
    if parts := _without_billing(_parts(system, "system")):
        transcript.add("system", parts, "system")


def read_messages(messages: list[Any], transcript: Transcript) -> None:
    num_before = len(transcript.messages)
    for given, where in numbered(messages, "messages"):
        message = read(with_empty_texts(given), _Message, where)
        if given.get("tool_calls"):
            raise invalid(where, "has tool_calls. Send each as a content block of type tool_use.")
        if message.role == "assistant":
            _read_assistant(message.content, where, transcript)
        elif message.role == "user":
            _read_user(message.content, where, transcript)
        elif parts := _without_billing(_parts(message.content, f"{where}.content")):
            transcript.add("system", parts, where)
    if len(transcript.messages) == num_before:
        raise invalid("messages", "must have at least one message with content")


def _read_assistant(content: str | list[Any], place: str, transcript: Transcript) -> None:
    for block, where in numbered(content, f"{place}.content"):
        match block:
            case "" | {"type": "text", "text": ""} | {"type": "redacted_thinking"}:
                pass
            case {"type": "thinking"}:
                thought = read(block, _Thinking, where)
                transcript.add_thought(thought.thinking or unseal(thought.signature), place)
            case {"type": "tool_use"}:
                call = read(block, _ToolUse, where)
                transcript.add_call(call.id, call.name, call.input, place)
            case _:
                transcript.add("assistant", _block_parts(block, where), place)


def _read_user(content: str | list[Any], place: str, transcript: Transcript) -> None:
    """Results come first, since templates expect them right after their calls."""
    parts: list[Json] = []
    for block, where in numbered(content, f"{place}.content"):
        if isinstance(block, dict) and block.get("type") == "tool_result":
            result = read(block, _ToolResult, where)
            failure = [text_part("The tool failed.")] if result.is_error else []
            output = failure + _parts(result.content, f"{where}.content")
            transcript.add_result(result.tool_use_id, output, where)
        else:
            parts += _block_parts(block, where)
    if parts or not content:
        transcript.add("user", parts, place)


def _without_billing(parts: list[Json]) -> list[Json]:
    kept = (text_part(e["text"].partition("\n")[2]) if e.get("text", "").startswith(_BILLING) else e for e in parts)
    return [part for part in kept if part.get("text") != ""]


def _parts(content: str | list[Any], where: str) -> list[Json]:
    return [part for each in numbered(content, where) for part in _block_parts(*each)]


def _block_parts(block: Any, where: str) -> list[Json]:
    match block:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
            return [text_part(text)]
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return [image_part(f"data:image/*;base64,{data}")]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [image_part(url)]
        case (
            {"type": "document", "source": {"type": "text", "data": str(content)}}
            | {"type": "document", "source": {"type": "content", "content": str(content) | list(content)}}
            | {"type": "search_result", "content": list(content)}
        ):
            headings = (block.get(key) for key in ("title", "source", "context"))
            return [*(text_part(each) for each in headings if isinstance(each, str)), *_parts(content, where)]
        case {"source": {"type": "file"}}:
            raise invalid(where, "names a stored file, and this server stores none. Send its content.")
        case {"type": "document"}:
            raise invalid(where, "is a document that is not plain text. Send its text, or its pages as images.")
        case {"type": "text" | "image" as kind}:
            raise invalid(where, f"has the type {kind}, and no {'text' if kind == 'text' else 'base64 or url source'}")
        case _:
            kind = str(as_object(block, where).get("type"))[:40]
            raise invalid(where, f"has the type {kind!r}, which this server does not read in that place")
