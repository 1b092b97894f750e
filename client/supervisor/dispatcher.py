"""Which of the journal's requests the engine holds: all of them, unless one may be what kills engines.

A new engine gets the whole journal. If that kills it too, the next ones get only the inquest's
suspects, or a control, and the other requests wait here.
"""

from collections.abc import Callable, Hashable, Sequence

from engine_wire.errors import LockstepError
from engine_wire.faults.isolator import FaultIsolator
from engine_wire.faults.poison_streak import Streak
from engine_wire.messages.client_messages import Abort, FinishReason, Output, Request
from engine_wire.model.lora import AdapterRef

from .journal import Journal, JournalObserver, Sink


class Dispatcher:
    def __init__(
        self,
        on_guilty: Callable[[str], None],
        on_server_fault: Callable[[], None] = lambda: None,
        observer: JournalObserver | None = None,
    ) -> None:
        """`on_guilty` must `fail` the request."""
        self.journal = Journal(observer)
        self.isolator = FaultIsolator(newest_first=False, on_server_fault=on_server_fault)
        self._on_guilty = on_guilty
        self._on_server_fault = on_server_fault
        self._streak = Streak(on_server_fault)
        self._canary: Request | None = None  # the one to use with this engine
        self._send: Callable[[Request | Abort], None] | None = None  # while an engine is ready
        self._sent: set[str] = set()
        # Sent, then taken back. Tokens count until the engine confirms, and only then may it go again.
        self._recalled: set[str] = set()
        # Kept alive, since ranks may read them until the engine confirms.
        self._aborting: dict[str, AdapterRef | None] = {}

    @property
    def num_held(self) -> int:
        return max(0, len(self.journal) - len(self._sent))

    def attach(self, send: Callable[[Request | Abort], None], canaries: Sequence[Request]) -> None:
        self._send, self._canary = send, canaries[self.isolator.num_failed_canaries % len(canaries)]
        self._reconcile()

    def detach(self, symptom: Hashable, *, is_weak: bool) -> list[Request]:
        """The engine is lost. Return the requests that it held."""
        running = [request_id for request_id in self.journal if request_id in self._sent]
        for request_id in running:
            self.journal.mark(request_id)
        canary = list(filter(self._is_canary, self._sent))
        self.isolator.fail(canary or running, symptom, is_weak=is_weak)
        self._send, self._sent, self._recalled, self._aborting = None, set(), set(), {}
        return [self.journal.resumed(request_id) for request_id in running]

    def open(self, request: Request, sink: Sink) -> None:
        self.journal.open(request, sink)
        if self._send and not self.isolator.is_probing:
            self._sent.add(request.request_id)
            self._send(request)

    def abort(self, request_id: str, reason: FinishReason = "abort") -> None:
        if request_id in self.journal:
            if self._send and request_id in self._sent:
                self._aborting[request_id] = self.journal.adapter_of(request_id)
                self._send(Abort(request_id))
            self.journal.end(request_id, reason)
            self._settle(request_id, has_left=True)

    def end_overdue(self) -> None:
        for request_id in self.journal.overdue():
            self.abort(request_id, "deadline")

    def fail(self, request_id: str, error: LockstepError) -> None:
        """End a request that the engine no longer holds."""
        if request_id in self.journal:
            self.journal.fail(request_id, error)
        self._settle(request_id, has_left=True)

    def record(self, output: Output) -> None:
        if self._is_canary(output.request_id) and not output.finish_reason:
            return
        if output.finish_reason != "abort":
            self.isolator.pass_step()
            if output.finish_reason and self._streak.is_watching and output.request_id in self.journal:
                self._streak.pass_request(self.journal.length_of(output.request_id))
            if self.journal.record(output):
                self._settle(output.request_id, has_left=output.request_id not in self.journal)
            return
        self._aborting.pop(output.request_id, None)
        if output.request_id in self._recalled:
            self._recalled.remove(output.request_id)
            self._sent.discard(output.request_id)
            self._reconcile()

    def _is_canary(self, request_id: str) -> bool:
        return self._canary is not None and request_id == self._canary.request_id

    def _settle(self, request_id: str, *, has_left: bool) -> None:
        """A request has got past where an engine was lost, or has ended."""
        if has_left:
            self._sent.discard(request_id)
        was_probing = self.isolator.is_probing
        if self._is_canary(request_id):
            for guilty in self.isolator.pass_canary():
                self._convict(guilty)
        elif self.isolator.is_open:
            self.isolator.clear(request_id)
        if was_probing or self.isolator.is_probing:
            self._reconcile()

    def _convict(self, request_id: str) -> None:
        """Each new engine has reloaded the model, so all that a long streak can add is to lift the convictions."""
        if self._streak.is_at_limit:
            self._streak.doubt()
            self._on_server_fault()
        self._streak.convict(self.journal.length_of(request_id))
        self._on_guilty(request_id)

    def _reconcile(self) -> None:
        if self._send is None or self._canary is None:
            return
        isolator, canary = self.isolator, self._canary
        wanted = (
            [canary.request_id] if isolator.needs_canary else isolator.suspects if isolator.is_probing else self.journal
        )
        for request_id in self._sent.difference(wanted, self._recalled):
            self._recalled.add(request_id)
            self._send(Abort(request_id))
        if self._recalled and isolator.is_probing:
            return  # if the next suspects killed the engine before it confirms, they would not count as alone
        for request_id in wanted:
            if request_id not in self._sent:
                self._sent.add(request_id)
                self._send(canary if request_id == canary.request_id else self.journal.resumed(request_id))
