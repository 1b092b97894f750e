"""Rank processes on this host: starting them, looking at them and killing them."""

import os
import signal
import socket
from collections.abc import Callable

from engine_proc.fork_server_link import ForkServerLink
from engine_wire.client_messages import Notice
from engine_wire.launch import RankLaunch, SharedFiles
from engine_wire.processes import ProcessState, adopt_orphans, look_at
from engine_wire.progress import Board
from engine_wire.reactor import Reactor
from engine_wire.stacks import StackDump, Subject, create_stack_file
from engine_wire.status import Backends

_REAP_TIMEOUT_S = 5.0


def create_shared_files(tp: int) -> SharedFiles:
    """Memory files have no name to leave behind: the kernel frees each with its last holder."""
    return SharedFiles(
        board=os.memfd_create("lockstep-board"),
        exchange=os.memfd_create("lockstep-exchange"),
        weights=tuple(os.memfd_create(f"lockstep-weights-{rank}") for rank in range(tp)),
        caches=tuple(os.memfd_create(f"lockstep-cache-{rank}") for rank in range(tp)),
        stacks=tuple(create_stack_file() for _ in range(tp)),
        flight_records=tuple(os.memfd_create("lockstep-flight-record") for _ in range(tp)),
    )


class LocalRanks:
    def __init__(self, reactor: Reactor, launch: RankLaunch, notify: Callable[[Notice], None]) -> None:
        self.host = socket.gethostname()
        self.board = Board(launch.files.board, launch.config.tp)
        self.pids: list[int] = []
        self._reactor = reactor
        self._launch = launch
        self._notify = notify
        self._exit_codes: dict[int, int] = {}
        self._fork_server: ForkServerLink | None = None
        # Ranks become our own children: we learn how they end, and they outlive the fork server.
        adopt_orphans()

    def prepare(self) -> Backends:
        if self._fork_server is None or not self._fork_server.is_alive:
            self._fork_server = ForkServerLink(self._reactor, self._launch, self._notify)
        return self._fork_server.backends

    def start(self, epoch: int) -> None:
        """Start every rank. They find the weights and the cache that earlier ranks left."""
        assert all(self._has_ended(pid) for pid in self.pids), "an old rank could still write to shared memory"
        self.prepare()
        assert self._fork_server is not None
        self.board.clear()
        os.ftruncate(self._launch.files.exchange, 0)
        self.pids, self._exit_codes = [], {}
        for rank in range(self._launch.config.tp):
            self.pids.append(self._fork_server.fork(rank, epoch))
            self.board.slots[rank].assign_to(self.pids[-1])

    def look_at(self, rank: int, *, all_threads: bool) -> ProcessState:
        pid = self.pids[rank]
        if self._has_ended(pid):
            return ProcessState(pid, "X", exit_code=self._exit_codes[pid])
        return look_at(pid, all_threads=all_threads)

    def stacks(self) -> dict[int, str]:
        files = self._launch.files.stacks
        living = {rank: Subject(pid, files[rank]) for rank, pid in enumerate(self.pids) if not self._has_ended(pid)}
        return StackDump(self._reactor, living, may_wake=True).wait()

    def kill(self) -> None:
        for pid in self.pids:
            if not self._has_ended(pid):
                os.kill(pid, signal.SIGKILL)
        self._reactor.run_until(lambda: all(self._has_ended(pid) for pid in self.pids), _REAP_TIMEOUT_S)

    def close(self) -> None:
        self.kill()
        if self._fork_server:
            self._fork_server.kill()

    def _has_ended(self, pid: int) -> bool:
        if pid not in self._exit_codes:
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                self._exit_codes[pid] = os.waitstatus_to_exitcode(status)
        return pid in self._exit_codes
