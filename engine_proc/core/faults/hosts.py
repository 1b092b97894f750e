"""Which hosts to use, and what has become of one that is silent. Both are pure functions."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, TypeVar

from engine_wire.faults.incidents import IncidentKind

Key = TypeVar("Key")
Reply = Literal["open", "closed", "silent"]  # of a host's kernel, to a new TCP connection

_FROZEN_TIMEOUT_MULTIPLIER = 3  # an agent whose host answers may only be waiting for a core


class HostLoss(NamedTuple):
    kind: IncidentKind
    account: str
    after_s: float = 0.0
    is_host_sound: bool = False  # so new ranks may go there at once


def pack(num_ranks: int, free_device_slots: Mapping[Key, int], preferred: Collection[Key] = ()) -> dict[Key, int]:
    """Seats by node, on as few nodes as possible. The last is the smallest that will do, or one that is `preferred`."""
    free, taken = {node: count for node, count in free_device_slots.items() if count > 0}, {}
    while num_ranks > 0 and free:
        if enough := [node for node in free if free[node] >= num_ranks]:
            node = min(enough, key=lambda each: (each not in preferred, free[each]))
        else:
            node = max(free, key=free.__getitem__)
        taken[node] = min(free.pop(node), num_ranks)
        num_ranks -= taken[node]
    return taken


def diagnose_silence(host: str, agent: Reply, node: Reply, silence_s: float, timeout_s: float) -> HostLoss | None:
    """`agent` and `node` are the replies at the ports of our agent there, and of Ray's node."""
    if agent == node == "closed":
        return HostLoss("host_dead", f"Host {host} is down: its Ray node and all our processes have ended.", silence_s)
    if agent == "closed" and (node == "open" or silence_s >= timeout_s):
        account = f"Our agent on host {host} has ended, and its ranks with it. The host is up."
        return HostLoss("rank_dead", account, silence_s, is_host_sound=node == "open")
    if agent == "open" and silence_s >= _FROZEN_TIMEOUT_MULTIPLIER * timeout_s:
        account = f"Our agent on host {host} has been silent for {silence_s:.1f} s, though the host answers."
        return HostLoss("rank_hung", account, silence_s, is_host_sound=True)
    if agent == "silent" and silence_s >= timeout_s:
        cause = "or the host has lost power" if node == "silent" else "though Ray's network reaches it"
        account = f"No packet has come from host {host} for {silence_s:.1f} s: the link to it is broken, {cause}."
        return HostLoss("link", account, silence_s)
    return None


def most_cut_off(broken_links: Collection[tuple[Key, Key]], num_ranks: Mapping[Key, int]) -> Key:
    """The host to do without: that with the most broken links, and then the fewest ranks."""
    counts = Counter(host for link in broken_links for host in link)
    return max(counts, key=lambda host: (counts[host], -num_ranks[host]))
