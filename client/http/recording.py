"""Gives each request an id and a record, which goes to the supervisor for the log, the metrics and the spans."""

import re
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine_wire.errors import LockstepError

from ..server.messages import Exchange, RequestHead

ID_HEADERS = ("x-request-id", "request-id")  # Anthropic's SDKs read the second
_CALLER_LEFT = 499  # nginx's status for a request that is given up before its response begins
_ID = re.compile(r"[ -~]{1,128}")
_TRACE_HEADER = re.compile(r"[ -~]{1,512}")
_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")

ErrorHandler = Callable[[Request, Exception], Awaitable[Response]]

current_exchange: ContextVar[Exchange] = ContextVar("current_exchange")  # each request runs in a task of its own


def note_error(error: BaseException) -> None:
    """Record that the current request has failed. The message is left out, since it may quote the caller."""
    exchange = current_exchange.get()
    if isinstance(error, ClientDisconnect):
        exchange.has_left = True
    elif exchange.error is None:
        exchange.error = type(error).__name__
        exchange.incident = error.incident.id if isinstance(error, LockstepError) and error.incident else None


def noting_errors(respond: ErrorHandler) -> ErrorHandler:
    async def note_and_respond(request: Request, error: Exception) -> Response:
        note_error(error)
        return await respond(request, error)

    return note_and_respond


@dataclass
class Recorded:
    """Puts the request's id on the response, and reports how the request ended. It runs before the guards."""

    app: ASGIApp
    routes: Sequence[Route]
    report: Callable[[Exchange], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        current_exchange.set(exchange := Exchange(self._head_of(scope)))
        transport, is_complete = scope["state"]["connection"].transport, False

        async def read() -> Message:
            message = await receive()
            exchange.has_left |= message["type"] == "http.disconnect" and not is_complete
            return message

        async def write(message: Message) -> None:
            nonlocal is_complete
            if message["type"] == "http.response.start":
                exchange.has_left |= transport.is_closing()
                exchange.status = None if exchange.has_left else message["status"]
                ids = [(name.encode(), exchange.head.id.encode()) for name in ID_HEADERS]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            else:
                exchange.has_left |= bool(message.get("body")) and transport.is_closing()
                is_complete = not message.get("more_body")
            await send(message)

        try:
            await self.app(scope, read, write)
        except BaseException as error:
            note_error(error)
            raise
        finally:
            exchange.status = exchange.status or (_CALLER_LEFT if exchange.has_left else 500)
            exchange.ended_at = time.monotonic()
            self.report(exchange)

    def _head_of(self, scope: Scope) -> RequestHead:
        headers = Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        trace = {name: ",".join(headers.getlist(name)) for name in ("traceparent", "tracestate")}
        return RequestHead(
            id=given_id if _ID.fullmatch(given_id) else uuid.uuid4().hex,
            method=scope["method"] if scope["method"] in _METHODS else "OTHER",
            route=next((each.path_format for each in self.routes if each.path_regex.match(scope["path"])), "none"),
            address=scope["client"][0] if scope.get("client") else "",
            arrived_at=time.monotonic(),
            trace_context={name: value for name, value in trace.items() if _TRACE_HEADER.fullmatch(value)},
        )
