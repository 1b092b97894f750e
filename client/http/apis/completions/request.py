"""Parses a completion request."""

from typing import Any

from engine_wire.errors import InvalidRequestError
from engine_wire.options.fields import convert
from engine_wire.options.sampling_params import SamplingParams

from ....inputs.prompt_types import as_prompts
from ..aliases import Fields
from ..plan import CommonFields
from ..requests import ApiRequest, num_logprobs

MAX_PROMPTS = 1024


class _Completion(CommonFields):
    prompt: str | list[Any]


_FIELDS = {*_Completion.__struct_fields__, *SamplingParams.__struct_fields__}


def parse_completion(fields: Fields) -> ApiRequest:
    body = convert(fields.values, _Completion)
    if fields.values.get("tools"):
        raise InvalidRequestError("tools is set, and needs messages: use /v1/chat/completions", "tools")
    prompts = as_prompts(body.prompt)
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise InvalidRequestError(f"prompt must hold 1 to {MAX_PROMPTS} prompts, not {len(prompts)}", "prompt")
    num_top, num_scored = num_logprobs(body), body.prompt_logprobs
    if body.echo and num_top is not None:
        num_scored = max(num_top, num_scored or 0)
    params = SamplingParams.parse(fields.values | {"logprobs": num_top, "prompt_logprobs": num_scored})
    return ApiRequest(body, prompts, params, [name for name in fields.values if name not in _FIELDS])
