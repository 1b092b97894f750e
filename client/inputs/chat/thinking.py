"""Detects at start-up how a model thinks, by rendering sample chats: its markers, switch and levels of effort."""

from collections.abc import Collection, Mapping
from typing import Any

from engine_wire.errors import InvalidRequestError
from engine_wire.text.thoughts import Phase, ReasoningFormat

from ...parsers.reasoning.formats import FORMATS, PARSERS, check_reasoning_parser
from ...parsers.reasoning.scanning import split_at_marker
from ...parsers.tools.prompting import Message
from .messages import REASONING_KEYS, TemplateInput
from .renderer import Renderer

Variables = Mapping[str, Any]

_EFFORT = "reasoning_effort"
_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_CHANNEL_LEVELS = ("low", "medium", "high")  # gpt-oss knows these, though its template prints any
_SWITCHES = ("enable_thinking", "thinking")

_USER: Message = {"role": "user", "content": "sample question"}
_ANSWER: Message = {"role": "assistant", "content": "sample answer"}
_THOUGHT = "sample thought"


class Thinking:
    def __init__(self, renderer: Renderer, added_tokens: Collection[str], parser: str) -> None:
        check_reasoning_parser(parser)
        self._renderer = renderer
        plain = self._prompt([_USER])
        switched = {name: [self._prompt([_USER], **{name: value}) for value in (False, True)] for name in _SWITCHES}
        self._switches = [name for name, (off, on) in switched.items() if off != on]
        self._is_on_by_default = all(switched[name][0] != plain for name in self._switches)
        efforts = {level: self._prompt([_USER], reasoning_effort=level) for level in ("none", *_LEVELS)}
        thoughtful = _ANSWER | dict.fromkeys(REASONING_KEYS, _THOUGHT)
        prompts = [plain, *(on for _, on in switched.values()), *(off for off, _ in switched.values())]
        prompts += [efforts["high"], self._prompt([_USER, thoughtful], add_generation_prompt=False)]

        candidates = {"auto": FORMATS, "none": (), **PARSERS}[parser]
        form = next((each for each in candidates if self._is_shown(each, prompts)), None)
        if parser in PARSERS:
            form = form or candidates[-1]
        # Models that never think often share a tokenizer with ones that do, so tokens alone do not delay a grammar.
        self.may_think = form is not None
        in_tokens = (each for each in candidates if all(marker in added_tokens for marker in each.markers))
        self.form = form or next(in_tokens, None)
        known = _CHANNEL_LEVELS if form and form.has_channels else efforts
        self._efforts = [level for level in known if efforts[level] or not plain]

    def variables(self, defaults: Variables, given: Variables) -> dict[str, Any]:
        """Merge a request's template variables with the server's, and set the thinking switch to match."""
        is_on, merged = _is_switched_on(given), dict(defaults)
        if is_on is None:
            is_on = _is_switched_on(defaults)
        elif is_on != _is_switched_on({_EFFORT: merged.get(_EFFORT)}):
            merged.pop(_EFFORT, None)
        if is_on is not None:
            merged |= dict.fromkeys({_SWITCHES[0], *self._switches}, is_on)
        merged |= given
        if (effort := merged.get(_EFFORT)) in ("none", *_LEVELS) and effort not in self._efforts:
            del merged[_EFFORT]
            levels = [level for level in reversed(_LEVELS) if level in self._efforts]
            if levels and not (effort == "none" and self._switches):
                wanted = _LEVELS.index(effort) if effort in _LEVELS else 0
                merged[_EFFORT] = min(levels, key=lambda level: abs(_LEVELS.index(level) - wanted))
        return merged

    def phase_after(self, ending: str, variables: Variables) -> Phase:
        """Return where a prompt leaves the model, from what the template wrote after the last message."""
        form = self.form
        assert form is not None
        if form.has_channels:
            ending = ending.rpartition(form.ends[0])[2]  # which ends every generation prompt
            if form.answer_start in ending:
                return "answering"
        start, end = (max(map(ending.rfind, markers)) for markers in (form.starts, form.ends))
        if start > end:
            return "opened" if ending.rstrip().endswith(form.starts) else "thinking"
        values = [variables[name] for name in self._switches if variables.get(name) is not None]
        is_on = any(values) if values else self._is_on_by_default and variables.get(_EFFORT) != "none"
        return "may_think" if self.may_think and end < 0 and is_on else "closed"

    def _is_shown(self, form: ReasoningFormat, prompts: list[str]) -> bool:
        """Return whether the template writes the format's markers, or takes such a thought out of an earlier turn."""
        start, end = form.starts[0], form.ends[0]
        written = [start] if form.has_channels else [start, end]
        if any(form.answer_start in prompt and any(each in prompt for each in written) for prompt in prompts):
            return True
        if form.answer_start:
            return False
        prompt = self._prompt([_USER, _ANSWER | {"content": f"{start}{_THOUGHT}{end}{_ANSWER['content']}"}, _USER])
        return _ANSWER["content"] in prompt and _THOUGHT not in prompt

    def _prompt(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._renderer.render(TemplateInput(messages), {"add_generation_prompt": True} | variables)
        except InvalidRequestError:
            return ""


def phase_within(form: ReasoningFormat, reply: str) -> Phase:
    """Return where the start of a reply leaves the model, which is to continue it."""
    if (reply := reply.lstrip()).startswith(form.starts):
        _, end, rest = split_at_marker(reply, form.ends)
        if not end:
            return "opened" if reply.rstrip() in form.starts else "thinking"
        reply = rest.strip()
    return "answering" if reply else "closed"


def _is_switched_on(variables: Variables) -> bool | None:
    """Return whether the variables ask for thinking, or None if they do not say."""
    for name in _SWITCHES:
        if isinstance(value := variables.get(name), bool):
            return value
    return None if variables.get(_EFFORT) is None else variables[_EFFORT] != "none"
