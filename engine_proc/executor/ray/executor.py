"""A Ray cluster as a site: which ranks sit on which host, and for how long it is worth waiting for seats."""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from engine_proc.core.faults.diagnosis import name_ranks
from engine_proc.executor.ray.host import Host
from engine_proc.executor.ray.host_pool import HostPool
from engine_proc.executor.ray.ranks import RemoteRanks, Seating
from engine_wire.errors import StartupError
from engine_wire.messages.client_messages import Notice
from engine_wire.messages.launch import EngineLaunch
from engine_wire.messages.status import Backends
from engine_wire.transport.reactor import Reactor

_RETURN_S = 5.0  # for Ray to free the seats of actors that have just ended
_NO_SEATS_S = 60.0  # with none at all, a wait costs nothing
_RETRY_S = 0.3
_MAX_ATTEMPTS = 4
_SURVEY_TICKS = 10


class RayExecutor:
    def __init__(self, reactor: Reactor, launch: EngineLaunch, notify: Callable[[Notice], None]) -> None:
        if launch.config.collectives == "shm" or launch.config.ranks_per_gpu > 1:
            raise StartupError("--collectives shm and --ranks-per-gpu need --distributed-executor-backend mp.")
        self._reactor = reactor
        self._launch = launch
        self._notify = notify
        self._roster = HostPool(reactor, launch, notify)
        self.device, self.channel = self._roster.device, self._roster.ranks_channel
        self._seating: Seating = {}
        self._is_seating = True
        self._backends = launch.earlier_backends
        reactor.every(_SURVEY_TICKS, self._look_for_seats)

    @property
    def has_lost_device_slots(self) -> bool:
        return not all(_is_sound(*place) for place in self._seating.values())

    @property
    def can_grow(self) -> bool:
        return len(self._seating) < self._launch.config.tp <= self._roster.num_device_slots

    def drop_device_slots(self, ranks: Collection[int]) -> None:
        """They stay reserved while their host does, or Ray would offer them again."""
        for host, device_slot in map(self._seating.__getitem__, ranks):
            host.device_slots = [each for each in host.device_slots if each != device_slot]
            if not host.device_slots:
                host.refuse("its ranks keep failing as they start")

    def prepare_ranks(self) -> tuple[RemoteRanks, Backends]:
        """At the first start somebody is watching, and wants an error sooner than other hosts or fewer ranks."""
        is_first, self._is_seating = not self._seating and self._launch.predecessor is None, True
        proven = {host for host, _ in self._seating.values()}
        self._roster.forgive_links()
        for _ in range(1 if is_first else _MAX_ATTEMPTS):
            self._find_seats(is_first=is_first)
            self._seat_ranks()
            launch = replace(self._launch, config=replace(self._launch.config, tp=len(self._seating)))
            ranks = RemoteRanks(self._reactor, launch, self._seating)
            if backends := ranks.prepare(self.device, self._backends):
                unproven_ranks = tuple(rank for rank, (host, _) in self._seating.items() if host not in proven)
                ranks.unproven_ranks = unproven_ranks if len(unproven_ranks) < ranks.tp else ()
                self._is_seating, self._backends = False, backends
                return ranks, backends
        raise StartupError(
            " ".join(dict.fromkeys(host.loss.account for host, _ in self._seating.values() if host.loss))
        )

    def close(self) -> None:
        self._roster.close()

    def _find_seats(self, *, is_first: bool) -> None:
        roster, reactor, tp = self._roster, self._reactor, self._launch.config.tp
        start, patience_s = reactor.ticks, 0.0 if self._seating else _RETURN_S
        while True:
            waited_s = reactor.seconds_since(start)
            if any(host.loss and host.loss.is_host_sound for host in roster.hosts.values()):
                patience_s = waited_s + _RETURN_S
            roster.release_lost()
            roster.hire(takes_any=waited_s >= min(patience_s, _NO_SEATS_S) and not is_first)
            losses = [host.loss for host in roster.hosts.values() if host.loss]
            if is_first and losses:
                raise StartupError(losses[0].account)
            is_settled = waited_s >= patience_s and not losses and (roster.num_device_slots or is_first)
            if roster.num_device_slots >= tp or is_settled or waited_s >= _NO_SEATS_S:
                break
            reactor.run_until(lambda: False, _RETRY_S)
        if roster.num_device_slots < (tp if is_first else 1):
            [(resource, count)] = roster.device_slot.items()
            raise StartupError(
                f"The Ray cluster has too few free seats: --tp {tp} needs {tp} of {count} {resource} each, on nodes "
                "that answer. See `ray status`."
            )

    def _seat_ranks(self) -> None:
        """If as many fit as before, those that still have their seats keep them, and so their fork servers."""
        places = [(host, device_slot) for host in self._roster.ready for device_slot in host.device_slots][
            : self._launch.config.tp
        ]
        is_same_size = len(places) == len(self._seating)
        kept = {rank: place for rank, place in self._seating.items() if is_same_size and place in places}
        free = (place for place in places if place not in kept.values())
        self._seating = {rank: kept.get(rank) or next(free) for rank in range(len(places))}
        for host in self._roster.ready:
            if ranks := tuple(rank for rank, place in self._seating.items() if place[0] is host):
                self._notify(Notice(f"{name_ranks(ranks)} will run on {host.name}", ranks=ranks))

    def _look_for_seats(self) -> None:
        """In the background, while there are fewer ranks than --tp and all of those are well."""
        if not self._is_seating and len(self._seating) < self._launch.config.tp and not self.has_lost_device_slots:
            self._roster.release_lost()
            self._roster.survey(takes_any=False)


def _is_sound(host: Host, device_slot: int) -> bool:
    return not host.loss and device_slot in host.device_slots
