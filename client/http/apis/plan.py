"""The plan of a response: all that an HTTP process needs of a request that an input worker has parsed."""

from msgspec import Struct

from engine_wire.options.sampling_params import NumLogprobs, SamplingParams

from ...parsers.reply import ReplyPlan

ENTRY_BYTES = 100  # about the memory of one token or logprob in a response
CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool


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
    include_reasoning: bool = True


class PromptPlan(Struct, frozen=True, array_like=True):
    request_id: str
    num_tokens: int
    token_ids: tuple[int, ...]  # only for prompt logprobs
    echo: str  # the text with which each of its choices begins
    call_start: str = ""  # the part of a tool call that the prompt holds


class DeclaredTool(Struct, frozen=True, array_like=True):
    """A tool as the caller knows it. The model sees only functions, with the namespace in their names."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes raw text


class RenderOptions(Struct, frozen=True):
    """What an API's parser tells its own renderer."""

    declared_tools: dict[str, DeclaredTool] = {}  # by the name that the model calls
    echoed: dict[str, bytes] = {}  # fields that the response repeats, as JSON
    omits_thoughts: bool = False  # their blocks have only a signature


class ResponsePlan(Struct, frozen=True):
    common: CommonFields
    params: SamplingParams  # without the large fields that only the sampler reads
    prompts: list[PromptPlan]
    reply: ReplyPlan
    sent_as: dict[str, str] = {}  # the caller's names for fields, for errors
    rendering: RenderOptions = RenderOptions()

    @property
    def num_prompt_bytes(self) -> int:
        """The size of what the response repeats of the prompts. Unlike its tokens, that takes no time to generate."""
        entry_bytes = ENTRY_BYTES * (1 + (self.params.prompt_logprobs or 0))
        per_choice = sum(len(each.echo) + entry_bytes * len(each.token_ids) for each in self.prompts)
        return self.params.n * per_choice + sum(map(len, self.rendering.echoed.values()))
