"""LoRA scheduling: at most --max-loras adapters run at a time, and none starves.

An adapter holds a slot while it has a running request. While another adapter waits, it takes only the requests that
had arrived when it got the slot, so it gives the slot up in the end. Requests for the base model never wait for one.
"""

from collections.abc import Iterable, Iterator

from engine_proc.core.scheduler.group import SequenceGroup


class LoraScheduler:
    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._last_arrivals: dict[int, int] = {}  # by adapter, when it got its slot; oldest first

    def __len__(self) -> int:
        return len(self._last_arrivals)

    def has_slot(self, group: SequenceGroup) -> bool:
        return group.adapter is None or group.adapter in self._last_arrivals or len(self) < self._num_slots

    def eligible(self, waiting: Iterable[SequenceGroup]) -> Iterator[SequenceGroup]:
        """Yield the waiting requests that may start, in order."""
        is_slot_awaited = False
        for group in waiting:
            adapter = group.adapter
            if not self.has_slot(group):
                is_slot_awaited = True
            elif not is_slot_awaited or adapter is None or group.priority_key[1] <= self._last_arrivals[adapter]:
                yield group

    def begin(self, group: SequenceGroup, num_arrivals: int) -> None:
        """Give the request's adapter a slot, for this plan at least."""
        if group.adapter is not None:
            self._last_arrivals.setdefault(group.adapter, num_arrivals)

    def end_idle(self, running: Iterable[SequenceGroup]) -> None:
        """Free the slots of adapters with no running request. Call it between plans."""
        if self._last_arrivals:
            busy = {group.adapter for group in running}
            self._last_arrivals = {each: last for each, last in self._last_arrivals.items() if each in busy}

    def end_oldest(self) -> int:
        """Free the slot held longest, and return its adapter. The caller preempts that adapter's requests."""
        adapter = next(iter(self._last_arrivals))
        del self._last_arrivals[adapter]
        return adapter
