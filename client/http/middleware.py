"""Middleware for path normalization, admission control and lingering close."""

import asyncio
import contextlib
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..session import Session

_LINGER_S = 10.0


@dataclass
class MergeSlashes:
    """Drops doubled and trailing slashes, as from a base URL that ends in one. Many clients follow no redirect."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = "/" + "/".join(filter(None, scope["path"].split("/")))
        await self.app({**scope, "path": path}, receive, send)


@dataclass
class Admission:
    """Rejects a request unless the engine accepts new ones. A drain waits for an admitted request's response."""

    app: ASGIApp
    session: Session

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.session.admission():
            await self.app(scope, receive, send)


@dataclass
class LingeringClose:
    """After an early response, discards the rest of the request body before the connection closes.

    Closing with unread data resets the connection, and a caller that is still sending would never see the error.
    """

    app: ASGIApp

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
        await (self.app(scope, read, write) if will_close else self.app(scope, receive, send))
