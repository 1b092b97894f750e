"""Parses a request of Anthropic's Messages API into a chat request."""

from typing import Any, Literal

from msgspec import Struct

from engine_wire.options.fields import convert

from ..chat_request import ChatRequest
from ..plan import RenderOptions
from ..translation import Json, Transcript, function_tool, invalid, numbered, own_fields, read
from .blocks import read_messages, read_system

_HOSTED = ("thread", "container", "mcp_servers")
_IGNORED = ("metadata", "cache_control", "context_management", "service_tier", "inference_geo", "speed")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Tool(Struct):
    name: str = ""
    type: str = "custom"
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    parameters: Any = None
    function: Any = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Any = None
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: str | None = None
    format: Json | None = None


class _Body(Struct):
    messages: list[Any]
    system: str | list[Any] = ""
    tools: list[Any] = []
    tool_choice: str | Json = {}
    thinking: Json = {}
    output_config: Json = {}
    output_format: Json | None = None  # the beta's name for output_config.format
    stop_sequences: Any = None
    chat_template_kwargs: Json = {}


def parse_messages(fields: Json) -> ChatRequest:
    for name in filter(fields.get, _HOSTED):
        raise invalid(name, "is set, and this server keeps no state and runs no tools. Leave it out.")
    body, transcript = convert(fields, _Body), Transcript()
    read_system(body.system, transcript)
    read_messages(body.messages, transcript)
    tools, skipped = _read_tools(body.tools)
    given = body.tool_choice
    choice = read({"type": given} if isinstance(given, str) else given, _ToolChoice, "tool_choice")
    thinking, config = (
        read(body.thinking, _Thinking, "thinking"),
        read(body.output_config, _OutputConfig, "output_config"),
    )
    switch = {"enable_thinking": thinking.type != "disabled"} if thinking.type else {}

    format_field, reply_format = "output_format" if body.output_format else "output_config.format", None
    if form := body.output_format or config.format:
        reply_format = {"type": "json_schema", "schema": read(form, _Format, format_field).schema}
    translated = {
        "messages": ("messages", transcript.messages),
        "continue_final_message": ("messages", transcript.ends_in_assistants_text or None),
        "tools": ("tools", tools or None),
        "tool_choice": ("tool_choice", _CHOICES.get(choice.type, {"function": {"name": choice.name}})),
        "parallel_tool_calls": ("tool_choice", False if choice.disable_parallel_tool_use else None),
        "response_format": (format_field, reply_format),
        "stop": ("stop_sequences", body.stop_sequences),
        "chat_template_kwargs": ("chat_template_kwargs", switch | body.chat_template_kwargs),
        "reasoning_effort": ("output_config.effort", "none" if thinking.type == "disabled" else config.effort),
        "thinking_token_budget": ("thinking.budget_tokens", thinking.budget_tokens),
    }
    return ChatRequest(
        own_fields(fields, {*_Body.__struct_fields__, *_HOSTED, *_IGNORED}, translated),
        transcript.places,
        lowers_max_tokens=True,
        skipped=skipped,
        rendering=RenderOptions(omits_thoughts=thinking.display == "omitted"),
    )


def _read_tools(given: list[Any]) -> tuple[list[Json], list[str]]:
    """Return the caller's tools, and what was skipped: Anthropic's own, such as web search, have no schema."""
    tools, skipped = [], []
    for each, where in numbered(given, "tools"):
        tool = read(each, _Tool, where)
        if tool.input_schema is None and (tool.parameters or tool.function):
            raise invalid(where, "has OpenAI's shape. On this route a tool has a name and an input_schema.")
        if tool.input_schema is None and tool.type != "custom":
            skipped.append(f"tools[type={tool.type}]")
        else:
            tools.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
    if skipped and not tools:  # as in Claude Code's web search, where the model would make the results up
        raise invalid("tools", "has only Anthropic's own, which this server does not run. Give each an input_schema.")
    return tools, skipped
