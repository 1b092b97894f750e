"""The events of a response, which every API renders. They derive only from committed tokens."""

from collections.abc import Iterable
from dataclasses import replace

from msgspec import Struct

from engine_wire.text.token_table import TokenTable

from ...outputs.results import Delta, TokenLogprob
from ...parsers.events import Piece, Reasoning, Text, ToolCall
from ...parsers.reply import ReplyParser
from .plan import ResponsePlan

PromptLogprobs = list[TokenLogprob | None] | None


class Tokens(Struct, frozen=True):
    """Generated tokens. They come before the pieces of their text."""

    ids: list[int]
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: PromptLogprobs = None  # with a choice's first
    is_thought: bool = False


class Finish(Struct, frozen=True):
    reason: str  # the engine's, or "tool_calls"
    stop: str | int | None = None  # the stop string or stop token
    is_call_cut: bool = False  # the last call's arguments are unfinished


class Usage(Struct, frozen=True):
    num_prompt_tokens: int
    num_cached_tokens: int = 0  # of the prompt
    num_output_tokens: int = 0
    num_reasoning_tokens: int = 0  # of the output


Event = Tokens | Piece | Finish


class EventReader:
    """Turns the deltas of one call into events, and counts its tokens."""

    def __init__(self, plan: ResponsePlan, table: TokenTable) -> None:
        self._plan, self._table = plan, table
        self._parsers: dict[int, ReplyParser] = {}  # of the choices that have begun and not finished
        self._calling: set[int] = set()  # the choices that have made a call
        self._num_prompt_tokens = sum(prompt.num_tokens for prompt in plan.prompts)
        self._num_tokens = self._num_reasoning_tokens = 0

    def usage(self, num_cached_tokens: int) -> Usage:
        return Usage(self._num_prompt_tokens, num_cached_tokens, self._num_tokens, self._num_reasoning_tokens)

    def read(self, delta: Delta) -> list[Event]:
        """A choice's deltas must come in order."""
        plan, index, text, echo = self._plan, delta.index, delta.text, ""
        if (parser := self._parsers.get(index)) is None:
            parser = self._parsers[index] = ReplyParser(plan.reply)
            prompt = plan.prompts[index // plan.params.n]
            echo, text = prompt.echo, prompt.call_start + text
        was_reasoning, reason = parser.is_reasoning, delta.finish_reason
        cut_before = self._cut_before(delta) if reason else None
        pieces = parser.push(text, is_last=reason is not None, cut_before=cut_before)

        logprobs = delta.logprobs
        self._num_tokens += len(delta.token_ids)
        if is_thought := was_reasoning or parser.is_reasoning:
            self._num_reasoning_tokens += len(delta.token_ids)
            logprobs = logprobs if plan.common.include_reasoning else logprobs and []  # they would spell the thought
        events: list[Event] = [Tokens(delta.token_ids, logprobs, delta.prompt_logprobs, is_thought)]
        for piece in [Text(echo), *pieces] if echo else pieces:
            if isinstance(piece, ToolCall):
                self._calling.add(index)
            if plan.common.include_reasoning or not isinstance(piece, Reasoning):
                events.append(piece)
        if reason:
            is_cut = self._parsers.pop(index).is_in_arguments and cut_before is not None
            has_calls = reason == "stop" and index in self._calling and not is_cut
            events.append(Finish("tool_calls" if has_calls else reason, delta.stop_reason, is_cut))
        return events

    def _cut_before(self, last: Delta) -> str | None:
        """Return the stop text that was cut from the output, or "". Return None if the model ended it with EOS."""
        stop = last.stop_reason
        if last.finish_reason == "stop" and (stop is None or stop in self._table.vocabulary.eos_token_ids):
            return None
        if stop is None or self._plan.params.include_stop_str_in_output:
            return ""
        return stop if isinstance(stop, str) else self._table.prompt_token_bytes[stop].decode(errors="ignore")


class Folded(Struct):
    """Events of one choice, joined by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = []
    token_ids: list[int] = []
    logprobs: list[TokenLogprob] = []
    prompt_logprobs: PromptLogprobs = None
    finish: Finish | None = None


def fold(events: Iterable[Event]) -> Folded:
    folded, texts, thoughts = Folded(), [], []
    calls: dict[int, list[ToolCall]] = {}
    for event in events:
        match event:
            case Tokens():
                folded.token_ids += event.ids
                folded.logprobs += event.logprobs or ()
                folded.prompt_logprobs = folded.prompt_logprobs or event.prompt_logprobs
            case Text():
                texts.append(event.text)
            case Reasoning():
                thoughts.append(event.text)
            case ToolCall():
                calls.setdefault(event.index, []).append(event)
            case Finish():
                folded.finish = event
    folded.text, folded.reasoning = "".join(texts), "".join(thoughts)
    for parts in calls.values():
        folded.calls.append(replace(parts[0], arguments="".join(part.arguments for part in parts)))
    return folded
