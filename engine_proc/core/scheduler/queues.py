"""Which requests hold blocks, and which wait.

Requests are ranked by arrival and priority. One that lacks room displaces only those that rank below
it. So the first in rank always advances, and nothing that was displaced can displace in return.
Only so many later arrivals can outrank a request, so none starves. Only a wait for an
adapter's turn displaces nobody: see adapter_turns.py.
"""

import bisect
import math
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter

from engine_proc.core.kv_cache.manager import KvCacheManager
from engine_proc.core.scheduler.group import GroupStatus, SequenceGroup
from engine_proc.core.scheduler.lora_scheduler import LoraScheduler
from engine_wire.messages.status import RequestCounts
from engine_wire.options.config import EngineConfig

ARRIVALS_PER_PRIORITY = 10_000
_BULKY_SHARE = 0.25  # of the seats, or of the cache
_MAX_PASSED = 4

_priority_key_of = attrgetter("priority_key")


class RequestQueues:
    def __init__(self, config: EngineConfig, cache: KvCacheManager, before: RequestCounts) -> None:
        self.cache = cache
        self.running: list[SequenceGroup] = []  # both in order of rank
        self.waiting: list[SequenceGroup] = []  # swapped ones too
        self.outgrown: dict[str, SequenceGroup] = {}  # these need more than the whole cache
        self.loras = LoraScheduler(config.max_loras)
        self._max_num_seqs = config.max_num_seqs
        self._num_arrivals = self._num_swapped = 0
        self._num_preemptions, self._num_swaps = before.preemptions, before.swaps

    def counts(self) -> RequestCounts:
        num_waiting = len(self.waiting) - self._num_swapped
        return RequestCounts(len(self.running), num_waiting, self._num_swapped, self._num_preemptions, self._num_swaps)

    def add(self, group: SequenceGroup) -> None:
        self._num_arrivals += 1
        group.priority_key = (
            self._num_arrivals + ARRIVALS_PER_PRIORITY * group.request.params.priority,
            self._num_arrivals,
        )
        self._enter(group, GroupStatus.WAITING)

    def remove(self, group: SequenceGroup) -> None:
        group.release(self.cache)
        self._leave(group)
        self.outgrown.pop(group.request_id, None)

    def restart(self, group: SequenceGroup) -> None:
        """Send it back to the queue with no blocks. It keeps its rank."""
        group.restart(self.cache)
        self._leave(group)
        self._enter(group, GroupStatus.WAITING)

    def claim(self, group: SequenceGroup, may_displace: Callable[[SequenceGroup], bool] | None = None) -> bool:
        """Give it the blocks and the seats to run in this step, if it can have them."""
        if not self.loras.has_slot(group):
            return False
        if (spare := self._spare_blocks(group)) >= 0:
            self._settle(group)
            return True
        if self._is_outgrown(group):
            self.outgrown[group.request_id] = group
            return False
        victims = [each for each in self.running if each is not group and may_displace(each)] if may_displace else []
        if not victims or (group.status is not GroupStatus.RUNNING and self._spare_blocks(group, victims) < 0):
            return False
        while victims and spare + self.cache.pool.num_pending < 0:  # pending blocks are free after this step
            self._preempt(victims.pop())
            spare = self._spare_blocks(group)
        if spare >= 0:
            self._settle(group)
        group.has_made_room = spare < 0 and group.status is not GroupStatus.RUNNING
        return spare >= 0

    def admit(self) -> Iterator[SequenceGroup]:
        """Start what fits, from the head of the queue.

        Others may pass a bulky request, or the server would run empty while it waits. That does not delay
        it: as soon as they are all that is in its way, it displaces them.
        """
        num_passed = 0
        for group in self.loras.eligible(self.waiting.copy()):
            if self.claim(group):
                yield group
            elif num_passed < _MAX_PASSED and self._is_bulky(group) and not self.cache.pool.num_pending:
                num_passed += 1
                self.loras.begin(group, self._num_arrivals)  # or those that pass it could take its adapter's slot
            else:
                return

    def first_waiting(self) -> SequenceGroup | None:
        return next(self.loras.eligible(self.waiting), None)

    def force_lora_slot(self, group: SequenceGroup) -> None:
        """If its adapter has no slot, displace the requests of another."""
        if not self.loras.has_slot(group):
            adapter = self.loras.end_oldest()
            for other in [each for each in self.running if each.adapter == adapter]:
                self._preempt(other)

    def _is_bulky(self, group: SequenceGroup) -> bool:
        share = max(group.num_seqs / self._max_num_seqs, group.num_blocks_to_run / self.cache.pool.num_blocks)
        return share > _BULKY_SHARE and not group.has_run

    def _spare_blocks(self, group: SequenceGroup, without: Collection[SequenceGroup] = ()) -> float:
        """What would be left if it ran, once any `without` had gone. It is minus infinity if it has no seats.

        A newcomer leaves a block for each running sequence, or its prefill would often be thrown away a step later.
        One that has had to wait for the room that it made has left them that block already.
        """
        cache, pool = self.cache, self.cache.pool
        if group.status is GroupStatus.RUNNING:
            return pool.num_free - cache.shortage(group.sequences)
        gone = set(without)
        others = [each for each in self.running if each not in gone]
        num_seqs = sum(each.num_seqs for each in others)
        if num_seqs + group.num_seqs > self._max_num_seqs:
            return -math.inf
        freed = cache.held_only_by(sequence for each in without for sequence in each.sequences)
        num_shared = len((pool.num_holders.keys() & self._find_prefix(group)) - freed)
        num_free = pool.num_free + (len(freed) + pool.num_pending if without else 0)
        margin = 0 if group.has_made_room else num_seqs
        return num_free + num_shared - group.num_blocks_to_run - margin - sum(map(self._owed_to, others))

    def _owed_to(self, group: SequenceGroup) -> int:
        """The blocks that a running request has yet to take, for the tokens that it has already."""
        for_forks = group.blocks_for_forks(self.cache) if group.forks else 0
        return for_forks + (0 if group.has_room() else self.cache.shortage(group.sequences))

    def _find_prefix(self, group: SequenceGroup) -> list[int]:
        first = group.sequences[0]
        is_swapped = group.status is GroupStatus.SWAPPED
        return self.cache.find_prefix(first, first.num_computed_tokens if is_swapped else first.max_cached_tokens)

    def _is_outgrown(self, group: SequenceGroup) -> bool:
        cache = self.cache
        if group.status is not GroupStatus.RUNNING:
            return group.num_blocks_to_run > cache.pool.num_blocks
        unshared = sum(cache.blocks_for(0, each.num_tokens) for each in group.members())
        return unshared > cache.pool.num_blocks and group.footprint(cache) > cache.pool.num_blocks

    def _settle(self, group: SequenceGroup) -> None:
        if group.status is GroupStatus.SWAPPED:
            self.cache.swap_in(group.sequences, self._find_prefix(group))
        elif group.status is GroupStatus.WAITING:
            group.start(self.cache, self._find_prefix(group))
        if group.status is not GroupStatus.RUNNING:
            self._leave(group)
            self._enter(group, GroupStatus.RUNNING)
            self.loras.begin(group, self._num_arrivals)
        self.cache.reserve(group.sequences)

    def _preempt(self, group: SequenceGroup) -> None:
        self._num_preemptions += 1
        if self.cache.swap_out(group.sequences):
            self._num_swaps += 1
            self._leave(group)
            self._enter(group, GroupStatus.SWAPPED)
        else:
            self.restart(group)

    def _enter(self, group: SequenceGroup, status: GroupStatus) -> None:
        group.status, group.has_made_room = status, False
        self._num_swapped += status is GroupStatus.SWAPPED
        if status is not GroupStatus.RUNNING:
            group.num_blocks_to_run = group.footprint(self.cache)
        bisect.insort(self._queue_of(group), group, key=_priority_key_of)

    def _leave(self, group: SequenceGroup) -> None:
        self._num_swapped -= group.status is GroupStatus.SWAPPED
        queue = self._queue_of(group)
        del queue[bisect.bisect_left(queue, group.priority_key, key=_priority_key_of)]

    def _queue_of(self, group: SequenceGroup) -> list[SequenceGroup]:
        return self.running if group.status is GroupStatus.RUNNING else self.waiting
