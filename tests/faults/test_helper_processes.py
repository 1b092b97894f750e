"""A dying parent closes its sockets a moment before the kernel kills its children."""

import os
import select
import socket

import pytest

from engine_proc.executor.local.ranks import create_shared_files
from engine_wire.messages.launch import RankLaunch
from engine_wire.options.config import EngineConfig
from engine_wire.system.processes import spawn
from tests.support.checkpoints import tokenizer_and_spec


@pytest.mark.parametrize("is_answered", [True, False], ids=["with its answer unread", "before its answer"])
@pytest.mark.parametrize("module", ["workers", "client.inputs.grammar.checker"])
def test_a_helper_ends_quietly_when_its_parent_hangs_up(tiny, module, is_answered, capfd):
    config, files = EngineConfig(model=str(tiny), device="cpu", kernels="reference"), create_shared_files(1)
    launch = spec = tokenizer_and_spec(tiny)[1]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if module == "workers":
            launch = RankLaunch(config, spec, "cpu", 1, os.getpid(), "", files, {0: 0})
        else:
            ours.sendall(b'["guided_regex", "a", false]\n')
        helper = spawn(
            module,
            launch,
            stdin=theirs.fileno(),
            fds=[*files.all(), spec.tokenizer_fd],
            variables={"OPENBLAS_NUM_THREADS": "1"},
        )
        assert not is_answered or select.select([ours], [], [], 120)[0]
    for fd in files.all():
        os.close(fd)
    assert (helper.wait(120), capfd.readouterr().err) == (0, "")
