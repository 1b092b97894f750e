"""Starting, failing to start, and stopping."""

import http.client
import json
import os
import signal
import socket
from pathlib import Path

import openai
import pytest
import safetensors.torch

from engine_proc.executor import device
from engine_wire.options.config import EngineConfig
from engine_wire.transport.reactor import Reactor
from tests.support import trained
from tests.support.checkpoints import edited_copy
from tests.support.marks import slow
from tests.support.servers import REAL_MODEL, Launched, Server, sabotaged, wait_for


def assert_one_clear_error(run, *words):
    assert run.finish() == 1
    assert "Traceback" not in run.log
    [message] = [line for line in run.log.splitlines() if "error" in line.lower() and " request_id=" not in line]
    assert message.startswith("lockstep: error: ")
    for word in words:
        assert word in message


@pytest.mark.parametrize(
    ("settings", "flags", "words"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, [], ["GPT2LMHeadModel", "LlamaForCausalLM"]),
        *slow(
            ({"intermediate_size": 2**30, "num_hidden_layers": 1000}, [], ["Too little memory", "GiB"]),
            ({"quantization_config": {"quant_method": "awq"}}, [], ["quantization_config", "awq"]),
            ({"rope_parameters": {"rope_type": "dynamic"}}, [], ["dynamic"]),
            ({"hidden_size": "wide"}, [], ["hidden_size"]),
            ({"intermediate_size": 78}, ["--tp", 2], ["gate_proj", "[77, 54]", "[78, 54]"]),
            ({}, ["--num-kv-blocks", 2**31 - 1], ["Too little memory", "--num-kv-blocks"]),
            ({}, ["--tp", 7], ["--tp 7", "6 query heads"]),
            ({}, ["--tp", 0], ["--tp", ">= 1"]),
            ({}, ["--max-model-len", 70_000], ["--max-model-len", "65536"]),
            ({}, ["--device", "cuda"], ["GPU", "--device cpu"]),
            ({}, ["--device", "cpu", "--collectives", "nccl"], ["conflict"]),
        ),
    ],
)
def test_what_cannot_be_served_is_refused(tiny, tmp_path, settings, flags, words):
    with Server(edited_copy(tiny, tmp_path, **settings), *flags) as server:
        assert_one_clear_error(server, *words)


@pytest.mark.parametrize("name", ["nobody/no-such-model", *slow("not a name", "./no/such/folder")])
def test_a_wrong_model_name_is_refused(name):
    with Server(name, env={"HF_HUB_OFFLINE": "1"}) as server:
        assert_one_clear_error(server, name, "not a folder")


