"""The neutral chat request, into which each API is parsed, and its way to a prompt and sampling parameters."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from msgspec import Meta, Struct

from engine_wire.errors import InvalidRequestError
from engine_wire.options.fields import convert
from engine_wire.options.sampling_params import SamplingParams

from ...inputs.chat import Chat
from ...inputs.request_builder import RequestBuilder
from .aliases import Fields, with_aliased_errors
from .plan import CommonFields, RenderOptions
from .requests import ApiRequest, num_logprobs
from .tool_use import ToolFields, plan_tool_use

_PLACE = re.compile(r"\bmessages\[(\d{1,5})\](\.(content|tool_calls)(\[\d+\])?)?")


class ChatFields(Struct, kw_only=True):
    messages: list[Any]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[dict[str, Any], Meta(max_length=256)] = {}
    # These two are variables of the template.
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None

    def chat(self, tools: list[dict[str, Any]] | None) -> Chat:
        given = {name: value for name in ("documents", "reasoning_effort") if (value := getattr(self, name))}
        variables = given | self.chat_template_kwargs
        return Chat(self.messages, tools, self.add_generation_prompt, self.continue_final_message, variables)


CHAT_FIELDS = {
    name for each in (CommonFields, SamplingParams, ChatFields, ToolFields) for name in each.__struct_fields__
}


@dataclass(frozen=True)
class ChatRequest:
    """A chat under the names in CHAT_FIELDS, with messages and tools in the shapes that chat templates take."""

    fields: Fields
    places: Sequence[str] = ()  # by message, its path in the caller's body, if that differs
    lowers_max_tokens: bool = False  # to what fits, instead of refusing
    skipped: Sequence[str] = ()  # what the model is not offered, for the log
    rendering: RenderOptions = field(default_factory=RenderOptions)

    def prepare(self, builder: RequestBuilder) -> ApiRequest:
        fields = self.fields
        common, body = convert(fields.values, CommonFields), convert(fields.values, ChatFields)
        unknown = [*(name for name in fields.values if name not in CHAT_FIELDS), *self.skipped]
        if fields.sent_as.get("add_special_tokens") == "add_bos_token":  # chat templates write their own BOS
            del fields.values["add_special_tokens"]
        if tool_use := plan_tool_use(fields, builder):
            chat = replace(body.chat(tool_use.tools), response_prefix=tool_use.response_prefix)
        else:
            chat = body.chat(None)
        params = SamplingParams.parse({"max_tokens": None} | fields.values | {"logprobs": num_logprobs(common)})
        return ApiRequest(common, [chat], params, unknown, tool_use, self.rendering, self.lowers_max_tokens)

    @contextlib.contextmanager
    def errors_in_callers_words(self) -> Iterator[None]:
        """Rewrite a validation error to use the caller's names for fields and messages."""
        with with_aliased_errors(self.fields.translated_from), with_aliased_errors(self.fields.sent_as):
            try:
                yield
            except InvalidRequestError as error:
                raise type(error)(_PLACE.sub(self._place, str(error)), error.param) from None

    def _place(self, match: re.Match[str]) -> str:
        return self.places[int(match[1])] if int(match[1]) < len(self.places) else match[0]
