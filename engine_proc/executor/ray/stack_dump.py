"""Collects the ranks' stacks from every host. For an incident, each host also probes its links to the others."""

from collections.abc import Collection, Mapping
from typing import Any

from engine_proc.core.faults.hosts import HostLoss, most_cut_off
from engine_proc.executor.ray.host import Host
from engine_wire.transport.reactor import Reactor


class RemoteStackDump:
    def __init__(self, reactor: Reactor, ranks: Mapping[Host, Collection[int]], *, is_for_incident: bool) -> None:
        self.stacks = {rank: "No stack: its host does not answer." for each in ranks.values() for rank in each}
        self.flight_records: dict[int, Any] = {}
        self._reactor = reactor
        self._ranks = ranks
        living = [host for host in ranks if not host.loss]
        probe_addresses = {host.number: host.probe_address for host in living if host.probe_address and is_for_incident}
        self._futures = {host: host.inspect(probe_addresses, may_wake=is_for_incident) for host in living}

    def is_done(self) -> bool:
        if not all(future.done() or host.loss for host, future in self._futures.items()):
            return False
        replies = {host: future.result() for host, future in self._futures.items() if future.done()}
        self._futures = {}
        for reply in replies.values():
            self.stacks |= reply.stacks
            self.flight_records |= reply.flight_records
        living = [host for host in replies if not host.loss]
        self._drop_hosts([(a, b) for a in living for b in living if b.number in replies[a].unreachable])
        return True

    def wait(self) -> dict[int, str]:
        self._reactor.run_until(self.is_done)
        return self.stacks

    def _drop_hosts(self, broken_links: list[tuple[Host, Host]]) -> None:
        """Mark hosts as lost until all the remaining ones reach each other."""
        while broken_links:
            host = most_cut_off(broken_links, {each: len(ranks) for each, ranks in self._ranks.items()})
            names = dict.fromkeys(end.name for link in broken_links if host in link for end in link if end is not host)
            ends = f"{host.name} and {', '.join(names)}"
            host.loss = HostLoss("link", f"The link between hosts {ends} is broken, though the engine reaches them.")
            broken_links = [link for link in broken_links if host not in link]
