"""The completion, chat and tokenization endpoints. Work whose cost a caller controls runs off the event loop."""

import contextlib
import threading
from collections.abc import Callable, Collection

from starlette.requests import Request
from starlette.responses import Response

from ...background import in_thread
from ...inputs.request_builder import RequestBuilder
from ...outputs.streams import AsyncStream
from ...session import Session
from ...telemetry.log import log
from ..bodies import parse_body, read_body
from ..errors import json_response
from ..tenants import tenant_of
from .aliases import Fields, with_aliased_errors
from .formats import ChatFormat, CompletionFormat, Format
from .models import Models
from .requests import CHAT_FIELDS, COMPLETION_FIELDS, ApiRequest, check_fanout_limits, parse_chat, parse_completion
from .response import ApiResponse
from .tokenize import BodyLock, detokenize, tokenize

_LARGE_BODY_BYTES = 2**16
_MAX_UNKNOWN_NAMES = 256


class ApiRoutes:
    def __init__(self, session: Session, models: Models) -> None:
        self._session = session
        self._models = models
        self._unknown_names: dict[str, object] = {}
        self._large_body_lock = threading.Lock()

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, parse_completion, COMPLETION_FIELDS, CompletionFormat)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, parse_chat, CHAT_FIELDS, ChatFormat)

    async def tokenize(self, request: Request) -> Response:
        return await self._compute(request, tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._compute(request, detokenize)

    async def _generate(
        self,
        request: Request,
        parse: Callable[[Fields, RequestBuilder], ApiRequest],
        known: Collection[str],
        format_type: type[Format],
    ) -> Response:
        def prepare() -> tuple[Fields, Format]:
            fields, builder = self._fields_of(body), self._session.builder
            self._log_unknown([name for name in fields.values if name not in known])
            with with_aliased_errors(fields.sent_as):
                with self._lock_for(body):
                    api_request = parse(fields, builder)
                # These wait for the grammar checker and for downloads, so they run outside the lock.
                builder.rules.grammar_for(api_request.params)
                prompts = list(map(builder.load_images, api_request.prompts))
                with self._lock_for(body):
                    requests = self._session.prepare(prompts, api_request.params, tenant_of(request))
                    check_fanout_limits(api_request, requests)
                    return fields, format_type(api_request, requests, builder.tokenizer)

        body = await read_body(request)
        fields, formatter = await in_thread(prepare)
        name = formatter.request.params.adapter or self._models.base_name
        return ApiResponse(AsyncStream(self._session, formatter.engine_requests), formatter, name, fields.sent_as)

    async def _compute(self, request: Request, work: Callable[[Fields, RequestBuilder, BodyLock], object]) -> Response:
        def respond() -> Response:
            result = work(self._fields_of(body), self._session.builder, self._lock_for(body))
            with self._lock_for(body):
                return json_response(result)

        body = await read_body(request)
        return await in_thread(respond)

    def _lock_for(self, body: bytearray) -> BodyLock:
        """Serialize work on large bodies: busy threads slow the event loop (the GIL), and tokenizing takes memory."""
        return self._large_body_lock if len(body) > _LARGE_BODY_BYTES else contextlib.nullcontext()

    def _fields_of(self, body: bytearray) -> Fields:
        with self._lock_for(body):
            fields = Fields(parse_body(body))
        self._models.resolve(fields)
        return fields

    def _log_unknown(self, names: list[str]) -> None:
        """Log each unknown field once. `ascii` keeps newlines and escape sequences out of the log."""
        seen, mark = self._unknown_names, object()
        shown = (ascii(name[:64]) for name in names[:_MAX_UNKNOWN_NAMES])
        if new := [name for name in shown if len(seen) < _MAX_UNKNOWN_NAMES and seen.setdefault(name, mark) is mark]:
            log.warning("Ignoring unknown request fields: %s", ", ".join(new))
