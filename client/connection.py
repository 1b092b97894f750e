"""The client's I/O thread. It owns the engine process and the journal; any thread may give it work.

Callers only put work on a queue, and take no lock, so a finalizer may abort a request at any moment.
However the thread ends, every unfinished request gets an error.
"""

import contextlib
import copy
import os
import queue
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future

import msgspec

from client.engine_process import EngineProcess
from client.incident_log import IncidentLog
from client.journal import Journal, Sink
from client.log import log
from engine_wire.client_messages import Abort, Failure, FromEngine, Notice, Output, Ready, Report, Request, Vocabulary
from engine_wire.config import EngineConfig
from engine_wire.errors import EngineFailedError, LockstepError, StartupError, UnavailableError
from engine_wire.model_spec import ModelSpec
from engine_wire.reactor import Reactor
from engine_wire.status import CacheUse, RequestCounts, Status

_JOIN_TIMEOUT_S = 10.0

_Work = tuple[Sequence[Request], Sink] | Abort | Vocabulary


class Connection:
    def __init__(self, config: EngineConfig, spec: ModelSpec, incident_log: IncidentLog) -> None:
        self.ready: Future[Ready] = Future()
        self.status = Status()
        self.error: LockstepError | None = None  # why it has ended
        self.journal = Journal()
        self._incident_log = incident_log
        self._work: queue.SimpleQueue[_Work] = queue.SimpleQueue()
        self._closing = False
        self._doorbell = os.eventfd(0)
        weakref.finalize(self, os.close, self._doorbell).atexit = False
        self._thread = threading.Thread(target=self._run, args=(config, spec), name="lockstep-io", daemon=True)
        self._thread.start()

    def post(self, work: _Work) -> None:
        """Only once `ready` is done."""
        self._work.put(work)
        os.eventfd_write(self._doorbell, 1)
        if self.error:
            self._refuse_work(self.error)

    def close(self) -> None:
        self._closing = True
        os.eventfd_write(self._doorbell, 1)
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_TIMEOUT_S)

    def _run(self, config: EngineConfig, spec: ModelSpec) -> None:
        with contextlib.ExitStack() as cleanup:
            try:
                reactor = Reactor()
                engine = EngineProcess(reactor, config, spec, self._receive)
                cleanup.callback(engine.close)
                reactor.watch(self._doorbell, lambda: self._do_work(engine))
                reactor.run_until(lambda: self._closing or self.error)
                self._end(UnavailableError("The engine was closed."))
            except Exception as error:
                log.exception("The connection to the engine failed")
                self._end(EngineFailedError(f"The connection to the engine failed: {error!r}"))
        assert self.error is not None
        if not self.ready.done():
            self.ready.set_exception(StartupError(str(self.error), incident=self.error.incident))

    def _do_work(self, engine: EngineProcess) -> None:
        os.eventfd_read(self._doorbell)
        while not self.error and (work := self._take_work()):
            if isinstance(work, Vocabulary):
                engine.send(work)
            elif isinstance(work, Abort):
                if work.request_id in self.journal:
                    self.journal.record(Output(work.request_id, finish_reason="abort"))
                    engine.send(work)
            else:
                requests, sink = work
                for request in requests:
                    self.journal.open(request, sink)
                    engine.send(request)

    def _take_work(self) -> _Work | None:
        try:
            return self._work.get_nowait()
        except queue.Empty:
            return None

    def _receive(self, message: FromEngine) -> None:
        if self.error:
            return
        if isinstance(message, Report):
            self.status = message.status
            for output in message.outputs:
                self.journal.record(output)
        elif isinstance(message, Notice):
            (log.warning if message.is_warning else log.info)("%s", message.text)
        elif isinstance(message, Ready):
            self.ready.set_result(message)
        else:
            self._fail(message)

    def _fail(self, failure: Failure) -> None:
        incident, text = failure.incident, failure.message
        if incident:
            text = f"{text} (incident {incident.id}, {incident.kind})"
            self._incident_log.incidents.append(incident)
        if self.ready.done():  # before that, the caller of `start` reports it
            log.error("%s", text)
        self._end(EngineFailedError(text, incident=incident))
        if incident:
            self._incident_log.save(incident)

    def _end(self, error: LockstepError) -> None:
        if self.error is None:
            status, self.error = self.status, error
            self.status = msgspec.structs.replace(
                status,
                requests=RequestCounts(preemptions=status.requests.preemptions),
                kv=CacheUse(status.kv.block_size, status.kv.total_blocks),
            )
            self.journal.fail_all(error)
            self._refuse_work(error)

    def _refuse_work(self, error: LockstepError) -> None:
        while work := self._take_work():
            if isinstance(work, tuple):
                work[1](copy.copy(error))
