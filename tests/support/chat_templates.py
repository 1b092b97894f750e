"""Small chat templates, each with the quirks of a real family, and the messages to try on them."""

import functools

import tokenizers
import transformers

from client.inputs.chat import Chat, ChatTemplate

SPECIAL = ["<|start|>", "<|end|>", "[INST]", "[/INST]", "[TOOL_CALLS]"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<User>"]

# Prints any role, and knows no tools, as SmolLM2's.
CHATML = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
_HERMES_CALLS = "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
# Skips unknown roles and strips old reasoning, as Qwen3's.
THINKER = (
    "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.role in ['system', 'user'] %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant\n"
    "{% if m.reasoning_content and m.tool_calls %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}" + _HERMES_CALLS + "<|end|>"
    "{% elif m.role == 'tool' %}<|start|>user\n<tool_response>{{ m.content }}</tool_response><|end|>"
    "{% endif %}{% endfor %}{% if enable_thinking is false %}<think></think>{% endif %}"
)
# Rejects a system message that is not the first, as Qwen3.5's.
ONE_SYSTEM = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('System comes first') }}{% endfor %}" + THINKER
)
# Shows only the last system message, and calls only if the content is null, as an R1 distill's.
LAST_SYSTEM = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}{% for m in messages %}"
    "{% if m.role in ['user', 'tool'] %}<User>{{ m.content }}{% elif m.role == 'assistant' %}"
    "{% if m.content is none %}{{ m.tool_calls }}{% else %}{{ m.content }}{% endif %}<|end|>{% endif %}{% endfor %}"
)
# Wants arguments as text, and ignores the tools, as DeepSeek V3's.
TEXT_ARGUMENTS = (
    "{% for m in messages %}<|start|>{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}<|end|>{% endfor %}"
)
# Insists on turns of user and assistant, as Gemma's.
ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Out of turn') }}"
    "{% endif %}<|start|>{{ m.content | trim }}<|end|>{% endfor %}"
)
# As NeMo's: turns alternate, ids are short, text beside calls goes, and only a final user turn shows the system's.
NEMO = (
    "{% set rules = messages[0].content if messages[0].role == 'system' %}"
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}"
    "{% for m in turns if m.role != 'tool' and not m.tool_calls %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Out of turn') }}{% endif %}{% endfor %}{{ tools | tojson if tools }}"
    "{% for m in turns %}{% if m.role == 'user' %}[INST]{{ rules if loop.last }}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}{% if c.id | length != 9 %}"
    "{{ raise_exception('Bad id') }}{% endif %}{{ c.function | tojson }}#{{ c.id }}{% endfor %}]"
    "{% else %}{{ m.content }}{{ '#' + m.tool_call_id if m.role == 'tool' }}<|end|>{% endif %}{% endfor %}"
)
# Rejects parallel calls, drops the text beside one, and quotes results, as Llama 3's.
LLAMA = (
    "{{ tools | tojson(indent=1) if tools }}{% for m in messages %}<|start|>{{ m.role }} {% if m.tool_calls %}"
    "{% if m.tool_calls[1:] %}{{ raise_exception('One at a time') }}{% endif %}{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% elif m.role == 'tool' %}{{ m.content | tojson(ensure_ascii=true) }}{% else %}{{ m.content | trim }}{% endif %}"
    "<|end|>{% endfor %}"
)
# As gpt-oss's: knows `developer`, needs descriptions, shows a turn's first call only, and its text until an answer.
CHANNELS = (
    "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}"
    "{{ t.function.parameters.properties | list }}{% endfor %}"
    "{% for m in messages %}{% if m.role in ['system', 'developer'] %}{{ m.role + m.content if loop.first }}"
    "{% elif m.tool_calls %}{% if not messages[loop.index:] | selectattr('role', 'eq', 'assistant')"
    " | rejectattr('tool_calls') | list %}{{ m.content }}{% endif %}to={{ m.tool_calls[0].function | tojson }}"
    "{% elif m.role in ['user', 'assistant', 'tool'] %}<|start|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
)
# As Hermes 3's pair. transformers takes the second only if it is given tools.
NAMED = {
    "default": CHATML,
    "tool_use": "{% for t in tools %}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}" + _HERMES_CALLS + "<|end|>{% endfor %}",
}
# Shows documents, and puts its own brackets around the keys of a schema, as Qwen3-Coder's.
XML = (
    "{% for d in documents or [] %}{{ d.title }}{{ d.text }}{% endfor %}{% for t in tools or [] %}"
    "{% for key, value in t.function.items() %}<{{ key }}>{{ value }}</{{ key }}>{% endfor %}{% endfor %}" + CHATML
)
FAMILIES = {
    "chatml": CHATML,
    "thinker": THINKER,
    "one system": ONE_SYSTEM,
    "last system": LAST_SYSTEM,
    "text arguments": TEXT_ARGUMENTS,
    "alternating": ALTERNATING,
    "nemo": NEMO,
    "llama": LLAMA,
    "channels": CHANNELS,
    "named": NAMED,
    "xml": XML,
}


def byte_tokenizer(source=None, special=SPECIAL, markup=MARKUP):
    """One token for each byte, and the control tokens of the templates above."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.add_tokens(markup)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source)


class Model:
    """A tokenizer with its template."""

    def __init__(self, source, wrapper=None, parser="auto"):
        self.wrapper = byte_tokenizer() if wrapper is None else wrapper
        self.wrapper.chat_template = source
        self.template = ChatTemplate(self.wrapper, None, parser)

    def ids(self, messages, tools=None, **variables):
        prompt = self.template.render(Chat(messages, tools, chat_template_kwargs=variables))
        return self.template.encoder.encode(prompt, add_special_tokens=False)

    def text(self, messages, tools=None, **variables):
        return self.wrapper.decode(self.ids(messages, tools, **variables))

    def added_tokens(self, messages, tools=None, **variables):
        added = self.wrapper.added_tokens_decoder
        return [added[each].content for each in self.ids(messages, tools, **variables) if each in added]

    def transformers_ids(self, messages, tools=None, **variables):
        options = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
        return self.wrapper.apply_chat_template(messages, **options, **variables)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments, call_id="abcdefgh1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


@functools.cache
def model_of(family):
    return Model(FAMILIES[family])
