"""Turns a request's body into engine requests and a plan of the response, or into the whole response."""

from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from engine_wire.errors import InvalidRequestError
from engine_wire.messages.client_messages import Request
from engine_wire.options.config import EngineConfig

from ..http.apis.aliases import Fields, with_aliased_errors
from ..http.apis.planning import plan_response
from ..http.apis.requests import (
    CHAT_FIELDS,
    COMPLETION_FIELDS,
    check_fanout_limits,
    memory_of,
    parse_chat,
    parse_completion,
)
from ..http.apis.tokenize import detokenize, tokenize
from ..http.json_bodies import parse_body
from ..inputs.images.decoding import ImageError
from ..inputs.request_builder import RequestBuilder
from ..server.config import ServerConfig
from .frames import Bytes
from .grammars import ForkedGrammars
from .jobs import MAX_UNKNOWN_FIELDS, Computed, NeedsFiles, NeedsRoom, Parse, Prepared, Result
from .model_names import ModelNames

MAX_GRAMMAR_BYTES = 2**28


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
        fields, builder = Fields(parse_body(body)), self._builder
        model_name = self._model_names.resolve(fields, job.adapters)
        if builder.images and self._may_fetch:
            builder.images.fetch_all = _fetched_files(job.fetched, files)
        try:
            if job.route in ("completions", "chat"):
                return self._prepare(fields, job, model_name)
            return Computed(), [
                msgspec.json.encode((tokenize if job.route == "tokenize" else detokenize)(fields, builder))
            ]
        except _NotFetchedError as missing:
            return NeedsFiles(missing.urls), ()

    def _prepare(self, fields: Fields, job: Parse, model_name: str) -> tuple[Result, Sequence[Bytes]]:
        is_chat = job.route == "chat"
        builder, known = self._builder, CHAT_FIELDS if is_chat else COMPLETION_FIELDS
        unknown = [name[:64] for name in fields.values if name not in known][:MAX_UNKNOWN_FIELDS]
        with with_aliased_errors(fields.sent_as):
            api_request = (parse_chat if is_chat else parse_completion)(fields, builder)
            if job.must_count:
                return NeedsRoom(len(api_request.prompts)), ()
            params = api_request.params if self._has_priorities else replace(api_request.params, priority=0)
            requests = builder.build(api_request.prompts, params)
            check_fanout_limits(api_request, requests)
            grammar_bytes = self._grammar_bytes(requests)
        plan = plan_response(api_request, requests, builder.tokenizer, fields.sent_as)
        encoded = msgspec.msgpack.encode(requests)
        return Prepared(plan, model_name, len(encoded) + memory_of(requests) + grammar_bytes, unknown), [encoded]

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
