"""What must hold of the scheduler between any two of its calls."""

import itertools
from collections import Counter

from engine_proc.core.scheduler.group import GroupStatus
from engine_proc.core.scheduler.scheduler import Scheduler
from engine_wire.faults.canary import num_canary_blocks
from engine_wire.messages.rank_messages import StepPlan
from engine_wire.options.config import EngineConfig


def audit_blocks(scheduler: Scheduler) -> None:
    cache, groups = scheduler.cache, scheduler.groups.values()
    first_swap_block = cache.first_canary_block + num_canary_blocks(cache.block_size)
    for pool, status, first in [
        (cache.pool, GroupStatus.RUNNING, 0),
        (cache.swap, GroupStatus.SWAPPED, first_swap_block),
    ]:
        tables = [each.block_ids for group in groups if group.status is status for each in group.all_sequences()]
        owners = Counter(block for table in tables for block in table)
        assert pool.num_holders == dict(owners), "reference counts differ from owners"
        everywhere = sorted([*owners, *pool.unheld()])
        assert everywhere == list(range(first, first + pool.num_blocks)), "blocks are not conserved"
    waiting = [group for group in groups if group.status is GroupStatus.WAITING]
    assert not any(each.block_ids for group in waiting for each in group.all_sequences()), (
        "a waiting request holds blocks"
    )

    counts, places = scheduler.counts(), Counter(group.status for group in groups)
    assert [counts.waiting, counts.running, counts.swapped] == [places[status] for status in GroupStatus], (
        "wrong counts"
    )


def audit_plan(scheduler: Scheduler, plan: StepPlan, config: EngineConfig) -> None:
    num_seqs = sum(group.num_seqs for group in scheduler.groups.values() if group.status is GroupStatus.RUNNING)
    assert max(num_seqs, len(plan.rows)) <= config.max_num_seqs, "too many sequences"
    assert sum(len(row.token_ids) for row in plan.rows) <= config.max_num_batched_tokens, "too many tokens"
    costs = sorted(image.cost for row in plan.rows for image in row.images)
    assert sum(costs[:-1]) < config.max_num_batched_tokens, "more than one image over the budget"
    adapters = [row.adapter for row in plan.rows]
    assert len(set(adapters) - {None}) <= config.max_loras, "too many adapters"
    assert len(list(itertools.groupby(adapters))) == len(set(adapters)), "an adapter's rows are apart"


class Fairness:
    """The first by priority soon runs, and nobody is preempted twice unless a better request has gained by it."""

    def __init__(self) -> None:
        self._preempted: set[tuple[int, int]] = set()  # by priority key
        self._passed_over: str | None = None

    def preempted(self, priority_key: tuple[int, int]) -> None:
        assert priority_key not in self._preempted, "preemption in a loop"
        self._preempted.add(priority_key)

    def gained(self, priority_key: tuple[int, int]) -> None:
        self._preempted = {each for each in self._preempted if each < priority_key}

    def stepped(self, passed_over: str | None) -> None:
        """The first by priority may have to wait one step, for blocks that are being swapped out."""
        assert passed_over is None or passed_over != self._passed_over, f"request {passed_over} starves"
        self._passed_over = passed_over
