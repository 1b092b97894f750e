"""Parses a request of the Responses API into a chat request."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from engine_wire.options.fields import convert

from ..chat_request import ChatRequest
from ..plan import RenderOptions
from ..translation import Json, Transcript, as_object, invalid, own_fields, read, text_part
from .items import NOT_STORED, read_items
from .tools import Toolbox

_STORED = ("previous_response_id", "conversation", "prompt", "background")
_IGNORED = (
    *("store", "metadata", "client_metadata", "user", "safety_identifier", "service_tier", "truncation"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "max_tool_calls"),
)
# What a response repeats of its request, with the defaults.
_ECHOED: Json = {
    **dict.fromkeys(["instructions", "reasoning"]),
    "metadata": {},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
}


class _Reasoning(Struct):
    effort: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None
    strict: bool | None = None
    json_schema: Json | None = None  # where chat has the other two


class _Body(Struct):
    input: str | list[Any]
    instructions: str = ""
    tools: list[Any] = []
    tool_choice: str | Json = "auto"
    reasoning: Json = {}
    text: Json = {}
    include: list[str] = []
    max_output_tokens: Any = None


def parse_responses(fields: Json) -> ChatRequest:
    for name in filter(fields.get, _STORED):
        raise invalid(name, f"is set, and {NOT_STORED}")
    body, transcript, toolbox = convert(fields, _Body), Transcript(), Toolbox()
    toolbox.add(body.tools, "tools")
    if body.instructions:
        transcript.add("system", [text_part(body.instructions)], "instructions")
    is_unfinished = read_items(body.input, transcript, toolbox)
    if not transcript.messages:
        raise invalid("input", "has no message")

    form = read(as_object(body.text, "text").get("format", {}), _Format, "text.format")
    reply_format = {"type": form.type, "schema": form.schema, "strict": form.strict, "json_schema": form.json_schema}
    has_logprobs = "message.output_text.logprobs" in body.include or fields.get("top_logprobs")
    translated = {
        "messages": ("input", transcript.messages),
        "continue_final_message": ("input", (is_unfinished and transcript.ends_in_assistants_text) or None),
        "tools": ("tools", toolbox.tools or None),
        "tool_choice": ("tool_choice", toolbox.choice(body.tool_choice)),
        "response_format": ("text.format", None if form.type == "text" else reply_format),
        "reasoning_effort": ("reasoning.effort", read(body.reasoning, _Reasoning, "reasoning").effort),
        "max_tokens": ("max_output_tokens", body.max_output_tokens),
        "logprobs": ("include", True if has_logprobs else None),
    }
    echoed = {name: msgspec.json.encode(fields.get(name, default)) for name, default in _ECHOED.items()}
    return ChatRequest(
        own_fields(fields, {*_Body.__struct_fields__, *_STORED, *_IGNORED}, translated),
        transcript.places,
        lowers_max_tokens=True,
        skipped=toolbox.skipped,
        rendering=RenderOptions(toolbox.by_called_name(), echoed),
    )
