"""An HTTP process's link to the supervisor: its view of the server, its questions, and its calls."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence

from engine_wire.errors import LockstepError, UnavailableError
from engine_wire.messages.client_messages import Request
from engine_wire.text.token_table import TokenTable
from engine_wire.transport.channel import Dialer

from ..server.messages import (
    Answer,
    Ask,
    Drained,
    Ended,
    Events,
    Exchange,
    Exit,
    FromSupervisor,
    Hello,
    Question,
    Release,
    Submit,
    Tokens,
    ToSupervisor,
    View,
)
from ..supervisor.journal import Event, Sink
from .recording import current_exchange

MAX_SILENCE_S = 10.0
_MESSAGES_PER_TURN = 64
_REPORT_PAUSE_S = 0.02


class SupervisorLink:
    def __init__(self, address: str) -> None:
        self.view = View()
        self.has_view = asyncio.Event()
        self.should_exit = False
        self.token_table: TokenTable  # set before a call is admitted
        self.sinks: dict[int, Sink] = {}  # by the number of a call
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._num_admitted = 0
        self._unreported: list[Exchange] = []
        self._is_pausing_reports = False
        self._silence_s = 0.0
        self._loop = asyncio.get_running_loop()
        self._channel: Dialer[ToSupervisor, FromSupervisor] = Dialer(address, FromSupervisor)
        self._loop.add_reader(self._channel.socket.fileno(), self._read)
        self.send(Hello(os.getpid()))

    @property
    def is_silent(self) -> bool:
        """Whether the supervisor has stopped. Nothing can replace it, so the probes must fail."""
        return self._silence_s >= MAX_SILENCE_S

    def tick(self, period_s: float) -> None:
        """Count silence in ticks, so that a pause of this process is not held against the supervisor."""
        self._silence_s += period_s

    def rejection(self) -> LockstepError | None:
        """Return the error that a new request would get, if any."""
        if self.is_silent:
            return UnavailableError(f"The supervisor has sent no heartbeat for {self._silence_s:.0f} s.")
        return self.view.rejection.as_error() if self.view.rejection else None

    @contextlib.contextmanager
    def admission(self) -> Iterator[None]:
        """Admit a call, or raise. A drain that begins later lets it run, and waits for this block to end."""
        if rejection := self.rejection():
            raise rejection
        self._num_admitted += 1
        try:
            yield
        finally:
            self._num_admitted -= 1
            self._report_if_drained()

    def send(self, message: ToSupervisor) -> None:
        self._channel.send(message)
        self._loop.call_soon(self._read)  # ZeroMQ's descriptor is edge-triggered, and a send may consume the edge

    def begin(self, question: Question) -> tuple[int, asyncio.Future[bytes]]:
        """Send a question, and return its number and its future answer."""
        self._send_reports()  # so that /metrics counts every request that was answered before
        number = next(self._numbers)
        self._answers[number] = answer = self._loop.create_future()
        self.send(Ask(number, question))
        return number, answer

    async def ask(self, question: Question) -> bytes:
        return await self.begin(question)[1]

    def report(self, exchange: Exchange) -> None:
        """Report a request that has ended. A flood goes in batches, which cost the supervisor less."""
        self._unreported.append(exchange)
        if not self._is_pausing_reports:
            self._report_and_pause()
        elif exchange.call is not None:  # or the loss of this process would count it as cut off
            self._send_reports()

    def _report_and_pause(self) -> None:
        self._is_pausing_reports = bool(self._unreported)
        if self._is_pausing_reports:
            self._loop.call_later(_REPORT_PAUSE_S, self._report_and_pause)
            self._send_reports()

    def _send_reports(self) -> None:
        exchanges, self._unreported = self._unreported, []
        if self.is_silent:  # they would pile up. Calls are few, since none is admitted now.
            exchanges = [each for each in exchanges if each.call is not None]
        if exchanges:
            self.send(Ended(exchanges))

    def _read(self) -> None:
        for count, message in enumerate(self._channel.receive(), 1):
            self._silence_s = 0.0
            self._handle(message)
            if count == _MESSAGES_PER_TURN:
                self._loop.call_soon(self._read)
                return

    def _handle(self, message: FromSupervisor) -> None:
        match message:
            case Events(events):
                for number, output, error in events:
                    if (sink := self.sinks.get(number)) and (event := error.as_error() if error else output):
                        sink(event)
            case Answer(number, body, error):
                if (answer := self._answers.pop(number)).cancelled():
                    return
                if error:
                    answer.set_exception(error.as_error())
                else:
                    answer.set_result(body)
            case View():
                self.view = message
                self.has_view.set()
                self._report_if_drained()
            case Tokens(table):
                self.token_table = table
            case Exit():
                self.should_exit = True

    def _report_if_drained(self) -> None:
        if self.view.state == "draining" and not self._num_admitted:
            self.send(Drained())


class RemoteCall:
    """One call that the supervisor runs, as the Source of its stream. `close` aborts what has not finished."""

    def __init__(self, link: SupervisorLink, submit: Submit) -> None:
        self.token_table = link.token_table
        self._link = link
        self._number, self.admitted = link.begin(submit)
        current_exchange.get().call = self._number
        self._has_finished = True

    def send(self, requests: Sequence[Request], sink: Sink) -> None:
        """Only register the sink: the supervisor has the whole requests, of which these are outlines."""
        self._link.sinks[self._number] = sink

    def abort(self, request_id: str) -> None:
        self._has_finished = False

    def sink_into(self, events: asyncio.Queue[Event]) -> Sink:
        return events.put_nowait

    def check_process(self) -> None:
        """An HTTP process never forks."""

    def close(self) -> None:
        self._link.sinks.pop(self._number, None)
        self._link.send(Release(self._number, self._has_finished))
