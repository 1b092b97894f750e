"""What runs after a fault, and what is done about it. It stands in front of the scheduler:

    plan = recovery.plan(epoch)
    outcome = recovery.commit(plan, samples)    # or: remedy = recovery.abandon(plan, verdict)

While all is well it adds nothing. After a fault it lets only the inquest's suspects run, or a control.
"""

import enum
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from engine_proc.core.scheduler import Scheduler
from engine_proc.core.verdicts import Verdict
from engine_wire.client_messages import Output
from engine_wire.inquest import CONTROL_PREFIX, MAX_FRUITLESS_RECOVERIES, Inquest
from engine_wire.rank_messages import Row, Sample, StepPlan
from engine_wire.sampling_params import SamplingParams

_CONTROL_ID = f"{CONTROL_PREFIX}ranks"
_FAILED_STARTS_TO_SHRINK = 2
_FAULTS_TO_RELOAD = MAX_FRUITLESS_RECOVERIES - 1
_SMALLER_FOR_STEPS = 1000


class Remedy(enum.Enum):
    REPLACE = enum.auto()  # new ranks take over the weights and the cache, where those outlive a rank
    RELOAD = enum.auto()  # new ranks start from the checkpoint, in case that memory is what is wrong
    SHRINK = enum.auto()  # fewer ranks
    GIVE_UP = enum.auto()


@dataclass(frozen=True)
class RowFault:
    row: Row
    error: str


@dataclass
class Outcome:
    outputs: tuple[Output, ...] = ()
    # A guilty request is still in the scheduler. With a row fault, it was found by that and not by probing.
    guilty: dict[str, RowFault | None] = field(default_factory=dict)
    mended: list[RowFault] = field(default_factory=list)  # these rows passed when they ran again


