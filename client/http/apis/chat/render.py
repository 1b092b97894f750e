"""Renders a chat completion, whole or as chunks."""

from ....parsers.events import ToolCall
from ..choice_renderer import ChoiceRenderer
from ..events import Folded, Usage
from ..renderer import Json, openai_logprob


class ChatRenderer(ChoiceRenderer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def start(self, usage: Usage) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self.head | {"choices": [{"index": index} | opening]} for index in range(self.plan.params.n)]

    def choice(self, index: int, part: Folded) -> Json:
        is_streamed = self.plan.common.stream
        message: Json = {"content": part.text or (None if part.calls or part.reasoning else "")}
        if part.reasoning or (self.plan.reply.reasoning and not is_streamed):
            message["reasoning"] = part.reasoning or None
        if part.calls:
            message["tool_calls"] = [_call(each, is_streamed) for each in part.calls]
        logprobs = None if self.plan.params.logprobs is None else {"content": list(map(openai_logprob, part.logprobs))}
        content = {"delta": message} if is_streamed else {"message": {"role": "assistant"} | message}
        return content | {"logprobs": logprobs}

    def extras(self, first: Folded) -> Json:
        return self.prompt_logprobs(first.prompt_logprobs)


def _call(part: ToolCall, is_streamed: bool) -> Json:
    index = {"index": part.index} if is_streamed else {}
    if part.id is None:
        return index | {"function": {"arguments": part.arguments}}
    return index | {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}
