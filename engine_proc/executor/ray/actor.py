"""The Ray actor that reserves device slots on a node for as long as its agent lives."""

import contextlib
import os
import subprocess
import threading
from pathlib import Path

import msgspec
import ray
import zmq

from engine_proc.executor.ray.identity import find_interface, fingerprint
from engine_proc.executor.ray.messages import AgentConfig, AgentLaunch
from engine_wire.system.processes import spawn


class LockstepHost:
    def describe(self, files: tuple[str, ...], interface: str | None) -> tuple[dict[str, str], bytes]:
        """Return this host's fingerprint and public key, in plain types, since the caller's version may differ."""
        self._interface, self._ip = find_interface(interface, ray.util.get_node_ip_address())
        public_key, _ = self._keys = zmq.curve_keypair()
        return fingerprint(files), public_key

    def start_agent(self, config: bytes) -> None:
        # Ray makes its workers, and so their children, the OOM killer's first choice.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("0")
        launch = AgentLaunch(msgspec.msgpack.decode(config, type=AgentConfig), self._ip, self._interface, *self._keys)
        agent = spawn("engine_proc.executor.ray.agent", launch)
        threading.Thread(target=_exit_with, args=[agent], daemon=True).start()


def _exit_with(agent: subprocess.Popen[bytes]) -> None:
    agent.wait()
    os._exit(0)
