"""A model that thinks, in a real engine: budgets and schemas hold for each choice, and a recovery changes nothing."""

import contextlib
import itertools
import json
import os
import signal

import msgspec
import pytest
from msgspec.structs import replace

from client import Engine, SamplingParams
from client.incidents.replay import replay
from engine_wire.faults.incidents import Incident
from tests.support.marks import slow
from tests.support.servers import wait_for
from tests.support.thinkers import thinker_tokenizer, write_thinker

HI = [{"role": "user", "content": "Hi"}]
TOKENS = thinker_tokenizer("qwq", "text")
END = TOKENS.encode("</think>")
BUDGET = 40
SCHEMA = {"type": "array", "items": {"type": "boolean"}}
NO_END = [n for piece, n in TOKENS.get_vocab().items() if "]" in piece]
ENDLESS = SamplingParams(
    custom_token_bans=NO_END,
    seed=1,
    n=2,
    min_tokens=BUDGET,
    max_tokens=30_000,
    thinking_token_budget=BUDGET,
    guided_json=SCHEMA,
    logprobs=0,
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """The template opens the thought, and its end marker takes several tokens."""
    model = write_thinker(tmp_path_factory.mktemp("thinker"), "qwq", "text")
    with Engine(model, tp=2, enable_fault_injection=True, record_prompts=True) as engine:
        yield engine


def through_a_fault(engine, num_before, **fault):
    """Return the incident, and the choices up to some tokens after both it and the thought."""
    num_incidents, stream = len(engine.incidents()), engine.stream(HI, ENDLESS)
    deltas = list(itertools.islice(stream, 2 * num_before))
    engine.inject_fault(**fault)
    [incident] = wait_for(lambda: [each for each in engine.incidents()[num_incidents:] if each["kind"] != "straggler"])
    position = max(each["end"] for each in incident["requests"]) - len(stream.requests[0].prompt_token_ids)
    with contextlib.closing(stream):
        deltas += itertools.islice(stream, 2 * max(position + 8, BUDGET + 16) - len(deltas))
    return incident, stream.gather(deltas)[0].outputs


@pytest.mark.parametrize("budget", [0, 7])
def test_each_choice_thinks_for_its_budget_and_then_follows_the_guide(engine, budget):
    params = SamplingParams(seed=0, n=3, max_tokens=40, thinking_token_budget=budget, guided_choice=["yes", "no"])
    for output in engine.chat(HI, replace(params, min_tokens=budget))[0].outputs:
        assert output.token_ids[budget : budget + len(END)] == END
        free = SamplingParams(seed=0, n=3, max_tokens=budget + len(END), thinking_token_budget=budget, ignore_eos=True)
        thought, end, _ = (
            engine.chat(HI, replace(free, min_tokens=budget))[0].outputs[output.index].text.partition("</think>")
        )
        assert (output.reasoning, end, output.finish_reason) == (thought.strip(), "</think>", "stop")
        assert output.text == output.content in params.guided_choice


def test_a_stop_string_or_the_length_may_cut_a_thought(engine):
    params = SamplingParams(guided_choice=["one two</think>three"], max_tokens=40)
    cuts = [replace(params, stop="two"), replace(params, max_tokens=1), replace(params, stop="</think>")]
    outputs = [engine.chat(HI, each)[0].outputs[0] for each in cuts]
    assert [(each.reasoning, each.content) for each in outputs] == [("one", ""), ("o", ""), ("one two", "")]


@pytest.mark.parametrize(
    ("num_before", "fault"),
    [
        (1, {"kind": "crash", "rank": 1}),
        *slow((BUDGET + 6, {"kind": "crash", "rank": 0}), (1, {"kind": "engine_raise"})),
    ],
)
def test_a_recovery_in_the_thought_or_the_answer_changes_no_bit(engine, num_before, fault):
    _, outputs = through_a_fault(engine, num_before, **fault)
    length = min(len(each.token_ids) for each in outputs)
    for output, expected in zip(outputs, engine.chat(HI, replace(ENDLESS, max_tokens=length))[0].outputs, strict=True):
        assert output.logprobs[:length] == expected.logprobs
        assert output.token_ids[BUDGET : BUDGET + len(END)] == END
        assert output.content.startswith(("[true, ", "[false, "))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["rank", "engine"])
def test_a_recovery_does_not_interrupt_the_end_marker_that_stands_for_eos(engine, victim):
    params = SamplingParams(seed=0, max_tokens=40, guided_choice=["yes", "no"], logit_bias={TOKENS.eos_token_id: 100})
    [expected], num_incidents = engine.chat(HI, params), len(engine.incidents())
    engine.inject_fault("slow", rank=0, seconds=0.15, token=expected.prompt_token_ids[0])
    stream, status = engine.stream(HI, params), engine.status()
    deltas = [next(stream)]
    os.kill(status["engine"]["pid"] if victim == "engine" else status["ranks"][1]["pid"], signal.SIGKILL)
    [incident] = wait_for(lambda: [each for each in engine.incidents()[num_incidents:] if each["kind"] != "straggler"])
    engine.clear_faults()
    assert 0 < incident["requests"][0]["end"] - len(expected.prompt_token_ids) < len(END)
    assert stream.gather([*deltas, *stream])[0].outputs == expected.outputs
    assert expected.outputs[0].token_ids[: len(END)] == END


@pytest.mark.slow
def test_a_replay_knows_that_its_request_was_thinking(engine, monkeypatch):
    (found, _), requests = through_a_fault(engine, 1, kind="raise", rank=0), []
    run = type(engine._session).replay
    monkeypatch.setattr(
        type(engine._session), "replay", lambda self, step: requests.extend(step.rows) or run(self, step)
    )
    assert not replay(msgspec.json.decode(json.dumps(found), type=Incident), {}).repeats
    assert {row.request.rules.thought.delays_grammar for row in requests} == {True}
