"""Sampling on the device against sampling on the host: in the interpreter, or with --gpu on the card."""

import math
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings

from engine_wire.messages.rank_messages import Row, SamplingMetadata, StepPlan, TokenRules
from engine_wire.messages.row_results import DeadEnd, Deferred, Prefilled, Sample, Sampled
from engine_wire.options.sampling_params import SamplingParams
from engine_wire.text.thoughts import ThoughtRules, ThoughtState
from tests.support.kernel_cases import numbers
from tests.support.sampling_cases import (
    ANY_LOGITS,
    ANY_SETTINGS,
    EOS,
    OUTPUT,
    PROMPT,
    ROWS,
    WITH_NAIVE,
    WITH_PROCESSOR,
    chain_of,
    narrowed,
)
from tests.support.triton_cases import DTYPES, ON_GPU, PLACE, needs_gpu, pair
from workers.backends.cuda.sampling import passes
from workers.backends.cuda.sampling import sampler as device_sampling
from workers.runner.owned_rows import OwnedRows
from workers.sampling import constraint
from workers.sampling import sampler as sampling
from workers.sampling.grammar import DeadEndError

# The warnings are the interpreter's, about lanes that are masked.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

PLAIN = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 20},
    {"temperature": 1.3, "logprobs": 0},
    {"temperature": 1e-6},
    {"temperature": 1e6, "top_k": 7},
    {"top_k": 1},
    {"top_k": 2**63 - 1, "top_p": 0.6, "logprobs": 2},
    {"top_p": 0},
    {"temperature": 0, "use_beam_search": True, "n": 12},
    {"best_of": 2},
    {"temperature": 3, "top_k": 30, "top_p": 0.5},
]
CHAINED = [
    {"min_p": 0.1, "logit_bias": {99: 3, 2**40: 1}, "logprobs": 2},
    {"mirostat_mode": 2, "mirostat_tau": 2},
    {"temperature": 3, "top_p": 0.5, "temperature_last": True},
    {"temperature": 0, "repetition_penalty": 0.1, "custom_token_bans": [5, 2**40], "logprobs": 0},
    {"dry_multiplier": 3, "presence_penalty": -2, "nsigma": 2, "typical_p": 0.8, "smoothing_factor": 0.2},
]
SORTED = [{"tfs": 0.9, "logprobs": 1}, {"skew": 1}]


class Step:
    """A row without fields is a chunk of a prompt."""

    def __init__(self, logits, each_fields, grammar=None, thought=None):
        end, rules = len(PROMPT + OUTPUT), TokenRules(grammar, thought=thought)
        self.rows = tuple(
            Row(str(n), end - 1, (0,), (), fields is not None, n % 3, output=tuple(OUTPUT))
            for n, fields in enumerate(each_fields)
        )
        each_params = [SamplingParams(**{"seed": n} | (fields or {})) for n, fields in enumerate(each_fields)]
        sampling_metadata = {
            str(n): SamplingMetadata(each, rules, {EOS}, True, tuple(PROMPT)) for n, each in enumerate(each_params)
        }
        plan = StepPlan(0, 0, self.rows, sampling_metadata=sampling_metadata)
        self.samplers = sampling.Samplers(SimpleNamespace(compile=str)).for_plan(plan)
        self.logits = logits
        self.device = device_sampling.DeviceSampler(len(self.rows), logits.shape[1], 1, PLACE)

    def on_device(self, await_mask=lambda *_: True):
        """Return the results of the rows that were neither deferred nor chunks."""
        owned = OwnedRows(self.rows, self.samplers, lambda _: True, lambda: None, await_mask)
        self.device.write_arguments(owned, len(self.rows))
        self.device.upload_arguments()
        self.device.launch_plain(self.logits)
        self.device.launch_chains(owned)
        if ON_GPU:
            torch.cuda.synchronize()
        self.device.collect(owned)
        unsampled = [Deferred() if row.do_sample else Prefilled() for row in self.rows]
        return {index: result for index, result in owned.results.items() if result != unsampled[index]}

    def on_host(self, index):
        return self.samplers[index].sample(self.rows[index], self.logits[index].float().cpu().numpy())

    def check(self):
        """Return the rows whose logits came back to the host."""
        samples = self.on_device()
        for index, sampler in enumerate(self.samplers):
            found, expected = samples[index], self.on_host(index)
            assert mu_of(found) == pytest.approx(mu_of(expected), abs=1e-5)
            found, expected = found.sample, expected.sample
            assert found.token_id == expected.token_id, sampler.request.metadata.params
            assert found.logprob == pytest.approx(expected.logprob, abs=1e-5)
            np.testing.assert_allclose(found.top_logprobs, expected.top_logprobs, rtol=0, atol=1e-5)
        return [index for index, at in self.device._saved_at.items() if self.device._saved_logits.host[at].any()]


