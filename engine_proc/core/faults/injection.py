"""Fault injection in the engine: which injected faults fire in which step."""

from collections.abc import Callable, Sequence

import msgspec

from engine_wire.faults.injection import Fault, InjectedError, PlannedFault
from engine_wire.messages.rank_messages import StepPlan


class Injector:
    def __init__(self) -> None:
        self.faults: list[Fault] = []

    def arm(self, plan: StepPlan, prompt_of: Callable[[str], Sequence[int]]) -> StepPlan:
        """Return the plan with the faults that are due. One-shot faults for the same rank each take their own step."""
        if not (self.faults and plan.rows):
            return plan
        prompts = [prompt_of(row.request_id) for row in plan.rows]
        due: list[PlannedFault] = []
        used_ranks: set[int | None] = set()
        for fault in list(self.faults):
            if fault.token is not None:
                if rows := tuple(index for index, prompt in enumerate(prompts) if fault.token in prompt):
                    due.append(PlannedFault(fault, rows))
            elif fault.rank not in used_ranks:
                used_ranks.add(fault.rank)
                self.faults.remove(fault)
                due.append(PlannedFault(fault, tuple(range(len(plan.rows)))))
        if any(planned.fault.kind == "engine_raise" for planned in due):
            raise InjectedError
        return msgspec.structs.replace(plan, faults=tuple(due))
