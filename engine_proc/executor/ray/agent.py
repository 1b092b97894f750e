"""The process that stands in for the engine on a host: it starts the ranks there, and looks at them from outside.

It ends, and they with it, when the engine dismisses it or has been silent for its lease.
"""

import contextlib
import mmap
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import NoReturn

from msgspec.structs import replace

from engine_proc.executor.local.ranks import LocalRanks, create_shared_files
from engine_proc.executor.ray.messages import (
    AgentLaunch,
    Dismissed,
    FromAgent,
    Hello,
    HostSnapshot,
    Inspect,
    Inspected,
    Look,
    Order,
    Prepare,
    RankSnapshot,
    Receipt,
    Start,
    Started,
    Store,
    Stored,
    StoreTokenizer,
    ToAgent,
)
from engine_proc.executor.ray.tcp_probe import TcpProbe, listen_at
from engine_proc.executor.weights_guard import WeightsGuard
from engine_wire.errors import StartupError
from engine_wire.messages.client_messages import Failure, Notice, WeightsId
from engine_wire.messages.launch import Prepared, RankLaunch, Rendezvous
from engine_wire.system.processes import become_child
from engine_wire.system.resources import available_memory_bytes
from engine_wire.system.stacks import StackDump
from engine_wire.text.shared_tokenizer import create_tokenizer_file, write_tokenizer
from engine_wire.transport.channel import Dialer
from engine_wire.transport.reactor import Reactor

_MAINTENANCE_TICKS = 10
_KNOCK_TIMEOUT_S = 1.5  # a first packet that is lost is sent again after a second


