"""Reading the body of a completion or chat request. A field that we know is honoured or refused, never ignored."""

import asyncio
import reprlib
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request

from client.capacity import MAX_ANSWER_ENTRIES
from client.prompts import Chat, Prompt, as_prompts
from engine_wire.errors import InvalidRequestError
from engine_wire.fields import convert
from engine_wire.sampling_params import MAX_LOGPROBS, SamplingParams

MAX_BODY_BYTES = 16 * 2**20
MAX_PROMPTS = 1024
MAX_SEQUENCES = 8192  # of all prompts together
BODY_TIMEOUT_S = 120.0

# Fields of OpenAI's and vLLM's protocols that would change the answer, with the values that would not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["repetition_penalty", "typical_p", "tfs"], (1,)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "min_p", "top_a", "min_tokens"], (0,)),
    **dict.fromkeys(["dry_multiplier", "xtc_probability", "mirostat_mode", "no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["echo", "include_stop_str_in_output", "continue_final_message"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt"], (True,)),
    **dict.fromkeys(["logit_bias", "tools", "functions", "stop_token_ids", "bad_words", "suffix"], ([], {}, "")),
    **dict.fromkeys(["chat_template", "chat_template_kwargs", "structured_outputs"], ({}, "")),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids"], ()),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Common(Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None


class _Completion(_Common):
    prompt: str | list[Any]


class _ChatCompletion(_Common):
    messages: list[Any]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None


@dataclass(frozen=True)
class Order:
    """What a request asks for."""

    model: str | None
    prompts: list[Prompt | Chat]
    params: SamplingParams
    stream: bool
    include_usage: bool


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, f"The request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")
    except TimeoutError:
        message = f"The request body did not arrive within {BODY_TIMEOUT_S:g} s."
        raise HTTPException(408, message, {"connection": "close"}) from None
    return body


async def read_fields(request: Request) -> dict[str, Any]:
    """The body's fields, less those that are null, which means unset."""
    body = await _read_body(request)
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError(f"The request body is not a valid JSON object: {error}") from None
    for name, neutral in _UNSUPPORTED.items():
        if fields.get(name) is not None and fields[name] not in neutral:
            raise InvalidRequestError(f"{name} is not supported, and is set to {reprlib.repr(fields[name])}.", name)
    return {name: _whole(value) for name, value in fields.items() if value is not None}


def _whole(value: Any) -> Any:
    """Many languages write 4 as 4.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def completion_order(fields: dict[str, Any]) -> Order:
    body = convert(fields, _Completion)
    prompts = as_prompts(body.prompt)
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise InvalidRequestError(f"prompt must hold 1 to {MAX_PROMPTS} prompts, not {len(prompts)}", "prompt")
    return _order(body, prompts, fields)


def chat_order(fields: dict[str, Any]) -> Order:
    body = convert(fields, _ChatCompletion)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    translated = {
        "logprobs": body.top_logprobs if body.logprobs else None,
        "max_tokens": body.max_completion_tokens or fields.get("max_tokens"),
    }
    return _order(body, [Chat(body.messages)], fields | translated)


def _order(body: _Common, prompts: list[Prompt | Chat], sampling: dict[str, Any]) -> Order:
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    params = convert(sampling, SamplingParams)
    _check_size(len(prompts), params)
    return Order(body.model, prompts, params, body.stream, include_usage)


def _check_size(num_prompts: int, params: SamplingParams) -> None:
    num_sequences = num_prompts * params.width
    num_entries = num_sequences * (params.max_tokens or 0) * (1 + (params.logprobs or 0))
    for what, count, limit in [
        ("prompts * choices", num_sequences, MAX_SEQUENCES),
        ("prompts * choices * max_tokens * (1 + logprobs)", num_entries, MAX_ANSWER_ENTRIES),
    ]:
        if num_sequences > 1 and count > limit:
            message = f"{what} is {count}, over the limit of {limit}. Ask for less at once."
            raise InvalidRequestError(message, "prompt" if num_prompts > 1 else "n")