class Recovery:
    def __init__(self, scheduler: Scheduler, vocab_size: int) -> None:
        self._scheduler = scheduler
        self._vocab_size = vocab_size
        self._inquest = Inquest(newest_first=True)
        self._failed_ends: dict[str, int] = {}  # a suspect is cleared once it has computed this many tokens
        self._row_faults: dict[str, RowFault] = {}
        self._control_token_id = 0
        self._num_failed_starts = 0
        self._has_hung = False
        self._acquitted_at_step: int | None = None
        self._smaller_steps: tuple[int, int] | None = None  # their most tokens, and the last of them

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work or self._inquest.is_open

    @property
    def is_open(self) -> bool:
        return self._inquest.is_open

    @property
    def patience(self) -> int:
        """What has hung once gets twice as long, in case it was only slow."""
        return 2 if self._has_hung and not self._inquest.needs_control else 1

    def plan(self, epoch: int) -> StepPlan:
        scheduler = self._scheduler
        if self._inquest.needs_control:
            spare_block = scheduler.blocks.use().total_blocks  # ranks allocate one more than the pool has
            row = Row(_CONTROL_ID, 0, (self._control_token_id,), (spare_block,), SamplingParams(temperature=0))
            return StepPlan(epoch, scheduler.num_steps + 1, (row,))
        if self._smaller_steps and scheduler.num_steps >= self._smaller_steps[1]:
            self._smaller_steps = None
        max_tokens = self._smaller_steps[0] if self._smaller_steps else None
        return scheduler.plan(epoch, only=self._inquest.suspects, max_tokens=max_tokens)

    def objection(self, plan: StepPlan, samples: Mapping[int, Sample | str]) -> Verdict | None:
        """A control whose row fails is a fault of the ranks, not of any request."""
        if is_control(plan) and isinstance(error := samples[0], str):
            return Verdict("rank_error", (), f"A step of one token that belongs to no request failed. {error}", 0.0)
        return None

    def commit(self, plan: StepPlan, samples: Mapping[int, Sample | str]) -> Outcome:
        self._num_failed_starts = 0
        if is_control(plan):
            guilty = {each: self._row_faults.get(each) for each in self._inquest.pass_control()}
            if guilty:
                self._smaller_steps = None
            return Outcome(guilty=guilty)
        outcome = Outcome(self._scheduler.commit(plan, samples))
        was_probing = self._inquest.is_probing
        for index, row in enumerate(plan.rows):
            if isinstance(error := samples.get(index), str):
                self._fail_row(RowFault(row, error))
            else:
                self._inquest.pass_step()
                if self._row_faults or self._failed_ends:
                    self._pass_row(row, outcome)
        if not self._inquest.is_open:
            self._has_hung = False
            if was_probing:
                self._acquitted_at_step = plan.step
        return outcome

    def abandon(self, plan: StepPlan | None, verdict: Verdict) -> Remedy:
        """With no plan, the fault came between steps."""
        rows = plan.rows if plan else ()
        is_weak = verdict.is_from_outside
        if plan and not is_control(plan):
            self._scheduler.abandon(plan)
            self._has_hung |= verdict.kind in ("rank_hung", "link") and not verdict.is_from_outside
            self._failed_ends |= {
                row.request_id: max(row.end, self._failed_ends.get(row.request_id, 0)) for row in rows
            }
            self._choose_control_token(rows)
            num_tokens = sum(len(row.token_ids) for row in rows)
            # Every part passed, and the whole has failed again: its size is to blame.
            is_too_large = verdict.is_out_of_memory or self._acquitted_at_step == plan.step - 1
            if is_too_large and num_tokens > 1:
                self._smaller_steps, is_weak = (num_tokens // 2, plan.step + _SMALLER_FOR_STEPS), True
        self._inquest.fail([row.request_id for row in rows], (verdict.kind, verdict.ranks), is_weak=is_weak)
        if self._inquest.is_hopeless:
            return Remedy.GIVE_UP
        return Remedy.RELOAD if self._inquest.num_fruitless == _FAULTS_TO_RELOAD else Remedy.REPLACE

    def fail_start(self, verdict: Verdict, tp: int) -> Remedy:
        """New ranks did not get as far as their first step."""
        remedy = self.abandon(None, verdict)
        self._num_failed_starts += 1
        can_do_without = 0 < len(verdict.ranks) < tp
        if remedy is Remedy.GIVE_UP or not can_do_without or self._num_failed_starts < _FAILED_STARTS_TO_SHRINK:
            return remedy
        self._num_failed_starts = 0
        return Remedy.SHRINK

    def resize(self, num_blocks: int) -> None:
        """Other ranks have a new, empty cache. What the old ones held against any request no longer counts."""
        self._scheduler.resize(num_blocks)
        for request_id in list(self._failed_ends):
            self._forget(request_id)

    def remove(self, request_id: str) -> None:
        self._scheduler.remove(request_id)
        self._forget(request_id)

    def _forget(self, request_id: str) -> None:
        self._row_faults.pop(request_id, None)
        self._failed_ends.pop(request_id, None)
        self._inquest.clear(request_id)

    def _fail_row(self, fault: RowFault) -> None:
        if fault.row.request_id in self._row_faults:
            self._choose_control_token((fault.row,))
            self._inquest.accuse(fault.row.request_id)
        self._row_faults[fault.row.request_id] = fault

    def _pass_row(self, row: Row, outcome: Outcome) -> None:
        if (fault := self._row_faults.get(row.request_id)) and row.end >= fault.row.end:
            outcome.mended.append(self._row_faults.pop(row.request_id))
        if row.end >= self._failed_ends.get(row.request_id, row.end + 1):
            del self._failed_ends[row.request_id]
            self._inquest.clear(row.request_id)

    def _choose_control_token(self, rows: tuple[Row, ...]) -> None:
        """If one token is what fails, the control must not hold it."""
        suspect = set(itertools.chain.from_iterable(row.token_ids for row in rows))
        self._control_token_id = next((each for each in range(self._vocab_size) if each not in suspect), 0)


def is_control(plan: StepPlan) -> bool:
    return plan.rows[0].request_id == _CONTROL_ID
