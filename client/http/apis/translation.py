"""What the parsers of Responses and Messages share: typed parts, a list of messages, and our fields beside theirs."""

import bisect
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from engine_wire.errors import InvalidRequestError
from engine_wire.options.fields import Declared

from ...inputs.chat.messages import MAX_CHAT_PARTS
from .aliases import Fields, with_aliased_errors

Json = dict[str, Any]

_NOT_RENDERED = {"n": 1, "echo": False, "prompt_logprobs": None}  # each with its neutral value


def field_of(where: str) -> str:
    """Return the field with which a path in the body begins."""
    return re.split(r"\W", where)[0]


def invalid(where: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{where} {problem}", field_of(where))


def as_object(value: Any, where: str) -> Json:
    """Return an object's fields, without the null ones: null means unset."""
    if not isinstance(value, dict):
        raise invalid(where, f"must be an object, not {reprlib.repr(value)}")
    return {name: each for name, each in value.items() if each is not None}


def read(value: Any, struct: type[Declared], where: str) -> Declared:
    """Build a Struct from the part of the body at this path."""
    try:
        return msgspec.convert(as_object(value, where), struct)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).replace("`", "").partition(" - at $")
        raise InvalidRequestError(f"{where}{path}: {problem[0].lower()}{problem[1:200]}", field_of(where)) from None


def with_empty_texts(item: Any) -> Any:
    """Return an assistant's turn or a tool's result with "" for a text that is null, as chat takes it."""
    if not isinstance(item, dict) or item.get("role") not in ("assistant", None):
        return item
    return item | {key: "" for key in ("content", "output") if key in item and item[key] is None}


def numbered(values: str | list[Any], where: str) -> list[tuple[Any, str]]:
    """Return the entries of a list, each with its path. A text is one entry."""
    if isinstance(values, str):
        return [(values, where)]
    if len(values) > MAX_CHAT_PARTS:
        raise invalid(where, f"has {len(values)} entries; the limit is {MAX_CHAT_PARTS}")
    return [(each, f"{where}[{index}]") for index, each in enumerate(values)]


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """Return a tool as a chat request has it, so that it gives the same prompt."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def own_fields(body: Json, theirs: Collection[str], translated: Mapping[str, tuple[str, Any]]) -> Fields:
    """Return the translated fields, and whichever of our own the body has besides the API's.

    `translated` has, by our name, the caller's name and the value, which is None if it is unset.
    """
    given = {ours: each for ours, each in translated.items() if each[1] is not None}
    sent_as = {ours: sent for ours, (sent, _) in given.items() if sent != ours}
    values = {name: value for name, value in body.items() if name not in theirs}
    for name, neutral in _NOT_RENDERED.items():
        if values.get(name, neutral) != neutral:
            raise invalid(name, "is not supported on this route. Use /v1/chat/completions.")
    with with_aliased_errors(sent_as):
        return Fields(values | {ours: value for ours, (_, value) in given.items()}, sent_as)


class Transcript:
    """Collects the messages of a chat. The assistant's neighbouring thoughts, texts and calls make one turn."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.places: list[str] = []  # by message, its path in the body
        self._call_numbers: dict[str, int] = {}  # by id, of the assistant's latest turn
        self._answered: list[int] = []  # the numbers of the results at the end of `messages`

    def add(self, role: str, parts: list[Json], where: str) -> None:
        if role == "assistant":
            self._turn(where)["content"] += parts
        else:
            self._append({"role": role, "content": parts}, where)

    def add_thought(self, text: str, where: str) -> None:
        if text:
            self.add("assistant", [{"type": "thinking", "thinking": text}], where)

    def add_call(self, call_id: str, name: str, arguments: str | Json, where: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn(where).setdefault("tool_calls", []).append(call)
        self._call_numbers.setdefault(call_id, len(self._call_numbers))

    def add_result(self, call_id: str, parts: list[Json], where: str) -> None:
        """Keep neighbouring results in the order of their calls: most templates show no ids."""
        if len(self.messages) >= MAX_CHAT_PARTS:
            raise invalid(where, f"comes after {MAX_CHAT_PARTS} messages and results, the limit")
        number = self._call_numbers.get(call_id, len(self._call_numbers))
        at = len(self.messages) - len(self._answered) + bisect.bisect(self._answered, number)
        bisect.insort(self._answered, number)
        self.messages.insert(at, {"role": "tool", "content": parts} | ({"tool_call_id": call_id} if call_id else {}))
        self.places.insert(at, where)

    @property
    def ends_in_assistants_text(self) -> bool:
        last = self.messages[-1]
        return last["role"] == "assistant" and "tool_calls" not in last and any(e.get("text") for e in last["content"])

    def _turn(self, where: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._append({"role": "assistant", "content": []}, where)
            self._call_numbers = {}
        return self.messages[-1]

    def _append(self, message: Json, where: str) -> None:
        self.messages.append(message)
        self.places.append(where)
        self._answered = []


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}