class Agent:
    def __init__(self, launch: AgentLaunch) -> None:
        self._launch, self._introduction = launch, launch.introduction
        self._reactor = reactor = Reactor()
        keys = launch.keys_for(self._introduction.agents_key)
        self._channel: Dialer[FromAgent, ToAgent] = Dialer(self._introduction.agents_address, ToAgent, keys)
        self._door = listen_at(launch.ip)
        self._door.setblocking(False)
        self._adapters_fd = os.memfd_create("lockstep-adapters")
        self._tokenizer_fd = create_tokenizer_file()
        self._weights: WeightsGuard | None = None
        self._orders: deque[Order] = deque()
        self._inspections: list[Iterator[bool]] = []
        self._preparation: Prepare | None = None
        self._ranks: LocalRanks | None = None
        self._epoch = -1  # while ranks run
        self._heard_at = self._last_look = 0
        reactor.watch(self._channel.socket, self._read)
        reactor.watch(self._door.fileno(), self._answer_door)
        reactor.every(1, self._tick)
        reactor.every(_MAINTENANCE_TICKS, lambda: self._ranks.maintain() if self._ranks else None)

    def run(self) -> NoReturn:
        self._send(Hello(self._door.getsockname()[:2]))
        while True:
            self._reactor.run_until(lambda: self._orders)
            try:
                self._send(self._obey(self._orders.popleft()))
            except StartupError as error:
                self._send(Failure(str(error)))

    def _obey(self, order: Order) -> Receipt:
        match order:
            case Prepare():
                return self._prepare(order)
            case Start():
                return self._start(order)
            case Store():
                return self._store(order)
            case StoreTokenizer(data, is_last):
                write_tokenizer(self._tokenizer_fd, data, is_last=is_last)
                return Stored()

    def _prepare(self, order: Prepare) -> Prepared:
        self._epoch = -1
        if self._ranks is None or order != self._preparation:
            if self._ranks:
                self._ranks.close()
            launch = RankLaunch(
                order.config,
                order.spec if order.spec.tokenizer_fd < 0 else replace(order.spec, tokenizer_fd=self._tokenizer_fd),
                order.device,
                order.num_threads,
                os.getpid(),
                self._introduction.ranks_address,
                create_shared_files(order.config.tp),
                order.device_slots,
                self._adapters_fd,
                self._launch.keys_for(self._introduction.ranks_key),
            )
            self._ranks = None  # in case the next line raises
            self._ranks, self._preparation = LocalRanks(self._reactor, launch, self._send), order
        return Prepared(self._ranks.prepare())

    def _start(self, order: Start) -> Started:
        """Each epoch has a new port to meet at, so a rank of an old one cannot find it."""
        assert self._ranks is not None
        self._epoch = -1
        if order.weights_digest:
            self._check_weights(self._ranks.launch.spec.weight_files, order.weights_digest)
        with listen_at(self._launch.ip) as listener:
            address = order.rendezvous or listener.getsockname()[:2]
            rendezvous = Rendezvous(address, self._launch.interface, listener.fileno())
            self._ranks.start(order.epoch, reload=order.reload, rendezvous=rendezvous)
        self._epoch = order.epoch
        self._send(self._snapshot())
        return Started(address)

    def _check_weights(self, paths: tuple[str, ...], digest: str) -> None:
        self._weights = self._weights or WeightsGuard(self._reactor, paths, WeightsId(digest))
        if not self._weights.are_unchanged():
            raise StartupError(
                f"its weights in {os.path.dirname(paths[0])} differ from those that the server started with"
            )

    def _store(self, order: Store) -> Stored:
        for offset, num_bytes in order.forgotten:
            with mmap.mmap(self._adapters_fd, num_bytes, offset=offset) as pages:
                pages.madvise(mmap.MADV_REMOVE)
        os.pwrite(self._adapters_fd, order.data, order.position)
        return Stored()

    def _snapshot(self) -> HostSnapshot:
        seen = {}
        if (ranks := self._ranks) and self._epoch >= 0:
            for rank in ranks.pids:
                process = ranks.process_state(rank)  # first, so that the slot of one that has ended is its last
                seen[rank] = RankSnapshot(bytes(ranks.progress_slot(rank).words), process)
        return HostSnapshot(self._last_look, self._epoch, seen, time.monotonic_ns(), available_memory_bytes())

    def _inspect(self, order: Inspect) -> Iterator[bool]:
        """It yields until it has answered."""
        reactor, start, ranks = self._reactor, self._reactor.ticks, self._ranks if self._epoch >= 0 else None
        dump = ranks.dump_stacks(may_wake=order.may_wake) if ranks else StackDump[int](reactor, {}, may_wake=False)
        knocks = {host: TcpProbe(door) for host, door in order.doors.items()}
        while not dump.is_done():
            yield True
        while (
            any(each.reply == "silent" for each in knocks.values()) and reactor.seconds_since(start) < _KNOCK_TIMEOUT_S
        ):
            yield True
        unreachable = [host for host, knock in knocks.items() if knock.reply != "open"]
        for knock in knocks.values():
            knock.close()
        records = ranks.flight_records() if ranks and ranks.pids else {}
        self._send(self._snapshot())
        self._send(Inspected(order.number, dump.stacks, records, unreachable))

    def _read(self) -> None:
        for message in self._channel.receive():
            self._heard_at = self._reactor.ticks
            match message:
                case Look(tick):
                    self._last_look = tick
                    self._send(self._snapshot())
                case Inspect():
                    self._inspections.append(self._inspect(message))
                    self._advance_inspections()
                case Dismissed():
                    os._exit(0)
                case _:
                    self._orders.append(message)

    def _tick(self) -> None:
        if self._reactor.seconds_since(self._heard_at) >= self._introduction.lease_s:
            raise SystemExit(f"The engine has been silent for {self._introduction.lease_s:.0f} s: ending the ranks.")
        self._advance_inspections()

    def _advance_inspections(self) -> None:
        self._inspections = [each for each in self._inspections if next(each, False)]

    def _answer_door(self) -> None:
        with contextlib.suppress(OSError):
            self._door.accept()[0].close()

    def _send(self, message: Receipt | Hello | HostSnapshot | Inspected | Notice | Failure) -> None:
        """It raises if the connection has ended, and so ends this process."""
        self._channel.send((self._introduction.host, message))


if __name__ == "__main__":
    Agent(become_child("lockstep-agent", AgentLaunch)).run()
