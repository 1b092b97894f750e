"""On a GPU, outputs match transformers, with graphs and without."""

import random

import pytest
import torch

from client import LockstepError
from tests.support.checkpoints import LLAMA3, edited_copy, write_checkpoint
from tests.support.engine_checks import check_copies_and_swaps, check_scores_and_samplers
from tests.support.parity import largest_error, sampled, tiny_prompt
from tests.support.servers import ROOT, Server

PROMPTS = [tiny_prompt(length) for length in (1, 16, 37, 70, 200)]
PARAMS = [sampled(seed, 6 + 3 * seed) for seed in range(5)]  # they end one by one, so several graphs run


def token_ids_of(results):
    return [result.outputs[0].token_ids for result in results]


@pytest.mark.parametrize(
    ("tp", "options"),
    [(3, {}), (2, {"collectives": "gloo"}), (2, {"kernels": "reference"})],
    ids=["three ranks over NCCL", "gloo", "reference kernels"],
)
def test_a_tiny_model_matches_transformers(start, tiny, tp, options, record_property):
    with start(tiny, tp, **options) as engine:
        assert engine.status()["backends"] == {"device": "cuda", "kernels": "triton", "collectives": "nccl"} | options
        error = max(largest_error(tiny, result) for result in engine.generate(PROMPTS, PARAMS))
    record_property("largest logprob error", f"{error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("tp", [1, 2])
def test_graphs_give_the_tokens_that_eager_steps_give(start, tiny, tp, record_property):
    with start(tiny, tp) as engine:
        replayed = engine.generate(PROMPTS, PARAMS)
    with start(tiny, tp, enforce_eager=True) as engine:
        eager = engine.generate(PROMPTS, PARAMS)
    error = max(largest_error(tiny, result) for result in replayed + eager)
    record_property("largest logprob error", f"{error:.1e}")
    assert error < 1e-4
    assert token_ids_of(replayed) == token_ids_of(eager)


@pytest.mark.parametrize(("dtype", "tp", "tolerance"), [("bfloat16", 2, 0.15), ("float16", 1, 0.02)])
def test_heads_of_a_real_size_match_over_a_long_prompt(start, tmp_path, dtype, tp, tolerance, record_property):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "head_dim": 128}
    model = write_checkpoint(
        tmp_path, getattr(torch, dtype), vocab_size=10_001, initializer_range=0.03, rope_parameters=LLAMA3, **sizes
    )
    prompts = [random.Random(length).choices(range(10_001), k=length) for length in (3000, 5, 130)]
    with start(model, tp, max_num_batched_tokens=512) as engine:
        error = max(largest_error(model, result) for result in engine.generate(prompts, sampled(1, 12)))
    record_property("largest logprob error", f"{error:.1e}")
    assert error < tolerance


@pytest.mark.parametrize("tp", [1, 2])
def test_blocks_are_copied_and_swapped_through_pinned_memory(start, tiny, tp):
    with start(tiny, tp, block_size=2, num_kv_blocks=8, preemption_mode="swap") as engine:
        check_copies_and_swaps(engine, tiny)


@pytest.mark.parametrize("tp", [1, 2])
def test_prompts_are_scored_and_chains_run_on_both_sides(start, tiny, tp):
    with start(tiny, tp, max_num_batched_tokens=8, num_kv_blocks=400) as engine:
        check_scores_and_samplers(engine, tiny)


def test_the_launcher_serves_and_no_step_compiles(tiny, tmp_path):
    flags = ["--enforce-eager", "false", "--num-kv-blocks", 400, "--max-num-seqs", 20, "--max-num-batched-tokens", 64]
    with Server(tiny, *flags, env={"TRITON_CACHE_DIR": str(tmp_path)}, cwd=ROOT) as server:
        assert server.ready().status()["backends"]["kernels"] == "triton"
        compiled = set(tmp_path.rglob("*.cubin"))
        for count, fields in [
            (1, {"temperature": 0}),
            (3, {"top_p": 0.5, "logprobs": 5}),
            (17, {"top_k": 4}),
            (2, {"min_p": 0.1, "repetition_penalty": 1.2}),
        ]:
            prompts = [tiny_prompt(1 + 15 * index) for index in range(count)]
            body = {"model": server.model, "prompt": prompts, "max_tokens": 20, "ignore_eos": True} | fields
            status, response = server.request("POST", "/v1/completions", body)
            assert (status, response["usage"]["completion_tokens"]) == (200, 20 * count)
    assert compiled
    assert set(tmp_path.rglob("*.cubin")) == compiled


def test_weights_that_do_not_fit_are_refused_with_the_numbers(start, tiny, tmp_path):
    with pytest.raises(LockstepError, match=r"weights need [\d.]+ GiB, and GPU 0 has .* Raise --tp"):
        start(edited_copy(tiny, tmp_path, intermediate_size=2**30))


def test_a_cache_that_does_not_fit_is_refused(start, tiny):
    with pytest.raises(LockstepError, match="Too little memory for the KV cache"):
        start(tiny, num_kv_blocks=2**31 - 1)
