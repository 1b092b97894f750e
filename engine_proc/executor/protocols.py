"""All that the engine asks of the place where ranks run. There are two such: this host, and a Ray cluster."""

from collections.abc import Collection
from typing import Any, Protocol

from engine_proc.core.faults.diagnosis import Diagnosis
from engine_wire.faults.progress import ProgressSlot
from engine_wire.messages.rank_messages import FromRank, StepPlan, ToRank
from engine_wire.messages.status import Backends, Device
from engine_wire.system.processes import ProcessState
from engine_wire.transport.channel import Listener


class PendingStackDump(Protocol):
    """The stacks of the ranks, on their way."""

    stacks: dict[int, str]

    def is_done(self) -> bool: ...

    def wait(self) -> dict[int, str]: ...


class RankProcesses(Protocol):
    """The rank processes of one seating, through any number of epochs."""

    tp: int
    num_threads: int
    pids: dict[int, int]  # by rank, once they have started
    unproven_ranks: tuple[int, ...]  # ranks on hosts that have joined others, and have yet to show that they work

    def start(self, epoch: int, *, reload: bool = False, weights_digest: str = "") -> None:
        """Replace every rank. The new ones find the old ones' weights and cache, unless they start `afresh`.

        If they will read the weight files, `weights_digest` is that of the engine's. Other hosts' copies must match it.
        """

    def maintain(self) -> None:
        """Call it every second or so."""

    def supply_adapters(self, plan: StepPlan) -> None:
        """Call it before the ranks get the plan."""

    def host_of(self, rank: int) -> str | None:
        """None where there is only the engine's."""

    def diagnose_hosts(self) -> Diagnosis | None:
        """A fault that is no rank's own."""

    def has_seen(self, tick: int) -> bool:
        """Whether the slots and states of all ranks are from that tick of the reactor, or a later one."""

    def free_memory_bytes(self) -> int:
        """As if the ranks shared one host, and each had as little room as the tightest has."""

    def clock_ns(self, rank: int) -> int:
        """The time on the clock by which that rank dates its slot."""

    def progress_slot(self, rank: int) -> ProgressSlot: ...

    def process_state(self, rank: int) -> ProcessState: ...

    def dump_stacks(self, *, may_wake: bool) -> PendingStackDump:
        """That of an incident `may_wake` a rank that is stopped."""

    def flight_records(self) -> dict[int, Any]:
        """Call it after the dump of an incident."""

    def close(self) -> None: ...


class Executor(Protocol):
    """It has seats. A seat is room for one rank: a GPU, or some cores."""

    device: Device

    @property
    def channel(self) -> Listener[ToRank, FromRank]: ...

    @property
    def has_lost_device_slots(self) -> bool:
        """Then the present ranks cannot start again."""

    @property
    def can_grow(self) -> bool:
        """There are fewer ranks than --tp, and now seats for all."""

    def drop_device_slots(self, ranks: Collection[int]) -> None:
        """No rank is to start there again."""

    def prepare_ranks(self) -> tuple[RankProcesses, Backends]:
        """Seat as many as possible, and wait until they can be forked. Close the last ones first."""

    def close(self) -> None: ...
