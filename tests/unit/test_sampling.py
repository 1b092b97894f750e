"""Each sampler against transformers' processor where there is one, and else against a naive version."""

import math

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import example, given
from hypothesis import strategies as st

from client.models.generation_config import GenerationDefaults
from engine_wire.messages.rank_messages import Row, SamplingMetadata, StepPlan, TokenRules
from engine_wire.messages.row_results import RowError
from engine_wire.options.sampler_settings import SAMPLERS
from engine_wire.options.sampling_params import SamplingParams
from engine_wire.text.bad_words import banned_sequences
from tests.support import naive_samplers as naive
from tests.support.marks import more_examples
from tests.support.sampling_cases import (
    ANY_LOGITS,
    ANY_SETTINGS,
    EOS,
    IDS,
    OUTPUT,
    PROMPT,
    ROWS,
    VOCAB_SIZE,
    WITH_NAIVE,
    WITH_PROCESSOR,
    chain_of,
    context_at,
    narrowed,
)
from workers.runner.owned_rows import OwnedRows
from workers.runner.scoring import score_prompts
from workers.sampling import sampler as sampling
from workers.sampling.chain import SamplingContext

LOGITS = ROWS[1]


def kept(logits, *arguments, **fields):
    return np.flatnonzero(narrowed(logits, *arguments, **fields) > -np.inf).tolist()


def by_transformers(logits, *processors, history=PROMPT + OUTPUT):
    return hf.LogitsProcessorList(processors)(torch.tensor([history]), torch.tensor(logits)[None])[0].numpy()


def shares(chain, logits=LOGITS, count=6000):
    return (
        np.bincount(
            [chain.sample(logits, SamplingContext(at)).sample.token_id for at in range(count)], minlength=len(logits)
        )
        / count
    )


@pytest.mark.parametrize(("fields", "processor"), WITH_PROCESSOR, ids=[str(each[0]) for each in WITH_PROCESSOR])
def test_a_sampler_does_what_transformers_does(fields, processor):
    for logits in ROWS:
        np.testing.assert_allclose(narrowed(logits, **fields), by_transformers(logits, processor), rtol=1e-6)


def test_every_declared_sampler_has_a_case_for_its_host_and_device_forms():
    """The Triton sampler's tests run the same cases. Those that are excepted have tests of their own."""
    cases = [SamplingParams(**fields) for fields, *_ in WITH_PROCESSOR + WITH_NAIVE]
    covered = {sampler.name for params in cases for sampler in params.active_samplers()}
    tested_apart = {"grammar", "thinking_budget", "bad_words", "dry", "mirostat", "skew"}
    assert {sampler.name for sampler in SAMPLERS} - covered == tested_apart


def test_bad_words_do_what_transformers_does():
    sequences = [[11], [6, 12], [5, 6, 13], [7, 6, 14], [*PROMPT, *OUTPUT, 15, 16]]
    found = narrowed(LOGITS, rules=TokenRules(banned_sequences=banned_sequences(sequences)))
    np.testing.assert_array_equal(found, by_transformers(LOGITS, hf.NoBadWordsLogitsProcessor(sequences)))
    assert np.flatnonzero(found == -np.inf).tolist() == [11, 12, 13]


def test_a_bad_word_is_banned_just_when_the_history_ends_with_its_start():
    rng = np.random.default_rng(0)
    for _ in range(200):
        history = rng.integers(0, 2, rng.integers(1, 7)).tolist()
        starts = [rng.integers(0, 2, length).tolist() for length in rng.integers(0, 8, 6)]
        rules = TokenRules(banned_sequences=banned_sequences([[*start, last] for last, start in enumerate(starts)]))
        found = narrowed([0] * 7, context_at(history[:1], history[1:]), rules)
        expected = [last for last, start in enumerate(starts) if history[::-1][: len(start)] == start[::-1]]
        assert np.flatnonzero(found == -np.inf).tolist() == expected


@pytest.mark.parametrize("case", WITH_NAIVE, ids=[str(each[0]) for each in WITH_NAIVE])
@pytest.mark.parametrize("bans", [[], [0, 3, 17]])
def test_a_sampler_follows_its_formula_also_after_tokens_were_dropped(case, bans):
    fields, formula, *values = case
    for logits in ROWS:
        expected = formula(naive.dropping(logits.tolist(), bans), *values)
        np.testing.assert_allclose(narrowed(logits, custom_token_bans=bans, **fields), expected, rtol=1e-4, atol=1e-5)


HISTORIES = st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4), min_size=1, max_size=3).flatmap(
    lambda motifs: st.lists(st.sampled_from(motifs), min_size=1, max_size=20).map(
        lambda runs: np.concatenate(runs).tolist()
    )
)


@example([1] * 70, set(), 2, 0)
@given(HISTORIES, st.sets(st.integers(0, 3), max_size=1), st.integers(0, 5), st.integers(-1, 30))
def test_dry_follows_its_definition(history, breakers, allowed, window):
    fields = {"dry_multiplier": 0.8, "dry_base": 1.1, "dry_allowed_length": allowed, "dry_range": window}
    found = narrowed(
        [0] * 4, context_at(history[:3], history[3:]), TokenRules(dry_breaker_ids=tuple(breakers)), **fields
    )
    expected = naive.dry([0] * 4, history[-window:] if window > 0 else history, breakers, 0.8, 1.1, allowed)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@given(HISTORIES, st.integers(1, 6))
