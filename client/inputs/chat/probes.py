"""Detects at start-up how a chat template handles roles, tools and tool calls, by rendering sample chats."""

from collections.abc import Set
from dataclasses import dataclass

from engine_wire.errors import InvalidRequestError

from ...parsers.tools.call_format import SAMPLE_NAME, CallFormat
from ...parsers.tools.formats import choose_format
from ...parsers.tools.formats.hermes import HERMES
from ...parsers.tools.prompting import Message
from .messages import TemplateInput
from .renderer import Renderer
from .rewrites import Rewrite, rewritten
from .tracing import Trace

_OPTIONS = {"add_generation_prompt": True}
_NATIVE = [each for each in Rewrite if each not in (Rewrite.CALLS_AS_TEXT, Rewrite.TOOLS_AS_TEXT)]

_ARGUMENTS = {"city": "Oslo"}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_TOOLS = [{"type": "function", "function": {"name": SAMPLE_NAME, "description": "A tool.", "parameters": _PARAMETERS}}]
_ID = f"functions.{SAMPLE_NAME}:0"
_CALL = {"id": _ID, "type": "function", "function": {"name": SAMPLE_NAME, "arguments": _ARGUMENTS}}

_SYSTEM: Message = {"role": "system", "content": "sample rules"}
_USER: Message = {"role": "user", "content": "sample question"}
_ANSWER: Message = {"role": "assistant", "content": "sample answer"}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "content": "sample result", "tool_call_id": _ID, "name": SAMPLE_NAME}


@dataclass(frozen=True)
class Traits:
    call_format: CallFormat | None
    rewrites: Set[Rewrite]  # always applied; without them the template drops nothing, but renders wrongly
    call_text_is_reasoning: bool  # the template drops the text beside a call once the assistant replies
    plain_prompt: str


def probe(renderer: Renderer, tool_call_parser: str) -> Traits:
    instructions = _prompt(renderer, [_USER], _TOOLS)
    tools = _TOOLS if instructions else None
    call = _prompt(renderer, [_USER, _CALLING, _RESULT], tools)
    conditions = {
        Rewrite.DEVELOPER_AS_SYSTEM: not _knows_developer(renderer),
        Rewrite.CALLS_AS_TEXT: call is None,
        Rewrite.ARGUMENTS_AS_TEXT: repr(_ARGUMENTS) in (call or ""),
        Rewrite.TOOLS_AS_TEXT: instructions is None,
    }
    explained = [_USER, _CALLING | {"content": "sample plan"}, _RESULT]
    samples = explained, [*explained, _ANSWER, _USER]
    shows_plan = ["sample plan" in _as_given(renderer, each, tools) for each in samples]
    return Traits(
        choose_format(tool_call_parser, call, instructions),
        {rewrite for rewrite, holds in conditions.items() if holds},
        call_text_is_reasoning=call is not None and shows_plan == [True, False],
        plain_prompt=_prompt(renderer, [_SYSTEM, _USER, _ANSWER, _USER]) or "",
    )


def _knows_developer(renderer: Renderer) -> bool:
    """Tell a real developer role from a template that prints any role."""
    real, made_up = (_as_given(renderer, [_SYSTEM | {"role": role}, _USER]).lower() for role in ("developer", "xyzzy"))
    return _SYSTEM["content"] in real and real != made_up.replace("xyzzy", "developer")


def _prompt(renderer: Renderer, messages: list[Message], tools: list[Message] | None = None) -> str | None:
    """Render a sample, or return None unless the template shows all of it with its native tool support."""
    sample = TemplateInput(messages, tools)
    try:
        rewrites = renderer.find_rewrites(Trace(sample), _OPTIONS, HERMES, set(), _NATIVE)
        return renderer.render(rewritten(sample, rewrites, HERMES), _OPTIONS)
    except InvalidRequestError:
        return None


def _as_given(renderer: Renderer, messages: list[Message], tools: list[Message] | None = None) -> str:
    try:
        return renderer.render(TemplateInput(messages, tools), _OPTIONS)
    except InvalidRequestError:
        return ""
