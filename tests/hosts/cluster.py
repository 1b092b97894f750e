"""A real Ray cluster on this machine. Its nodes are network namespaces with no route out.

Each node also has its own pids, its own monotonic clock and a disk of its own, so that nothing passes by taking them
to be shared. No namespace has a name: the kernel removes each with its last process, and those die with this one.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

FABRIC = "fabric0"  # a second network, which has only IPv6 and which Ray does not use
_RAY_PORT = 6379
_CLONE_NEWNET = 0x40000000
_OWN_PIDS_AND_CLOCK = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--time", "--monotonic"]
_TRIAL = (
    "ip link add name b type bridge && ip link add name v type veth && nft add table inet t"
    " && ip address add 2001:db8::1/64 dev b"
)
_AWAIT_FREE_CPUS = """
import sys, time, ray
from ray._private.state import available_resources_per_node
ray.init(logging_level="ERROR", log_to_driver=False)
nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] in sys.argv]
while any(available_resources_per_node()[node["NodeID"]].get("CPU") != node["Resources"]["CPU"] for node in nodes):
    time.sleep(0.5)
"""


def obstacle():
    """Return why this machine cannot run the cluster, or None."""
    for tool in ("ip", "nft", "nsenter", "setpriv", "unshare"):
        if not shutil.which(tool):
            return f"{tool} is missing: install iproute2, nftables and util-linux"
    if not Path(sys.executable).with_name("ray").exists():
        return "Ray is not installed"
    trial = subprocess.run([*_OWN_PIDS_AND_CLOCK, "1", "--net", "sh", "-c", _TRIAL], capture_output=True, text=True)
    return f"namespaces cannot be made here: {trial.stderr.strip()}" if trial.returncode else None


class Node:
    def __init__(self, cluster, number, num_cpus):
        self.address, self.fabric_address = f"192.0.2.{number}", f"2001:db8::{number}"
        self.disk = cluster.local if number == 1 else cluster.folder / f"disk{number}"  # it sees this at cluster.local
        self.disk.mkdir()
        self._cluster, self._number, self._num_cpus = cluster, number, num_cpus
        self._log = cluster.folder / f"log{number}"
        self._ray = None
        holding = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.network = f"/proc/{self.pid}/ns/net"
        assert os.readlink(self.network) != os.readlink("/proc/self/ns/net")

    def run(self, script):
        command = ["nsenter", f"--net={self.network}", "sh", "-ec", script]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def boot(self):
        """Start Ray on this node, without waiting for it."""
        cluster = self._cluster
        assert not self.run("ip route show default; ip -6 route show default")
        flags = [f"--node-ip-address={self.address}", f"--num-cpus={self._num_cpus}", "--num-gpus=0"]
        flags += ["--object-store-memory=80000000", "--disable-usage-stats", "--block"]
        if self is cluster.head:
            flags += ["--head", f"--port={_RAY_PORT}", "--include-dashboard=false", f"--temp-dir={cluster.local}/ray"]
        else:
            flags += [f"--address={cluster.variables['RAY_ADDRESS']}"]
        command = ["setpriv", "--pdeathsig", "KILL", "nsenter", f"--net={self.network}"]
        command += [*_OWN_PIDS_AND_CLOCK, str(1_000_000 * self._number)]
        command += ["sh", "-ec", f'mount --bind {self.disk} {cluster.local}; exec "$@"', "sh"]
        command += [Path(sys.executable).with_name("ray"), "start", *flags]
        variables = os.environ | cluster.variables | {"PYTHONPATH": str(cluster.local), "PYTHONUNBUFFERED": "1"}
        with open(self._log, "w") as log:
            self._ray = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def await_boot(self):
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in (log := self._log.read_text()):
            assert self._ray.poll() is None and time.monotonic() < deadline, log
            time.sleep(0.05)

    def processes(self, prefix=""):
        """Return the live processes whose names start with `prefix`."""
        found = []
        for process in psutil.Process(self._ray.pid).children(recursive=True) if self._ray else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name().startswith(prefix) and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill(self):
        """Kill every process at once. The node's network stack stays up."""
        if self._ray:
            self._ray.kill()
            self._ray.wait()
            self._ray = None

    def cut_off(self, *others):
        """Drop all packets between it and these nodes, or all nodes, silently."""
        others = others or [each for each in self._cluster.nodes if each is not self]
        rules = ["add table inet cut"]
        for hook, side in [("input", "saddr"), ("output", "daddr")]:
            rules.append(f"add chain inet cut {hook} {{ type filter hook {hook} priority 0; }}")
            for other in others:
                rules.append(f"add rule inet cut {hook} ip {side} {other.address} drop")
                rules.append(f"add rule inet cut {hook} ip6 {side} {other.fabric_address} drop")
        self.run(f"nft '{'; '.join(rules)}'")

    def revive(self):
        """Undo `cut_off`, and boot again if needed: Ray ends a node that it has missed for a minute."""
        self.run("nft flush ruleset")
        if not self.processes("raylet"):
            self.kill()
            self.boot()

    def close(self):
        self.kill()
        self._holder.communicate()


class Cluster:
    """A head that runs no ranks, and its workers.

    Inside the `with` block, this thread and all that it starts are on the head's network, and find Ray there.
    """

    def __init__(self, num_workers, cpus_per_worker):
        self._cpus = [0] + [cpus_per_worker] * num_workers

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            self.folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))  # short, for Ray's socket paths
            self.local = self.folder / "local"
            self.nodes = [
                undo.enter_context(contextlib.closing(Node(self, number, num_cpus)))
                for number, num_cpus in enumerate(self._cpus, 1)
            ]
            self.head, *self.workers = self.nodes
            self.variables = {
                "RAY_ADDRESS": f"{self.head.address}:{_RAY_PORT}",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "RAY_USAGE_STATS_ENABLED": "0",
            }
            self._wire("ray0", lambda node: f"{node.address}/24")
            self._wire(FABRIC, lambda node: f"{node.fabric_address}/64 nodad")
            for nodes in ([self.head], self.workers):
                for node in nodes:
                    node.boot()
                for node in nodes:
                    node.await_boot()
            undo.callback(_join, undo.enter_context(open("/proc/thread-self/ns/net")))
            with open(self.head.network) as network:
                _join(network)
            undo.enter_context(mock.patch.dict(os.environ, self.variables))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def node_named(self, host):
        return next(node for node in self.nodes if host.endswith(f"/{node.address}"))

    def mend(self):
        """Undo every `cut_off` and `kill`. After a partition, TCP takes seconds to tell Ray which CPUs are free."""
        idle = [node for node in self.workers if node.run("nft list ruleset") and not node.processes("lockstep")]
        for node in self.workers:
            node.revive()
        for node in self.workers:
            node.await_boot()
        if idle:
            subprocess.run(
                [sys.executable, "-c", _AWAIT_FREE_CPUS, *(node.address for node in idle)], check=True, timeout=90
            )

    def _wire(self, interface, address_of):
        self.head.run(f"ip link add name {interface} type bridge mcast_snooping 0")
        for index, node in enumerate(self.workers):
            port = f"{interface}-{index}"
            self.head.run(
                f"ip link add name {port} type veth peer name {interface} netns {node.pid}\n"
                f"ip link set {port} master {interface} up"
            )
        for node in self.nodes:
            node.run(
                f"ip address add {address_of(node)} dev {interface}; ip link set {interface} up; ip link set lo up"
            )


def _join(network):
    if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
