"""The ranks as one unit: a command goes to all of them, and ends in all their answers or in a fault."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from engine_proc.core.verdicts import RankView, Verdict
from engine_proc.core.watchdog import Watchdog
from engine_proc.local_ranks import LocalRanks
from engine_wire.channel import Listener, PeerGoneError
from engine_wire.incidents import Incident
from engine_wire.rank_messages import (
    AllocateCache,
    CacheAllocated,
    FromRank,
    Loaded,
    RankFailed,
    Sample,
    StepDone,
    StepPlan,
    ToRank,
)
from engine_wire.reactor import TICK_S, Reactor
from engine_wire.status import RankStatus

Expected = TypeVar("Expected", Loaded, CacheAllocated, StepDone)


class RankFaultError(Exception):
    def __init__(self, incident: Incident) -> None:
        super().__init__(incident.summary)
        self.incident = incident


class RankGroup:
    def __init__(
        self, reactor: Reactor, channel: Listener[ToRank, FromRank], ranks: LocalRanks, hang_timeout_s: float
    ) -> None:
        self.epoch = -1
        self._reactor = reactor
        self._channel = channel
        self._ranks = ranks
        self._hang_timeout_s = hang_timeout_s
        self._watchdog: Watchdog | None = None
        self._fault: tuple[Verdict, list[RankView]] | None = None
        self._peers: dict[int, bytes] = {}
        self._answers: dict[int, FromRank] = {}  # to the latest command
        reactor.watch(channel.socket, self._read)
        reactor.every(1, self._watch)

    def start(self) -> list[Loaded]:
        """Begin an epoch with new ranks in place of any old ones, and wait until they hold their weights."""
        self._watchdog = self._fault = None
        self._ranks.kill()
        self.epoch += 1
        self._peers, self._answers = {}, {}
        self._ranks.start(self.epoch)
        self._watchdog = Watchdog(self._hang_timeout_s, TICK_S)
        return self._collect(Loaded)

    def allocate_cache(self, num_blocks: int) -> None:
        self._broadcast(AllocateCache(self.epoch, num_blocks))
        self._collect(CacheAllocated)

    def run(self, plan: StepPlan) -> dict[int, Sample | str]:
        self._broadcast(plan)
        return {row: sample for answer in self._collect(StepDone) for row, sample in answer.samples.items()}

    def wait_until(self, done: Callable[[], object]) -> None:
        """Wait under the watchdog, which raises RankFaultError."""
        self._reactor.run_until(lambda: self._fault or done())
        if self._fault:
            raise RankFaultError(self._write_up(*self._fault))

    def close(self) -> None:
        self._watchdog = None
        self._ranks.close()

    def statuses(self) -> tuple[RankStatus, ...]:
        slots = [slot.read() for slot in self._ranks.board.slots]
        return tuple(
            RankStatus(rank, pid, self._ranks.host, slots[rank].step, slots[rank].phase, slots[rank].layer)
            for rank, pid in enumerate(self._ranks.pids)
        )

    def _broadcast(self, command: ToRank) -> None:
        self._answers = {}
        # A rank that cannot be reached now owes an answer, and the watchdog finds out why. The
        # others still get the command, or they would look stuck too.
        for peer in self._peers.values():
            with contextlib.suppress(PeerGoneError):
                self._channel.send(peer, command)

    def _collect(self, expected: type[Expected]) -> list[Expected]:
        def answers() -> list[Expected]:
            return [answer for _, answer in sorted(self._answers.items()) if isinstance(answer, expected)]

        self.wait_until(lambda: len(answers()) == len(self._ranks.pids))
        return answers()

    def _read(self) -> None:
        for peer, answer in self._channel.receive():
            if answer.epoch == self.epoch:
                self._peers[answer.rank] = peer
                self._answers[answer.rank] = answer

    def _watch(self) -> None:
        if self._watchdog is None or self._fault:
            return
        views = [self._view(rank) for rank in range(len(self._ranks.pids))]
        if verdict := self._watchdog.tick(views):
            self._fault = (verdict, views)

    def _view(self, rank: int) -> RankView:
        slot, answer = self._ranks.board.slots[rank], self._answers.get(rank)
        failure = answer if isinstance(answer, RankFailed) else None
        process = self._ranks.look_at(rank, all_threads=answer is None)
        return RankView(rank, process, slot.read(), slot.heartbeats, answer is None, failure)

    def _write_up(self, verdict: Verdict, views: list[RankView]) -> Incident:
        tracebacks = {view.rank: view.failure.traceback for view in views if view.failure}
        return Incident(
            kind=verdict.kind,
            ranks=verdict.ranks,
            epoch=self.epoch,
            step=max(view.progress.step for view in views),
            summary=verdict.summary,
            detected_after_s=verdict.detected_after_s,
            progress={view.rank: view.progress for view in views},
            stacks=self._ranks.stacks() | tracebacks,
        )
