"""/tokenize and /detokenize, in vLLM's shapes, and the count of a chat's tokens."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from engine_wire.options.fields import convert

from ...inputs.chat import Chat
from ...inputs.request_builder import RequestBuilder
from ...inputs.token_rules import check_token_ids
from ..json_bodies import MAX_COMMAS
from .aliases import Fields
from .chat_request import ChatFields, ChatRequest


class _Options(Struct):
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    tools: list[dict[str, Any]] | None = None


class _Text(Struct):
    prompt: str


class _Tokens(Struct):
    tokens: Annotated[list[int], Meta(max_length=MAX_COMMAS)]
    skip_special_tokens: bool = False


def tokenize(fields: Fields, builder: RequestBuilder) -> dict[str, Any]:
    values, options = fields.values, convert(fields.values, _Options)
    prompt: str | Chat = (
        convert(values, ChatFields).chat(options.tools) if "messages" in values else convert(values, _Text).prompt
    )
    given = builder.load_images(prompt)
    token_ids = builder.tokenize(given, options.add_special_tokens, must_fit=False)
    pieces = builder.tokenizer.wrapper.convert_ids_to_tokens(token_ids) if options.return_token_strs else None
    return {"count": len(token_ids), "max_model_len": builder.max_model_len, "tokens": token_ids, "token_strs": pieces}


def count_tokens(request: ChatRequest, builder: RequestBuilder) -> int:
    """Count the prompt that this chat would get, even if it does not fit the context."""
    with request.errors_in_callers_words():
        prepared = request.prepare(builder)
        given = builder.load_images(prepared.prompts[0])
        return len(builder.tokenize(given, prepared.params.add_special_tokens, must_fit=False))


def detokenize(fields: Fields, builder: RequestBuilder) -> dict[str, Any]:
    body = convert(fields.values, _Tokens)
    check_token_ids(body.tokens, len(builder.tokenizer.prompt_token_bytes), "tokens")
    return {"prompt": builder.tokenizer.decode(body.tokens, skip_special_tokens=body.skip_special_tokens)}
