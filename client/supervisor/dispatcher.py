"""Dispatching requests to the engine, and the recovery policy for a lost engine.

A new engine gets the whole journal. If that kills it too, the next ones get only the fault isolator's suspects, or a
canary request, and the other requests wait in the journal. The dispatcher has no I/O of its own.
"""

from collections.abc import Callable, Hashable, Sequence

from engine_wire.errors import LockstepError
from engine_wire.faults.isolator import FaultIsolator
from engine_wire.messages.client_messages import Abort, EngineOutputs, FinishReason, Output, Request
from engine_wire.model.lora import AdapterRef

from .journal import Journal, JournalObserver, Sink


class Dispatcher:
    def __init__(
        self,
        on_poison: Callable[[str], None],
        lift_quarantine: Callable[[], None] = lambda: None,
        observer: JournalObserver | None = None,
    ) -> None:
        """`on_poison` gets the id of a request that kills engines, and must `fail` it."""
        self.journal = Journal(observer)
        self.isolator = FaultIsolator(newest_first=False, lift_quarantine=lift_quarantine)
        self._on_poison = on_poison
        self._lift_quarantine = lift_quarantine
        self._send: Callable[[Request | Abort], None] | None = None  # set while an engine is ready
        self._last_step = 0
        self._sent: set[str] = set()
        # Requests taken back from the engine. Their tokens count until it confirms, and only then may they go again.
        self._recalled: set[str] = set()
        # The adapters of aborted requests are kept alive, since ranks may read them until the engine confirms.
        self._aborting: dict[str, AdapterRef | None] = {}

    @property
    def num_held(self) -> int:
        """The number of requests that wait in the journal without being in the engine."""
        return max(0, len(self.journal) - len(self._sent))

    def attach(self, send: Callable[[Request | Abort], None], canaries: Sequence[Request]) -> None:
        """Start sending to an engine that has become ready."""
        self._send, self.isolator.canaries = send, canaries
        self._reconcile()

    def detach(self, symptom: Hashable, *, is_weak_evidence: bool) -> list[Request]:
        """Record the loss of the engine, and return the requests that it held."""
        running = {each: self.journal.on_engine_lost(each) for each in self.journal if each in self._sent}
        if any(map(self._is_canary, self._sent)):
            self.isolator.on_canary_fault(is_weak_evidence=is_weak_evidence)
        else:
            self.isolator.on_fault(running, symptom, is_weak_evidence=is_weak_evidence)
        self._send, self._sent, self._recalled, self._aborting = None, set(), set(), {}
        return list(map(self.journal.resumed, running))

    def open(self, request: Request, sink: Sink) -> None:
        self.journal.open(request, sink)
        if self._send and not self.isolator.is_restricting:
            self._sent.add(request.request_id)
            self._send(request)

    def abort(self, request_id: str, reason: FinishReason = "abort") -> None:
        if request_id in self.journal:
            if self._send and request_id in self._sent:
                self._aborting[request_id] = self.journal.adapter_of(request_id)
                self._send(Abort(request_id))
            self.journal.end(request_id, reason)
            self._on_left(request_id)

    def end_overdue(self) -> None:
        for request_id in self.journal.overdue():
            self.abort(request_id, "deadline")

    def fail(self, request_id: str, error: LockstepError) -> None:
        """Fail a request that the engine no longer holds."""
        if request_id in self.journal:
            self.journal.fail(request_id, error)
        self._on_left(request_id)

    def on_report(self, report: EngineOutputs) -> None:
        if report.status.step > self._last_step:  # a long prefill has no outputs, and still shows that the engine works
            self.isolator.on_step_passed()
        self._last_step = report.status.step
        for output in report.outputs:
            self.on_output(output)

    def on_output(self, output: Output) -> None:
        request_id, isolator, journal = output.request_id, self.isolator, self.journal
        if output.finish_reason == "abort":
            self._on_abort_confirmed(request_id)
            return
        isolator.on_step_passed()
        if request_id not in journal:  # a canary, or a request that was aborted while this step ran
            if output.finish_reason:
                self._on_left(request_id)
            return
        if output.finish_reason and isolator.needs_finishes:
            isolator.on_finished(journal.length_of(request_id))
        position = journal.record(output)
        if request_id not in journal:
            self._on_left(request_id)
        elif request_id in isolator.failed_at:
            was_restricting = isolator.is_restricting  # if not, the engine holds the whole journal already
            isolator.on_progress(request_id, output.choice, position)
            if was_restricting and request_id not in isolator.failed_at:
                self._reconcile()

    def _is_canary(self, request_id: str) -> bool:
        return (canary := self.isolator.canary) is not None and request_id == canary.request_id

    def _on_abort_confirmed(self, request_id: str) -> None:
        self._aborting.pop(request_id, None)
        if request_id in self._recalled:
            self._recalled.remove(request_id)
            self._sent.discard(request_id)
            self._reconcile()

    def _on_left(self, request_id: str) -> None:
        isolator = self.isolator
        self._sent.discard(request_id)
        if not isolator.is_active:
            return
        was_restricting = isolator.is_restricting
        if self._is_canary(request_id):
            if isolator.take_long_streak():  # each new engine has reloaded the model already
                self._lift_quarantine()
            for poison in isolator.on_canary_passed():
                self._on_poison(poison)
        else:
            isolator.clear(request_id)
        if was_restricting or isolator.is_restricting:
            self._reconcile()

    def _reconcile(self) -> None:
        """Recall and send requests until the engine holds exactly those that the isolator lets run."""
        if self._send is None:
            return
        isolator, canary = self.isolator, self.isolator.canary
        wanted = [canary.request_id] if canary else isolator.suspects if isolator.is_restricting else self.journal
        for request_id in self._sent.difference(wanted, self._recalled):
            self._recalled.add(request_id)
            self._send(Abort(request_id))
        if self._recalled and isolator.is_restricting:
            return  # if the next suspects killed the engine before it confirms, they would not count as alone
        for request_id in wanted:
            if request_id not in self._sent:
                self._sent.add(request_id)
                self._send(canary or self.journal.resumed(request_id))
