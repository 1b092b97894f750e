"""The routes that generate and tokenize. All work whose cost a caller chooses is done off the event loop."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection

from starlette.requests import Request
from starlette.responses import Response

from client.background import in_thread
from client.http.apis import requests as orders
from client.http.apis import tokenize as tokens
from client.http.apis.aliases import Fields, in_callers_words
from client.http.apis.formats import ChatFormat, CompletionFormat, Format
from client.http.apis.models import Models
from client.http.apis.requests import Order
from client.http.apis.response import Answer
from client.http.bodies import parse_body, read_body
from client.http.errors import json_response
from client.http.tenants import tenant_of
from client.inputs.request_builder import RequestBuilder
from client.outputs.streams import AsyncStream
from client.session import Session
from client.telemetry.log import log
from engine_wire.messages import client_messages

_LARGE_BODY_BYTES = 2**16
_MAX_UNKNOWN_NAMES = 256


class CallerRoutes:
    def __init__(self, session: Session, models: Models) -> None:
        self._session = session
        self._models = models
        self._unknown_names: dict[str, object] = {}
        self._large_body_lock = threading.Lock()

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, orders.completion_order, orders.COMPLETION_FIELDS, CompletionFormat)

    async def chat_completions(self, request: Request) -> Response:
        return await self._answer(request, orders.chat_order, orders.CHAT_FIELDS, ChatFormat)

    async def tokenize(self, request: Request) -> Response:
        return await self._compute(request, tokens.tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._compute(request, tokens.detokenize)

    async def _answer(
        self,
        request: Request,
        read_order: Callable[[Fields, RequestBuilder], Order],
        known: Collection[str],
        form: type[Format],
    ) -> Response:
        def prepare() -> tuple[Fields, Order, list[client_messages.Request], Format]:
            fields, builder = self._fields_of(body), self._session.builder
            self._note_unknown([name for name in fields.values if name not in known])
            with in_callers_words(fields.sent_as):
                with self._turn_for(body):
                    order = read_order(fields, builder)
                # These wait for others, so no body should wait for them.
                builder.rules.grammar_for(order.params)
                prompts = list(map(builder.load_images, order.prompts))
                with self._turn_for(body):
                    requests = self._session.prepare(prompts, order.params, tenant_of(request))
                    orders.check_copies(order, requests)
                    return fields, order, requests, form(order, requests, builder.tokenizer)

        body = await read_body(request)
        fields, order, requests, formatter = await in_thread(prepare)
        name = order.params.adapter or self._models.base_name
        return Answer(AsyncStream(self._session, requests), order.common, formatter, name, fields.sent_as)

    async def _compute(
        self, request: Request, work: Callable[[Fields, RequestBuilder, tokens.Turn], object]
    ) -> Response:
        def respond() -> Response:
            result = work(self._fields_of(body), self._session.builder, self._turn_for(body))
            with self._turn_for(body):
                return json_response(result)

        body = await read_body(request)
        return await in_thread(respond)

    def _turn_for(self, body: bytearray) -> contextlib.AbstractContextManager[object]:
        """Each thread at work slows the event loop, through the GIL, and a long text takes much memory to tokenize."""
        return self._large_body_lock if len(body) > _LARGE_BODY_BYTES else contextlib.nullcontext()

    def _fields_of(self, body: bytearray) -> Fields:
        with self._turn_for(body):
            fields = Fields(parse_body(body))
        self._models.choose(fields)
        return fields

    def _note_unknown(self, names: list[str]) -> None:
        """Once for each name. `ascii` keeps a name from writing lines or escape sequences of its own."""
        seen, mark = self._unknown_names, object()
        shown = (ascii(name[:64]) for name in names[:_MAX_UNKNOWN_NAMES])
        if new := [name for name in shown if len(seen) < _MAX_UNKNOWN_NAMES and seen.setdefault(name, mark) is mark]:
            say = functools.partial(log.warning, "Ignoring unknown request fields: %s", ", ".join(new))
            self._session.incident_log.scribe.do(say)
