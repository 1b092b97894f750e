import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from engine_wire.sampling_params import SamplingParams
from workers.sampling import sample

LOGITS = np.random.default_rng(0).standard_normal(30, np.float32) * 2


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, -1, 1), (2, 5, 1), (1, 0, 0.7), (3, 9, 0.8)]
)
def test_draws_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p):
    scores = transformers.TemperatureLogitsWarper(float(temperature))(None, torch.tensor(LOGITS)[None])
    scores = transformers.TopKLogitsWarper(top_k if top_k > 0 else 30)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    params = SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, seed=7)
    shares = np.bincount([sample(LOGITS, params, position).token_id for position in range(8000)], minlength=30) / 8000
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares, expected, atol=0.02)


def test_a_draw_depends_only_on_seed_and_position():
    def draws(seed):
        return [sample(LOGITS, SamplingParams(seed=seed), position).token_id for position in range(50)]

    assert draws(1) == draws(1) != draws(2)


def test_logprobs_are_those_of_the_raw_model():
    result = sample(LOGITS, SamplingParams(temperature=5, top_k=3, seed=1, logprobs=6), 0)
    expected = torch.tensor(LOGITS).log_softmax(0)
    assert result.logprob == pytest.approx(expected[result.token_id].item(), abs=1e-6)
    assert [token for token, _ in result.top_logprobs] == expected.topk(6).indices.tolist()
    assert [value for _, value in result.top_logprobs] == pytest.approx(expected.topk(6).values.tolist(), abs=1e-6)


@pytest.mark.parametrize("params", [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}])
def test_each_way_to_be_greedy_takes_the_first_of_equals(params):
    logits = np.array([0, 3, 3, 3, 1], np.float32)
    assert {sample(logits, SamplingParams(seed=seed, **params), 0).token_id for seed in range(20)} == {1}


@pytest.mark.filterwarnings("error")
@example([3e38, -3e38], SamplingParams(temperature=1e-6, seed=0, logprobs=2))
@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=30),
    st.builds(
        SamplingParams,
        temperature=st.floats(0, 1e6),
        top_k=st.integers(-1, 2**63 - 1),
        top_p=st.floats(0, 1),
        seed=st.integers(-(2**63), 2**63 - 1),
        logprobs=st.integers(0, 20),
    ),
)
def test_no_accepted_settings_fail_on_finite_logits(logits, params):
    result = sample(np.array(logits, np.float32), params.checked(), 3)
    assert 0 <= result.token_id < len(logits)
    assert len(result.top_logprobs) == min(params.logprobs, len(logits))
    assert np.isfinite([result.logprob, *(value for _, value in result.top_logprobs)]).all()
