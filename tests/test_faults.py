"""A dead or stuck process is named, and callers get an error."""

import json
import os
import signal
import stat
import time

import openai
import pytest

from tests.checkpoints import write_checkpoint
from tests.support import Server, sabotaged, wait_for


def assert_reported(server, stream, kind, ranks):
    if stream:
        with pytest.raises(openai.APIError) as failure:
            list(stream)
    [listed] = wait_for(lambda: server.get("/incidents")[1])
    incident = server.get(f"/incidents/{listed['id']}")[1]
    assert (incident["kind"], incident["ranks"]) == (kind, ranks), incident
    assert incident["detected_after_s"] < 3
    assert not stream or failure.value.body["incident"] == incident["id"]

    status, health = server.get("/health")
    assert (status, server.get("/live")[0], server.status()["state"]) == (503, 503, "failed")
    assert incident["summary"] in health["error"]["message"]
    assert incident["summary"] in server.log
    assert server.request("POST", "/v1/completions", {"prompt": "a"})[0] == 503

    [path] = wait_for(lambda: list(server.folder.glob("lockstep/incidents/*.json")))
    assert json.loads(path.read_text()) == incident
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    wait_for(lambda: len(server.processes()) == 1)
    return incident


@pytest.mark.parametrize(
    ("number", "kind", "collectives", "is_busy"),
    [
        (signal.SIGKILL, "rank_dead", "shm", True),
        (signal.SIGKILL, "rank_dead", "gloo", True),
        (signal.SIGSEGV, "rank_dead", "shm", False),
        (signal.SIGSTOP, "rank_hung", "shm", True),
        (signal.SIGSTOP, "rank_hung", "gloo", True),
        (signal.SIGSTOP, "rank_hung", "shm", False),
    ],
)
def test_a_rank_that_gets_a_signal_is_named(tiny, number, kind, collectives, is_busy):
    with Server(tiny, "--tp", 3, "--collectives", collectives) as server:
        stream = server.ready().endless_stream() if is_busy else None
        victim = server.ready().named("lockstep-rank1")
        victim.send_signal(number)
        incident = assert_reported(server, stream, kind, [1])
        assert f"Rank 1 (pid {victim.pid})" in incident["summary"]
        assert kind == "rank_hung" or number.name in incident["summary"]


@pytest.mark.parametrize(
    ("how", "tp", "kind"),
    [
        ("sleep_for_ever", 4, "rank_hung"),
        ("spin_holding_the_gil", 1, "rank_hung"),
        ("raise_error", 2, "rank_error"),
        ("skip_collective", 3, "desync"),
    ],
)
def test_a_rank_that_misbehaves_is_named_with_its_stack(tiny, how, tp, kind):
    with Server(tiny, "--tp", tp, env=sabotaged(f"step:{how}")) as server:
        incident = assert_reported(server, server.ready().endless_stream(), kind, [tp - 1])
        assert incident["step"] == 5
        if kind != "desync":
            assert "step 5, layer 1" in incident["summary"]
            stack = incident["stacks"][str(tp - 1)]
            assert how in stack or (os.geteuid() != 0 and "ermission" in stack)  # ptrace may be denied


@pytest.mark.parametrize(("number", "kind"), [(signal.SIGKILL, "engine_dead"), (signal.SIGSTOP, "engine_hung")])
def test_a_lost_engine_is_named(tiny, number, kind):
    with Server(tiny, "--tp", 2) as server:
        stream = server.ready().endless_stream()
        server.named("lockstep-engine").send_signal(number)
        assert_reported(server, stream, kind, [])


def test_an_engine_that_spins_is_named(tiny):
    with Server(tiny, env=sabotaged("engine:spin_holding_the_gil")) as server:
        stream = server.ready().endless_stream()
        with pytest.raises(openai.APIError, match=r"no heartbeat for \d\.\d s"):
            list(stream)


def test_a_failed_stream_ends_with_an_error_and_done_even_if_no_incident_can_be_written(tiny):
    with Server(tiny, "--incident-dir", "/dev/null/incidents", env=sabotaged("step:raise_error")) as server:
        body = {"prompt": "a", "stream": True, "ignore_eos": True}
        *tokens, error, done = (
            server.ready().send("POST", "/v1/completions", body).getresponse().read().split(b"\n\n")[:-1]
        )
        assert (len(tokens), done) == (4, b"data: [DONE]")
        assert json.loads(error.removeprefix(b"data: "))["error"]["code"] == "rank_error"
        wait_for(lambda: "Cannot write incident" in server.log)


def test_a_step_that_outlasts_every_timeout_but_keeps_moving_is_healthy(tmp_path):
    model = write_checkpoint(tmp_path, num_hidden_layers=14)
    with Server(model, "--tp", 2, "--hang-timeout", 1, env=sabotaged("step:crawl")) as server:
        server.ready()
        start = time.monotonic()
        assert server.request("POST", "/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200
        assert time.monotonic() - start > 4, "the delay did not apply"
        assert server.get("/incidents") == (200, [])


def test_pausing_the_whole_server_is_no_fault(tiny):
    with Server(tiny, "--tp", 2) as server:
        stream = server.ready().endless_stream()
        os.killpg(server.process.pid, signal.SIGSTOP)
        time.sleep(4)
        os.killpg(server.process.pid, signal.SIGCONT)
        step = server.status()["step"]
        wait_for(lambda: server.status()["step"] > step + 500)
        assert server.get("/incidents") == (200, [])
        stream.close()
