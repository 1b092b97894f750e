"""Ranks on other hosts, as their agents last saw them."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from engine_proc.core.faults.diagnosis import Diagnosis, name_ranks
from engine_proc.core.kv_cache.sizing import block_bytes_by_rank
from engine_proc.executor.ray.host import Host
from engine_proc.executor.ray.messages import Order, Prepare, RankSnapshot, Start, Started, Store, StoreTokenizer
from engine_proc.executor.ray.stack_dump import Inquiry
from engine_wire.faults.progress import ProgressSlot
from engine_wire.messages.launch import EngineLaunch, Prepared
from engine_wire.messages.rank_messages import StepPlan
from engine_wire.messages.status import Backends, Device
from engine_wire.model.lora import stored_bytes
from engine_wire.system.processes import ProcessState
from engine_wire.text.shared_tokenizer import is_written, read_tokenizer
from engine_wire.transport.reactor import Reactor

Seating = dict[int, tuple[Host, int]]  # by rank

_PIECE_BYTES = 2**22  # heartbeats wait behind one
_UNSEEN = RankSnapshot(None, ProcessState(0))


class RemoteRanks:
    """No method raises for a lost host. It returns, and `diagnose_hosts` tells of the loss."""

    def __init__(self, reactor: Reactor, launch: EngineLaunch, seating: Seating) -> None:
        self.tp, self.num_threads = len(seating), launch.config.threads_per_rank or 1
        self.pids: dict[int, int] = {}
        self.unproven_ranks: tuple[int, ...] = ()
        self._reactor = reactor
        self._launch = launch
        self._seating = seating
        self._device_slots: dict[Host, dict[int, int]] = {}  # by rank. The host of rank 0 comes first.
        for rank, (host, device_slot) in seating.items():
            self._device_slots.setdefault(host, {})[rank] = device_slot
        self._epoch = -1
        self._last_inquiry: Inquiry | None = None

    def prepare(self, device: Device, earlier: Backends | None) -> Backends | None:
        """Wait until every host can fork its ranks. None if one is lost, or would compute otherwise than the rest."""
        config, spec = self._launch.config, self._launch.spec
        if spec.tokenizer_fd >= 0:
            self._send_tokenizer([host for host in self._device_slots if not host.has_tokenizer])
        self._order(
            {
                host: Prepare(config, spec, device, self.num_threads, device_slots)
                for host, device_slots in self._device_slots.items()
            }
        )
        found = {host: host.receipt.backends for host in self._device_slots if isinstance(host.receipt, Prepared)}
        first = earlier or next(iter(found.values()), None)
        for host, backends in found.items():
            if backends != first:
                host.refuse(f"it would use {backends}, and others {first}")
        return None if self.diagnose_hosts() else first

    def start(self, epoch: int, *, reload: bool = False, weights_digest: str = "") -> None:
        first, *others = self._device_slots
        self.pids, self._epoch = {}, epoch
        self._order({first: Start(epoch, reload, weights_digest, None)})
        if isinstance(first.receipt, Started):
            self._order(dict.fromkeys(others, Start(epoch, reload, weights_digest, first.receipt.rendezvous)))
        self.pids = {rank: self.process_state(rank).pid for rank in self._seating}

    def maintain(self) -> None:
        """The agents do."""

    def supply_adapters(self, plan: StepPlan) -> None:
        """Each host keeps a copy of the --max-cpu-loras that it used last."""
        wanted = {row.adapter for row in plan.rows if row.adapter is not None}
        for host in self._device_slots:
            for offset in wanted.intersection(host.adapters):
                host.adapters.move_to_end(offset)
        for offset in wanted:
            if lacking := [host for host in self._device_slots if offset not in host.adapters]:
                self._send_adapter(offset, lacking)

    def host_of(self, rank: int) -> str:
        return self._seating[rank][0].name

    def diagnose_hosts(self) -> Diagnosis | None:
        if not (losses := {host: host.loss for host in self._device_slots if host.loss}):
            return None
        ranks = tuple(sorted(rank for host in losses for rank in self._device_slots[host]))
        summary = " ".join(
            f"{loss.account} {name_ranks(self._device_slots[host])} ran on {host.name}."
            for host, loss in losses.items()
        )
        first = next(iter(losses.values()))
        return Diagnosis(first.kind, ranks, summary, first.after_s, is_from_outside=True)

    def has_seen(self, tick: int) -> bool:
        return all(host.snapshot.tick >= tick for host in self._device_slots)

    def free_memory_bytes(self) -> int:
        block_bytes = block_bytes_by_rank(self._launch.config, self._launch.spec)

        def share_of(host: Host) -> float:
            ranks = (rank for rank, (each, _) in self._seating.items() if each.node == host.node)
            return sum(block_bytes[rank] for rank in ranks) / sum(block_bytes)

        return int(min(host.snapshot.free_bytes / share_of(host) for host in self._device_slots))

    def clock_ns(self, rank: int) -> int:
        return self._seating[rank][0].snapshot.clock_ns

    def progress_slot(self, rank: int) -> ProgressSlot:
        return ProgressSlot.copied(self._snapshot_of(rank).progress_slot)

    def process_state(self, rank: int) -> ProcessState:
        return self._snapshot_of(rank).process

    def dump_stacks(self, *, may_wake: bool) -> Inquiry:
        inquiry = Inquiry(self._reactor, self._device_slots, is_for_incident=may_wake)
        self._last_inquiry = inquiry if may_wake else self._last_inquiry
        return inquiry

    def flight_records(self) -> dict[int, Any]:
        return self._last_inquiry.flight_records if self._last_inquiry else {}

    def close(self) -> None:
        """An agent ends its ranks before it starts others, and when it is dismissed."""
        self.pids = {}

    def _snapshot_of(self, rank: int) -> RankSnapshot:
        snapshot = self._seating[rank][0].snapshot
        return snapshot.ranks.get(rank, _UNSEEN) if snapshot.epoch == self._epoch else _UNSEEN

    def _order(self, orders: Mapping[Host, Order]) -> None:
        for host, order in orders.items():
            host.order(order)
        self._reactor.run_until(lambda: all(host.receipt or host.loss for host in orders))

    def _send_tokenizer(self, hosts: Iterable[Host]) -> None:
        fd = self._launch.spec.tokenizer_fd
        self._reactor.run_until(lambda: is_written(fd))
        data = read_tokenizer(fd)
        for start in range(0, len(data), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            self._order(dict.fromkeys(hosts, StoreTokenizer(data[start:end], is_last=end >= len(data))))
        for host in hosts:
            host.has_tokenizer = True

    def _send_adapter(self, offset: int, hosts: Iterable[Host]) -> None:
        fd, config = self._launch.adapters_fd, self._launch.config
        end = offset + stored_bytes(fd, offset, self._launch.spec)
        forgotten: dict[Host, list[tuple[int, int]]] = {}
        for host in hosts:
            host.adapters[offset] = end - offset
            is_full = len(host.adapters) > config.num_cpu_loras
            forgotten[host] = [host.adapters.popitem(last=False)] if is_full else []
        for position in range(offset, end, _PIECE_BYTES):
            data = os.pread(fd, min(_PIECE_BYTES, end - position), position)
            self._order({host: Store(position, data, old * (position == offset)) for host, old in forgotten.items()})
