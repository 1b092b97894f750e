"""The hosts that we hold, and the hiring of more while there are fewer seats than --tp."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from engine_proc.core.faults.hosts import HostLoss, pack
from engine_proc.executor.device import choose_device
from engine_proc.executor.ray.host import Host
from engine_proc.executor.ray.messages import (
    Declined,
    FromAgent,
    Hello,
    Hire,
    Hired,
    HostSnapshot,
    Inspected,
    Introduction,
    Node,
    Release,
    Survey,
    ToAgent,
    Vacancies,
)
from engine_proc.executor.ray.placer_link import PlacerLink
from engine_wire.faults.incidents import IncidentKind
from engine_wire.messages.client_messages import Failure, Notice
from engine_wire.messages.launch import EngineLaunch
from engine_wire.messages.rank_messages import FromRank, ToRank
from engine_wire.transport.channel import TcpListener
from engine_wire.transport.reactor import TICK_S, Reactor

_SURVEY_TIMEOUT_S = 10.0
_MIN_TIMEOUT_S = 1.5
_LEASE_TIMEOUTS = 5
_FIRST_SHUNNING_S, _LONGEST_SHUNNING_S = 5.0, 300.0  # it doubles with each loss of a node
_UNFIT_SHUNNING_S = 3600.0  # for a node whose ranks cannot start, since each try pauses all streams


class _Shunning(NamedTuple):
    cause: IncidentKind
    until_tick: float


class HostPool:
    def __init__(self, reactor: Reactor, launch: EngineLaunch, notify: Callable[[Notice], None]) -> None:
        self.hosts: dict[int, Host] = {}  # by number. A lost one stays until it is released.
        self._reactor = reactor
        self._launch = launch
        self._notify = notify
        self._placer = PlacerLink(reactor, launch, self._hear_placer)
        config, joined = launch.config, self._placer.joined
        earlier = launch.earlier_backends  # the cluster may have lost its GPUs for the moment
        self.device = earlier.device if earlier else choose_device(config, reactor, joined.num_gpus)
        self.device_slot = {"GPU": 1} if self.device == "cuda" else {"CPU": config.threads_per_rank or 1}
        self.ranks_channel: TcpListener[ToRank, FromRank] = TcpListener(FromRank, reactor, joined.own_ip)
        self._channel: TcpListener[ToAgent, FromAgent] = TcpListener(FromAgent, reactor, joined.own_ip)
        self._channel.admitted = self.ranks_channel.admitted
        self._timeout_s = max(_MIN_TIMEOUT_S, config.hang_timeout_s(self.device))
        self._numbers = itertools.count()
        self._shunned: dict[Node, _Shunning] = {}
        self._num_losses: Counter[Node] = Counter()
        self._is_surveying = self._takes_any = False
        reactor.watch(self._channel.socket, self._hear_agents)
        reactor.every(1, self._tick)

    @property
    def ready(self) -> list[Host]:
        return [host for host in self.hosts.values() if host.is_ready and not host.loss]

    @property
    def num_device_slots(self) -> int:
        return sum(len(host.device_slots) for host in self.ready)

    def survey(self, *, takes_any: bool) -> None:
        """Begin to hire all the seats that are missing, or else any of them. With none, a shunned node will do."""
        self._takes_any = takes_any
        if self._num_missing() > 0 and not self._is_surveying:
            self._is_surveying = True
            self._placer.send(Survey(self.device_slot, self._shunned_now() if self.num_device_slots else []))

    def hire(self, *, takes_any: bool) -> None:
        """The same, and wait for the outcome."""
        if self._placer.has_ended:
            self._lose_placer()
            self.release_lost()
            self._placer = PlacerLink(self._reactor, self._launch, self._hear_placer)
        reactor, placer, hosts = self._reactor, self._placer, self.hosts.values()
        self.survey(takes_any=takes_any)
        if reactor.run_until(lambda: placer.has_ended or not self._is_surveying, _SURVEY_TIMEOUT_S):
            reactor.run_until(lambda: placer.has_ended or all(host.is_ready or host.loss for host in hosts))
        if placer.has_ended or self._is_surveying:
            self._notify(Notice("The process that talks to Ray has ended or stalled.", is_warning=True))
            self._lose_placer()

    def forgive_links(self) -> None:
        """Before a recovery: a node whose link may have been mended is a better bet than fewer ranks."""
        self._shunned = {node: each for node, each in self._shunned.items() if each.cause != "link"}

    def release_lost(self) -> None:
        for number, host in list(self.hosts.items()):
            if host.loss:
                self._release(number)

    def close(self) -> None:
        for host in self.hosts.values():
            host.dismiss()
        self._placer.close()

    def _lose_placer(self) -> None:
        self._placer.close()
        self._is_surveying = False
        for host in self.hosts.values():
            account = f"Our agent on host {host.name} ends with the process that placed it."
            host.loss = host.loss or HostLoss("rank_dead", account, is_host_sound=True)

    def _release(self, number: int) -> None:
        host = self.hosts.pop(number)
        assert host.loss is not None
        host.dismiss()
        self._channel.admitted.discard(host.public_key)
        self._placer.send(Release(number))
        if not host.loss.is_host_sound:
            period_s = min(_FIRST_SHUNNING_S * 2 ** min(self._num_losses[host.node], 16), _LONGEST_SHUNNING_S)
            if host.is_ready and host.loss.kind == "rank_error":
                period_s = _UNFIT_SHUNNING_S
            self._num_losses[host.node] += 1
            self._shunned[host.node] = _Shunning(host.loss.kind, self._reactor.ticks + period_s / TICK_S)
        self._notify(Notice(host.loss.account, is_warning=True))

    def _tick(self) -> None:
        for host in self.hosts.values():
            host.tick()

    def _shunned_now(self) -> list[Node]:
        return [node for node, each in self._shunned.items() if each.until_tick > self._reactor.ticks]

    def _num_missing(self) -> int:
        return self._launch.config.tp - sum(len(host.device_slots) for host in self.hosts.values() if not host.loss)

    def _hear_placer(self, message: Vacancies | Hired | Declined) -> None:
        if isinstance(message, Vacancies):
            self._is_surveying = False
            self._take(dict(message.device_slots))
        elif (host := self.hosts.get(message.host)) and isinstance(message, Declined):
            host.refuse(message.reason)
        elif host and isinstance(message, Hired):
            host.hear()
            host.public_key = message.public_key
            self._channel.admitted.add(host.public_key)
            agents, ranks, lease_s = self._channel, self.ranks_channel, _LEASE_TIMEOUTS * self._timeout_s
            self._placer.send(
                Introduction(message.host, agents.address, agents.public_key, ranks.address, ranks.public_key, lease_s)
            )

    def _take(self, vacancies: dict[Node, int]) -> None:
        shunned = self._shunned_now()
        liked = {node: count for node, count in vacancies.items() if node not in shunned}
        offers = pack(self._num_missing(), liked or vacancies, preferred=[host.node for host in self.ready])
        if self._takes_any or sum(offers.values()) == self._num_missing():
            for node, num_device_slots in offers.items():
                number = next(self._numbers)
                self.hosts[number] = Host(self._reactor, self._channel, number, node, num_device_slots, self._timeout_s)
                self._placer.send(
                    Hire(number, node, {name: num_device_slots * count for name, count in self.device_slot.items()})
                )

    def _hear_agents(self) -> None:
        for peer, (number, message) in self._channel.receive():
            if not (host := self.hosts.get(number)) or host.loss:
                continue
            host.hear(peer)
            match message:
                case HostSnapshot():
                    host.snapshot = message
                case Hello():
                    self._try_links(host)
                    host.door = message.door
                case Inspected():
                    host.take_inspection(message)
                case Notice():
                    self._notify(replace(message, text=f"On {host.name}: {message.text}"))
                case Failure():
                    host.refuse(message.message)
                case _:
                    host.receipt = message

    def _try_links(self, newcomer: Host) -> None:
        def diagnose(answer: Inspected) -> None:
            for number in answer.unreachable:
                if (other := self.hosts.get(number)) and not other.loss:
                    newcomer.refuse(f"it cannot reach host {other.name}")
            newcomer.is_ready = not newcomer.loss

        doors = {number: host.door for number, host in self.hosts.items() if host.door and not host.loss}
        newcomer.inspect(doors, may_wake=False).add_done_callback(lambda answer: diagnose(answer.result()))
