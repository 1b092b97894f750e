"""The deltas of one call, for a thread or for a task to read."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncIterator, Iterator, Sequence

from client.detokenizer import Detokenizer
from client.journal import Event, Sink
from client.results import Delta
from client.session import Session
from engine_wire.client_messages import Request
from engine_wire.errors import LockstepError


class _Call:
    """Reads need no deadline of their own: the connection ends every request, one way or another."""

    def __init__(self, session: Session, requests: Sequence[Request], sink: Sink) -> None:
        self.requests = requests
        self._session = session
        self._unfinished: dict[str, Detokenizer] = {}
        tokenizer = session.builder.tokenizer
        self._unfinished = {each.request_id: Detokenizer(tokenizer, each, i) for i, each in enumerate(requests)}
        session.submit(requests, sink)

    @property
    def request_id(self) -> str:
        return self.requests[0].request_id

    def abort(self) -> None:
        """Each unfinished request ends with the finish reason "abort"."""
        for request_id in list(self._unfinished):
            self._session.abort(request_id)

    def __del__(self) -> None:
        self.abort()

    def _delta_of(self, event: Event) -> Delta:
        if isinstance(event, LockstepError):
            self.abort()
            self._unfinished.clear()
            raise event
        delta = self._unfinished[event.request_id].push(event)
        if delta.finish_reason:
            del self._unfinished[event.request_id]
        return delta


class Stream(_Call, Iterator[Delta]):
    """Dropping it aborts what is unfinished."""

    def __init__(self, session: Session, requests: Sequence[Request]) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        super().__init__(session, requests, self._events.put)

    def __next__(self) -> Delta:
        if not self._unfinished:
            raise StopIteration
        return self._delta_of(self._events.get())

    def close(self) -> None:
        self.abort()


class AsyncStream(_Call, AsyncIterator[Delta]):
    def __init__(self, session: Session, requests: Sequence[Request]) -> None:
        loop = asyncio.get_running_loop()
        self._events = events = asyncio.Queue[Event]()

        def sink(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is reading
                loop.call_soon_threadsafe(events.put_nowait, event)

        super().__init__(session, requests, sink)

    async def __anext__(self) -> Delta:
        if not self._unfinished:
            raise StopAsyncIteration
        return self._delta_of(await self._events.get())
