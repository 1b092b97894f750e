"""A rank: load a shard, then answer each command of the engine with a result or an error."""

import threading
import time
import traceback
from typing import NoReturn

from engine_wire.channel import Dialer
from engine_wire.launch import RankLaunch
from engine_wire.progress import Board, Phase
from engine_wire.rank_messages import AllocateCache, CacheAllocated, FromRank, Loaded, RankFailed, StepDone, ToRank
from engine_wire.reactor import HEARTBEAT_TICKS, TICK_S
from engine_wire.status import Backends
from workers.backends import create_context
from workers.runner import Runner


class Rank:
    def __init__(self, launch: RankLaunch, backends: Backends, rank: int, epoch: int) -> None:
        self._launch = launch
        self._backends = backends
        self._rank = rank
        self._epoch = epoch
        self._board = Board(launch.files.board, launch.config.tp)
        self._slot = self._board.slots[rank]
        self._channel: Dialer[FromRank, ToRank] = Dialer(launch.engine_address, ToRank)

    def run(self) -> NoReturn:
        """A rank never exits by itself: the engine kills it, or the kernel does when the engine ends."""
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        try:
            self._serve(self._load())
        except Exception as error:
            summary = f"{type(error).__name__}: {error}"
            in_collective = self._slot.read().in_collective
            self._channel.send(RankFailed(self._epoch, self._rank, summary, traceback.format_exc(), in_collective))
            self._board.abort_flag[0] = 1
        while True:
            time.sleep(60)

    def _load(self) -> Runner:
        self._slot.begin(self._epoch, 0, Phase.LOADING)
        context = create_context(self._launch, self._backends, self._rank, self._board)
        runner = Runner(context, self._launch.config.block_size)
        self._channel.send(Loaded(self._epoch, self._rank, context.kernels.finish_loading()))
        return runner

    def _serve(self, runner: Runner) -> NoReturn:
        while True:
            command = self._channel.wait()
            if command.epoch != self._epoch:
                continue
            answer: FromRank
            if isinstance(command, AllocateCache):
                runner.allocate_cache(command.num_blocks)
                answer = CacheAllocated(self._epoch, self._rank)
            else:
                self._slot.begin(self._epoch, command.step, Phase.FORWARD)
                answer = StepDone(self._epoch, self._rank, runner.run(command.rows))
            self._slot.set_phase(Phase.IDLE)
            self._channel.send(answer)

    def _beat(self) -> None:
        while True:
            self._slot.beat()
            time.sleep(HEARTBEAT_TICKS * TICK_S)
