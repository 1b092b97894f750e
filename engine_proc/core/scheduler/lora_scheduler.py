"""Which adapters may run: --max-loras at a time, in turns.

A turn lasts while the adapter has a running request. While another adapter waits for a slot, a turn takes only the
requests that had arrived when it began, so it ends, and no adapter starves. Requests for the base model never wait
for a slot.
"""

from collections.abc import Iterable, Iterator

from engine_proc.core.scheduler.group import SequenceGroup


class LoraScheduler:
    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._last_arrivals: dict[int, int] = {}  # when each turn began, by adapter, oldest first

    def __len__(self) -> int:
        return len(self._last_arrivals)

    def has_slot(self, group: SequenceGroup) -> bool:
        return group.adapter is None or group.adapter in self._last_arrivals or len(self) < self._num_slots

    def eligible(self, waiting: Iterable[SequenceGroup]) -> Iterator[SequenceGroup]:
        """Those that may start, in order of rank."""
        is_slot_awaited = False
        for group in waiting:
            if not self.has_slot(group):
                is_slot_awaited = True
            elif (
                not is_slot_awaited
                or group.adapter is None
                or group.priority_key[1] <= self._last_arrivals[group.adapter]
            ):
                yield group

    def begin(self, group: SequenceGroup, num_arrivals: int) -> None:
        """Its adapter holds a slot from now on, for this plan at least."""
        if group.adapter is not None:
            self._last_arrivals.setdefault(group.adapter, num_arrivals)

    def end_idle(self, running: Iterable[SequenceGroup]) -> None:
        """Between plans, so that a slot that falls free is offered to the first in line."""
        if self._last_arrivals:
            busy = {group.adapter for group in running}
            self._last_arrivals = {each: last for each, last in self._last_arrivals.items() if each in busy}

    def end_oldest(self) -> int:
        """The caller displaces that adapter's requests."""
        adapter = next(iter(self._last_arrivals))
        del self._last_arrivals[adapter]
        return adapter
