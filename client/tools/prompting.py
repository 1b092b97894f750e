"""Tools and earlier calls, in the shape that a chat template takes. For one that knows none, they become text."""

import contextlib
import hashlib
import itertools
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from client.tools.formats import CallFormat
from engine_wire.errors import InvalidRequestError

Message = dict[str, Any]

ID_LENGTH = 9  # Mistral's templates refuse any id but nine letters and digits


def plain_calls(calls: Any, where: str) -> list[Message]:
    """OpenAI's protocol has arguments as JSON text, and templates expect an object."""
    plain = []
    call: Any
    for call in calls if isinstance(calls, list | tuple) else [None]:
        match call:
            case {"function": {"name": str()}}:
                function: Any = call["function"]
                arguments: Any = function.get("arguments") or {}
                with contextlib.suppress(TypeError, ValueError, RecursionError):  # it may have been cut short
                    arguments = json.loads(arguments)
                plain.append({"type": "function", **call, "function": {**function, "arguments": arguments}})
            case _:
                message = f"{where} must list calls that each have a function with a name, not {reprlib.repr(calls)}"
                raise InvalidRequestError(message, "messages")
    return plain


def with_short_ids(message: Message) -> Message:
    """For a conversation that began with another model."""
    calls = [call | {"id": _short(call.get("id"))} for call in message.get("tool_calls", ())]
    answered = {"tool_call_id": _short(message["tool_call_id"])} if "tool_call_id" in message else {}
    return message | answered | ({"tool_calls": calls} if calls else {})


def with_tools_described(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], form: CallFormat, *, as_system: bool
) -> list[Message]:
    listing = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    example = form.write([("NAME", {"PARAMETER": "VALUE"})])
    text = (
        f"You can use these tools:\n{listing}\n\nTo use one, answer in this form:\n{example}\n\n"
        "Its result will come in <tool_response>. Then, or if you need no tool, answer in plain words."
    )
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    if as_system:
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{text}\n\n{messages[0]['content']}"}, *messages[1:]]


def with_calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    """Results that follow each other become one user turn, since a template may insist that roles alternate."""
    plain = []
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += (_with_calls_written(each, form) if "tool_calls" in each else each for each in run)
    return plain


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    return [
        message | ({"tool_calls": [call]} if call else {})
        for message in messages
        for call in message.get("tool_calls", [None])
    ]


def _with_calls_written(message: Message, form: CallFormat) -> Message:
    calls = form.write((call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"])
    return {"role": message["role"], "content": f"{message['content']}\n{calls}".lstrip("\n")}


def _short(call_id: object) -> str:
    is_short = re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", text := str(call_id))
    return text if is_short else hashlib.sha256(text.encode()).hexdigest()[:ID_LENGTH]
