"""Sends a completion or chat response, whole or as server-sent events."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine_wire.errors import LockstepError

from ...background import in_thread
from ...outputs.results import Delta
from ...outputs.streams import AsyncStream
from ...telemetry.log import log
from ..errors import describe, json_response
from .aliases import with_aliased_errors
from .formats import Format, Json

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_KEEP_ALIVE_S = 1.0


class _Events:
    """The body of a streamed response."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._is_silent = False

    async def emit(self, data: Any) -> None:
        self._is_silent = False
        await self._write(b"data: %b\n\n" % msgspec.json.encode(data))

    async def keep_alive(self) -> None:
        """Send comments during a pause, or a proxy may take the stream for dead."""
        while True:
            self._is_silent = True
            await asyncio.sleep(_KEEP_ALIVE_S)
            if self._is_silent:
                await self._write(b": keep-alive\n\n")

    async def _write(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": True})


class ApiResponse(Response):
    """A response that aborts its requests if the caller disconnects, streamed or not."""

    def __init__(self, stream: AsyncStream, formatter: Format, model_name: str, sent_as: Mapping[str, str]) -> None:
        super().__init__()
        self._stream = stream
        self._common = formatter.request.common
        self._formatter = formatter
        self._sent_as = sent_as
        self._head = {
            "id": f"{formatter.id_prefix}-{stream.request_id}",
            "object": formatter.chunk_object if self._common.stream else formatter.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            if self._common.stream:
                await self._send_events(send)
            else:
                deltas = [delta async for delta in self._deltas()]
                response = await in_thread(lambda: json_response(self._whole(deltas)))
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._stream.abort()

    async def _deltas(self) -> AsyncIterator[Delta]:
        with with_aliased_errors(self._sent_as):
            async for delta in self._stream:
                yield delta

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stream.abort()

    def _whole(self, deltas: list[Delta]) -> Json:
        """Build a non-streamed body. Encoding holds the GIL, so it is done one choice at a time."""
        fmt, results = self._formatter, self._stream.gather(deltas)
        parts = [(output, result.prompt_logprobs) for result in results for output in result.outputs]
        choices = [msgspec.Raw(msgspec.json.encode(fmt.choice(index, *part))) for index, part in enumerate(parts)]
        usage = self._usage(sum(len(output.token_ids) for output, _ in parts))
        return self._head | {"choices": choices, "usage": usage} | fmt.extras(results[0].prompt_logprobs)

    async def _send_events(self, send: Send) -> None:
        events, options = _Events(send), self._common.stream_options
        head = self._head | ({"usage": None} if options.include_usage else {})
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        for choice in self._formatter.opening_choices():
            await events.emit(head | {"choices": [choice]})
        num_tokens = 0
        keeping_alive = asyncio.create_task(events.keep_alive())
        try:
            async for delta in self._deltas():
                num_tokens += len(delta.token_ids)
                chunk = functools.partial(self._chunk, delta)
                usage = {"usage": self._usage(num_tokens)} if options.continuous_usage_stats else {}
                await events.emit(head | (await in_thread(chunk) if delta.prompt_logprobs else chunk()) | usage)
            if options.include_usage:
                await events.emit(head | {"choices": [], "usage": self._usage(num_tokens)})
        except Exception as error:  # without this event, clients would take the stream for complete
            if not isinstance(error, LockstepError):
                log.exception("A stream failed")
            await events.emit(describe(error)[1])
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _chunk(self, delta: Delta) -> Json:
        choice = self._formatter.choice(delta.index, delta, delta.prompt_logprobs)
        return {"choices": [choice]} | self._formatter.extras(delta.prompt_logprobs if delta.index == 0 else None)

    def _usage(self, completion_tokens: int) -> Json:
        prompt_tokens = sum(len(request.prompt_token_ids) for request in self._stream.requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._stream.num_cached_tokens},
        }
