"""The seams that recovery stands on: ranks can be replaced, and a plan can run twice."""

import os
import shutil
import signal

import msgspec
import psutil
import pytest

from client.model_config import describe_model
from client.model_files import ModelFiles
from engine_proc.rank_group import RankFaultError
from engine_proc.startup import create_group
from engine_wire.config import EngineConfig
from engine_wire.launch import EngineLaunch
from engine_wire.rank_messages import Row, StepPlan
from engine_wire.reactor import Reactor
from engine_wire.sampling_params import SamplingParams
from tests.support import is_alive, wait_for


@pytest.mark.parametrize("collectives", ["shm", "gloo"])
def test_new_ranks_go_on_from_the_weights_and_cache_of_dead_ones(tiny, tmp_path, collectives):
    model = shutil.copytree(tiny, tmp_path / "model")
    config = EngineConfig(model=str(model), tp=3, collectives=collectives)
    launch = EngineLaunch(config, describe_model(ModelFiles(config.model), config), "")
    prefill = StepPlan(0, 1, (Row("a", 0, tuple(range(18)), (3, 1), None),))
    decode = StepPlan(0, 2, (Row("a", 18, (7,), (3, 1), SamplingParams(seed=1, logprobs=20)),))

    group, _ = create_group(Reactor(), launch, print)
    try:
        group.start()
        group.allocate_cache(4)
        assert group.run(prefill) == {}
        expected = group.run(decode)
        assert group.run(decode) == expected

        [fork_server] = [
            each for each in psutil.Process().children() if each.name() == "lockstep-forks" and is_alive(each.pid)
        ]
        fork_server.kill()
        wait_for(lambda: not is_alive(fork_server.pid))
        assert group.run(decode) == expected, "ranks outlive the fork server"

        old_pids = [rank.pid for rank in group.statuses()]
        os.kill(old_pids[1], signal.SIGKILL)
        with pytest.raises(RankFaultError) as fault:
            group.run(decode)
        assert (fault.value.incident.kind, fault.value.incident.ranks) == ("rank_dead", (1,))

        (model / "model.safetensors").unlink()
        group.start()
        group.allocate_cache(4)
        assert group.epoch == 1
        assert not any(map(is_alive, old_pids))
        assert group.run(msgspec.structs.replace(decode, epoch=1)) == expected
    finally:
        group.close()
