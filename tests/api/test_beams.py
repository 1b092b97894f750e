"""Beam search, with transformers as the oracle."""

import itertools

import pytest
import torch
import transformers

from client import Engine, SamplingParams
from tests.support.checkpoints import PIECES
from tests.support.engine_checks import assert_engine_stopped
from tests.support.marks import slow
from tests.support.parity import oracle, tiny_prompt
from tests.support.servers import REAL_MODEL

EOS = 2
INCIDENT_2 = {"max_tokens": 9000, "temperature": 0, "n": 1, "best_of": 5, "use_beam_search": True}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny, tp=2, block_size=4) as engine:
        yield engine
        assert engine.incidents() == []


def searched(model, prompt, params, eos=EOS, **settings):
    """Return the tokens and the scores that transformers' beam search finds."""
    found = oracle(model).generate(
        torch.tensor([prompt]),
        do_sample=False,
        num_beams=params.num_sequences,
        num_return_sequences=params.n,
        max_new_tokens=params.max_tokens,
        length_penalty=params.length_penalty,
        early_stopping=params.early_stopping,
        eos_token_id=eos,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    lengths = (found.beam_indices >= 0).sum(1).tolist()
    tokens = [row[len(prompt) :][:length] for row, length in zip(found.sequences.tolist(), lengths, strict=True)]
    return tokens, found.sequences_scores.tolist()


def assert_matches(result, params, expected):
    outputs = result.outputs
    assert [output.token_ids for output in outputs] == expected[0]
    scores = [
        sum(each.logprob for each in one.logprobs) / len(one.token_ids) ** params.length_penalty for one in outputs
    ]
    assert scores == pytest.approx(expected[1], rel=1e-4)


@pytest.mark.parametrize("early_stopping", [False, *slow(True, "never")])
def test_results_and_scores_are_those_of_transformers(engine, tiny, early_stopping):
    cases = list(itertools.product([(2, None), (3, 5), (12, None)], [-0.5, 0.0, 1.0, 2.5]))
    prompts = [tiny_prompt(1 + 3 * number) for number in range(len(cases))]
    settings = {"use_beam_search": True, "early_stopping": early_stopping, "max_tokens": 14, "logprobs": 0}
    params = [SamplingParams(n=n, best_of=width, length_penalty=penalty, **settings) for (n, width), penalty in cases]
    results = engine.generate(prompts, params)
    for prompt, own, result in zip(prompts, params, results, strict=True):
        assert_matches(result, own, searched(tiny, prompt, own))
    outputs = [output for result in results for output in result.outputs]
    assert {(each.finish_reason, each.token_ids[-1] == EOS) for each in outputs} == {("stop", True), ("length", False)}


def test_a_stop_string_ends_a_beam_and_is_left_out_of_its_text(engine, tiny):
    def text_of(token_ids):
        return "".join(PIECES[each].replace("▁", " ") if 2 < each < len(PIECES) else "" for each in token_ids)

    class Stop(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores):
            return torch.tensor(["b" in text_of(row[len(prompt) :]) for row in input_ids.tolist()])

    params, num_stopped = SamplingParams(n=4, use_beam_search=True, stop="b", max_tokens=12, logprobs=1), 0
    for prompt in map(tiny_prompt, range(1, 9)):
        [result] = engine.generate(prompt, params)
        assert_matches(result, params, searched(tiny, prompt, params, stopping_criteria=[Stop()]))
        assert not any("b" in output.text for output in result.outputs)
        assert {len(each.top) for output in result.outputs for each in output.logprobs} == {1}
        num_stopped += sum("b" in text_of(output.token_ids) for output in result.outputs)
    assert num_stopped > 4


@pytest.mark.slow
def test_the_real_model_finds_what_transformers_finds():
    params = SamplingParams(n=2, best_of=3, use_beam_search=True, max_tokens=8, logprobs=0)
    with Engine(REAL_MODEL, dtype="float32") as engine:
        [result] = engine.generate("The ferry left the harbour", params)
    assert_matches(result, params, searched(REAL_MODEL, result.prompt_token_ids, params))


def test_more_results_than_the_vocabulary_has_tokens_are_empty(engine):
    [result] = engine.generate([5], SamplingParams(n=21, use_beam_search=True, max_tokens=1))
    assert sorted(output.token_ids for output in result.outputs) == [[], [], *([each] for each in range(19))]


def test_a_search_that_outgrows_the_cache_ends_with_length(tiny):
    params = SamplingParams(n=8, use_beam_search=True, max_tokens=30, ignore_eos=True)
    with Engine(tiny, block_size=2, num_kv_blocks=24) as engine:
        [alone] = engine.generate([5, 6], params)
        crowded = engine.generate([[5, 6], [7], [5, 6]], params)
        [shorter] = engine.generate(
            [5, 6],
            SamplingParams(n=8, use_beam_search=True, max_tokens=len(alone.outputs[0].token_ids), ignore_eos=True),
        )
    assert {(output.finish_reason, 3 < len(output.token_ids) < 30) for output in alone.outputs} == {("length", True)}
    assert alone.outputs == crowded[0].outputs == crowded[2].outputs == shorter.outputs


@pytest.mark.parametrize("extra", [{}, {"ignore_eos": True}])
@pytest.mark.slow
def test_incident_2_a_search_that_is_aborted_at_any_step_frees_each_block_once(engine, extra):
    def is_idle():
        status = engine.status()
        return status["kv"]["used_blocks"] == status["requests"]["running"] == status["requests"]["waiting"] == 0

    params, reasons = SamplingParams(**INCIDENT_2, **extra), []
    [before] = engine.generate(tiny_prompt(9), SamplingParams(**INCIDENT_2 | {"max_tokens": 20}))
    for num_steps in range(40):
        first = engine.status()["step"]
        stream = engine.stream(tiny_prompt(9), params)
        while (status := engine.status())["step"] < first + num_steps and (status["step"] == first or not is_idle()):
            pass
        stream.abort()
        reasons.append(list(stream)[-1].finish_reason)
        assert_engine_stopped(engine)
    assert reasons.count("abort") >= (40 if extra else 1)
    assert (
        engine.generate(tiny_prompt(9), SamplingParams(**INCIDENT_2 | {"max_tokens": 20}))[0].outputs == before.outputs
    )
