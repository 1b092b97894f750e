"""The engine: start the ranks, then plan, run and commit steps, and recover from what fails."""

import contextlib
import os

from engine_proc.client_link import ClientLink, Command, ShutdownRequested
from engine_proc.core.faults.injection import Injector
from engine_proc.core.faults.recovery import Recovery
from engine_proc.core.scheduler.scheduler import Scheduler
from engine_proc.diagnostics.replayer import run_again
from engine_proc.executor.deployment import Deployment
from engine_proc.executor.protocols import PendingStackDump
from engine_proc.executor.rank_group import RankFaultError, RankGroup
from engine_proc.rank_supervisor import RankSupervisor
from engine_wire.errors import LockstepError
from engine_wire.messages.client_messages import (
    Abort,
    Failure,
    Inject,
    Notice,
    Output,
    Ready,
    Replay,
    Report,
    Request,
    ServerFault,
    Setup,
    StepStats,
    Vocabulary,
)
from engine_wire.messages.launch import EngineLaunch
from engine_wire.messages.status import EngineStatus, State, Status
from engine_wire.system.stacks import StackDump
from engine_wire.transport.reactor import Reactor

_LAST_WORDS_TIMEOUT_S = 60.0
_LOADING_NOTICE_TICKS = 30


class EngineCore:
    def __init__(self, launch: EngineLaunch) -> None:
        self._launch = launch
        self._reactor = Reactor()
        self._client = ClientLink(self._reactor, launch.client_address, self._status, self._dump_stacks)
        self._before = launch.predecessor.status if launch.predecessor else Status(epoch=-1)
        self._scheduler = Scheduler(launch.config, 0, before=self._before, keep_alive=self._reactor.keep_up)
        self._recovery = Recovery(self._scheduler, lambda: self._client.send(ServerFault()))
        self._injector = Injector()
        self._deployment: Deployment | None = None
        self._supervisor: RankSupervisor | None = None
        self._is_ready = False
        self._vocabulary: Vocabulary | None = None
        self._reactor.every(_LOADING_NOTICE_TICKS, self._report_loading)

    def run(self) -> None:
        self._client.send(Report(self._status()))
        with contextlib.suppress(ShutdownRequested):
            try:
                self._serve(*self._start())
            except LockstepError as error:
                self._client.send(Failure(str(error), error.incident))
            # The client answers a failure with Shutdown. Exiting first could lose the message.
            self._reactor.run_until(lambda: False, _LAST_WORDS_TIMEOUT_S)
        if self._deployment:
            self._deployment.close()

    def _start(self) -> tuple[RankGroup, RankSupervisor]:
        self._deployment = deployment = Deployment(self._reactor, self._launch, self._client.send)
        self._supervisor = RankSupervisor(deployment, self._scheduler, self._recovery, self._client.send)
        self._supervisor.start(is_first_engine=self._launch.predecessor is None)
        assert deployment.size is not None
        self._is_ready = True
        self._client.send(Report(self._status()))
        self._client.send(Ready(deployment.size.max_model_len, deployment.size.num_blocks, deployment.weights.known))
        return deployment.group, self._supervisor

    def _serve(self, group: RankGroup, supervisor: RankSupervisor) -> None:
        client, recovery = self._client, self._recovery
        while True:
            plan = None
            try:
                group.wait_until(
                    lambda: client.commands or supervisor.may_grow or (recovery.has_work and client.is_listening)
                )
                if supervisor.may_grow:
                    supervisor.grow()
                while client.commands:
                    self._apply(client.commands.popleft())
                    self._reactor.keep_up()  # one call may bring any number of prompts
                if not recovery.has_work:
                    supervisor.settle()
                    client.send(Report(self._status()))
                    continue
                plan = recovery.plan(group.epoch, group.tp)
                armed = self._injector.arm(plan, recovery.prompt_of)
                result = group.run(armed, recovery.timeout_multiplier(plan))
                if diagnosis := recovery.objection(plan, result.results):
                    raise RankFaultError(diagnosis, group.views())
            except RankFaultError as fault:
                supervisor.recover(fault, plan)
            else:
                outcome = recovery.commit(plan, result.results, was_slow=result.was_slow)
                supervisor.review(plan, outcome, result.busy_s)
                facts = StepStats(result.duration_s, result.busy_s, list(plan.sampling_metadata))
                client.send(Report(self._status(), outcome.outputs, facts))

    def _apply(self, command: Command) -> None:
        match command:
            case Setup(vocabulary, canaries):
                self._vocabulary, self._recovery.canaries = vocabulary, canaries
            case Request():
                assert self._vocabulary is not None, "the vocabulary comes first"
                self._scheduler.add(command, self._vocabulary)
            case Abort(request_id):
                self._recovery.remove(request_id)
                self._client.send(Report(self._status(), (Output(request_id, finish_reason="abort"),)))
            case Inject(None):
                self._injector.faults.clear()
            case Inject(fault) if fault:
                self._injector.faults.append(fault)
            case Replay():
                assert self._vocabulary and self._deployment and self._supervisor
                self._client.send(
                    run_again(command, self._vocabulary, self._deployment, self._supervisor, self._injector)
                )

    def _status(self) -> Status:
        deployment, scheduler = self._deployment, self._scheduler
        state: State = "serving" if self._is_ready else "starting"
        return Status(
            state="recovering" if self._supervisor and self._supervisor.is_recovering else state,
            epoch=deployment.group.epoch if deployment else self._before.epoch + 1,
            step=scheduler.num_steps,
            engine=EngineStatus(os.getpid()),
            ranks=deployment.group.statuses() if deployment else (),
            requests=scheduler.counts(),
            kv=scheduler.cache.use(),
            backends=deployment.backends if deployment else self._before.backends,
        )

    def _dump_stacks(self) -> PendingStackDump:
        if self._deployment is None:
            return StackDump(self._reactor, {}, may_wake=False)
        return self._deployment.group.ranks.dump_stacks(may_wake=False)

    def _report_loading(self) -> None:
        if self._deployment and not self._is_ready:
            layer = min((rank.layer for rank in self._deployment.group.statuses()), default=0)
            loading = f"Loading weights: layer {layer + 1} of {self._launch.spec.num_layers}"
            self._client.send(
                Notice("Preparing the KV cache and any CUDA graphs" if self._deployment.size else loading)
            )
