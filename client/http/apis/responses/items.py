"""Reads the items of a Responses request's `input` as chat messages."""

from typing import Any

from msgspec import Struct

from ..plan import CUSTOM_INPUT
from ..sealed_thoughts import unseal
from ..translation import Json, Transcript, as_object, image_part, invalid, numbered, read, text_part, with_empty_texts
from .tools import Toolbox

NOT_STORED = "this server stores no responses. Send the whole conversation in `input`."


class _Message(Struct):
    role: str
    content: str | list[Any]


class _Reasoning(Struct):
    content: str | list[Any] = []
    summary: str | list[Any] = []
    encrypted_content: str = ""


class _Call(Struct, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    arguments: str | Json


class _CustomCall(_Call):
    input: str


class _Output(Struct):
    output: str | list[Any]
    call_id: str = ""


class _Tools(Struct):
    tools: list[Any]


def read_items(items: str | list[Any], transcript: Transcript, toolbox: Toolbox) -> bool:
    """Add the items to the transcript, and return whether the last one is marked as unfinished."""
    item: Json = {}
    for given, where in numbered(items, "input"):
        item = (
            {"role": "user", "content": given} if isinstance(given, str) else as_object(with_empty_texts(given), where)
        )
        match item.get("type", "item_reference" if item.keys() == {"id"} else "message"):
            case "message":
                message = read(item, _Message, where)
                if "tool_calls" in item:
                    raise invalid(where, "has tool_calls. Send each as an item of type function_call.")
                transcript.add(message.role.strip().lower(), _parts(message.content, f"{where}.content"), where)
            case "reasoning":
                thought = read(item, _Reasoning, where)
                parts = _parts(thought.content, f"{where}.content") or _parts(thought.summary, f"{where}.summary")
                text = "\n".join(part.get("text", "") for part in parts)
                transcript.add_thought(text or unseal(thought.encrypted_content), where)
            case "function_call":
                call = read(item, _FunctionCall, where)
                transcript.add_call(call.call_id, toolbox.called_name(call.name, call.namespace), call.arguments, where)
            case "custom_tool_call":
                custom = read(item, _CustomCall, where)
                name = toolbox.called_name(custom.name, custom.namespace)
                transcript.add_call(custom.call_id, name, {CUSTOM_INPUT: custom.input}, where)
            case "function_call_output" | "custom_tool_call_output":
                result = read(item, _Output, where)
                transcript.add_result(result.call_id, _parts(result.output, f"{where}.output"), where)
            case "additional_tools":
                toolbox.add(read(item, _Tools, where).tools, f"{where}.tools")
            case "item_reference" | "compaction":
                raise invalid(where, f"stands for stored items, and {NOT_STORED}")
            case kind:
                known = "message, reasoning, function_call, custom_tool_call and their outputs"
                raise invalid(where, f"has the type {str(kind)[:40]!r}. This server reads {known}.")
    return item.get("status") in ("in_progress", "incomplete")


def _parts(content: str | list[Any], where: str) -> list[Json]:
    return [_part(*each) for each in numbered(content, where)]


def _part(part: Any, where: str) -> Json:
    match part:
        case (
            {"type": "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
            | str(text)
        ):
            return text_part(text)
        case {"type": "input_image" | "image_url", "image_url": str(url) | {"url": str(url)}}:
            return image_part(url, part.get("detail"))
        case {"file_id": str()}:
            raise invalid(where, "names a stored file, and this server stores none. Send its text, or a data URL.")
        case _:
            kind = str(as_object(part, where).get("type"))[:40]
            raise invalid(where, f"has the type {kind!r}, and is neither text nor an input_image with an image_url")
