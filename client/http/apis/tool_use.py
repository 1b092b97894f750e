"""Tool calling: turns `tools` and `tool_choice` into a prompt prefix, a grammar and a parser for the output."""

import reprlib
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from engine_wire.errors import InvalidRequestError
from engine_wire.options.fields import convert
from engine_wire.options.sampler_settings import GUIDES

from ...inputs.grammar.checker_link import RuleSchema
from ...inputs.grammar.schema_tree import root_types
from ...inputs.request_builder import RequestBuilder
from ...parsers.tools.formats.hermes import HERMES
from ...parsers.tools.grammar import CallGrammar
from ...parsers.tools.plan import ToolCallPlan
from ...parsers.tools.prompting import next_call_number
from ...parsers.tools.schemas import Schema
from .aliases import Fields

MAX_TOOLS = 1024
_MODES = {"none": "none", "auto": "auto", "": "auto", "required": "required", "any": "required"}
_NAMES_FOR_OBJECT = frozenset(["object", "dict"])


class _Function(Struct):
    name: Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]
    parameters: Schema | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Tools(Struct):
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = []


class _Preserved(Struct):
    preserved_token_ids: list[int] | None = None


class _Allowed(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class _Choice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: _Function | None = None
    allowed_tools: _Allowed | None = None


class ToolFields(_Tools):
    tool_choice: Literal["none", "auto", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True


@dataclass(frozen=True)
class ToolUse:
    tools: list[dict[str, Any]]  # for the template, as they were sent
    calls: ToolCallPlan
    response_prefix: str = ""  # some formats begin a forced call in the prompt, unless the model may think first


def plan_tool_use(fields: Fields, builder: RequestBuilder) -> ToolUse | None:
    """Validate the tools, and add to `fields` the grammar and options that calls need. None if none can be called."""
    body, tokenizer = convert(fields.values | _openai_choice(fields.values), ToolFields), builder.tokenizer
    mode, schemas = _callable_schemas(body)
    if not schemas:
        return None
    if mode == "auto" and builder.template.call_format is None:
        raise InvalidRequestError(
            "tool_choice is 'auto', and the chat template writes calls in a format that is not known. Use 'required' "
            "or name a tool, or start the server with --tool-call-parser.",
            "tool_choice",
        )
    form, values = builder.template.call_format or HERMES, fields.values
    grammar = CallGrammar(form, schemas, tokenizer.control_ids, is_parallel=body.parallel_tool_calls)
    # Unlike the guided_ fields, response_format constrains only a reply that is not a tool call.
    reply = None
    if fields.sent_as.get("guided_json") == "response_format":
        reply = RuleSchema(values.pop("guided_json"), values.get("guided_json_strict") is True)
    is_limited = len(schemas) < len(body.tools) or any(tool.function.strict for tool in body.tools)
    response_prefix = ""
    if mode != "auto":
        response_prefix, lark = grammar.forced(is_named=mode == "named", may_prefill=not builder.template.may_think)
        fields.set_guide("guided_grammar", lark, "tools")
    elif reply is not None or (is_limited and values.keys().isdisjoint(GUIDES)):
        fields.set_guide("guided_grammar", grammar.optional(reply), "tools" if reply is None else "response_format")
    markup = {token.encode() for token in form.tokens}
    if special_ids := [each for each, token in tokenizer.vocabulary.special_bytes.items() if token in markup]:
        given = convert(values, _Preserved).preserved_token_ids
        values["preserved_token_ids"] = sorted({*special_ids, *(given or ())})
    calls = ToolCallPlan.of(
        form,
        {name: each.schema for name, each in schemas.items()},
        is_parallel=body.parallel_tool_calls,
        first_number=next_call_number(values.get("messages")) if form.numbered_id else 0,
    )
    return ToolUse(values["tools"], calls, response_prefix)


def _openai_choice(values: dict[str, Any]) -> dict[str, Any]:
    """Translate a tool_choice in the style of Mistral, Anthropic or the Responses API to OpenAI's chat fields."""
    choice: Any = values.get("tool_choice")
    fields = {}
    if isinstance(choice, dict) and choice.get("disable_parallel_tool_use") is True:
        fields["parallel_tool_calls"] = False
    match choice:
        case str(mode) | {"type": str(mode)} if mode.lower() in _MODES:
            return fields | {"tool_choice": _MODES[mode.lower()]}
        case {"type": "allowed_tools"} if isinstance(allowed := choice.get("allowed_tools") or choice, dict):
            if isinstance(tools := allowed.get("tools"), list):
                allowed = allowed | {"tools": [_as_chat_tool(each) for each in tools]}
            return fields | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
        case {"name": name} if "function" not in choice:
            return fields | {"tool_choice": {"function": {"name": name}}}
        case str(name) if any(tool.function.name == name for tool in convert(values, _Tools).tools):
            return {"tool_choice": {"function": {"name": name}}}
    return fields


def _as_chat_tool(tool: Any) -> Any:
    return {"function": {"name": tool["name"]}} if isinstance(tool, dict) and "name" in tool else tool


def _schema_of(function: _Function) -> RuleSchema:
    """Reject parameters that are no object. The grammar compiler also does, but most requests never reach it."""
    schema = {"properties": {}} if function.parameters is None else function.parameters
    named = schema.get("type")
    types = [str(each) for each in (named if isinstance(named, list) else [named])] if named else root_types(schema)
    if types and _NAMES_FOR_OBJECT.isdisjoint(map(str.lower, types)):
        found = " or ".join(sorted(types))[:100]
        message = f"The tool {function.name!r} has parameters of type {found!r}, and they must be an object"
        raise InvalidRequestError(f"{message}. Make that value a property of one.", "tools")
    return RuleSchema(schema, bool(function.strict))


def _callable_schemas(body: ToolFields) -> tuple[str, dict[str, RuleSchema]]:
    """Return the mode, which is "named" for a named tool, and the schemas of the tools that may be called, by name."""
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    for name, count in Counter(function.name for function in functions).items():
        if count > 1:
            raise InvalidRequestError(f"tools has the name {name!r} {count} times, and may have it once", "tools")
    schemas = {each.name: _schema_of(each) for each in functions}
    mode: str
    match choice:
        case str(mode):
            names = [] if mode == "none" else list(schemas)
        case _Choice(allowed_tools=_Allowed(tools=allowed, mode=mode)):
            names = [tool.function.name for tool in allowed]
        case _Choice(function=_Function(name=name)):
            mode, names = "named", [name]
        case _:
            raise InvalidRequestError("tool_choice must have a function with a name, or allowed_tools", "tool_choice")
    for name in names:
        if name not in schemas:
            message = f"tool_choice names {name!r}, and tools has only {reprlib.repr(list(schemas))}"
            raise InvalidRequestError(message, "tool_choice")
    if mode == "required" and not names:
        raise InvalidRequestError("tool_choice is 'required', and tools must then have at least one", "tool_choice")
    return mode, {name: schemas[name] for name in names}
