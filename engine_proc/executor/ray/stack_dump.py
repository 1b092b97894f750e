"""Asking every host for the stacks of its ranks. For an incident, each also tries its links to the others."""

from collections.abc import Collection, Mapping
from typing import Any

from engine_proc.core.faults.hosts import HostLoss, most_cut_off
from engine_proc.executor.ray.host import Host
from engine_wire.transport.reactor import Reactor


class Inquiry:
    def __init__(self, reactor: Reactor, ranks: Mapping[Host, Collection[int]], *, is_for_incident: bool) -> None:
        self.stacks = {rank: "No stack: its host does not answer." for each in ranks.values() for rank in each}
        self.flight_records: dict[int, Any] = {}
        self._reactor = reactor
        self._ranks = ranks
        living = [host for host in ranks if not host.loss]
        doors = {host.number: host.door for host in living if host.door and is_for_incident}
        self._answers = {host: host.inspect(doors, may_wake=is_for_incident) for host in living}

    def is_done(self) -> bool:
        if not all(answer.done() or host.loss for host, answer in self._answers.items()):
            return False
        answers = {host: answer.result() for host, answer in self._answers.items() if answer.done()}
        self._answers = {}
        for answer in answers.values():
            self.stacks |= answer.stacks
            self.flight_records |= answer.flight_records
        living = [host for host in answers if not host.loss]
        self._cut([(a, b) for a in living for b in living if b.number in answers[a].unreachable])
        return True

    def wait(self) -> dict[int, str]:
        self._reactor.run_until(self.is_done)
        return self.stacks

    def _cut(self, broken_links: list[tuple[Host, Host]]) -> None:
        """Give up hosts until all that are left reach each other."""
        while broken_links:
            host = most_cut_off(broken_links, {each: len(ranks) for each, ranks in self._ranks.items()})
            names = dict.fromkeys(end.name for link in broken_links if host in link for end in link if end is not host)
            account = (
                f"The link between hosts {host.name} and {', '.join(names)} is broken, though the engine hears them."
            )
            host.loss = HostLoss("link", account)
            broken_links = [link for link in broken_links if host not in link]
