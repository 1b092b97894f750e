"""The requests of a soak: a seeded mix of every feature, costly ones, and some that must be rejected."""

import itertools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from tests.support.apis import APIS, chat_body
from tests.support.vision_checkpoints import asking, data_url, picture

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

_SAMPLERS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_k": 20},
    {"top_p": 0.9},
    {"min_p": 0.05},
    {"top_a": 0.2},
    {"tfs": 0.9},
    {"typical_p": 0.8},
    {"epsilon_cutoff": 3},
    {"eta_cutoff": 3},
    {"nsigma": 1.5},
    {"xtc_probability": 0.5},
    {"dynatemp_min": 0.5, "dynatemp_max": 1.5},
    {"smoothing_factor": 0.3},
    {"skew": 0.5},
    {"mirostat_mode": 2, "mirostat_tau": 3},
    {"repetition_penalty": 1.2},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"no_repeat_ngram_size": 3},
    {"dry_multiplier": 0.8},
    {"temperature": 1.3, "temperature_last": True},
    {"logit_bias": {"7": 4}, "custom_token_bans": [8]},
    {"bad_words": ["a b"], "min_tokens": 3},
    {"stop": ["ab", " the"]},
]
_SCHEMA = {"type": "array", "items": {"enum": ["a", "bc"]}, "minItems": 2}
_SHAPES: list[dict[str, Any]] = [
    {},
    {"n": 3},
    {"n": 2, "best_of": 3, "stream": False},
    {"use_beam_search": True, "best_of": 3, "stream": False},
    {"prompt_logprobs": 1, "stream": False},
    {"guided_regex": "(a[bc]{2} )+"},
    {"priority": -1},
]
_INVALID_FIELDS: list[dict[str, Any]] = [
    {"prompt": [2**31]},
    {"prompt": []},
    {"max_tokens": 10**9},
    {"top_p": 7},
    {"n": 1000},
    {"guided_regex": "(a"},
    {"guided_json": {"type": "nothing"}},
    {"logit_bias": {"-1": 1}},
    {"model": "absent"},
]


class Request(NamedTuple):
    path: str
    body: dict[str, Any]


def valid(rng: random.Random, count: int, tokens: Sequence[int], models: Sequence[str], profile: str) -> list[Request]:
    """Generate valid requests that cover every sampler and shape. Many share one of a few prefixes."""
    stems, requests = [rng.choices(tokens, k=96) for _ in range(3)], []
    has_images, can_spell_json = profile == "images", profile in ("text", "int8")
    shapes = [*_SHAPES, {"guided_json": _SCHEMA} if can_spell_json else {"guided_choice": ["ab", "ba c"]}]
    for number in range(count):
        body = {"model": rng.choice(models), "seed": number, "max_tokens": rng.choice([4, 16, 32, 48])}
        shape = shapes[number % len(shapes)]
        if "use_beam_search" not in shape:
            body |= _SAMPLERS[number % len(_SAMPLERS)] | rng.choice(_SAMPLERS)
        if not any(name.startswith("guided") for name in shape):
            body["ignore_eos"] = rng.random() < 0.8
        else:  # these could leave a constraint no token
            body = {
                name: body[name] for name in body.keys() - {"no_repeat_ngram_size", "bad_words", "custom_token_bans"}
            }
        body |= {"stream": rng.random() < 0.7} | shape
        if rng.random() < (0.7 if has_images else 0.2) and "prompt_logprobs" not in shape:
            images = [data_url(picture(90, 60, rng.randrange(3))) for _ in range(rng.choice([1, 1, 2]) * has_images)]
            requests.append(
                Request(CHAT, body | {"messages": asking("a bc " * rng.randint(1, 9), *images), "logprobs": True})
            )
        else:
            prompt = rng.choice(stems)[: rng.randint(1, 96)] + rng.choices(tokens, k=rng.randrange(8))
            requests.append(Request(COMPLETIONS, body | {"prompt": prompt, "logprobs": 1}))
    return requests


def of_agents(rng: random.Random) -> list[Request]:
    """Return chats in each API, streamed and whole. The tiny model thinks, with a budget and before a constraint."""
    shapes: list[dict[str, Any]] = [{"ignore_eos": True}, {"guided_choice": ["ab", "ba c"]}]
    requests = []
    for seed, (path, is_streamed, shape) in enumerate(itertools.product(APIS, (True, False), shapes)):
        body = chat_body(path, "a bc " * rng.randint(1, 9), max_tokens=32) | shape
        requests.append(Request(path, body | {"seed": seed, "stream": is_streamed, "thinking_token_budget": seed + 1}))
    return requests


def costly(rng: random.Random, tokens: Sequence[int]) -> list[Request]:
    """Return valid requests that are costly to read, to queue or to sample."""
    words = ["".join(rng.choices("abc", k=12)) for _ in range(4096)]
    shapes: list[dict[str, Any]] = [
        {"stop": ["a" * 8100, *words[:255]], "n": 4},
        {"bad_words": words},
        {"prompt": [[each] for each in rng.choices(tokens, k=40)], "max_tokens": 2},
        {"prompt": " ".join(words) * 10, "truncate_prompt_tokens": 32},
        {"guided_grammar": "start: x\nx: x x | /[abc]/", "n": 3},
        {"priority": -1000, "n": 8},
    ]
    body = {"prompt": tokens[:4], "seed": 0, "max_tokens": 12, "logprobs": 1, "stream": True}
    return [Request(COMPLETIONS, body | shape) for shape in shapes]


def invalid(rng: random.Random) -> Request:
    if rng.random() < 0.1:
        return Request(CHAT, {"messages": asking("a", "data:image/png;base64,AAAA")})
    return Request(COMPLETIONS, {"prompt": [5], "max_tokens": 1} | rng.choice(_INVALID_FIELDS))