def test_no_repeat_ngram_sees_prompt_and_output(history, size):
    expected = by_transformers(LOGITS, hf.NoRepeatNGramLogitsProcessor(size), history=history)
    np.testing.assert_array_equal(
        narrowed(LOGITS, context_at(history[:3], history[3:]), no_repeat_ngram_size=size), expected
    )


def test_an_id_past_the_logits_in_the_history_is_no_index():
    """Incident 4."""
    fields = {"dry_multiplier": 0.64, "repetition_penalty": 1.1, "presence_penalty": 1, "no_repeat_ngram_size": 4}
    history = [1, 2, 3, VOCAB_SIZE, 1, 2, 3]
    assert kept(LOGITS, context_at(history, history), **fields) == list(set(range(VOCAB_SIZE)) - {1})


def test_stages_run_in_aphrodites_order_unless_the_request_has_its_own():
    fields = {"repetition_penalty": 1.5, "temperature": 3.0, "top_k": 20, "top_p": 0.8, "min_p": 0.3, "typical_p": 0.9}
    penalty, heat = hf.RepetitionPenaltyLogitsProcessor(1.5), hf.TemperatureLogitsWarper(3.0)
    k, p, floor, typical = (
        hf.TopKLogitsWarper(20),
        hf.TopPLogitsWarper(0.8),
        hf.MinPLogitsWarper(0.3),
        hf.TypicalLogitsWarper(0.9),
    )
    orders = [
        ({}, [penalty, heat, k, p, floor, typical]),
        ({"temperature_last": True}, [penalty, k, p, floor, typical, heat]),
        (
            {"sampler_priority": ["min_p", 5, "top_p_top_k"], "temperature_last": True},
            [floor, heat, k, p, penalty, typical],
        ),
        ({"sampler_priority": [5, "top_p", "typical_p"]}, [heat, p, typical, penalty, k, floor]),
    ]
    results = [[narrowed(logits, **fields, **order) for logits in ROWS] for order, _ in orders]
    for found, (_, processors) in zip(results, orders, strict=True):
        np.testing.assert_allclose(found, [by_transformers(logits, *processors) for logits in ROWS], rtol=1e-5)
    assert len({np.array(each).tobytes() for each in results}) == len(orders)


def test_only_what_is_on_becomes_a_stage():
    idle = {"dry_base": 1.2, "xtc_threshold": 0.3, "smoothing_curve": 2, "top_k": -1, "logit_bias": {}, "min_tokens": 0}
    assert chain_of(temperature=0.5, top_p=0.9, **idle).is_plain
    assert not SamplingParams(**idle).reads_history
    assert not chain_of(temperature=0.5, top_p=0.9, temperature_last=True).is_plain


def test_a_limit_that_would_leave_nothing_gives_way_and_the_grammar_never_does():
    context = context_at(allowed_by_grammar=np.array([EOS, 7, VOCAB_SIZE + 1]))
    assert kept(LOGITS, context, allowed_token_ids=[9], min_tokens=10) == [7]
    assert kept(LOGITS, context, custom_token_bans=[7], min_tokens=10) == [EOS]
    assert kept([0, 1], context_at([0, 1], []), no_repeat_ngram_size=1) == [0, 1]


def test_draws_follow_the_scores():
    expected = torch.tensor(narrowed(LOGITS, temperature=3, top_k=9, top_p=0.8)).softmax(0).numpy()
    found = shares(chain_of(temperature=3, top_k=9, top_p=0.8))
    assert not found[expected == 0].any()
    np.testing.assert_allclose(found, expected, atol=0.02)


@pytest.mark.parametrize("skew", [-1, 1.5])
def test_skew_bends_the_distribution_in_order_of_probability(skew):
    np.testing.assert_allclose(shares(chain_of(skew=skew)), naive.skewed(LOGITS.tolist(), skew), atol=0.02)


def test_xtc_fires_as_often_as_asked_and_apart_from_the_draw():
    found = shares(chain_of(xtc_probability=0.3), np.log(np.array([0.5, 0.3, 0.15, 0.05], np.float32)))
    np.testing.assert_allclose(found, [0.35, 0.21, 0.105 + 0.225, 0.035 + 0.075], atol=0.02)


def test_mirostat_moves_its_bound_by_the_surprise_and_so_holds_it():
    chain, state, surprises = chain_of(mirostat_mode=2, mirostat_tau=2, mirostat_eta=0.2), None, []
    for position in range(600):
        logits, mu = ROWS[position % 12], 4 if state is None else state.mirostat_mu
        result = chain.sample(logits, SamplingContext(position, state=state))
        surprises.append(-math.log2(naive.softmax(naive.mirostat(logits.tolist(), mu))[result.sample.token_id]))
        state = result.state
        assert state.mirostat_mu == pytest.approx(mu - 0.2 * (surprises[-1] - 2), abs=1e-5)
    assert np.mean(surprises) == pytest.approx(2, abs=0.05)


