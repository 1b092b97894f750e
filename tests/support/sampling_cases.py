"""Logits and sampler settings, for the tests of the host sampler and of the Triton one."""

import numpy as np
import transformers as hf
from hypothesis import strategies as st
from msgspec import inspect

from engine_wire.messages.rank_messages import SamplingMetadata, TokenRules
from engine_wire.options.fields import fields_of
from engine_wire.options.sampler_settings import STAGES_BY_NAME, SamplerSettings
from engine_wire.options.sampling_params import SamplingParams
from tests.support import naive_samplers as naive
from workers.sampling.chain import SamplerChain, SamplingContext

VOCAB_SIZE, EOS = 30, 2
ROWS = [np.random.default_rng(seed).standard_normal(VOCAB_SIZE, np.float32) * (1 + seed % 3) for seed in range(12)]
PROMPT, OUTPUT = [5, 6, 7, 8, 5, 6, 9, 1], [3, 3, 4, 3, 5, 6]


def chain_of(rules=None, **fields):
    return SamplerChain(
        SamplingMetadata(SamplingParams(**{"seed": 7} | fields).checked(), rules or TokenRules(), frozenset([EOS]))
    )


def context_at(prompt=PROMPT, output=OUTPUT, **more):
    return SamplingContext(len(prompt) + len(output), 0, np.array(prompt, np.intp), np.array(output, np.intp), **more)


def narrowed(logits, context=None, rules=None, **fields):
    """The logits after all stages, with minus infinity for what was dropped."""
    candidates = chain_of(rules, **fields).narrow(np.asarray(logits, np.float32), context or context_at())
    result = np.full(len(logits), -np.inf)
    result[candidates.token_ids] = candidates.scores
    return result


WITH_PROCESSOR = [
    ({"temperature": 0.6}, hf.TemperatureLogitsWarper(0.6)),
    *(({"top_k": k}, hf.TopKLogitsWarper(k)) for k in (1, 7, 500)),
    *(({"top_p": p}, hf.TopPLogitsWarper(p)) for p in (0.0, 0.5, 0.95)),
    *(({"min_p": p}, hf.MinPLogitsWarper(p)) for p in (0.05, 1.0)),
    *(({"typical_p": p}, hf.TypicalLogitsWarper(p)) for p in (0.01, 0.5, 0.9)),
    *(({"epsilon_cutoff": n}, hf.EpsilonLogitsWarper(n * 1e-4)) for n in (9, 300, 9999)),
    *(({"eta_cutoff": n}, hf.EtaLogitsWarper(n * 1e-4)) for n in (20, 900, 9999)),
    *(({"repetition_penalty": p}, hf.RepetitionPenaltyLogitsProcessor(p)) for p in (0.5, 1.3)),
    *(({"no_repeat_ngram_size": n}, hf.NoRepeatNGramLogitsProcessor(n)) for n in (1, 2, 3, 4, 14, 15, 100)),
    ({"logit_bias": {4: 2.5, 29: -700}}, hf.SequenceBiasLogitsProcessor([[[4], 2.5], [[29], -100.0]])),
    ({"custom_token_bans": [0, 29, 29]}, hf.SuppressTokensLogitsProcessor([0, 29])),
    ({"ban_eos_token": True}, hf.SuppressTokensLogitsProcessor([EOS])),
    ({"allowed_token_ids": [1, 0]}, hf.SuppressTokensLogitsProcessor(range(2, VOCAB_SIZE))),
    *(
        ({"min_tokens": n, "stop_token_ids": [9]}, hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), n, [EOS, 9]))
        for n in (6, 7)
    ),
]
WITH_NAIVE = [
    *(({"top_a": a}, naive.top_a, a) for a in (0.2, 1, 50)),
    *(({"tfs": z}, naive.tail_free, z) for z in (0, 0.6, 0.97)),
    *(({"nsigma": n}, naive.top_nsigma, n) for n in (0.5, 2)),
    *(({"xtc_probability": 1, "xtc_threshold": t}, naive.xtc, t) for t in (0, 0.05, 0.6)),
    ({"dynatemp_min": 0.5, "dynatemp_max": 2, "temperature": 9}, naive.dynatemp, 0.5, 2, 1),
    ({"dynatemp_max": 1.5, "dynatemp_exponent": 2}, naive.dynatemp, 0, 1.5, 2),
    *(({"smoothing_factor": 0.3, "smoothing_curve": c}, naive.smoothing, 0.3, c) for c in (1, 2.5, 10)),
    ({"presence_penalty": 0.5, "frequency_penalty": -1.5}, naive.count_penalties, OUTPUT, 0.5, -1.5),
    ({"frequency_penalty": 1, "repetition_penalty_range": 4}, naive.count_penalties, OUTPUT[-4:], 0, 1),
]


def any_value(field):
    match field.kind:
        case inspect.FloatType(gt=gt, ge=ge, le=le):
            return st.floats(gt if ge is None else ge, le, exclude_min=ge is None) | st.floats(ge or 0.5, min(le, 2))
        case inspect.IntType(ge=ge, le=le):
            return st.integers(ge, le) | st.integers(0, 4)
        case inspect.LiteralType(values):
            return st.sampled_from(values)
    return st.booleans()


SCALARS = (inspect.FloatType, inspect.IntType, inspect.LiteralType, inspect.BoolType)
IDS = st.lists(st.integers(0, 7), min_size=1, max_size=12)
ANY_SETTINGS = st.fixed_dictionaries(
    {"logprobs": st.integers(0, 20)},
    optional={field.name: any_value(field) for field in fields_of(SamplerSettings) if isinstance(field.kind, SCALARS)}
    | {"custom_token_bans": IDS, "allowed_token_ids": IDS}
    | {"logit_bias": st.dictionaries(st.integers(0, 7), st.floats(allow_nan=False, allow_infinity=False))}
    | {"sampler_priority": st.lists(st.sampled_from(list(STAGES_BY_NAME)))},
)
ANY_LOGITS = st.lists(
    st.floats(width=32, allow_nan=False, allow_infinity=False) | st.floats(-3, 3), min_size=1, max_size=8
)
