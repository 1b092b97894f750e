"""Multi-host policy with no I/O: packing ranks onto nodes, and diagnosing a silent host."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, TypeVar

from engine_wire.faults.incidents import IncidentKind

Key = TypeVar("Key")
ProbeResult = Literal["open", "closed", "silent"]  # how a host's kernel responds to a new TCP connection

_FROZEN_TIMEOUT_MULTIPLIER = 3  # an agent whose host answers may only be waiting for a core


class HostLoss(NamedTuple):
    kind: IncidentKind
    summary: str
    after_s: float = 0.0
    is_host_healthy: bool = False  # new ranks may be placed there at once


def pack(num_ranks: int, free_device_slots: Mapping[Key, int], preferred: Collection[Key] = ()) -> dict[Key, int]:
    """Return slots by node, on the fewest nodes. The last is a `preferred` one, or else the smallest with room."""
    free, taken = {node: count for node, count in free_device_slots.items() if count > 0}, {}
    while num_ranks > 0 and free:
        if enough := [node for node in free if free[node] >= num_ranks]:
            node = min(enough, key=lambda each: (each not in preferred, free[each]))
        else:
            node = max(free, key=free.__getitem__)
        taken[node] = min(free.pop(node), num_ranks)
        num_ranks -= taken[node]
    return taken


def diagnose_silence(
    host: str, agent: ProbeResult, node: ProbeResult, silence_s: float, timeout_s: float
) -> HostLoss | None:
    """Diagnose a silent host from the TCP probes of our agent's port and the Ray node's. None means keep waiting."""
    if agent == node == "closed":
        return HostLoss("host_dead", f"Host {host} is down: its Ray node and all our processes have ended.", silence_s)
    if agent == "closed" and (node == "open" or silence_s >= timeout_s):
        summary = f"Our agent on host {host} has ended, and its ranks with it. The host is up."
        return HostLoss("rank_dead", summary, silence_s, is_host_healthy=node == "open")
    if agent == "open" and silence_s >= _FROZEN_TIMEOUT_MULTIPLIER * timeout_s:
        summary = f"Our agent on host {host} has been silent for {silence_s:.1f} s, though the host answers."
        return HostLoss("rank_hung", summary, silence_s, is_host_healthy=True)
    if agent == "silent" and silence_s >= timeout_s:
        cause = "or the host has lost power" if node == "silent" else "though Ray's network reaches it"
        summary = f"No packet has come from host {host} for {silence_s:.1f} s: the link to it is broken, {cause}."
        return HostLoss("link", summary, silence_s)
    return None


def most_cut_off(broken_links: Collection[tuple[Key, Key]], num_ranks: Mapping[Key, int]) -> Key:
    """Return the host to drop: the one with the most broken links, and then the fewest ranks."""
    counts = Counter(host for link in broken_links for host in link)
    return max(counts, key=lambda host: (counts[host], -num_ranks[host]))
