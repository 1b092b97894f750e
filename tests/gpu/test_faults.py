"""On a GPU, a fault is blamed on the right rank, and the requests go on to the same tokens."""

import os
import signal

import pytest

from client import SamplingParams
from tests.gpu import traps
from tests.support.gpu_faults import HANG_TIMEOUT_S, blame, check_sampler_hang, check_trapped_hang, progress_of
from tests.support.parity import tiny_prompt

PROMPT = tiny_prompt(40)
PARAMS = SamplingParams(temperature=1.5, seed=1, max_tokens=20, ignore_eos=True)


@pytest.fixture
def survive(record_property):
    def survive(engine, cause_fault=lambda: None):
        """Stream a response, call `cause_fault` after its first token, and return the one incident."""
        num_before, stream = len(engine.incidents()), engine.stream(PROMPT, PARAMS)
        token_ids = list(next(stream).token_ids)
        cause_fault()
        token_ids += [token_id for delta in stream for token_id in delta.token_ids]
        assert token_ids == engine.generate(PROMPT, PARAMS)[0].outputs[0].token_ids
        [incident] = engine.incidents()[num_before:]
        record_property("incident", incident["summary"])
        return incident

    return survive


@pytest.mark.parametrize("tp", [1, 2])
def test_a_gpu_that_hangs_inside_a_graph(start, tiny, plant, survive, tp):
    plant("hang")
    with start(tiny, tp, hang_timeout=HANG_TIMEOUT_S) as engine:
        incident = survive(engine)
    check_trapped_hang(incident, tp)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_sampling_kernel_that_hangs_inside_a_graph(start, tiny, plant, survive, tp):
    plant("hang_in_sampler")
    with start(tiny, tp, hang_timeout=HANG_TIMEOUT_S) as engine:
        incident = survive(engine)
    check_sampler_hang(incident, tp)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_sticky_cuda_error_inside_a_graph(start, tiny, plant, survive, tp):
    plant("assert")
    with start(tiny, tp) as engine:
        incident = survive(engine)
    assert blame(incident) == ("rank_error", [tp - 1])
    assert "device-side assert" in incident["summary"]
    assert progress_of(incident)[-1]["layer"] == traps.LAYER


def test_a_step_that_runs_out_of_memory_twice_is_halved(start, tiny, plant):
    plant("out_of_memory")
    with start(tiny, 2) as engine:
        [result] = engine.generate(tiny_prompt(2 * traps.MAX_TOKENS_THAT_FIT), PARAMS)
        incidents = engine.incidents()
    assert len(result.outputs[0].token_ids) == PARAMS.max_tokens
    assert [blame(each) for each in incidents] == [("rank_error", [1])] * 2
    assert all("out of memory" in each["summary"] for each in incidents)


@pytest.fixture(scope="module")
def pair(start, tiny):
    with start(tiny, 2, hang_timeout=HANG_TIMEOUT_S, enable_fault_injection=True) as engine:
        yield engine


@pytest.mark.parametrize(("number", "kind"), [(signal.SIGKILL, "rank_dead"), (signal.SIGSTOP, "rank_hung")])
def test_a_rank_that_is_killed_or_stopped(pair, survive, number, kind):
    pid = pair.status()["ranks"][0]["pid"]
    assert blame(survive(pair, lambda: os.kill(pid, number))) == (kind, [0])


@pytest.mark.parametrize(
    ("fault", "kind"), [("hang", "rank_hung"), ("raise", "rank_error"), ("skip_collective", "desync")]
)
def test_an_injected_fault_fires_while_graphs_are_on(pair, survive, fault, kind):
    assert blame(survive(pair, lambda: pair.inject_fault(fault, rank=1))) == (kind, [1])


def test_an_injected_nan_costs_only_a_second_try(pair, survive):
    epoch = pair.status()["epoch"]
    assert "not finite" in survive(pair, lambda: pair.inject_fault("nan", rank=1))["summary"]
    assert pair.status()["epoch"] == epoch


def test_a_slow_step_is_no_hang(pair):
    num_before = len(pair.incidents())
    pair.inject_fault("slow", rank=1, seconds=HANG_TIMEOUT_S / 2)
    pair.generate(PROMPT, PARAMS)
    assert len(pair.incidents()) == num_before