def test_a_draw_depends_only_on_seed_choice_and_position():
    def draws(seed, choice=0):
        return [
            chain_of(seed=seed, xtc_probability=0.5).sample(LOGITS, SamplingContext(at, choice)).sample.token_id
            for at in range(50)
        ]

    assert draws(1, 1) != draws(1) == draws(1) != draws(2)


def test_logprobs_are_those_of_the_raw_model():
    chain = chain_of(temperature=5, top_k=3, logit_bias={4: 100}, repetition_penalty=2, logprobs=6)
    result, expected = chain.sample(LOGITS, context_at()).sample, torch.tensor(LOGITS).log_softmax(0)
    assert (result.token_id, result.logprob) == (4, pytest.approx(expected[4].item(), abs=1e-6))
    assert [token for token, _ in result.top_logprobs] == expected.topk(6).indices.tolist()
    assert [value for _, value in result.top_logprobs] == pytest.approx(expected.topk(6).values.tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("fields", "drawn"),
    [({"temperature": 0}, {1}), ({"temperature": 1e-40}, {1}), ({"top_p": 0}, {1}), ({"top_k": 1}, {1, 2, 3})],
)
def test_the_first_of_equals_is_the_likeliest_but_top_k_keeps_ties(fields, drawn):
    assert set(np.flatnonzero(shares(chain_of(**fields), np.array([0, 3, 3, 3, 1], np.float32), 50))) == drawn


def test_greedy_takes_the_best_after_penalties_and_xtc_whatever_the_order():
    logits, context = np.array([3, 2.9, 2.8, 0], np.float32), context_at([0], [])
    greedy = {"temperature": 0, "top_k": 1, "sampler_priority": ["temperature", "top_k"]}
    assert chain_of(**greedy, repetition_penalty=2).sample(logits, context).sample.token_id == 1
    assert chain_of(**greedy, xtc_probability=1).sample(logits, context).sample.token_id == 2


def test_an_error_in_scoring_one_prompt_fails_only_its_row():
    rows = tuple(Row(name, 0, (0,) * 40, (), logprob_range=(0, 40)) for name in ("short", "whole"))
    params = SamplingParams(prompt_logprobs=0)
    metadata = {name: SamplingMetadata(params, prompt_token_ids=(1,) * n) for name, n in [("short", 9), ("whole", 41)]}
    samplers = sampling.Samplers().for_plan(StepPlan(0, 0, rows, sampling_metadata=metadata))
    owned = OwnedRows(rows, samplers, lambda _: True, lambda: None)
    score_prompts(owned, np.tile(LOGITS, (80, 1)), head=np.asarray, to_host=np.asarray)
    assert isinstance(owned.results[0], RowError)
    assert owned.results[1].prompt_logprobs == (samplers[1].score(0, LOGITS),) * 40


@pytest.mark.filterwarnings("error")
@more_examples(5)
@example([3e38, -3e38], {"temperature": 1e-6, "logprobs": 2}, [0], [])
@example([1, 1, 1], {"tfs": 0.5, "dynatemp_max": 1, "top_a": 9, "nsigma": 1, "logprobs": 0}, [0], [])
@example([0, 1], {"dry_multiplier": 1e6, "dry_base": 1000, "repetition_penalty": 5e-324, "logprobs": 0}, [0] * 60, [])
@given(ANY_LOGITS, ANY_SETTINGS, IDS, IDS)
def test_no_accepted_settings_raise_or_give_nan(logits, fields, prompt, output):
    logits, chain, state = np.array(logits, np.float32), chain_of(max_tokens=None, **fields), None
    for length in range(3):
        context = context_at(prompt, output[:length], state=state)
        sampled = chain.sample(logits, context)
        result, state = sampled.sample, sampled.state
        assert 0 <= result.token_id < len(logits)
        assert len(result.top_logprobs) == min(fields["logprobs"], len(logits))
        assert np.isfinite(
            [result.logprob, state.mirostat_mu if state else 0, *(value for _, value in result.top_logprobs)]
        ).all()
        assert np.isfinite(chain.narrow(logits, context).scores).all()


def test_unset_fields_take_the_models_values_and_a_wrong_one_is_left_out(caplog):
    config = {"temperature": 0.6, "top_p": 0.9, "top_k": None, "eta_cutoff": 3e-4, "suppress_tokens": [4], "min_p": 7}
    params = GenerationDefaults(config, 100).fill(SamplingParams(top_p=1))
    assert (params.temperature, params.top_p, params.top_k, params.min_p) == (0.6, 1, None, None)
    assert (params.eta_cutoff, params.custom_token_bans) == (pytest.approx(3), (4,))
    assert "Ignoring min_p" in caplog.text
    assert GenerationDefaults(config | {"do_sample": False}, 100).fill(SamplingParams()).is_greedy
    assert GenerationDefaults(config, 100).fill(SamplingParams(use_beam_search=True)).switched_on() == []
