"""What stands before the router."""

import asyncio
import contextlib
import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from client.http.errors import respond_to_error

_OPEN_PATHS = frozenset(["/", "/health", "/live", "/metrics"])
_LINGER_S = 10.0


class KeyCheck:
    """A new route is guarded unless it is listed as open."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._api_key = api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self._api_key)
        if is_right or scope["path"] in _OPEN_PATHS:
            await self._app(scope, receive, send)
        else:
            error = HTTPException(401, "The API key is missing or wrong.", {"www-authenticate": "Bearer"})
            await (await respond_to_error(Request(scope), error))(scope, receive, send)


class LingeringClose:
    """After an early answer, it discards the rest of the body before the connection closes.

    To close with data unread resets the connection, and a caller that is still sending would never see its refusal.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more = True

        async def read() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        async def write(message: Message) -> None:
            if has_more and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LINGER_S):
                        while has_more:
                            await read()
                message = {"type": "http.response.body"}
            await send(message)

        will_close = scope["http_version"] == "1.0" or "close" in Headers(scope=scope).get("connection", "").lower()
        await (self._app(scope, read, write) if will_close else self._app(scope, receive, send))
