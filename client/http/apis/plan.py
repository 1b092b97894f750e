"""The plan of a response: all that an HTTP process needs of a request that an input worker has parsed."""

from msgspec import Struct

from engine_wire.options.sampling_params import NumLogprobs, SamplingParams

from ...parsers.tools.plan import ToolCallPlan

ENTRY_BYTES = 100  # about the memory of one token or logprob in a response


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CommonFields(Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    logprobs: NumLogprobs | bool = False
    top_logprobs: NumLogprobs = 0
    prompt_logprobs: NumLogprobs | None = None


class PromptPlan(Struct, frozen=True, array_like=True):
    request_id: str
    num_tokens: int
    token_ids: tuple[int, ...]  # only for prompt logprobs
    start: str  # the text with which each of its choices begins


class ResponsePlan(Struct, frozen=True):
    common: CommonFields
    params: SamplingParams  # without the large fields that only the sampler reads
    prompts: list[PromptPlan]
    tool_calls: ToolCallPlan | None = None
    sent_as: dict[str, str] = {}  # the caller's names for fields, for errors

    @property
    def num_prompt_bytes(self) -> int:
        """The size of what the response repeats of the prompts. Unlike its tokens, that takes no time to generate."""
        entry_bytes = ENTRY_BYTES * (1 + (self.params.prompt_logprobs or 0))
        return self.params.n * sum(len(each.start) + entry_bytes * len(each.token_ids) for each in self.prompts)
