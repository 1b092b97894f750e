"""The engine: start the ranks, then plan, run and commit steps until a fault ends it."""

import contextlib
import os

from engine_proc.client_link import ClientLink, ShutdownRequested
from engine_proc.core.scheduler import Scheduler
from engine_proc.core.sequence import Sequence
from engine_proc.rank_group import RankFaultError, RankGroup
from engine_proc.startup import create_group, load_model
from engine_wire.client_messages import Abort, Failure, Notice, Ready, Report, Request, Vocabulary
from engine_wire.errors import StartupError
from engine_wire.launch import EngineLaunch
from engine_wire.reactor import Reactor
from engine_wire.status import Backends, CacheUse, EngineStatus, RequestCounts, Status

_LAST_WORDS_TIMEOUT_S = 60.0
_LOADING_NOTICE_TICKS = 30


class Engine:
    def __init__(self, launch: EngineLaunch) -> None:
        self._launch = launch
        self._reactor = Reactor()
        self._client = ClientLink(self._reactor, launch.client_address, self._status)
        self._group: RankGroup | None = None
        self._backends: Backends | None = None
        self._scheduler: Scheduler | None = None
        self._vocabulary: Vocabulary | None = None
        self._reactor.every(_LOADING_NOTICE_TICKS, self._report_loading)

    def run(self) -> None:
        self._client.send(Report(self._status()))
        with contextlib.suppress(ShutdownRequested):
            try:
                self._serve(*self._start())
            except StartupError as error:
                self._client.send(Failure(str(error)))
            except RankFaultError as fault:
                self._client.send(Failure(str(fault), fault.incident))
            # The client answers a failure with Shutdown. Exiting first could lose the message.
            self._reactor.run_until(lambda: False, _LAST_WORDS_TIMEOUT_S)
        if self._group:
            self._group.close()

    def _start(self) -> tuple[RankGroup, Scheduler]:
        self._group, self._backends = create_group(self._reactor, self._launch, self._client.send)
        size = load_model(self._group, self._launch, self._client.send)
        self._scheduler = Scheduler(self._launch.config, size.num_blocks)
        self._client.send(Report(self._status()))
        self._client.send(Ready(size.max_model_len))
        return self._group, self._scheduler

    def _serve(self, group: RankGroup, scheduler: Scheduler) -> None:
        client = self._client
        while True:
            group.wait_until(lambda: client.commands or (scheduler.has_work and client.is_listening))
            while client.commands:
                self._apply(scheduler, client.commands.popleft())
            if not scheduler.has_work:
                client.send(Report(self._status()))
                continue
            plan = scheduler.plan(group.epoch)
            try:
                samples = group.run(plan)
            except RankFaultError:
                scheduler.abandon(plan)
                raise
            outputs = scheduler.commit(plan, samples)
            client.send(Report(self._status(), outputs))

    def _apply(self, scheduler: Scheduler, command: Vocabulary | Request | Abort) -> None:
        if isinstance(command, Vocabulary):
            self._vocabulary = command
        elif isinstance(command, Request):
            assert self._vocabulary is not None, "the vocabulary comes first"
            scheduler.add(Sequence(command, self._vocabulary))
        else:
            scheduler.remove(command.request_id)

    def _status(self) -> Status:
        group, scheduler = self._group, self._scheduler
        return Status(
            epoch=max(group.epoch, 0) if group else 0,
            step=scheduler.num_steps if scheduler else 0,
            engine=EngineStatus(os.getpid()),
            ranks=group.statuses() if group else (),
            requests=scheduler.counts() if scheduler else RequestCounts(),
            kv=scheduler.blocks.use() if scheduler else CacheUse(),
            backends=self._backends,
        )

    def _report_loading(self) -> None:
        if self._group and not self._scheduler:
            layer = min((rank.layer for rank in self._group.statuses()), default=0)
            self._client.send(Notice(f"Loading weights: layer {layer + 1} of {self._launch.spec.num_layers}"))