def mu_of(sampled):
    return sampled.state and sampled.state.mirostat_mu


def on_device(values, dtype="float32"):
    return pair(dtype, np.asarray(values, np.float32))[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_draws_what_the_host_draws_and_hands_over_only_what_needs_sorting(dtype, monkeypatch):
    monkeypatch.setattr(passes, "_MAX_WIDTH", 64)
    each_fields = SORTED + PLAIN + CHAINED
    assert Step(on_device(2 * numbers(len(each_fields), 100) - 4, dtype), each_fields).check() == [0, 1]


def test_it_treats_ties_as_the_host_does():
    each_fields = [{"top_k": 3, "logprobs": 5}, {"top_p": 0.2}, {"top_k": 12, "top_p": 0.7}, {"temperature": 0}]
    each_fields += [fields | {"ban_eos_token": True} for fields in each_fields]
    each_fields += [{"xtc_probability": 1, "xtc_threshold": 0.03}, {"typical_p": 0.1}]
    Step(on_device((numbers(2 * len(each_fields), 40) / 3).round(), "float16"), 2 * each_fields).check()


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_vocabulary(dtype):
    each_fields = 8 * (PLAIN + CHAINED + SORTED)
    Step(on_device(4 * numbers(len(each_fields), 128_257), dtype), each_fields).check()


def test_each_operation_leaves_the_scores_that_the_host_leaves_also_after_tokens_were_dropped():
    each_fields = [{"custom_token_bans": [0, 3, 17]} | fields for fields, *_ in WITH_PROCESSOR + WITH_NAIVE]
    each_fields = [fields for fields in each_fields if not chain_of(**fields).needs_host]
    each_fields += [{"allowed_token_ids": [4], "custom_token_bans": [4], "dynatemp_max": 2}, {"dry_multiplier": 2}]
    values = [ROWS[index % len(ROWS)] for index in range(len(each_fields))]
    step = Step(on_device(values), each_fields)
    assert step.check() == []
    for found, logits, fields in zip(step.device._scratch.cpu(), values, each_fields, strict=True):
        np.testing.assert_allclose(found, narrowed(logits, **fields), rtol=1e-5, err_msg=str(fields))


@settings(max_examples=30)
@example([3e38, -3e38], {"temperature": 1e-6, "nsigma": 1, "smoothing_factor": 1e6, "logprobs": 2})
@example([0, 99], {"dynatemp_max": 1, "dynatemp_exponent": 5e-324, "typical_p": 0, "logprobs": 0})
@example([0, 1] * 4, {"dry_multiplier": 1e6, "dry_base": 1000, "repetition_penalty": 5e-324, "logprobs": 0})
@given(ANY_LOGITS, ANY_SETTINGS)
def test_no_accepted_settings_give_nan_or_a_token_that_was_dropped(logits, fields):
    step = Step(on_device([np.resize(logits, 8)]), [fields | {"ban_eos_token": True, "tfs": 1, "skew": 0}])
    sampled, scores = step.on_device()[0], step.device._scratch[0].cpu()
    sample = sampled.sample
    assert (scores < math.inf).all()
    assert 0 <= sample.token_id < 8
    assert scores[sample.token_id].isfinite()
    assert np.isfinite([sample.logprob, mu_of(sampled) or 0, *dict(sample.top_logprobs).values()]).all()


def test_a_row_that_finds_no_room_is_drawn_by_the_host_and_leaves_room_for_others(monkeypatch):
    monkeypatch.setattr(device_sampling, "_PROGRAM_WORDS", 40)
    small, large = {"min_p": 0.1, "ban_eos_token": True}, {"logit_bias": dict.fromkeys(range(15), 2)}
    assert Step(on_device(numbers(3, 30)), [small, large, small]).check() == [1]


def stub_masks(monkeypatch, allowed):
    def mask_after(*_):
        return np.packbits(np.isin(np.arange(32), allowed()), bitorder="little").tobytes()

    monkeypatch.setattr(constraint, "GrammarMatcher", lambda *_: SimpleNamespace(mask_after=mask_after))


def test_a_constraint_is_obeyed_and_its_dead_end_or_error_stays_in_its_row(monkeypatch):
    answers = iter([[7, 11], DeadEndError("stuck"), ValueError("broken"), [3]])

    def allowed():
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    stub_masks(monkeypatch, allowed)
    samples = Step(on_device([np.arange(30)] * 4), [{"temperature": 0}] * 4, grammar="any").on_device()
    assert (samples[0], samples[1], samples[3]) == (Sampled(Sample(11)), DeadEnd("stuck"), Sampled(Sample(3)))
    assert "ValueError('broken')" in samples[2].message


def test_a_thought_is_limited_on_the_device_and_the_host_decides_whether_one_opens_or_ends(monkeypatch):
    stub_masks(monkeypatch, lambda: [7])
    automaton = msgspec.msgpack.encode([ThoughtState(True, {}, 0, (9, 8)), ThoughtState(False, {}, 1, offers=(11,))])
    logits = on_device([np.isin(np.arange(30), ids) * np.arange(30, 0, -1) for ids in ([EOS, 11], [11], [10, 11])])
    each_fields = [{"temperature": 0, "logprobs": 1, "thinking_token_budget": len(OUTPUT) + n} for n in (1, 0, 1)]
    for first_state, token_ids, on_host in [(0, [9, 9, 10], [0]), (1, [7, 11, 7], [0, 1, 2])]:
        step = Step(logits, each_fields, "any", ThoughtRules(automaton, first_state, delays_grammar=True))
        assert step.check() == on_host
        assert [step.on_host(index).sample.token_id for index in range(3)] == token_ids


def test_a_chain_that_cannot_be_built_fails_only_its_row():
    step = Step(on_device(numbers(3, 30)), [{"top_p": 0.5}, {"sampler_priority": ["unknown"]}, {"min_p": 0.1}])
    samples = step.on_device()
    assert "KeyError('unknown')" in samples.pop(1).message
    assert samples == {0: step.on_host(0), 2: step.on_host(2)}


def test_a_row_is_deferred_until_its_mask_is_ready_wherever_it_is_drawn(monkeypatch):
    masks = []
    stub_masks(monkeypatch, lambda: masks.append(1) or [3, 4])
    monkeypatch.setattr(device_sampling, "_PROGRAM_WORDS", 30)
    large = {"logit_bias": dict.fromkeys(range(15), 2)}
    step = Step(on_device(numbers(6, 30)), 2 * [{"min_p": 0.1}, large, {"tfs": 0.9}], grammar="any")
    assert (sorted(step.on_device(lambda row, _: int(row.request_id) < 3)), len(masks)) == ([0, 1, 2], 3)
    assert (sorted(step.on_device()), len(masks)) == ([0, 1, 2, 3, 4, 5], 6)


def test_extreme_settings_mean_the_same_on_both_sides():
    each_fields = [{"temperature": 1e6, "top_a": 1e6}, {"temperature": 0, "repetition_penalty": 1e-300}]
    Step(on_device(numbers(8, 40) / 100 - 5), 4 * each_fields).check()


def test_a_row_that_is_not_finite_fails_alone():
    logits = on_device(numbers(7, 19))
    logits[0, 18], logits[1, 0], logits[2, 3], logits[3, 9] = math.nan, math.inf, -math.inf, math.nan
    step = Step(logits, [{"top_p": 0.5}, {"min_p": 0.5}, None, {"tfs": 0.5}, {"top_p": 0.5}, {"min_p": 0.5}, None])
    samples = step.on_device()
    assert ["not finite" in samples.pop(index).message for index in range(4)] == [True] * 4
    assert samples == {4: step.on_host(4), 5: step.on_host(5)}
