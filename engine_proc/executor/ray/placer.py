"""The placer: the Ray driver that creates and kills actors for the engine. When it exits, Ray ends its actors."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import msgspec
import ray
from ray._private.state import available_resources_per_node  # marked as an API for developers
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from engine_proc.executor.ray.actor import LockstepHost
from engine_proc.executor.ray.identity import differences, find_interface, fingerprint
from engine_proc.executor.ray.messages import (
    Acquire,
    Acquired,
    AgentConfig,
    Declined,
    FreeSlots,
    FromPlacer,
    Joined,
    ListFreeSlots,
    Node,
    PlacerLaunch,
    Release,
    ToPlacer,
)
from engine_proc.executor.ray.tcp_probe import TcpProbe
from engine_wire.transport.channel import Dialer

_POLL_S = 0.01
_PROBE_TIMEOUT_S = 0.5
_MAX_DIFFERENCES = 3
_ACTOR_VARIABLES = {"RAY_worker_niceness": "0"}  # by default any other process would come before a rank


class Placer:
    def __init__(self, launch: PlacerLaunch, channel: Dialer[FromPlacer, ToPlacer]) -> None:
        self._launch = launch
        self._channel = channel
        self._actors: dict[int, Any] = {}
        self._calls: dict[Any, int] = {}  # the host number of each pending call
        ray.init(address=os.environ.get("RAY_ADDRESS") or "auto", log_to_driver=False, logging_level="ERROR")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # again, since Ray has installed its own handler
        _, own_ip = find_interface(launch.interface, ray.util.get_node_ip_address())
        self._fingerprint = fingerprint(launch.files)
        channel.send(Joined(own_ip, int(ray.cluster_resources().get("GPU", 0))))

    def run(self) -> NoReturn:
        while True:
            self._channel.socket.poll(round(1000 * _POLL_S) if self._calls else None)
            for command in self._channel.receive():
                self._execute(command)
            for call in ray.wait(list(self._calls), timeout=0)[0]:
                self._finish(self._calls.pop(call), call)

    def _execute(self, command: ToPlacer) -> None:
        match command:
            case ListFreeSlots():
                self._channel.send(FreeSlots(_reachable(list(_free_slots(command)))))
            case Acquire(host, node, resources):
                options = ray.remote(LockstepHost).options(
                    num_cpus=resources.get("CPU", 0),
                    num_gpus=resources.get("GPU", 0),
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node.ray_id, soft=False),
                    runtime_env={"env_vars": _ACTOR_VARIABLES},
                )
                actor = self._actors[host] = options.remote()
                self._calls[actor.describe.remote(self._launch.files, self._launch.interface)] = host
            case AgentConfig(host):
                self._calls[self._actors[host].start_agent.remote(msgspec.msgpack.encode(command))] = host
            case Release(host):
                self._calls = {call: each for call, each in self._calls.items() if each != host}
                if actor := self._actors.pop(host, None):
                    ray.kill(actor)

    def _finish(self, host: int, call: Any) -> None:
        try:
            result = ray.get(call)
        except ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", None) or error).strip()
            self._channel.send(Declined(host, cause.splitlines()[-1].rstrip(".")))
            return
        if result and (different := differences(self._fingerprint, result[0])):
            advice = "Every host needs the same versions, and the same checkpoint at the same path"
            self._channel.send(Declined(host, f"{'; '.join(different[:_MAX_DIFFERENCES])}. {advice}"))
        elif result:
            self._channel.send(Acquired(host, result[1]))


def _free_slots(query: ListFreeSlots) -> Iterator[tuple[Node, int]]:
    free, excluded = available_resources_per_node(), {node.ray_id for node in query.excluded}
    for entry in ray.nodes():
        ray_id, host, port = entry["NodeID"], entry["NodeManagerAddress"], entry["NodeManagerPort"]
        count = int(min(free.get(ray_id, {}).get(name, 0) // each for name, each in query.slot_resources.items()))
        if entry["Alive"] and count and ray_id not in excluded:
            with contextlib.suppress(socket.gaierror):
                ip = str(socket.getaddrinfo(host, port)[0][4][0])
                yield Node(ray_id, f"{entry['NodeManagerHostname']}/{host}", (ip, port)), count


def _reachable(free_slots: list[tuple[Node, int]]) -> list[tuple[Node, int]]:
    """Keep the nodes that accept a TCP probe. Ray still lists a node for 15 to 60 s after losing it."""
    deadline = time.monotonic() + _PROBE_TIMEOUT_S
    with contextlib.ExitStack() as opened:
        probes = [opened.enter_context(contextlib.closing(TcpProbe(node.ray_address))) for node, _ in free_slots]
        while any(probe.result == "silent" for probe in probes) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return [each for each, probe in zip(free_slots, probes, strict=True) if probe.result == "open"]
