"""Which requests hold blocks, and which wait.

Requests are ranked by arrival and priority. One that lacks room displaces only those that rank below
it, and the queue is served strictly in order. So the first in rank always advances, and nothing that
was displaced can displace in return. Only so many later arrivals can outrank a request, so none starves.
"""

import bisect
from collections.abc import Callable
from operator import attrgetter

from engine_proc.core.group import Group, Place
from engine_proc.core.kv_cache import KvCache
from engine_wire.config import EngineConfig
from engine_wire.status import RequestCounts

ARRIVALS_PER_PRIORITY = 10_000

_rank_of = attrgetter("rank")


class Placement:
    def __init__(self, config: EngineConfig, cache: KvCache, before: RequestCounts) -> None:
        self.cache = cache
        self.running: list[Group] = []  # both in order of rank
        self.waiting: list[Group] = []  # swapped ones too
        self.outgrown: dict[str, Group] = {}  # these need more than the whole cache
        self._max_num_seqs = config.max_num_seqs
        self._num_arrivals = self._num_swapped = 0
        self._num_preemptions, self._num_swaps = before.preemptions, before.swaps

    def counts(self) -> RequestCounts:
        num_waiting = len(self.waiting) - self._num_swapped
        return RequestCounts(len(self.running), num_waiting, self._num_swapped, self._num_preemptions, self._num_swaps)

    def add(self, group: Group) -> None:
        self._num_arrivals += 1
        group.rank = (self._num_arrivals + ARRIVALS_PER_PRIORITY * group.request.params.priority, self._num_arrivals)
        self._enter(group, Place.WAITING)

    def remove(self, group: Group) -> None:
        group.release(self.cache)
        self._leave(group)
        self.outgrown.pop(group.request_id, None)

    def restart(self, group: Group) -> None:
        """Send it back to the queue with no blocks. It keeps its rank."""
        group.restart(self.cache)
        self._leave(group)
        self._enter(group, Place.WAITING)

    def claim(self, group: Group, may_displace: Callable[[Group], bool] | None = None) -> bool:
        """Give it the blocks and the seats to run in this step, if it can have them."""
        pool = self.cache.pool
        while True:
            prefix = [] if group.place is Place.RUNNING else self._find_prefix(group)
            num_blocks, has_seats = self._needs(group, prefix)
            if has_seats and num_blocks <= pool.num_free:
                self._settle(group, prefix)
                return True
            if self._is_outgrown(group):
                self.outgrown[group.request_id] = group
                return False
            if has_seats and num_blocks <= pool.num_free + pool.num_pending:
                return False  # it can when this step commits
            victim = next((each for each in reversed(self.running) if each is not group), None)
            if not (victim and may_displace and may_displace(victim)):
                return False
            self._preempt(victim)

    def _find_prefix(self, group: Group) -> list[int]:
        first = group.sequences[0]
        is_swapped = group.place is Place.SWAPPED
        return self.cache.find_prefix(first, first.num_computed_tokens if is_swapped else first.num_tokens - 1)

    def _needs(self, group: Group, prefix: list[int]) -> tuple[int, bool]:
        """The blocks that must be free for it, and whether it has its seats.

        A newcomer leaves a block for each running sequence, or its prefill would often be thrown away a step later.
        """
        cache = self.cache
        if group.place is Place.RUNNING:
            return cache.shortage(group.sequences), True
        num_seats = num_owed = 0
        for each in self.running:
            num_seats += each.num_seats
            if each.forks:
                num_owed += each.blocks_for_forks(cache)
            for sequence in each.sequences:
                if sequence.num_tokens > sequence.num_writable_tokens:
                    num_owed += cache.shortage(each.sequences)
                    break
        num_shared = sum(block in cache.pool.num_holders for block in prefix)
        has_seats = num_seats + group.num_seats <= self._max_num_seqs
        return group.num_blocks_to_run - num_shared + num_owed + num_seats, has_seats

    def _is_outgrown(self, group: Group) -> bool:
        cache = self.cache
        if group.place is not Place.RUNNING:
            return group.num_blocks_to_run > cache.pool.num_blocks
        unshared = sum(cache.blocks_for(0, each.num_tokens) for each in group.members())
        return unshared > cache.pool.num_blocks and group.footprint(cache) > cache.pool.num_blocks

    def _settle(self, group: Group, prefix: list[int]) -> None:
        cache = self.cache
        if group.place is Place.SWAPPED:
            cache.swap_in(group.sequences, prefix)
        elif group.place is Place.WAITING:
            cache.start(group.sequences[0], prefix)
            group.branch(cache)
            if group.num_cached_tokens is None:
                group.num_cached_tokens = min(len(prefix) * cache.block_size, len(group.request.prompt_token_ids))
        if group.place is not Place.RUNNING:
            self._leave(group)
            self._enter(group, Place.RUNNING)
        cache.reserve(group.sequences)

    def _preempt(self, group: Group) -> None:
        self._num_preemptions += 1
        if self.cache.swap_out(group.sequences):
            self._num_swaps += 1
            self._leave(group)
            self._enter(group, Place.SWAPPED)
        else:
            self.restart(group)

    def _enter(self, group: Group, place: Place) -> None:
        group.place = place
        self._num_swapped += place is Place.SWAPPED
        if place is not Place.RUNNING:
            group.num_blocks_to_run = group.footprint(self.cache)
        bisect.insort(self._queue_of(group), group, key=_rank_of)

    def _leave(self, group: Group) -> None:
        self._num_swapped -= group.place is Place.SWAPPED
        queue = self._queue_of(group)
        del queue[bisect.bisect_left(queue, group.rank, key=_rank_of)]

    def _queue_of(self, group: Group) -> list[Group]:
        return self.running if group.place is Place.RUNNING else self.waiting
