"""Sync and async streams of one call's deltas. Dropping one aborts its requests."""

import asyncio
import queue
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Protocol

from engine_wire.errors import LockstepError
from engine_wire.messages.client_messages import Request
from engine_wire.text.token_table import TokenTable

from ..supervisor.journal import Event, Sink
from .output_processor import OutputProcessor
from .results import Delta, RequestOutput, join

_DELTAS_PER_YIELD = 32


class Source(Protocol):
    """Where a call's requests run: a session, or the supervisor as an HTTP process sees it."""

    @property
    def token_table(self) -> TokenTable: ...

    def send(self, requests: Sequence[Request], sink: Sink) -> None: ...

    def abort(self, request_id: str) -> None: ...

    def sink_into(self, events: asyncio.Queue[Event]) -> Sink:
        """Return a sink that feeds a queue of the running event loop."""

    def check_process(self) -> None:
        """Raise in a forked child, where no event would ever arrive."""


class _Call:
    """Reads need no timeout, since the supervisor ends every request, even after a fault."""

    def __init__(self, source: Source, requests: Sequence[Request], sink: Sink) -> None:
        self.requests = requests
        self._source = source
        self._unfinished: set[str] = set()  # __del__ reads it, even if this fails
        self._ready: Iterator[Delta] = iter(())
        self._processors: dict[str, OutputProcessor] = {}
        self.num_choices = self.num_cached_tokens = 0
        table = source.token_table
        for request in requests:
            self._processors[request.request_id] = OutputProcessor(table, request, self.num_choices)
            self.num_choices += request.params.n
        self._unfinished = set(self._processors)
        source.send(requests, sink)

    @property
    def request_id(self) -> str:
        return self.requests[0].request_id

    def by_choice(self, deltas: Iterable[Delta]) -> list[list[Delta]]:
        parts: list[list[Delta]] = [[] for _ in range(self.num_choices)]
        for delta in deltas:
            parts[delta.index].append(delta)
        return parts

    def gather(self, deltas: Iterable[Delta]) -> list[RequestOutput]:
        """Join all the deltas into one result for each request."""
        choices, results = iter(self.by_choice(deltas)), []
        for request in self.requests:
            request_id, params = request.request_id, request.params
            outputs = [join(index, next(choices)) for index in range(params.n)]
            processor, prompt = self._processors[request_id], list(request.prompt_token_ids)
            num_cached = processor.num_cached_tokens or 0
            results.append(
                RequestOutput(request_id, prompt, params.seed, outputs, num_cached, processor.prompt_logprobs)
            )
        return results

    def abort(self) -> None:
        """End each unfinished request with the finish reason "abort"."""
        for request_id in list(self._unfinished):
            self._source.abort(request_id)

    close = abort

    def __del__(self) -> None:
        self.abort()

    def _take(self, event: Event) -> None:
        if isinstance(event, LockstepError):
            self.abort()
            self._unfinished.clear()
            raise event
        processor = self._processors[event.request_id]
        if processor.num_cached_tokens is None:
            self.num_cached_tokens += event.num_cached_tokens
        self._ready = processor.push(event)
        if not processor.num_unfinished:
            self._unfinished.remove(event.request_id)


class Stream(_Call, Iterator[Delta]):
    def __init__(self, source: Source, requests: Sequence[Request]) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        super().__init__(source, requests, self._events.put)

    def __next__(self) -> Delta:
        while (delta := next(self._ready, None)) is None:
            if not self._unfinished:
                raise StopIteration
            self._source.check_process()
            self._take(self._events.get())
        return delta


class AsyncStream(_Call, AsyncIterator[Delta]):
    def __init__(self, source: Source, requests: Sequence[Request]) -> None:
        self._num_read = 0
        self._events = asyncio.Queue[Event]()
        super().__init__(source, requests, source.sink_into(self._events))

    @property
    def num_unread(self) -> int:
        return self._events.qsize()

    async def __anext__(self) -> Delta:
        self._num_read += 1
        if self._num_read % _DELTAS_PER_YIELD == 0:  # a beam search delivers all its tokens at once
            await asyncio.sleep(0)
        while (delta := next(self._ready, None)) is None:
            if not self._unfinished:
                raise StopAsyncIteration
            self._source.check_process()
            self._take(event := await self._events.get())
            if not isinstance(event, LockstepError) and event.prompt_logprobs:  # these take time but yield no delta
                await asyncio.sleep(0)
        return delta