def drop_a_tensor(path):
    weights = safetensors.torch.load(path.read_bytes())
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, path)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("model.safetensors", Path.unlink, "has no model.safetensors"),
        *slow(
            ("model.safetensors", drop_a_tensor, "model.norm.weight"),
            ("model.safetensors", lambda path: os.truncate(path, 9000), "model.safetensors"),
            ("tokenizer.json", Path.unlink, "has no tokenizer.json"),
            ("tokenizer.json", lambda path: path.write_text("{"), "tokenizer"),
            ("config.json", lambda path: path.write_text("{"), "config.json"),
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused(tiny, tmp_path, name, damage, words):
    damage(edited_copy(tiny, tmp_path) / name)
    with Server(tmp_path, "--tp", 2) as server:
        assert_one_clear_error(server, words)


def test_a_port_in_use_is_refused_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Server("./no/such/folder", "--port", port) as server:
            assert_one_clear_error(server, f"port {port}", "in use")


@pytest.mark.parametrize(
    ("name", "number", "words"),
    [
        ("lockstep-rank1", signal.SIGKILL, "was killed by SIGKILL while"),
        ("lockstep-rank1", signal.SIGSTOP, "is stopped while"),
        ("lockstep-forks", signal.SIGKILL, "was killed by SIGKILL. Starting another"),
        ("lockstep-forks", signal.SIGSTOP, "is stopped. Starting another"),
        ("lockstep-engine", signal.SIGSTOP, "is stopped, and has sent no heartbeat"),
    ],
)
@pytest.mark.slow
def test_a_process_lost_at_start_up_is_named_and_replaced(tiny, name, number, words):
    with Server(tiny, "--tp", 2, "--hang-timeout", 1, env=sabotaged("load:sleep_for_ever:1")) as server:
        server.named(name).send_signal(number)
        (server.folder / "healthy").touch()
        assert server.ready().request("POST", "/v1/completions", {"prompt": "a"})[0] == 200
        assert words in server.log + "".join(incident["summary"] for incident in server.incidents())


@pytest.mark.slow
def test_a_rank_that_keeps_hanging_at_start_up_is_named_and_the_probes_answer_meanwhile(tiny):
    with Server(tiny, "--tp", 2, "--hang-timeout", 0.5, env=sabotaged("load:sleep_for_ever:1")) as server:
        server.named("lockstep-rank1")
        assert (server.get("/health")[0], server.get("/live")[0], server.status()["state"]) == (503, 200, "starting")
        assert server.request("POST", "/v1/completions", {"prompt": "a"})[0] == 503
        assert_one_clear_error(server, "Rank 1", "stuck while loading", "second try")
        assert "Loading weights: layer 1 of 3" in server.log


@pytest.mark.slow
def test_a_drain_answers_a_request_whose_body_was_still_arriving(tiny):
    body = json.dumps({"prompt": "a", "max_tokens": 3, "ignore_eos": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    with Server(tiny, "--drain-timeout", 200) as server:
        with socket.create_connection(("127.0.0.1", server.ready().port), 60) as caller:
            caller.sendall(head % len(body))
            assert caller.recv(100).startswith(b"HTTP/1.1 100")
            server.process.terminate()
            wait_for(lambda: "Draining" in server.log)
            for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
                assert server.request("POST", path, {"prompt": "a"})[0] == 503
            caller.sendall(body)
            (reply := http.client.HTTPResponse(caller)).begin()
            assert json.load(reply)["usage"]["completion_tokens"] == 3
        assert server.finish(20) == 0


@pytest.mark.slow
def test_ctrl_c_at_start_up_exits_quietly(tiny):
    with Server(tiny, "--tp", 2, env=sabotaged("load:sleep_for_ever:1")) as server:
        server.named("lockstep-rank1")
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.finish(20) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize("number", [signal.SIGTERM, *slow(signal.SIGINT)])
def test_a_signal_to_the_whole_group_lets_requests_finish(tiny, number):
    with Server(tiny, "--drain-timeout", 200, "--enable-fault-injection") as server:
        server.ready().inject(kind="slow", seconds=0.2, token=1)
        request = {"model": server.model, "prompt": "a", "max_tokens": 3, "extra_body": {"ignore_eos": True}}
        stream = server.client().completions.create(**request, stream=True)
        os.killpg(server.process.pid, number)
        wait_for(lambda: server.get("/health")[1]["state"] == "draining")
        assert (server.get("/health")[0], server.get("/live")[0]) == (503, 200)
        assert server.request("POST", "/v1/completions", {"prompt": "a"})[0] == 503
        assert [chunk.choices[0].finish_reason for chunk in stream] == [None, None, "length"]
        assert server.finish(20) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("drain_timeout", "num_signals"), [(0.5, 1), (200, 2)])
@pytest.mark.slow
def test_the_drain_ends_at_its_timeout_or_at_a_second_signal(tiny, drain_timeout, num_signals):
    with Server(tiny, "--drain-timeout", drain_timeout) as server:
        stream = server.ready().endless_stream()
        for _ in range(num_signals):
            server.process.terminate()
            wait_for(lambda: "Draining" in server.log)
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
        assert server.finish(20) == 0


@pytest.mark.parametrize("collectives", ["shm", *slow("gloo")])
def test_nothing_outlives_sigkill(tiny, tmp_path, collectives):
    shared_before = set(os.listdir("/dev/shm"))
    with Server(tiny, "--tp", 2, "--collectives", collectives, env={"TMPDIR": str(tmp_path)}) as server:
        stream = server.ready().endless_stream()
        sockets = [each for process in server.processes() for each in process.net_connections("all")]
        assert all(each.laddr[:1] in ("", "@") for each in sockets if each.family == socket.AF_UNIX)
        assert {each.laddr.ip for each in sockets if each.family != socket.AF_UNIX} == {"127.0.0.1"}
        names = {
            process.name().removeprefix("lockstep-")
            for process in server.processes()
            if process.pid != server.process.pid
        }
        assert names == {"http", "inputs", "input", "engine", "forks", "rank0", "rank1"}
        server.named("lockstep-rank0").suspend()
        server.process.kill()
        assert server.finish() == -signal.SIGKILL
        stream.close()
    assert set(os.listdir("/dev/shm")) <= shared_before
    assert not os.listdir(tmp_path)


def test_generate_streams_one_turn_from_a_folder_of_shadowing_names(tmp_path):
    for name in ("client", "workers", "engine_wire", "engine_proc"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    question = "What is the capital of France?"
    arguments = ["generate", question, "--model", REAL_MODEL, "-tp", 2, "--temperature", 0]
    with Launched("-m", "launcher", *arguments, cwd=tmp_path) as run:
        assert run.finish() == 0
        assert run.out == trained.chat([{"role": "user", "content": question}]).text + "\n"


@pytest.mark.slow
def test_a_driver_without_usable_gpus_leaves_the_cpu(monkeypatch):
    monkeypatch.setattr(device, "has_gpu_driver", lambda: True)
    assert device.choose_device(EngineConfig(), Reactor()) == "cpu"
