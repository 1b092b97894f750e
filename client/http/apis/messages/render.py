"""Renders an Anthropic message, whole or as events."""

import msgspec

from ....parsers.events import INVALID_JSON, Reasoning, Text, ToolCall
from ...errors import Error
from ..block_renderer import Block, BlockRenderer
from ..events import Usage
from ..renderer import Json
from ..sealed_thoughts import seal

_DELTAS: dict[type, tuple[str, str]] = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCall: ("input_json_delta", "partial_json"),
}


class MessagesRenderer(BlockRenderer):
    def start(self, usage: Usage) -> list[Json]:
        """The prefix cache's share is not known yet. `message_delta` has the counts that hold."""
        return [{"type": "message_start", "message": self.whole(usage)}]

    def open(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block, "")}]

    def extend(self, block: Block, text: str) -> list[Json]:
        if isinstance(block.first, Reasoning) and self.plan.rendering.omits_thoughts:
            return []
        kind, key = _DELTAS[type(block.first)]
        return [_delta(block, {"type": kind, key: text})]

    def close(self, block: Block, text: str, *, is_cut: bool) -> list[Json]:
        self.finished.append(content := self._content(block, text))
        signature = content.get("signature")
        signed = [_delta(block, {"type": "signature_delta", "signature": signature})] if signature else []
        return [*signed, {"type": "content_block_stop", "index": block.index}]

    def end(self, usage: Usage) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": _usage(usage)}, {"type": "message_stop"}]

    def fail(self, error: Error) -> list[Json]:
        return [error.for_anthropic()]

    def keep_alive(self, silence_s: int) -> Json:
        return {"type": "ping"}

    def whole(self, usage: Usage) -> Json:
        head = {"id": f"msg_{self.request_id}", "type": "message", "role": "assistant", "model": self.names.model}
        return head | {"content": list(self.finished), **self._ending(), "usage": _usage(usage)}

    def _content(self, block: Block, text: str) -> Json:
        match block.first:
            case ToolCall(id=call_id, name=name):
                return {"type": "tool_use", "id": call_id, "name": name, "input": _input(text or "{}")}
            case Reasoning():  # clients drop a block that has no signature
                is_omitted = self.plan.rendering.omits_thoughts
                signature = text and seal(text if is_omitted else "")
                return {"type": "thinking", "thinking": "" if is_omitted else text, "signature": signature}
            case Text():
                return {"type": "text", "text": text}

    def _ending(self) -> Json:
        reason = sequence = None
        if finish := self.finish:
            reason = {"tool_calls": "tool_use", "stop": "end_turn"}.get(finish.reason, "max_tokens")
            if finish.reason == "stop" and isinstance(finish.stop, str):
                reason, sequence = "stop_sequence", finish.stop
        return {"stop_reason": reason, "stop_sequence": sequence}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(arguments: str) -> object:
    """Return a call's arguments as an object. Others are wrapped, so that no tool takes them for an empty call."""
    try:
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return {INVALID_JSON: arguments}
    return msgspec.Raw(arguments)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
        "cache_read_input_tokens": usage.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.num_output_tokens,
    }
