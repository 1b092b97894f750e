"""What OpenAI's completions and chat share: a response, or each chunk of one, is a list of choices."""

from abc import abstractmethod
from collections.abc import Iterable

import msgspec

from engine_wire.text.token_table import TokenTable

from ...outputs.results import TokenLogprob
from ..errors import Error
from .events import Event, Folded, PromptLogprobs, Usage, fold
from .plan import ResponsePlan
from .renderer import Json, Names, Renderer


class ChoiceRenderer(Renderer):
    trailer = b"data: [DONE]\n\n"
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, plan: ResponsePlan, table: TokenTable, names: Names) -> None:
        super().__init__(plan, table, names)
        is_streamed = plan.common.stream
        self.head: Json = {
            "id": f"{self.id_prefix}-{names.http_id}",
            "object": self.chunk_object if is_streamed else self.whole_object,
            "created": self.created,
            "model": names.model,
        }
        if is_streamed and plan.common.stream_options.include_usage:
            self.head["usage"] = None
        self._choices: list[msgspec.Raw] = []
        self._extras: Json = {}

    @abstractmethod
    def choice(self, index: int, part: Folded) -> Json:
        """Return the fields of a choice, or of its next delta, but for the index and the ending."""

    def extras(self, first: Folded) -> Json:
        """Return the fields beside `choices` that the first choice gives."""
        return {}

    def start(self, usage: Usage) -> list[Json]:
        return []

    def push(self, index: int, events: Iterable[Event], usage: Usage) -> list[Json]:
        choice, extras = self._rendered(index, fold(events))
        chunk = self.head | {"choices": [choice]} | extras
        if self.plan.common.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage(usage)
        return [chunk]

    def end(self, usage: Usage) -> list[Json]:
        is_wanted = self.plan.common.stream_options.include_usage
        return [self.head | {"choices": [], "usage": self._usage(usage)}] if is_wanted else []

    def fail(self, error: Error) -> list[Json]:
        return [error.for_openai()]

    def add(self, index: int, events: Iterable[Event]) -> None:
        """Encoding holds the GIL, so it is done one choice at a time."""
        choice, extras = self._rendered(index, fold(events))
        self._choices.append(msgspec.Raw(msgspec.json.encode(choice)))
        self._extras |= extras

    def whole(self, usage: Usage) -> Json:
        return self.head | {"choices": self._choices, "usage": self._usage(usage)} | self._extras

    def prompt_logprobs(self, entries: PromptLogprobs) -> Json:
        """Render prompt logprobs as vLLM does: per position, by token id, the prompt's token and then the top ones."""
        if entries is None or (count := self.plan.common.prompt_logprobs) is None:
            return {}

        def position(entry: TokenLogprob) -> dict[int, Json]:
            ranked = [(entry.rank, entry), *enumerate(entry.top[:count], 1)]
            return {e.token_id: {"logprob": e.logprob, "rank": n, "decoded_token": e.token} for n, e in ranked}

        return {"prompt_logprobs": [entry and position(entry) for entry in entries]}

    def _rendered(self, index: int, part: Folded) -> tuple[Json, Json]:
        finish = part.finish
        ending = {"finish_reason": finish and finish.reason, "stop_reason": finish and finish.stop}
        return {"index": index, **self.choice(index, part), **ending}, {} if index else self.extras(part)

    def _usage(self, usage: Usage) -> Json:
        counts: Json = {
            "prompt_tokens": usage.num_prompt_tokens,
            "completion_tokens": usage.num_output_tokens,
            "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
        }
        if self.plan.reply.reasoning:
            counts["completion_tokens_details"] = {"reasoning_tokens": usage.num_reasoning_tokens}
        return counts
