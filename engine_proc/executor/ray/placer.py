"""The engine's helper that talks to Ray. When it ends, Ray ends its actors."""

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
    Declined,
    FromPlacer,
    Hire,
    Hired,
    Introduction,
    Joined,
    Node,
    PlacerLaunch,
    Release,
    Survey,
    ToPlacer,
    Vacancies,
)
from engine_proc.executor.ray.tcp_probe import TcpProbe
from engine_wire.transport.channel import Dialer

_POLL_S = 0.01
_KNOCK_TIMEOUT_S = 0.5
_MAX_DIFFERENCES = 3
_ACTOR_VARIABLES = {"RAY_worker_niceness": "0"}  # by default any other process would come before a rank


class Placer:
    def __init__(self, launch: PlacerLaunch, channel: Dialer[FromPlacer, ToPlacer]) -> None:
        self._launch = launch
        self._channel = channel
        self._actors: dict[int, Any] = {}
        self._calls: dict[Any, int] = {}  # the host of each that has yet to return
        ray.init(address=os.environ.get("RAY_ADDRESS") or "auto", log_to_driver=False, logging_level="ERROR")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # again, since Ray has taken it
        _, own_ip = find_interface(launch.interface, ray.util.get_node_ip_address())
        self._fingerprint = fingerprint(launch.files)
        channel.send(Joined(own_ip, int(ray.cluster_resources().get("GPU", 0))))

    def run(self) -> NoReturn:
        while True:
            self._channel.socket.poll(round(1000 * _POLL_S) if self._calls else None)
            for command in self._channel.receive():
                self._obey(command)
            for call in ray.wait(list(self._calls), timeout=0)[0]:
                self._finish(self._calls.pop(call), call)

    def _obey(self, command: ToPlacer) -> None:
        match command:
            case Survey():
                self._channel.send(Vacancies(_answering(list(_vacancies(command)))))
            case Hire(host, node, resources):
                options = ray.remote(LockstepHost).options(
                    num_cpus=resources.get("CPU", 0),
                    num_gpus=resources.get("GPU", 0),
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node.ray_id, soft=False),
                    runtime_env={"env_vars": _ACTOR_VARIABLES},
                )
                actor = self._actors[host] = options.remote()
                self._calls[actor.describe.remote(self._launch.files, self._launch.interface)] = host
            case Introduction(host):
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
            remedy = "Every host needs the same versions, and the same checkpoint at the same path"
            self._channel.send(Declined(host, f"{'; '.join(different[:_MAX_DIFFERENCES])}. {remedy}"))
        elif result:
            self._channel.send(Hired(host, result[1]))


def _vacancies(survey: Survey) -> Iterator[tuple[Node, int]]:
    free, shunned = available_resources_per_node(), {node.ray_id for node in survey.shunned}
    for entry in ray.nodes():
        ray_id, host, port = entry["NodeID"], entry["NodeManagerAddress"], entry["NodeManagerPort"]
        num_device_slots = int(
            min(free.get(ray_id, {}).get(name, 0) // count for name, count in survey.device_slot.items())
        )
        if entry["Alive"] and num_device_slots and ray_id not in shunned:
            with contextlib.suppress(socket.gaierror):
                ip = str(socket.getaddrinfo(host, port)[0][4][0])
                yield Node(ray_id, f"{entry['NodeManagerHostname']}/{host}", (ip, port)), num_device_slots


def _answering(vacancies: list[tuple[Node, int]]) -> list[tuple[Node, int]]:
    """Ray goes on listing a node for 15 to 60 s after it was lost."""
    deadline = time.monotonic() + _KNOCK_TIMEOUT_S
    with contextlib.ExitStack() as opened:
        knocks = [opened.enter_context(contextlib.closing(TcpProbe(node.ray_address))) for node, _ in vacancies]
        while any(knock.reply == "silent" for knock in knocks) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return [vacancy for vacancy, knock in zip(vacancies, knocks, strict=True) if knock.reply == "open"]
