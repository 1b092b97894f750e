"""Small chat templates that think as real families' do, and tokenizers that split their markers in different ways."""

import tokenizers
import transformers

from tests.support.checkpoints import write_checkpoint

END_OF_TURN = "<|eot|>"
_TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|eot|>{% endfor %}"
_REPLY = "{% if add_generation_prompt %}<|turn|>assistant\n%s{% endif %}"


def _template(turns=_TURNS, opening="", before=""):
    return before + turns + _REPLY.replace("%s", opening)


def _with_thoughts(thought):
    return _TURNS.replace("{{ m.content }}", thought + "{{ m.content }}")


TEMPLATES = {
    "plain": _template(before="{# <think></think> #}"),
    # The model opens the thought, unless the template has closed it.
    "qwen3": _template(
        _with_thoughts("{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"),
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "qwq": _template(opening="<think>\n"),
    "prefilled": _template(opening="<think>\nOkay,"),
    # Its only sign is that it strips old thoughts.
    "early r1": _template(_TURNS.replace("m.content", "m.content.split('</think>')[-1]")),
    "deepseek v3.1": _template(opening="{{ '<think>' if thinking else '</think>' }}"),
    "gemma 4": _template(
        _with_thoughts("{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"),
        before="{{ '<|think|>' if enable_thinking }}",
    ),
    # It reads thoughts only from parts, and knows two levels of effort.
    "mistral": _template(
        "{% for m in messages %}<|turn|>{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
        "<|eot|>{% endfor %}",
        before="{% set effort = reasoning_effort | default('high') %}{% if effort not in ['none', 'high'] %}"
        "{{ raise_exception('No such effort') }}{% endif %}effort={{ effort }}",
    ),
    "granite 3.2": _template(
        before="{% if thinking %}Write 'Here is my thought process:', and then 'Here is my response:'.{% endif %}"
    ),
    "granite 3.3": _template(before="{% if thinking %}Use <think></think>, then <response></response>.{% endif %}"),
    "gpt-oss": "effort={{ reasoning_effort | default('medium') }}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}",
}
_SPECIAL = [
    *(END_OF_TURN, "<|turn|>", "<|think|>", "<|channel>", "<channel|>"),
    *("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
]
# Some hold the end of a marker, or its start, with other text.
_WORDS = ["</", ".</", "think", ">\n", ">a", "\n\n", "Here", " is", "thought", "analysis", "final", "assistant"]


def thinker_tokenizer(family, tags="added"):
    """One token for each byte, and a few words. `tags` says what <think> is: "added", "special" or "text"."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces, merges = sorted(splitter.alphabet()), []
    for word in (splitter.pre_tokenize_str(each)[0][0] for each in _WORDS):
        merges += [(word[:n], word[n]) for n in range(1, len(word)) if word[: n + 1] not in pieces]
        pieces += [word[: n + 1] for n in range(1, len(word)) if word[: n + 1] not in pieces]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL + ["[THINK]", "[/THINK]"] * (family == "mistral"))
    if tags != "text":
        (backend.add_tokens if tags == "added" else backend.add_special_tokens)(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|turn|>",
        eos_token=END_OF_TURN,
        chat_template=TEMPLATES.get(family, family),
    )


def write_thinker(folder, family, tags="added"):
    """A tiny random checkpoint with such a tokenizer."""
    wrapper = thinker_tokenizer(family, tags)
    wrapper.save_pretrained(write_checkpoint(folder, vocab_size=len(wrapper), eos_token_id=wrapper.eos_token_id))
    return folder
