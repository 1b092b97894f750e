"""Checks of a running engine that hold on CPUs and on GPUs alike."""

import pytest
import torch
from msgspec.structs import replace

from client import SamplingParams
from tests.support.parity import largest_error, oracle, sampled


def check_scores_and_samplers(engine, model):
    """Check a two-step prompt under two sampler chains: a GPU runs the first and leaves the second to the host."""
    params = SamplingParams(
        max_tokens=3, prompt_logprobs=0, no_repeat_ngram_size=1, guided_regex="[abc]+", min_tokens=3
    )
    result, with_sorting = engine.generate([[7] * 9 + [8]] * 2, [params, replace(params, tfs=0.9)])
    with torch.no_grad():
        logits = oracle(model)(torch.tensor([[7] * 9])).logits[0]
    expected = logits.log_softmax(-1)[range(9), [7] * 8 + [8]].tolist()
    assert [entry.logprob for entry in result.prompt_logprobs[1:]] == pytest.approx(expected, abs=1e-4)
    assert [len(set(each.outputs[0].token_ids) & {4, 5, 6, 9}) for each in (result, with_sorting)] == [3, 3]


def check_copies_and_swaps(engine, model):
    results = engine.generate([[7], [5, 6]], [sampled(1, 9), replace(sampled(2, 5), n=2)])
    assert engine.status()["requests"]["swaps"] > 0
    assert results[1].outputs[0].token_ids != results[1].outputs[1].token_ids
    for result in results:
        for output in result.outputs:
            result.outputs[0] = output
            assert largest_error(model, result) < 1e-4


def assert_engine_stopped(engine):
    """Check that the engine has dropped every request: it holds no block, and takes no step of its own.

    A one-token request is the barrier, since the engine handles it after any earlier abort. So nothing is waited for,
    and a request that merely runs to its end does not pass for one that was aborted.
    """
    probe = SamplingParams(max_tokens=1)
    engine.generate([5], probe)
    before = engine.status()
    assert (before["requests"]["running"], before["requests"]["waiting"], before["kv"]["used_blocks"]) == (0, 0, 0)
    engine.generate([5], probe)
    assert engine.status()["step"] == before["step"] + 1
