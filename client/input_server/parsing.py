"""Turns a request's body into engine requests and a plan of the response, or into the whole response."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from engine_wire.errors import InvalidRequestError
from engine_wire.messages.client_messages import Request
from engine_wire.options.config import EngineConfig

from ..http.apis.aliases import Fields, with_aliased_errors
from ..http.apis.chat.request import parse_chat
from ..http.apis.completions.request import parse_completion
from ..http.apis.messages.request import parse_messages
from ..http.apis.planning import plan_response
from ..http.apis.requests import ApiRequest, check_fanout_limits, memory_of
from ..http.apis.responses.request import parse_responses
from ..http.apis.tokenize import count_tokens, detokenize, tokenize
from ..http.json_bodies import parse_body
from ..inputs.images.decoding import ImageError
from ..inputs.request_builder import RequestBuilder
from ..server.config import ServerConfig
from .frames import Bytes
from .grammars import ForkedGrammars
from .jobs import MAX_UNKNOWN_FIELDS, Computed, NeedsFiles, NeedsRoom, Parse, Prepared, Result
from .model_names import ModelNames

MAX_GRAMMAR_BYTES = 2**28

_CHAT_PARSERS = {
    "chat": parse_chat,
    **dict.fromkeys(["responses", "count-responses"], parse_responses),
    **dict.fromkeys(["messages", "count-messages"], parse_messages),
}
_COUNTS: dict[str, dict[str, Any]] = {"count-responses": {"object": "response.input_tokens"}, "count-messages": {}}
_COMPUTED = {"tokenize": tokenize, "detokenize": detokenize}


class _NotFetchedError(Exception):
    def __init__(self, urls: list[str]) -> None:
        self.urls = urls


class RequestParser:
    def __init__(
        self, builder: RequestBuilder, grammars: ForkedGrammars, engine: EngineConfig, server: ServerConfig
    ) -> None:
        self._builder = builder
        self._grammars = grammars
        self._max_num_seqs = engine.max_num_seqs
        self._model_names = ModelNames(engine, server)
        self._may_fetch = bool(engine.allowed_media_domains)
        self._has_priorities = server.scheduling_policy == "priority"

    def parse(self, job: Parse, attachments: list[bytearray]) -> tuple[Result, Sequence[Bytes]]:
        body, *files = attachments
        if self._builder.images and self._may_fetch:
            self._builder.images.fetch_all = _fetched_files(job.fetched, files)
        try:
            return self._parse(job, parse_body(body))
        except _NotFetchedError as missing:
            return NeedsFiles(missing.urls), ()

    def _parse(self, job: Parse, body: dict[str, Any]) -> tuple[Result, Sequence[Bytes]]:
        builder, chat = self._builder, _CHAT_PARSERS[job.route](body) if job.route in _CHAT_PARSERS else None
        fields = chat.fields if chat else Fields(body)
        self._model_names.resolve(fields, job.adapters)
        if compute := _COMPUTED.get(job.route):
            return Computed(), [msgspec.json.encode(compute(fields, builder))]
        if chat and job.route in _COUNTS:
            return Computed(), [msgspec.json.encode(_COUNTS[job.route] | {"input_tokens": count_tokens(chat, builder)})]
        with chat.errors_in_callers_words() if chat else with_aliased_errors(fields.sent_as):
            api_request = chat.prepare(builder) if chat else parse_completion(fields)
            if job.must_count:
                return NeedsRoom(len(api_request.prompts)), ()
            return self._build(api_request, fields.callers_names)

    def _build(self, api_request: ApiRequest, names: dict[str, str]) -> tuple[Result, Sequence[Bytes]]:
        params = api_request.params if self._has_priorities else replace(api_request.params, priority=0)
        requests = self._builder.build(api_request.prompts, params, lowers_max_tokens=api_request.lowers_max_tokens)
        check_fanout_limits(api_request, requests)
        num_bytes = memory_of(requests) + self._grammar_bytes(requests)
        plan = plan_response(api_request, requests, self._builder.tokenizer, names)
        encoded = msgspec.msgpack.encode(requests)
        unknown = [name[:64] for name in api_request.unknown_fields[:MAX_UNKNOWN_FIELDS]]
        return Prepared(plan, len(encoded) + num_bytes, unknown), [encoded]

    def _grammar_bytes(self, requests: list[Request]) -> int:
        """Return the memory that a rank needs for a call's grammar, which each running prompt compiles for itself."""
        if (field := requests[0].params.guide_field) is None:
            return 0
        each = self._grammars.last_num_bytes
        num_bytes = each * min(len(requests), self._max_num_seqs)
        if len(requests) > 1 and num_bytes > MAX_GRAMMAR_BYTES:
            raise InvalidRequestError(
                f"{field} takes {each} bytes for each prompt, and a call's limit is {MAX_GRAMMAR_BYTES}. "
                f"Send at most {max(1, MAX_GRAMMAR_BYTES // each)} prompts at once.",
                field,
            )
        return num_bytes


def _fetched_files(
    errors: dict[str, str | None], files: list[bytearray]
) -> Callable[[list[str]], Callable[[str], bytes]]:
    """Return an ImageReader's `fetch_all` that gives what the HTTP process has downloaded, or else asks for it."""
    by_url = dict(zip(errors, files, strict=True))

    def fetch(url: str) -> bytes:
        if error := errors[url]:
            raise ImageError(error)
        return bytes(by_url[url])

    def fetch_all(urls: list[str]) -> Callable[[str], bytes]:
        if urls and not errors:
            raise _NotFetchedError(list(dict.fromkeys(urls)))
        return fetch

    return fetch_all
