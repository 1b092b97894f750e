"""Renders a response of the Responses API, whole or as events."""

import contextlib
import itertools
from typing import Any

import msgspec

from engine_wire.text.token_table import TokenTable

from ....parsers.events import Reasoning, Text, ToolCall
from ...errors import Error
from ..block_renderer import Block, BlockRenderer
from ..events import Tokens, Usage
from ..plan import CUSTOM_INPUT, DeclaredTool, ResponsePlan
from ..renderer import Json, Names, openai_logprob
from ..sealed_thoughts import seal

_PROGRESS_S = 15  # Codex gives up on a stream that has only comments for 300 s


class ResponsesRenderer(BlockRenderer):
    def __init__(self, plan: ResponsePlan, table: TokenTable, names: Names) -> None:
        super().__init__(plan, table, names)
        self._numbers = itertools.count()
        # Each logprob is encoded once, since the last events repeat them all.
        self._pending_logprobs: list[msgspec.Raw] = []  # of tokens whose text has not come yet
        self._logprobs: list[msgspec.Raw] = []  # of the open message

    def start(self, usage: Usage) -> list[Json]:
        return [self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")]

    def note(self, tokens: Tokens) -> None:
        if tokens.is_thought:
            self._pending_logprobs = []
        elif tokens.logprobs:
            self._pending_logprobs += (msgspec.Raw(msgspec.json.encode(openai_logprob(e))) for e in tokens.logprobs)

    def open(self, block: Block) -> list[Json]:
        self._logprobs = []
        added = self._event("output_item.added", output_index=block.index, item=self._item(block, "", "in_progress"))
        if isinstance(block.first, ToolCall):
            return [added]
        return [added, self._of_part(block, "content_part.added", part=self._part(block, ""))]

    def extend(self, block: Block, text: str) -> list[Json]:
        logprobs, self._pending_logprobs = self._pending_logprobs, []
        match block.first:
            case Text():
                self._logprobs += logprobs
                return [self._of_part(block, "output_text.delta", delta=text, logprobs=logprobs)]
            case Reasoning():
                return [self._of_part(block, "reasoning_text.delta", delta=text)]
            case ToolCall() as call if self._tool(call).is_custom:  # its input is known once the arguments are whole
                return []
            case _:
                return [self._of_item(block, "function_call_arguments.delta", delta=text)]

    def close(self, block: Block, text: str, *, is_cut: bool) -> list[Json]:
        self.finished.append(item := self._item(block, text, "incomplete" if is_cut else "completed"))
        match item["type"]:
            case "function_call":
                events = [self._of_item(block, "function_call_arguments.done", name=item["name"], arguments=text)]
            case "custom_tool_call":
                events = [self._of_item(block, "custom_tool_call_input.delta", delta=item["input"])]
                events.append(self._of_item(block, "custom_tool_call_input.done", input=item["input"]))
            case _:
                [part] = item["content"]
                logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
                events = [self._of_part(block, f"{part['type']}.done", text=text, **logprobs)]
                events.append(self._of_part(block, "content_part.done", part=part))
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def end(self, usage: Usage) -> list[Json]:
        response = self.whole(usage)
        return [self._event(response["status"], response=response)]

    def fail(self, error: Error) -> list[Json]:
        """Codex retries any failure but `invalid_prompt`, and a poison request must not return."""
        code = "invalid_prompt" if error.is_final else "rate_limit_exceeded" if error.status == 429 else "server_error"
        details = error.for_openai()["error"] | {"code": code}
        return [self._event("failed", response=self._response("failed") | {"error": details})]

    def keep_alive(self, silence_s: int) -> Json | None:
        return None if silence_s % _PROGRESS_S else self._event("in_progress", response=self._response("in_progress"))

    def whole(self, usage: Usage) -> Json:
        assert self.finish is not None
        counts = {
            "input_tokens": usage.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
            "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
        }
        if self.finish.reason in ("stop", "tool_calls") and not self.finish.is_call_cut:
            return self._response("completed") | {"usage": counts}
        details = {"reason": "max_output_tokens" if self.finish.reason == "length" else None}
        return self._response("incomplete") | {"usage": counts, "incomplete_details": details}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self.created,
            "model": self.names.model,
            "status": status,
            "output": list(self.finished),
            **dict.fromkeys(["usage", "error", "incomplete_details", "previous_response_id"]),
            **dict.fromkeys(["store", "background"], False),
            "max_output_tokens": self.plan.params.max_tokens,
            "temperature": self.plan.params.temperature,
            "top_p": self.plan.params.top_p,
            **{name: msgspec.Raw(value) for name, value in self.plan.rendering.echoed.items()},
        }

    def _item(self, block: Block, text: str, status: str) -> Json:
        first, item = block.first, {"id": self._item_id(block), "status": status}
        if isinstance(first, ToolCall):
            tool = self._tool(first)
            call = {"call_id": first.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
            if tool.is_custom:  # half an input, such as half a command, must not run
                return item | call | {"type": "custom_tool_call", "input": _input(text) * (status == "completed")}
            return item | call | {"type": "function_call", "arguments": text}
        content = [self._part(block, text)] if text else []
        if isinstance(first, Reasoning):
            sealed = seal(text) if text else None
            return item | {"type": "reasoning", "summary": [], "content": content, "encrypted_content": sealed}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: Block, text: str) -> Json:
        if isinstance(block.first, Reasoning):
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._logprobs)}

    def _item_id(self, block: Block) -> str:
        if isinstance(first := block.first, ToolCall):
            prefix = "ctc" if self._tool(first).is_custom else "fc"
        else:
            prefix = "msg" if isinstance(first, Text) else "rs"
        return f"{prefix}_{self.request_id}{block.index:x}"

    def _tool(self, call: ToolCall) -> DeclaredTool:
        assert call.name is not None
        return self.plan.rendering.declared_tools.get(call.name) or DeclaredTool(call.name)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _of_item(self, block: Block, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _of_part(self, block: Block, kind: str, **fields: Any) -> Json:
        return self._of_item(block, kind, content_index=0, **fields)


def _input(arguments: str) -> str:
    """Return a custom tool's input. If the model wrote other arguments, the tool gets them, and can say so."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError, KeyError):
        return msgspec.json.decode(arguments, type=dict[str, str])[CUSTOM_INPUT]
    return arguments
