"""What runs after a fault, and what is done about it. It stands in front of the scheduler:

    plan = recovery.plan(epoch, tp)
    outcome = recovery.commit(plan, samples)    # or: remedy = recovery.abandon(plan, verdict)

While all is well it adds nothing. After a fault it lets only the inquest's suspects run, or a control.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from engine_proc.core.faults.canary import CanaryRun
from engine_proc.core.faults.diagnosis import Diagnosis
from engine_proc.core.faults.row_faults import RowFault, RowFaults
from engine_proc.core.scheduler.scheduler import Scheduler
from engine_wire.faults.canary import CANARY_PREFIX
from engine_wire.faults.isolator import MAX_FRUITLESS_RECOVERIES, FaultIsolator
from engine_wire.faults.poison_streak import Streak
from engine_wire.messages.client_messages import Output, Request
from engine_wire.messages.rank_messages import Row, StepPlan
from engine_wire.messages.row_results import (
    Deferred,
    RowError,
    RowResult,
)

_CANARY_ID = f"{CANARY_PREFIX}ranks"
_FAULTS_TO_RELOAD = MAX_FRUITLESS_RECOVERIES - 1
_SMALLER_FOR_STEPS = 1000


class RecoveryAction(enum.Enum):
    REPLACE = enum.auto()  # new ranks take over the weights and the cache, where those outlive a rank
    RELOAD = enum.auto()  # new ranks start from the checkpoint, in case that memory is what is wrong
    SHRINK = enum.auto()  # do without the culprits
    GIVE_UP = enum.auto()


@dataclass
class Outcome:
    outputs: tuple[Output, ...] = ()
    # A guilty request is still in the scheduler. With a row fault, it was found by that and not by probing.
    guilty: dict[str, RowFault | None] = field(default_factory=dict)
    mended: list[RowFault] = field(default_factory=list)  # these rows passed when they ran again
    has_canary_passed: bool = False  # whole: this was its last step


class Recovery:
    def __init__(self, scheduler: Scheduler, on_server_fault: Callable[[], None] = lambda: None) -> None:
        self.canaries: Sequence[Request] = ()  # no step is planned until they are set
        self.max_tokens: int | None = None  # in a step, while steps are kept small
        self._smaller_until_step = 0
        self._acquitted_at_step: int | None = None
        self._scheduler = scheduler
        self._on_server_fault = on_server_fault
        self._isolator = FaultIsolator(newest_first=True, on_server_fault=on_server_fault)
        self._row_faults = RowFaults(scheduler, self._isolator)
        # A suspect is cleared once each of these choices of it has computed this many tokens.
        self._failed_ends: dict[str, dict[int, int]] = {}
        self._hung: set[str] = set()  # suspects whose step hung
        self._slow: set[str] = set()  # requests whose step then did need the longer timeout
        self._canary: CanaryRun | None = None
        self._streak = Streak(on_server_fault)
        self._must_reload = False
        self._failed_starts: dict[int, int] = {}  # by rank, in a row

    @property
    def has_work(self) -> bool:
        return bool(self.canaries) and (self._scheduler.has_work or self._isolator.is_open)

    @property
    def is_open(self) -> bool:
        return self._isolator.is_open

    def plan(self, epoch: int, tp: int) -> StepPlan:
        scheduler = self._scheduler
        if self._isolator.needs_canary:
            canary = self._canary = self._canary or self._next_canary()
            rows = canary.next_rows(scheduler.token_budget(self.max_tokens), min(tp, scheduler.max_rows))
            return scheduler.plan_canary(epoch, rows, canary.metadata)
        if scheduler.num_steps >= self._smaller_until_step:
            self.max_tokens = None
        return scheduler.plan(epoch, only=self._isolator.suspects, max_tokens=self.max_tokens)

    def prompt_of(self, request_id: str) -> Sequence[int]:
        return self._canary.prompt if self._canary else self._scheduler.prompt_of(request_id)

    def timeout_multiplier(self, plan: StepPlan) -> int:
        """What has hung once gets twice as long, in case it is only slow."""
        excused = (self._hung or self._slow) and self._hung | self._slow
        return 2 if excused and any(row.request_id in excused for row in plan.rows) else 1

    def objection(self, plan: StepPlan, results: Sequence[RowResult]) -> Diagnosis | None:
        """Return the fault that a control's step shows, though every rank has answered.

        A failed row is a fault of the ranks; if others pass, of the one that sampled it. And a control that passes
        does not prove much when every caller's request fails, so the ranks are then reloaded to make sure.
        """
        if self._canary is None:
            return None
        if errors := {rank: each.message for rank, each in enumerate(results) if isinstance(each, RowError)}:
            summary = f"A control, which belongs to no request, failed. {errors[min(errors)]}"
            return Diagnosis("rank_error", tuple(sorted(errors)) if len(errors) < len(results) else (), summary, 0.0)
        if not (self._isolator.has_accused and self._streak.is_at_limit):
            return None
        summary = (
            f"{self._streak.length + 1} requests in a row have failed alone, and none has got as far meanwhile. "
            "The fault may be the server's, so it reloads the model and lifts their convictions."
        )
        self._streak.doubt()
        self._must_reload = True
        return Diagnosis("rank_error", (), summary, 0.0)

    def commit(
        self,
        plan: StepPlan,
        results: Sequence[RowResult],
        *,
        was_slow: bool = False,
    ) -> Outcome:
        """A step that `was_slow` would have been taken for a hang, but for its patience."""
        self._failed_starts = {}
        if self._canary:
            return self._commit_canary(plan, self._canary)
        outcome = Outcome(self._scheduler.commit(plan, results))
        was_probing = self._isolator.is_probing
        if self._streak.is_watching:
            ended = {(each.request_id, each.choice) for each in outcome.outputs if each.finish_reason}
            for row in plan.rows:
                if (row.request_id, row.choice) in ended:
                    self._streak.pass_request(row.end)
        failed = [each for each in results if isinstance(each, RowError)]
        if len(failed) < len(plan.rows):
            self._isolator.pass_step()
        if failed or self._row_faults.by_request or self._failed_ends:
            self._review_rows(plan.rows, results, outcome)
        if was_slow or self._slow:
            self._slow |= {row.request_id for row in plan.rows if was_slow}
            self._slow = self._slow & self._scheduler.groups.keys()
        if was_probing and not self._isolator.is_open:
            self._acquitted_at_step = plan.step
        return outcome

    def abandon(self, plan: StepPlan | None, diagnosis: Diagnosis) -> RecoveryAction:
        """With no plan, the fault came between steps."""
        request_ids = list(dict.fromkeys(row.request_id for row in plan.rows)) if plan else []
        is_weak, must_reload = diagnosis.is_from_outside, self._must_reload
        self._canary, self._must_reload = None, False
        if plan:
            self._scheduler.abandon(plan)
            is_weak |= self._shrink_steps(plan, diagnosis)
        if plan and not is_canary(plan):
            for row in plan.rows:
                ends = self._failed_ends.setdefault(row.request_id, {})
                ends[row.choice] = max(row.end, ends.get(row.choice, 0))
            if diagnosis.kind in ("rank_hung", "link") and not diagnosis.is_from_outside:
                self._hung.update(request_ids)
        self._isolator.fail(request_ids, (diagnosis.kind, diagnosis.ranks), is_weak=is_weak)
        if self._isolator.is_hopeless:
            return RecoveryAction.GIVE_UP
        return (
            RecoveryAction.RELOAD
            if must_reload or self._isolator.num_fruitless == _FAULTS_TO_RELOAD
            else RecoveryAction.REPLACE
        )

    def fail_start(self, diagnosis: Diagnosis, tp: int) -> RecoveryAction:
        """New ranks did not get as far as their first step."""
        action = self.abandon(None, diagnosis)
        self._failed_starts = {rank: self._failed_starts.get(rank, 0) + 1 for rank in diagnosis.ranks}
        is_lost = min(self._failed_starts.values(), default=0) >= (3 if diagnosis.is_from_outside else 2)
        if action is RecoveryAction.GIVE_UP or not is_lost or len(diagnosis.ranks) == tp:
            return action
        self._failed_starts = {}
        self._on_server_fault()
        return RecoveryAction.SHRINK

    def resize(self, num_blocks: int, num_swap_blocks: int) -> None:
        """Other ranks have a new, empty cache. What the old ones held against any request no longer counts."""
        self._scheduler.resize(num_blocks, num_swap_blocks)
        self._canary = None
        for request_id in list(self._failed_ends):
            self._acquit(request_id)

    def remove(self, request_id: str) -> None:
        self._scheduler.remove(request_id)
        self._row_faults.by_request.pop(request_id, None)
        self._acquit(request_id)

    def _next_canary(self) -> CanaryRun:
        cache, request = self._scheduler.cache, self.canaries[self._isolator.num_failed_canaries % len(self.canaries)]
        return CanaryRun(replace(request, request_id=_CANARY_ID), cache.first_canary_block, cache.block_size)

    def _commit_canary(self, plan: StepPlan, canary: CanaryRun) -> Outcome:
        self._scheduler.commit_canary(plan)
        if not canary.is_last(plan.rows[0]):
            canary.advance(plan.rows[0])
            return Outcome()
        self._canary = None
        guilty = {each: self._row_faults.by_request.get(each) for each in self._isolator.pass_canary()}
        for request_id, fault in guilty.items():
            self._scheduler.distrust(request_id)
            self._streak.convict(fault.row.end if fault else max(self._failed_ends[request_id].values()))
            self.max_tokens = None
        return Outcome(guilty=guilty, has_canary_passed=True)

    def _review_rows(self, rows: Sequence[Row], results: Sequence[RowResult], outcome: Outcome) -> None:
        first_failures: dict[str, tuple[Row, str]] = {}
        for row, result in zip(rows, results, strict=True):
            if isinstance(result, RowError):
                first_failures.setdefault(row.request_id, (row, result.message))
            elif not isinstance(result, Deferred):
                self._pass_row(row, outcome)
        for row, error in first_failures.values():
            self._row_faults.fail(row, error)
        for request_id in [*self._failed_ends, *self._row_faults.by_request]:
            if request_id not in self._scheduler.groups:  # it was cut short
                self.remove(request_id)

    def _pass_row(self, row: Row, outcome: Outcome) -> None:
        if fault := self._row_faults.mend(row):
            outcome.mended.append(fault)
        ends = self._failed_ends.get(row.request_id, {})
        if row.choice in ends and row.end >= ends[row.choice]:
            del ends[row.choice]
            if not ends:
                self._acquit(row.request_id)

    def _acquit(self, request_id: str) -> None:
        self._failed_ends.pop(request_id, None)
        self._hung.discard(request_id)
        self._isolator.clear(request_id)

    def _shrink_steps(self, plan: StepPlan, diagnosis: Diagnosis) -> bool:
        """Do so if size seems to be the cause: memory ran out again, or every part passed and the whole has not."""
        indivisible = max((image.cost for row in plan.rows for image in row.images), default=0)
        num_tokens = sum(row.cost for row in plan.rows) - indivisible
        has_passed_in_parts = self._acquitted_at_step == plan.step - 1 and not is_canary(plan)
        is_too_large = (diagnosis.is_out_of_memory and self.is_open) or has_passed_in_parts
        if is_too_large and num_tokens > 1:
            self.max_tokens, self._smaller_until_step = num_tokens // 2, plan.step + _SMALLER_FOR_STEPS
            return True
        return False


def is_canary(plan: StepPlan) -> bool:
    return bool(plan.rows) and plan.rows[0].request_id == _CANARY_ID
