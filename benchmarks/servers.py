"""A Lockstep server that a benchmark starts for itself."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import IO

import psutil

from benchmarks.load import Target
from benchmarks.memory import MemoryCap, total_over_tree
from client.models.config import describe_model
from client.models.files import ModelFiles
from client.server.api_keys import API_KEY_VARIABLE, VLLM_KEY_VARIABLE
from engine_wire.model.spec import ModelSpec
from engine_wire.options.config import EngineConfig
from launcher import cli
from launcher.drill.endpoint import Endpoint
from launcher.flags import add_flags, read_flags
from launcher.parser import CommandParser

_TIMEOUT_S = 600
_QUIET_TRIES, _QUIET_S, _QUIET_PERCENT = 100, 0.1, 25  # of one core


class Server(Endpoint):
    def __init__(self, url: str, launcher: psutil.Process) -> None:
        super().__init__(url, _TIMEOUT_S)
        self.launcher = launcher
        self.first_response_s = 0.0

    @property
    def target(self) -> Target:
        return Target(self.url)

    @property
    def processes(self) -> list[psutil.Process]:
        return [self.launcher, *self.launcher.children(recursive=True)]

    def named(self, name: str) -> list[psutil.Process]:
        found = []
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == name and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def cpu_s(self) -> float:
        return total_over_tree(self.launcher, lambda process: sum(process.cpu_times()[:2]))


def engine_config(flags: list[str]) -> EngineConfig:
    add_flags(parser := CommandParser(), "engine", EngineConfig())
    return read_flags(parser.parse_args(flags), EngineConfig)


def spec_of(flags: list[str]) -> ModelSpec:
    config = read_flags(cli.parse(["serve", *flags]), EngineConfig)
    return describe_model(ModelFiles(config), config)


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as running:
        for _ in range(count):
            running.callback(running.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def wait_for_quiet() -> None:
    """Wait for idle cores. Some servers spin for a second after a request, which would slow the next one."""
    for _ in range(_QUIET_TRIES):
        percents = psutil.cpu_percent(_QUIET_S, percpu=True)
        if sum(percents[core] for core in os.sched_getaffinity(0)) < _QUIET_PERCENT:
            return
    print("Something else is using these cores, so the next figure may be too low.", file=sys.stderr)


@contextlib.contextmanager
def launch(flags: list[str], log: IO[bytes] | None = None, cap: MemoryCap | None = None) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as incident_dir:
        command = [sys.executable, "-m", "launcher", "--port", str(port), "--incident-dir", incident_dir, *flags]
        env = {name: value for name, value in os.environ.items() if name not in (API_KEY_VARIABLE, VLLM_KEY_VARIABLE)}
        with subprocess.Popen(command, stderr=log, env=env) as launcher:
            try:
                if cap:
                    cap.enter(launcher.pid)
                server = Server(f"http://127.0.0.1:{port}", psutil.Process(launcher.pid))
                server.wait_for(lambda: launcher.poll() is not None or server.is_healthy(), "the server", 0.05)
                if launcher.poll() is not None:
                    raise SystemExit(f"The server did not start: {' '.join(command)}")
                server.json("/v1/completions", {"prompt": [5] * 8, "max_tokens": 1})
                server.first_response_s = time.perf_counter() - start
                yield server
            finally:
                launcher.terminate()
