"""A parsed request of any API, and the limits on what it multiplies."""

from dataclasses import dataclass, field

import msgspec

from engine_wire.errors import InvalidRequestError
from engine_wire.messages.client_messages import Request
from engine_wire.options.sampling_params import SamplingParams

from ...inputs.capacity import MAX_RESPONSE_ENTRIES
from ...inputs.prompt_types import Input
from .plan import CommonFields, RenderOptions
from .tool_use import ToolUse

MAX_SEQUENCES = 8192  # of all prompts together
MAX_SETTINGS_BYTES = 2**26
_BYTES_PER_ID = 40  # in a Python tuple


@dataclass(frozen=True)
class ApiRequest:
    """Prompts and their parameters, not yet tokenized."""

    common: CommonFields
    prompts: list[Input]
    params: SamplingParams
    unknown_fields: list[str] = field(default_factory=list)
    tool_use: ToolUse | None = None
    rendering: RenderOptions = field(default_factory=RenderOptions)
    lowers_max_tokens: bool = False

    def __post_init__(self) -> None:
        params, name = self.params, "prompt" if len(self.prompts) > 1 else "n"
        if (num_sequences := len(self.prompts) * params.num_sequences) > 1:
            num_entries = num_sequences * (params.max_tokens or 0) * (1 + (params.logprobs or 0))
            _check_count("prompts * choices", num_sequences, MAX_SEQUENCES, name)
            _check_count("prompts * choices * max_tokens * (1 + logprobs)", num_entries, MAX_RESPONSE_ENTRIES, name)


def check_fanout_limits(api_request: ApiRequest, requests: list[Request]) -> None:
    """Limit what gets multiplied: sampling fields are copied per prompt, and echo and prompt logprobs per choice."""
    params, rules = requests[0].params, requests[0].rules
    if len(requests) > 1:
        num_bytes = len(requests) * (
            len(msgspec.msgpack.encode((params, rules))) + _BYTES_PER_ID * _num_ids(requests[0])
        )
        _check_count("prompts * the bytes that the sampling fields take", num_bytes, MAX_SETTINGS_BYTES, "prompt")
    if api_request.common.echo or params.prompt_logprobs is not None:
        count = sum(len(each.prompt_token_ids) for each in requests) * params.n * (1 + (params.prompt_logprobs or 0))
        field = "echo" if api_request.common.echo else "prompt_logprobs"
        _check_count(f"With {field}, prompt tokens * n * (1 + logprobs)", count, MAX_RESPONSE_ENTRIES, field)


def memory_of(requests: list[Request]) -> int:
    """Return the memory that the token ids of one call's requests take as Python objects."""
    return _BYTES_PER_ID * (
        len(requests) * _num_ids(requests[0]) + sum(len(each.prompt_token_ids) for each in requests)
    )


def _num_ids(request: Request) -> int:
    """Count the token ids in a request's sampling fields."""
    params, rules = request.params, request.rules
    id_lists = params.logit_bias, params.custom_token_bans, params.allowed_token_ids, rules.dry_breaker_ids
    return sum(len(each or ()) for each in (*id_lists, *rules.banned_sequences))


def num_logprobs(common: CommonFields) -> int | None:
    """Read `logprobs` as a number (completions) or a flag with `top_logprobs` (chat). Every route accepts both."""
    if common.logprobs is False and common.top_logprobs:
        message = f"top_logprobs is {common.top_logprobs}, and needs logprobs to be true"
        raise InvalidRequestError(message, "top_logprobs")
    if isinstance(common.logprobs, bool):
        return common.top_logprobs if common.logprobs else None
    return max(common.logprobs, common.top_logprobs)


def _check_count(what: str, count: int, limit: int, field: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"{what} is {count}, over the limit of {limit}. Ask for less at once.", field)
