"""What transformers says with the tests' trained model, so that no expected value is tied to one model."""

import functools
from dataclasses import dataclass

import torch
import transformers

from client.inputs.tokenizer import Tokenizer
from client.models.config import describe_model
from client.models.files import ModelFiles
from engine_wire.options.config import EngineConfig
from tests.support.parity import oracle
from tests.support.servers import REAL_MODEL


@dataclass(frozen=True)
class Expected:
    num_prompt_tokens: int
    tokens: list[str]  # the text of each, with any end-of-sequence token
    text: str


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


def completion(prompt, max_tokens):
    return _greedy(tuple(tokenizer().encode(prompt)), max_tokens)


def chat(messages, max_tokens=100):
    text = tokenizer().apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return _greedy(tuple(tokenizer().encode(text, add_special_tokens=False)), max_tokens)


@functools.cache
def _greedy(prompt_ids, max_tokens):
    model, inputs = oracle(REAL_MODEL), torch.tensor([prompt_ids])
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=False, max_new_tokens=max_tokens)
    ids = output[0, len(prompt_ids) :].tolist()
    tokens = [tokenizer().decode([each]) for each in ids]
    return Expected(len(prompt_ids), tokens, tokenizer().decode(ids, skip_special_tokens=True))


def tokenizer_of(model):
    files = ModelFiles(EngineConfig(model=str(model)))
    return Tokenizer(files.folder, describe_model(files, EngineConfig()))
