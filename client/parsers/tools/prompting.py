"""Converts tools and earlier tool calls to the shapes that chat templates take, or to plain text."""

import collections
import contextlib
import hashlib
import itertools
import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine_wire.errors import InvalidRequestError

from ..events import INVALID_JSON
from .call_format import ID_LENGTH, CallFormat

Message = dict[str, Any]


def plain_calls(calls: Any, where: str) -> list[Message]:
    """Validate tool calls and parse their arguments: OpenAI sends JSON text, and most templates expect an object."""
    plain = []
    call: Any
    for call in calls if isinstance(calls, list | tuple) else [None]:
        match call:
            case {"function": {"name": str()}}:
                function: Any = call["function"]
                arguments: Any = function.get("arguments") or {}
                if not arguments:
                    _check_no_stray_arguments(call, where)
                with contextlib.suppress(TypeError, ValueError, RecursionError):  # it may have been cut short
                    arguments = json.loads(arguments)
                plain.append({"type": "function", **call, "function": {**function, "arguments": arguments}})
            case _:
                message = f"{where} must hold calls that each have a function with a name, not {reprlib.repr(calls)}"
                raise InvalidRequestError(message, "messages")
    return plain


def is_data(value: Any) -> bool:
    """Return whether a value may be content for the model. Numbers and booleans are a client's bookkeeping."""
    return bool(value) and not isinstance(value, int | float)


def _check_no_stray_arguments(call: Message, where: str) -> None:
    inside = (name for name, each in call["function"].items() if name not in ("name", "description") and is_data(each))
    beside = (name for name in ("arguments", "args", "parameters", "input") if is_data(call.get(name)))
    for name in itertools.chain(inside, beside):
        message = f"{where} has a call with {str(name)[:40]!r} and no arguments. Put them in function.arguments."
        raise InvalidRequestError(message, "messages")


def function_of(tool: Message) -> Mapping[str, Any]:
    """Return a tool's name, description and parameters. transformers also takes them without the key `function`."""
    inner = tool.get("function")
    return inner if isinstance(inner, Mapping) else tool


def with_fields(tool: Message, **fields: Any) -> Message:
    """Return a tool or a call with these fields of its function replaced."""
    function = function_of(tool)
    return tool | (fields if function is tool else {"function": {**function, **fields}})


def with_defaults(tool: Message) -> Message:
    """Fill in the tool fields that are optional in OpenAI's API but that some templates need."""
    function = function_of(tool)
    parameters = {"type": "object", "properties": {}} | dict(function.get("parameters") or {})
    return with_fields(tool, description=function.get("description") or "", parameters=parameters)


def describe_tools(tools: Sequence[Message], form: CallFormat) -> str:
    listing = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in tools)
    example = form.write([("NAME", {"PARAMETER": "VALUE"})])
    return (
        f"You can use these tools:\n{listing}\n\nTo use one, answer in this form:\n{example}\n\n"
        "Its result will come in <tool_response>. Then, or if you need no tool, answer in plain words."
    )


def with_linked_results(messages: list[Message], form: CallFormat) -> list[Message]:
    """Give each call an id of the format's kind, and each result the id and name of its call.

    A result without an id answers the next call.
    """
    linked: list[Message] = []
    unanswered: collections.OrderedDict[str, Message] = collections.OrderedDict()  # by the short form of their own ids
    numbers = itertools.count()
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls, unanswered = [], collections.OrderedDict()
            for n, call in enumerate(message["tool_calls"]):
                short = _short(call.get("id") or (index, n))
                call_id = form.new_id(call["function"]["name"], next(numbers)) if form.numbered_id else short
                calls.append(call | {"id": call_id})
                unanswered[short] = calls[-1]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            short = _short(message.get("tool_call_id") or next(iter(unanswered), index))
            call = unanswered.pop(short, None)
            name = {"name": call["function"]["name"]} if call else {}
            message = name | message | {"tool_call_id": call["id"] if call else short}
        linked.append(message)
    return linked


def next_call_number(messages: Any) -> int:
    """Return a number that no call in these unchecked messages has in its id. Kimi counts calls from 0."""
    lists = (
        (each.get("tool_calls") for each in messages if isinstance(each, dict)) if isinstance(messages, list) else ()
    )
    calls = [call for each in lists if isinstance(each, list) for call in each if isinstance(call, dict)]
    numbers = (re.search(r":([0-9]{1,9})\Z", str(call.get("id"))) for call in calls)
    return max([len(calls), *(int(each[1]) + 1 for each in numbers if each)])


def with_arguments_as_objects(messages: list[Message]) -> list[Message]:
    """Wrap the arguments that are no object, such as those of a call that was cut short."""
    return _with_arguments(messages, lambda each: each if isinstance(each, dict) else {INVALID_JSON: _as_text(each)})


def with_arguments_as_text(messages: list[Message]) -> list[Message]:
    return _with_arguments(messages, _as_text)


def _with_arguments(messages: list[Message], convert: Callable[[Any], Any]) -> list[Message]:
    def converted(call: Message) -> Message:
        return with_fields(call, arguments=convert(call["function"]["arguments"]))

    return [
        each | {"tool_calls": list(map(converted, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def with_text_before_calls(messages: list[Message]) -> list[Message]:
    """Move the text that comes with calls into a message of its own."""
    split = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            split += [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]
        else:
            split.append(message)
    return split


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Give each call its own message. Its result follows it, since such templates pair the two by position."""
    split: list[list[Message]] = []
    turns: dict[int, list[Message]] = {}  # of the latest calls that have no result yet
    numbers: dict[str, int] = {}  # by id
    for message in messages:
        if len(calls := message.get("tool_calls", ())) > 1:
            later = {"role": message["role"], "content": ""}
            turns = {n: [(later if n else message) | {"tool_calls": [call]}] for n, call in enumerate(calls)}
            numbers = {str(call["id"]): n for n, call in enumerate(calls) if call.get("id")}
            split += turns.values()
        elif message["role"] == "tool" and turns:
            number = numbers.get(str(message.get("tool_call_id")), -1)
            turns.pop(number if number in turns else next(iter(turns))).append(message)
        else:
            turns = {}
            split.append([message])
    return list(itertools.chain.from_iterable(split))


def with_calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    return [_with_calls_written(each, form) if "tool_calls" in each else each for each in messages]


def with_results_as_text(messages: list[Message]) -> list[Message]:
    """Write results as text. Consecutive ones become one user turn, since roles may have to alternate."""
    plain: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += run
    return plain


def _with_calls_written(message: Message, form: CallFormat) -> Message:
    calls = form.write((call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"])
    return {"role": message["role"], "content": f"{message['content']}\n{calls}".lstrip("\n")}


def _short(call_id: object) -> str:
    is_short = re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", text := str(call_id))
    return text if is_short else hashlib.sha256(text.encode()).hexdigest()[:ID_LENGTH]
