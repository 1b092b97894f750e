"""Submits a call, and sends its response, whole or as server-sent events."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine_wire.errors import LockstepError
from engine_wire.messages.client_messages import Request

from ...background import in_thread
from ...outputs.results import Delta
from ...outputs.streams import AsyncStream
from ...server.messages import Submit
from ...telemetry.log import log
from ..bodies import while_connected
from ..budget import Holding
from ..errors import Error, json_response
from ..recording import note_error
from ..supervisor_link import RemoteCall, SupervisorLink
from .aliases import with_aliased_errors
from .events import EventReader, Usage
from .plan import ENTRY_BYTES
from .renderer import Json, Renderer

Result = TypeVar("Result")

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_MAX_INLINE_BYTES = 2**17  # a larger response is formatted off the event loop
_formatting: weakref.WeakValueDictionary[bytes, asyncio.Lock] = weakref.WeakValueDictionary()  # by tenant


class _EventWriter:
    """The body of a streamed response."""

    def __init__(self, send: Send, renderer: Renderer) -> None:
        self._send = send
        self._renderer = renderer
        self._silence_s = 0
        self._is_emitting = False

    async def emit(self, chunks: list[Json]) -> None:
        """Encode one at a time, as the caller reads: the events that close a text each repeat it, with logprobs."""
        self._is_emitting = True
        for chunk in chunks:
            self._silence_s = 0
            await self._write(self._encoded(chunk))
        self._is_emitting = False

    async def keep_alive(self) -> None:
        """Write each second during a pause, or a proxy or a client may take the stream for dead."""
        while True:
            self._silence_s += 1
            await asyncio.sleep(1)
            if self._silence_s and not self._is_emitting:
                chunk = self._renderer.keep_alive(self._silence_s)
                await self._write(self._encoded(chunk) if chunk else b": keep-alive\n\n")

    def _encoded(self, chunk: Json) -> bytes:
        name = b"event: %b\n" % chunk["type"].encode() if self._renderer.names_events else b""
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(chunk))

    async def _write(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": True})


class ApiResponse(Response):
    """A response that aborts its requests if the caller disconnects, streamed or not."""

    def __init__(self, link: SupervisorLink, submit: Submit, renderer: Renderer) -> None:
        super().__init__()
        self._plan = plan = renderer.plan
        self._renderer = renderer
        self._reader = EventReader(plan, link.token_table)
        self._tenant = submit.tenant
        self._call = RemoteCall(link, submit)
        self._stream = AsyncStream(self._call, [Request(p.request_id, p.token_ids, plan.params) for p in plan.prompts])
        self._token_bytes = ENTRY_BYTES * (2 + (plan.params.logprobs or 0))
        self._has_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        holding: Holding = scope["state"]["holding"]
        try:
            with contextlib.suppress(ClientDisconnect):
                async with while_connected(receive):
                    with with_aliased_errors(self._plan.sent_as):
                        await self._call.admitted
                    holding.force(self._plan.num_prompt_bytes)
                    if self._plan.common.stream:
                        scope["state"]["connection"].backlog_bytes = lambda: self._token_bytes * self._stream.num_unread
                        await self._send_events(send)
                    else:
                        await (await self._whole_response())(scope, receive, send)
        finally:
            self._has_ended = True
            self._stream.abort()
            self._call.close()

    async def _deltas(self) -> AsyncIterator[Delta]:
        with with_aliased_errors(self._plan.sent_as):
            async for delta in self._stream:
                yield delta

    async def _format(self, work: Callable[[], Result], num_bytes: int) -> Result:
        """A tenant gets one thread at a time, since every busy thread slows the event loop."""
        if num_bytes <= _MAX_INLINE_BYTES:
            return work()
        async with _formatting.setdefault(self._tenant, asyncio.Lock()):
            return await in_thread(work)

    async def _whole_response(self) -> Response:
        deltas = [delta async for delta in self._deltas()]
        num_bytes = self._plan.num_prompt_bytes + self._token_bytes * len(deltas)
        return await self._format(lambda: json_response(self._whole(deltas)), num_bytes)

    def _whole(self, deltas: list[Delta]) -> Json:
        for index, choice in enumerate(self._stream.by_choice(deltas)):
            if self._has_ended:
                return {}
            self._renderer.add(index, (event for delta in choice for event in self._reader.read(delta)))
        return self._renderer.whole(self._usage())

    async def _send_events(self, send: Send) -> None:
        renderer, entry_bytes = self._renderer, ENTRY_BYTES * (1 + (self._plan.params.prompt_logprobs or 0))
        writer = _EventWriter(send, renderer)
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await writer.emit(renderer.start(self._usage()))
        keeping_alive = asyncio.create_task(writer.keep_alive())
        try:
            async for delta in self._deltas():
                num_bytes = entry_bytes * len(delta.prompt_logprobs or ())
                await writer.emit(await self._format(functools.partial(self._chunks, delta), num_bytes))
            last = renderer.end(self._usage())
        except Exception as error:  # without this event, clients would take the stream for complete
            if not isinstance(error, LockstepError):
                log.exception("A stream failed")
            note_error(error)
            last = renderer.fail(Error.of(error))
        finally:
            keeping_alive.cancel()
        await writer.emit(last)
        await send({"type": "http.response.body", "body": renderer.trailer})

    def _chunks(self, delta: Delta) -> list[Json]:
        return self._renderer.push(delta.index, self._reader.read(delta), self._usage())

    def _usage(self) -> Usage:
        return self._reader.usage(self._stream.num_cached_tokens)
