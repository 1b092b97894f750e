"""The command lines of the first and the fourth bug report, word for word but for the paths, with their requests."""

import shutil

import pytest
import torch

from benchmarks.derived import write_adapter, write_quantized
from tests.support.checkpoints import LLAMA3, write_checkpoint
from tests.support.parity import tiny_prompt
from tests.support.servers import COMPLETIONS, Server, wait_for
from tests.support.streams import SeededStream

FIRST = """
--swap-space 2 --gpu-memory-utilization 0.94 --max-model-len 24576 --max-seq-len-to-capture 24576
--port 8000 --enable-prefix-caching --preemption-mode swap --max-num-seqs 50 --served-model-name NAME -tp 8
--enforce-eager false --enable-lora --max-lora-rank 64 --max-loras 5 --lora-modules a={0}/a b={0}/b
"""
FOURTH = """
--swap-space 4 --gpu-memory-utilization 0.94 --max-model-len 20480 --max-seq-len-to-capture 20480
--port 8000 --kv-cache-dtype fp8 --max-num-seqs 50 --served-model-name NAME --tensor-parallel 4
--enforce-eager false --fully-sharded-loras --enable-lora --max-lora-rank 64 --max-loras 2 --max-cpu-loras 8
--lora-modules a={0}/a
"""
DRY = {"dry_allowed_length": 2, "dry_multiplier": 0.64, "dry_base": 1.75, "repetition_penalty": 1.1, "seed": -1}
DRY |= {"temperature": 0.5, "top_p": 0.9, "top_k": 1, "stop": ["\nGuest:", "\n***"], "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A W8A8 Llama 3 with two adapters."""
    root = tmp_path_factory.mktemp("reports")
    sizes = {"hidden_size": 56, "num_attention_heads": 8, "num_hidden_layers": 2, "max_position_embeddings": 131_072}
    plain = write_checkpoint(root / "plain", torch.bfloat16, rope_parameters=LLAMA3, **sizes)
    write_quantized(plain, root / "model", tiny_prompt(9))
    for seed, (name, rank) in enumerate({"a": 64, "b": 16}.items()):
        write_adapter(plain, root / name, seed, r=rank, lora_alpha=rank)
    return root


def start(folder, command_line):
    """Start a server from a bug report's command line, but on a free port."""
    return Server(folder / "model", *command_line.format(folder).split(), "--port", 0)


@pytest.mark.slow
def test_the_first_forks_16000_tokens_under_an_adapter_beside_other_streams(folder):
    with start(folder, FIRST) as server:
        assert [each.id for each in server.ready().client().models.list()] == ["NAME", "a", "b"]
        assert len(server.status()["ranks"]) == 8
        streams = [SeededStream(server, 0, model=name, max_tokens=20_000).advance() for name in ("NAME", "b")]
        body = {"model": "a", "prompt": tiny_prompt(16_000), "n": 3, "seed": 1, "max_tokens": 4, "ignore_eos": True}
        first, again = (server.post(COMPLETIONS, **body) for _ in range(2))
        assert first["usage"]["completion_tokens"] == 12
        assert first["choices"] == again["choices"]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 15_984
        for stream in streams:
            stream.disconnect().assert_undisturbed()
        server.assert_idle()
        assert not server.incidents()
        assert server.log.count("--max-seq-len-to-capture has no effect") == 1
        server.process.terminate()
        assert server.finish(20) == 0


@pytest.mark.slow
def test_the_fourth_runs_dry_under_an_adapter_and_recovers_without_its_files(folder, tmp_path):
    with start(shutil.copytree(folder, tmp_path / "copy"), FOURTH) as server:
        assert "W8A8, with an fp8 KV cache: tp 4" in server.ready().log
        stream = SeededStream(server, 1, model="a", max_tokens=20_000).advance()
        body = {"model": "a", "prompt": "a b a b a b a", "max_tokens": 16} | DRY
        events = server.events(COMPLETIONS, **body)
        assert (events[-1]["model"], events[-1]["choices"][0]["finish_reason"]) == ("a", "length")
        with_dry = "".join(event["choices"][0]["text"] for event in events)
        assert not server.incidents()

        shutil.rmtree(tmp_path / "copy")
        server.named("lockstep-rank2").kill()
        wait_for(lambda: server.incidents() and server.get("/health")[0] == 200)
        stream.advance().disconnect().assert_undisturbed()
        assert server.post(COMPLETIONS, **body)["choices"][0]["text"] == with_dry
