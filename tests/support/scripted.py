"""A checkpoint that recites scripts, so that a client needs no extra field to get a thought or a call.

Its weights are a table from each token to the next. Its chat template ends the prompt with the cue of the first script
whose phrases are all in that prompt, so the reply also shows that they reached the model.
"""

import json
from itertools import pairwise
from typing import NamedTuple

import tokenizers
import torch
import transformers

CUES = "@#$%^&*~"
TEMPLATE = r"""
{%- set prompt -%}
    {%- if tools -%}
        {{ '<|im_start|>system\n<tools>' ~ tools | tojson ~ '</tools><|im_end|>\n' }}
    {%- endif -%}
    {%- for message in messages -%}
        {{ '<|im_start|>' ~ message.role ~ '\n' }}
        {%- if message.reasoning_content -%}
            {{ '<think>' ~ message.reasoning_content ~ '</think>' }}
        {%- endif -%}
        {{ message.content or '' }}
        {%- for call in message.tool_calls or [] -%}
            {{ '\n<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
            {{- call.function.arguments | tojson ~ '}\n</tool_call>' }}
        {%- endfor -%}
        {{ '<|im_end|>\n' }}
    {%- endfor -%}
{%- endset -%}
{{ prompt }}
{%- if add_generation_prompt -%}
    {{ '<|im_start|>assistant\n' }}
    {%- for cue, phrases in SCRIPTS if phrases | reject('in', prompt) | list == [] -%}
        {{ cue if loop.first else '' }}
    {%- endfor -%}
{%- endif -%}
"""


class Script(NamedTuple):
    phrases: list[str]
    tokens: list[str]  # each of several characters, and in only one script

    @property
    def text(self):
        return "".join(self.tokens)


def write_scripted_checkpoint(folder, scripts, context):
    cued = list(zip(CUES[: len(scripts)], scripts, strict=True))
    tokenizer = _byte_tokenizer([token for script in scripts for token in script.tokens])
    tokenizer.chat_template = TEMPLATE.replace("SCRIPTS", json.dumps([(cue, each.phrases) for cue, each in cued]))
    tokenizer.save_pretrained(folder)

    chains = [tokenizer.convert_tokens_to_ids([cue, *map(_spelled, script.tokens)]) for cue, script in cued]
    pairs = [pair for chain in chains for pair in pairwise(chain)]
    assert len(dict(pairs)) == len(pairs), "a token can have only one successor"
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=16,
        max_position_embeddings=context,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(weight.dim() == 1)  # norms are one, and the layer adds nothing
    states = torch.zeros(len(tokenizer), dtype=torch.long)
    # The norm multiplies these by 8. Where a script is over, or a grammar forbids it, the turn ends if it may.
    model.lm_head.weight[tokenizer.eos_token_id] = 5
    for state, (token, successor) in enumerate(pairs, 1):
        states[token] = state
        model.lm_head.weight[successor, state] = 10
    model.model.embed_tokens.weight.copy_(torch.eye(config.hidden_size)[states])
    model.save_pretrained(folder)
    return folder


def _byte_level():
    return tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def _spelled(text):
    [(token, _)] = _byte_level().pre_tokenize_str(text)
    return token


def _byte_tokenizer(extra_tokens):
    """Return a tokenizer that encodes each byte as one token. Only the model writes the extra ones."""
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map(_spelled, extra_tokens)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = _byte_level(), tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
