"""Prompts to sample from, and the error of an output against transformers."""

import functools
import random

import pytest
import torch
import transformers

from client import SamplingParams

PASSAGE = "The lighthouse keeper climbed the stairs, lit the lamp and looked out over the harbour. " * 2


def oracle(model, adapter=None):
    """Return the model as transformers runs it in float32. A test process loads each one once."""
    return _load(str(model), adapter)


@functools.cache
def _load(model, adapter):
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return pytest.importorskip("peft").PeftModel.from_pretrained(base, adapter) if adapter else base


def tiny_prompt(length, seed=0):
    return random.Random(length + 1000 * seed).choices(range(19), k=length)


def sampled(seed, max_tokens):
    return SamplingParams(temperature=1.5, seed=seed, max_tokens=max_tokens, logprobs=20, ignore_eos=True)


def largest_error(model, result, adapter=None):
    token_ids = result.prompt_token_ids + result.outputs[0].token_ids
    with torch.no_grad():
        return error_against(oracle(model, adapter)(torch.tensor([token_ids])).logits[0].log_softmax(-1), result)


def error_against(logprobs, result):
    """Return the largest logprob error, over the sampled token and the top 20 at each output position."""
    errors = []
    for entry, row in zip(result.outputs[0].logprobs, logprobs[len(result.prompt_token_ids) - 1 : -1], strict=True):
        best = row.sort(descending=True).values[:20].tolist()
        errors += [abs(each.logprob - value) for each, value in zip(entry.top, best, strict=True)]
        errors += [abs(each.logprob - row[each.token_id].item()) for each in (entry, *entry.top)]
    return max(errors)


def outputs_of(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]
