"""Makes the plan of a response, in the input worker, while the prompts and the tokenizer are at hand."""

from collections.abc import Sequence

import msgspec

from engine_wire.messages.client_messages import Request
from engine_wire.options.sampler_settings import GUIDES

from ...inputs.chat import Chat
from ...inputs.chat.contents import text_of
from ...inputs.prompt_types import Input
from ...inputs.tokenizer import Tokenizer
from ...parsers.reply import ReplyPlan
from .plan import CommonFields, PromptPlan, ResponsePlan
from .requests import ApiRequest

_LARGE_FIELDS = ("logit_bias", "custom_token_bans", "allowed_token_ids", "bad_words", "dry_sequence_breakers", *GUIDES)


def plan_response(
    api_request: ApiRequest, requests: Sequence[Request], tokenizer: Tokenizer, sent_as: dict[str, str]
) -> ResponsePlan:
    params = msgspec.structs.replace(requests[0].params, **dict.fromkeys(_LARGE_FIELDS))
    common = CommonFields(**{name: getattr(api_request.common, name) for name in CommonFields.__struct_fields__})
    prompts = []
    for prompt, request in zip(api_request.prompts, requests, strict=True):
        token_ids = request.prompt_token_ids
        if isinstance(prompt, Chat):
            echo, call_start = _start_of_reply(api_request, prompt)
        else:
            echo, call_start = _echo_of(api_request, prompt, token_ids, tokenizer), ""
        scored = () if params.prompt_logprobs is None else token_ids
        prompts.append(PromptPlan(request.request_id, len(token_ids), scored, echo, call_start))
    reply = ReplyPlan(api_request.tool_use.calls if api_request.tool_use else None, requests[0].reasoning)
    return ResponsePlan(common, params, prompts, reply, sent_as, api_request.rendering)


def _echo_of(api_request: ApiRequest, prompt: Input, token_ids: Sequence[int], tokenizer: Tokenizer) -> str:
    params = api_request.params
    if not api_request.common.echo:
        return ""
    if isinstance(prompt, str) and params.truncate_prompt_tokens is None:
        return prompt
    return tokenizer.decode(token_ids, skip_special_tokens=params.skip_special_tokens)


def _start_of_reply(api_request: ApiRequest, chat: Chat) -> tuple[str, str]:
    """Return the text to echo, and the start of a call: the rest of one makes sense only with its start."""
    last, tool_use = chat.messages[-1], api_request.tool_use
    is_assistants = last["role"].strip().lower() == "assistant"
    prefix = text_of(last.get("content"), on_image=lambda *_: "") if is_assistants else ""
    begun = tool_use.calls.form.unfinished_call(prefix) if tool_use and chat.continue_final_message else ""
    return prefix.removesuffix(begun) if api_request.common.echo else "", begun + chat.response_prefix
