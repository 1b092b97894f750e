"""Carrying out what the recovery policy decides: incidents, and new ranks."""

from collections.abc import Callable

from engine_proc.core.faults.diagnosis import Diagnosis
from engine_proc.core.faults.recovery import Outcome, Recovery, RecoveryAction, is_canary
from engine_proc.core.faults.stragglers import Stragglers
from engine_proc.core.scheduler.scheduler import Scheduler
from engine_proc.executor.deployment import Deployment
from engine_proc.executor.rank_group import RankFaultError
from engine_proc.incident_writer import IncidentWriter
from engine_wire.errors import EngineFailedError, StartupError
from engine_wire.faults.incident_tracker import IncidentTracker
from engine_wire.faults.incidents import Incident
from engine_wire.faults.isolator import MAX_FRUITLESS_RECOVERIES
from engine_wire.messages.client_messages import FromEngine, IncidentUpdate, Notice
from engine_wire.messages.rank_messages import StepPlan
from engine_wire.model.sharding import shards_of


class RankSupervisor:
    """Its methods return with ranks that can run a step, or raise EngineFailedError if there is no hope."""

    def __init__(
        self, deployment: Deployment, scheduler: Scheduler, recovery: Recovery, send: Callable[[FromEngine], None]
    ) -> None:
        self.is_recovering = False
        self._deployment = deployment
        self._scheduler = scheduler
        self._recovery = recovery
        self._send = send
        self._writer = IncidentWriter(deployment, scheduler)
        self._incident_tracker = IncidentTracker(self._publish)
        self._stragglers = Stragglers([])
        self._what_was_done = ""

    def start(self, *, is_first_engine: bool) -> None:
        """At the first start somebody is watching, and wants an error sooner than fewer ranks."""
        try:
            self._start_ranks()
        except RankFaultError as fault:
            if not is_first_engine:
                self._restart_ranks(*self._fail_start(fault))
                return
            diagnosis, _ = self._fail_start(fault)
            if diagnosis.kind == "rank_error":  # such as a damaged checkpoint
                raise self._give_up("The server cannot start.") from None
            self._send(Notice(f"{diagnosis.summary} Trying once more.", is_warning=True, ranks=diagnosis.ranks))
            try:
                self._apply(RecoveryAction.REPLACE, diagnosis)
            except RankFaultError as again:
                self._fail_start(again)
                raise self._give_up("That was the second try, so the server cannot start.") from None

    def recover(self, fault: RankFaultError, plan: StepPlan | None) -> None:
        diagnosis = self._open_incident(fault, plan)
        action = self._recovery.abandon(plan, diagnosis)
        if self._recovery.max_tokens:
            self._incident_tracker.note(f"For a while, steps hold at most {self._recovery.max_tokens:,} tokens.")
        self._restart_ranks(diagnosis, action)

    @property
    def may_grow(self) -> bool:
        return self._deployment.executor.can_grow and not self.is_recovering

    def grow(self) -> None:
        """Between steps: go back to the full --tp. It takes a pause like that of a recovery."""
        self.is_recovering = True
        self._send(Notice("There are seats for all ranks again: pausing to use them"))
        try:
            self._reshard()
        except RankFaultError as fault:
            self._restart_ranks(*self._fail_start(fault))
        self.settle()

    def review(self, plan: StepPlan, outcome: Outcome, busy_s: list[float]) -> None:
        """After each step that was committed."""
        if outcome.has_canary_passed:
            self._incident_tracker.note("A control passed.")
        elif self._incident_tracker.is_open and not is_canary(plan):
            self._incident_tracker.note_step(plan.step)
        if outcome.mended:
            self._publish(self._writer.of_mended_rows(outcome.mended))
        for request_id, row_fault in outcome.guilty.items():
            if row_fault:
                self._publish(self._writer.of_guilty_row(row_fault))
            else:
                self._incident_tracker.convict(request_id)
            self._recovery.remove(request_id)
        if diagnosis := self._stragglers.observe(busy_s):
            self._publish(self._writer.of_straggler(diagnosis, plan.rows))
        self.settle()

    def settle(self) -> None:
        """End the incidents, once no suspect is left."""
        if self.is_recovering and not self._recovery.is_open:
            self._incident_tracker.close(self._what_was_done, len(self._scheduler.groups))
            self.is_recovering, self._what_was_done = False, ""

    def _restart_ranks(self, diagnosis: Diagnosis, action: RecoveryAction) -> None:
        while action is not RecoveryAction.GIVE_UP:
            try:
                self._apply(action, diagnosis)
                return
            except RankFaultError as fault:
                diagnosis, action = self._fail_start(fault)
        raise self._give_up(f"Gave up: {MAX_FRUITLESS_RECOVERIES} recoveries in a row did not get one step through.")

    def _apply(self, action: RecoveryAction, diagnosis: Diagnosis) -> None:
        deployment = self._deployment
        self._what_was_done = self._what_was_done or "Replaced the ranks"
        if action is RecoveryAction.SHRINK:
            deployment.executor.drop_device_slots(diagnosis.ranks)
        if not deployment.executor.has_lost_device_slots:
            self._start_ranks(reload=action is RecoveryAction.RELOAD and deployment.can_reload())
            return
        try:
            self._reshard()
        except StartupError as error:
            raise self._give_up(f"Gave up: it cannot be brought back, and fewer ranks will not do. {error}") from None

    def _reshard(self) -> None:
        deployment = self._deployment
        while True:
            deployment.reshard()
            self._what_was_done = "Seated the ranks anew"
            if (tp := deployment.config.tp) < deployment.full_tp:
                self._what_was_done = f"Went on at --tp {tp}"
                self._send(Notice(f"A rank cannot be brought back: going on at --tp {tp}", is_warning=True))
            try:
                return self._start_ranks(reload=True)
            except StartupError as error:
                if not deployment.drop_unproven_hosts():
                    raise
                self._send(Notice(str(error), is_warning=True))

    def _start_ranks(self, *, reload: bool = False) -> None:
        deployment, scheduler = self._deployment, self._scheduler
        is_cache_kept = deployment.backends.cache_outlives_ranks and not reload
        was_sized = deployment.size is not None
        if not is_cache_kept:
            scheduler.lose_cache()
        try:
            deployment.start_ranks(reload=reload)
        finally:
            if deployment.size and not was_sized:
                self._recovery.resize(deployment.size.num_blocks, deployment.size.num_swap_blocks)
        for rank, pid in deployment.group.ranks.pids.items():
            self._send(Notice(f"Ready for epoch {deployment.group.epoch}", process="rank", pid=pid, ranks=(rank,)))
        self._stragglers = Stragglers([each.num_weights for each in shards_of(deployment.spec, deployment.config.tp)])
        memory = "the old weights and cache" if is_cache_kept and was_sized else "weights reloaded and an empty cache"
        self._incident_tracker.note(
            f"Epoch {deployment.group.epoch} began: new ranks at --tp {deployment.config.tp}, with {memory}."
        )

    def _fail_start(self, fault: RankFaultError) -> tuple[Diagnosis, RecoveryAction]:
        diagnosis = self._open_incident(fault, None)
        if not diagnosis.is_from_outside:
            self._deployment.drop_unproven_hosts()
        return diagnosis, self._recovery.fail_start(diagnosis, self._deployment.config.tp)

    def _open_incident(self, fault: RankFaultError, plan: StepPlan | None) -> Diagnosis:
        self.is_recovering = True
        incident, diagnosis = self._writer.of_fault(fault, plan.rows if plan else ())
        self._incident_tracker.open(incident, fault.detected_at)
        return diagnosis

    def _give_up(self, reason: str) -> EngineFailedError:
        incident = self._incident_tracker.give_up(reason)
        return EngineFailedError(incident.summary, incident=incident)

    def _publish(self, incident: Incident) -> None:
        self._send(IncidentUpdate(incident))
