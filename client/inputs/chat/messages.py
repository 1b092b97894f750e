"""Validates and normalizes the messages, tools and documents of a chat request."""

import difflib
import inspect
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from engine_wire.errors import InvalidRequestError

from ...parsers.tools import prompting
from ...parsers.tools.prompting import Message
from .contents import OnImage, reasoning_of, text_of

Conversation = Sequence[Mapping[str, Any]]

MAX_CHAT_PARTS = 8192  # a template renders in Python, before the length in tokens is known
MAX_EXTRA_BYTES, MAX_EXTRA_VALUES, MAX_REPEATED_BYTES = 2**22, 2**16, 2**26

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which one they read
_PAYLOAD_KEYS = ("content", "refusal", "tool_calls", "function_call", *REASONING_KEYS)
_KNOWN_KEYS = {
    *("role", "name", "tool_call_id", *_PAYLOAD_KEYS),
    *("id", "type", "status", "annotations", "cache_control", "reasoning_details", "provider_specific_fields"),
}
_NAMES_FOR_CONTENT = ("text", "parts", "message", "value", "input", "output", "result", "response", "prompt", "answer")


@dataclass(frozen=True)
class Chat:
    messages: Conversation
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    response_prefix: str = ""  # appended to the rendered prompt, to start the model's response
    may_name_files: bool = False  # whether an image may be a file path


@dataclass(frozen=True)
class TemplateInput:
    """Everything that the prompt must contain. Each message has a role, and a string as its content."""

    messages: list[Message]
    tools: list[Message] | None = None
    documents: list[Message] = field(default_factory=list)


def read_chat(chat: Chat, on_image: OnImage | None) -> TemplateInput:
    messages, variables = read_messages(chat.messages, on_image), chat.chat_template_kwargs or {}
    tools = _objects(chat.tools, "tools")
    _check_size(tools, "tools", messages)
    _check_size(variables, "chat_template_kwargs", messages)
    return TemplateInput(messages, tools or None, _objects(variables.get("documents"), "documents"))


def read_messages(messages: Conversation, on_image: OnImage | None) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError(
            f"messages must be a list of at least one message, not {reprlib.repr(messages)}", "messages"
        )
    if len(messages) > MAX_CHAT_PARTS:
        raise InvalidRequestError(f"messages has {len(messages)} entries; the limit is {MAX_CHAT_PARTS}", "messages")
    plain, num_parts = [], 0
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidRequestError(f"messages[{index}] must be an object with a role and content", "messages")
        for parts in (message.get("content") or (), message.get("tool_calls") or ()):
            num_parts += len(parts) if isinstance(parts, list | tuple) else 1
        if num_parts > MAX_CHAT_PARTS:
            raise InvalidRequestError(f"messages has over {MAX_CHAT_PARTS} parts and calls, the limit", "messages")
        plain.append(_read_message(message, f"messages[{index}]", on_image))
    return plain


def check_repeats(text: bytes, name: str, messages: list[Message]) -> None:
    """Limit the JSON text of a value that a template may repeat for each user turn, as Mistral's do with tools."""
    num_turns = sum(message["role"] == "user" for message in messages)
    _check_count(num_turns * len(text), "bytes if repeated for each user turn", MAX_REPEATED_BYTES, name)


def _check_size(value: Any, name: str, messages: list[Message]) -> None:
    """Limit the size, since templates amplify it: Llama's indents every value."""
    text = as_json(value, name)
    _check_count(len(text), "bytes", MAX_EXTRA_BYTES, name)
    _check_count(sum(map(text.count, b",[{")), "commas and opening brackets", MAX_EXTRA_VALUES, name)
    check_repeats(text, name, messages)


def _check_count(count: int, what: str, limit: int, name: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"{name} has {count} {what}, over the limit of {limit}", name)


def as_json(value: Any, name: str) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=repr)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequestError(f"{name} cannot be written as JSON: {error}", name) from None


def _read_message(message: Mapping[str, Any], where: str, on_image: OnImage | None) -> Message:
    # Templates test whether a key exists, and clients echo back the nulls of earlier responses.
    given = {name: value for name, value in message.items() if value is not None}
    role = given["role"].strip().lower()
    given["role"] = "tool" if role == "function" else role if role in ROLES else given["role"]
    _check_keys(given, where)

    calls = prompting.plain_calls(given.pop("tool_calls", None) or [], f"{where}.tool_calls")
    if legacy_call := given.pop("function_call", None):
        legacy = prompting.plain_calls([{"function": legacy_call}], f"{where}.function_call")
        calls += legacy if all(call["function"] != legacy[0]["function"] for call in calls) else []
    if calls:
        given["tool_calls"] = calls

    content = given.get("content")
    if (in_parts := reasoning_of(content)) and role != "assistant":
        raise InvalidRequestError(f"{where} has a thinking part, which only the assistant may have", "messages")
    thoughts = [each for each in (*map(given.get, REASONING_KEYS), in_parts) if each and isinstance(each, str)]
    if thoughts and role == "assistant":
        given |= {key: thoughts[0] for key in REASONING_KEYS if given.get(key) not in thoughts}
    texts = text_of(content, f"{where}.content", on_image), text_of(given.pop("refusal", None), f"{where}.refusal")
    return given | {"content": "\n".join(filter(None, texts))}


def _check_keys(message: Message, where: str) -> None:
    """Reject a message whose text or tool calls are under a key that no template reads."""
    unknown = [str(name) for name, value in message.items() if name not in _KNOWN_KEYS and prompting.is_data(value)]
    may_be_empty = "content" in message and message["role"] != "user"
    if "images" in unknown:
        raise InvalidRequestError(f"{where} has the key 'images'. Send each as an image_url part.", "messages")
    if unknown and not may_be_empty and not any(map(message.get, _PAYLOAD_KEYS)):
        raise InvalidRequestError(f"{where} has no content, and has the unknown key {unknown[0][:40]!r}", "messages")
    keys = ("content", "tool_calls", "function_call") if message["role"] == "assistant" else ("content",)
    for name in unknown[:32]:
        spelling = name[:40].lower()
        spelling = "content" if spelling in _NAMES_FOR_CONTENT else spelling
        for meant in difflib.get_close_matches(spelling, keys, n=1, cutoff=0.8):
            if not message.get(meant):
                raise InvalidRequestError(f"{where} has the unknown key {name!r}; did you mean {meant}?", "messages")


def _objects(given: Any, name: str) -> list[Message]:
    """Validate tools or documents. As in transformers, a function becomes its schema."""
    objects = []
    for each in given if isinstance(given, list | tuple) else [None] if given else []:
        if inspect.isroutine(each):
            each = _schema_of(each)
        if not isinstance(each, Mapping):
            raise InvalidRequestError(f"{name} must be a list of objects, not {reprlib.repr(given)}", name)
        objects.append(dict(each))
    return objects


def _schema_of(function: Any) -> Any:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise InvalidRequestError(f"tools has a function that cannot be described: {error}", "tools") from None
