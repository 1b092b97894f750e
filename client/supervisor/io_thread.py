"""The client's I/O thread, which owns the engine process and the request journal.

Any thread may post work. Posting takes no lock, so a finalizer may abort a request at any moment.
However the thread ends, every unfinished request gets an error.
"""

import copy
import threading
from concurrent.futures import Future

from engine_wire.errors import EngineFailedError, LockstepError, StartupError, UnavailableError
from engine_wire.faults.incidents import Incident
from engine_wire.messages.client_messages import Abort, Inject, Replay, Request, Setup
from engine_wire.transport.reactor import Reactor

from ..mailbox import Mailbox
from ..telemetry.log import log, log_queue
from .engine_supervisor import EngineSupervisor
from .journal import Sink

_JOIN_TIMEOUT_S = 10.0

_Stacks = Future[dict[int, str]]
_Work = list[tuple[Request, Sink]] | Incident | Abort | Inject | Replay | Setup | _Stacks


class IoThread:
    def __init__(self, supervisor: EngineSupervisor) -> None:
        self.supervisor = supervisor
        self.error: LockstepError | None = None  # why it has ended
        self.ended: Future[LockstepError] = Future()
        self.ended.set_running_or_notify_cancel()
        self._work: Mailbox[_Work] = Mailbox()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="lockstep-io", daemon=True)
        self._thread.start()

    def post(self, work: _Work) -> None:
        self._work.post(work)
        if self.error:
            self._reject_work(self.error)

    def close(self) -> None:
        self._closing = True
        self._work.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_TIMEOUT_S)

    def _run(self) -> None:
        supervisor, incident_store = self.supervisor, self.supervisor.incident_store
        error: LockstepError = UnavailableError("The engine was closed.")
        with incident_store.disk:
            try:
                while not self._closing:
                    reactor = Reactor()
                    reactor.watch(self._work.fd, self._do_work)
                    reactor.every(1, supervisor.dispatcher.end_overdue)
                    reactor.every(1, lambda: supervisor.adapters.sweep(incident_store.disk.do))
                    supervisor.run_engine(reactor, lambda: self._closing)
            except EngineFailedError as failure:
                incident = failure.incident and incident_store.find(failure.incident.id)
                suffix = f" (incident {incident.id})" if incident else ""
                error = EngineFailedError(f"{failure}{suffix}", incident=incident)
            except Exception as failure:
                log.exception("The connection to the engine failed")
                error = EngineFailedError(f"The connection to the engine failed: {failure!r}")
            self.error = error
            supervisor.dispatcher.journal.fail_all(error)
            self._reject_work(error)
        log_queue.drain()
        supervisor.adapters.close()
        if not supervisor.ready.done():
            supervisor.ready.set_exception(StartupError(str(error), incident=error.incident))
        self.ended.set_result(error)

    def _do_work(self) -> None:
        supervisor = self.supervisor
        for work in self._work.receive():
            match work:
                case list():
                    for request, sink in work:
                        supervisor.dispatcher.open(request, sink)
                case Incident():
                    supervisor.publish_incident(work)
                case Abort(request_id):
                    supervisor.dispatcher.abort(request_id)
                case Inject(fault):
                    supervisor.inject(fault)
                case Replay():
                    supervisor.replay(work)
                case Setup():
                    supervisor.set_up(work)
                case Future():
                    supervisor.ask_for_stacks(work)

    def _reject_work(self, error: LockstepError) -> None:
        for work in self._work.take_all():
            if isinstance(work, list):
                for _, sink in work:
                    sink(copy.copy(error))
            elif isinstance(work, Future):
                work.set_result({})
