"""Each family's own chat template, and ways to write, read and constrain its tool calls.

TRL's wheel has the real templates. For the families that it lacks, there are small ones that write the same text.
"""

import functools
import json
import math
from importlib import metadata

import msgspec
from llguidance import LLTokenizer
from tokenizers import AddedToken

from client.inputs.grammar.checker_link import RuleSchema, SchemaGrammar
from client.inputs.grammar.schema_compiler import compile_schemas
from client.parsers.events import Text
from client.parsers.tools.formats import FORMATS
from client.parsers.tools.grammar import CallGrammar
from client.parsers.tools.plan import ToolCallPlan
from engine_wire.text.grammars import matcher_error, new_matcher
from tests.support.chat_templates import Model, byte_tokenizer, call, said, tool

_KIMI = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ '## Return of ' + m.tool_call_id + '\n' if m.role == 'tool' }}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|end|>{% endfor %}"
)
_GRANITE = (
    "{% if tools %}To use a tool, write <|tool_call|> and a JSON list. {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
)
_DEEPSEEK_V32 = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ '\n\n' }}<｜DSML｜function_calls>\n{% for c in m.tool_calls %}"
    '<｜DSML｜invoke name="{{ c.function.name }}">\n{% for k, v in c.function.arguments.items() %}'
    '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ v if v is string else v | tojson }}'
    "</｜DSML｜parameter>\n{% endfor %}</｜DSML｜invoke>\n{% endfor %}</｜DSML｜function_calls>{% endif %}<|end|>"
    "{% endfor %}"
)
_OWN = {"kimi": _KIMI, "granite": _GRANITE, "deepseek_v32": _DEEPSEEK_V32}
_OWN["deepseek_v4"] = _DEEPSEEK_V32.replace("function_calls", "tool_calls")

# By template: its format, the text after which the model's calls start, and the token that ends them.
FAMILIES = {
    "qwen3": ("hermes", "<|im_start|>assistant\n", "<|im_end|>"),
    "llama3_1": ("llama3_json", "assistant<|end_header_id|>\n\n", "<|eot_id|>"),
    "mistral_medium_3_5": ("mistral_bare", "[/INST]", "</s>"),
    "qwen3_5_think": ("qwen3_coder", "</think>\n\n", "<|im_end|>"),
    "qwen3_coder": ("qwen3_coder", "<|im_start|>assistant\n", "<|im_end|>"),
    "qwen3_coder_next": ("qwen3_coder", "<|im_start|>assistant\n", "<|im_end|>"),
    "qwen3_coder_v2": ("qwen3_coder", "<|im_start|>assistant\n", "<|im_end|>"),
    "glm4moe": ("glm45", "</think>", "<|observation|>"),
    "glm4_7": ("glm47", "</think>", "<|observation|>"),
    "gemma4": ("gemma4", "<|turn>model\n", "<|tool_response>"),
    "gemma4_v10": ("gemma4", "<|turn>model\n", "<|tool_response>"),
    "kimi": ("kimi_k2", "<|start|>assistant\n", "<|end|>"),
    "deepseekv3": ("deepseek_v3", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"),
    "deepseekv3_v5": ("deepseek_v31", "</think>", "<｜end▁of▁sentence｜>"),
    "deepseek_v32": ("deepseek_v32", "<|start|>assistant\n", "<|end|>"),
    "deepseek_v4": ("deepseek_v4", "<|start|>assistant\n", "<|end|>"),
    "deepseekv4_1_flash": ("deepseek_v41", "</think>", "<｜end▁of▁sentence｜>"),
    "gptoss": ("openai", "<|start|>assistant", "<|call|>"),
    "granite": ("granite", "<|start|>assistant\n", "<|end|>"),
}


def real_template(family):
    return metadata.distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja")


@functools.cache
def model_of(family):
    wrapper = byte_tokenizer()
    wrapper.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    return Model(_OWN.get(family) or real_template(family).read_text(encoding="utf-8"), wrapper)


def written_by_template(family, calls, schemas):
    """Return what the family's model was trained to write for these (name, arguments) pairs."""
    made = [call(name, json.dumps(arguments), f"call_{n}") for n, (name, arguments) in enumerate(calls)]
    results = [said("tool", "Done", tool_call_id=each["id"]) for each in made]
    tools = [tool(name, description="A tool.", parameters=schema) for name, schema in schemas.items()]
    prompt = model_of(family).text([said("user", "Go on"), said("assistant", None, tool_calls=made), *results], tools)
    _, start, end = FAMILIES[family]
    return prompt.partition("Go on")[2].partition(start)[2].partition(end)[0]


@functools.cache
def _plan(format_name, schemas, is_parallel):
    """Return the plan as an HTTP process gets it."""
    plan = ToolCallPlan.of(FORMATS[format_name], json.loads(schemas), is_parallel=is_parallel)
    return msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=ToolCallPlan)


def read(form, chunks, schemas, *, is_parallel=True, cut_before=None):
    """Return the content, and each call's name and arguments."""
    reader = _plan(form.name, json.dumps(schemas), is_parallel).reader()
    content, calls = "", []
    for number, chunk in enumerate(chunks, 1):
        for piece in reader.push(chunk, is_last=number == len(chunks), cut_before=cut_before):
            if isinstance(piece, Text):
                content += piece.text
                continue
            calls += [(piece.name, "")] if piece.id else []
            calls[piece.index] = (calls[piece.index][0], calls[piece.index][1] + piece.arguments)
    return content, calls


def parsed(calls):
    """Return calls in a form that tells 1 from 1.0 and from true, and ignores the order of keys."""
    return [
        (name, json.dumps(json.loads(each) if isinstance(each, str) else each, sort_keys=True)) for name, each in calls
    ]


class Constrained:
    """A format's grammars, over a vocabulary of bytes that has the format's markup as tokens or does not."""

    def __init__(self, form, *, has_tokens):
        self.form = form
        self.backend = byte_tokenizer(special=["<|eos|>"], markup=["<think>", "</think>"]).backend_tokenizer
        self.backend.add_special_tokens([AddedToken(each) for each in form.tokens if has_tokens])
        self.control_ids = {token.content: n for n, token in self.backend.get_added_tokens_decoder().items()}
        self.eos = self.control_ids.pop("<|eos|>")
        self._tokenizer = LLTokenizer(self.backend.to_str(), eos_token=self.eos)

    def grammar(self, schemas, *, is_strict=True, is_parallel=True):
        rules = {name: RuleSchema(schema, is_strict) for name, schema in schemas.items()}
        return CallGrammar(self.form, rules, self.control_ids, is_parallel=is_parallel)

    def forced(self, schemas, **options):
        return self.compile(self.grammar(schemas, **options).forced(may_prefill=False)[1])

    def compile(self, guide):
        def problem_with(grammar):
            matcher = new_matcher(self._tokenizer, grammar)
            matcher.compute_bitmask()
            return matcher_error(matcher)

        grammar = compile_schemas(msgspec.json.decode(guide, type=SchemaGrammar), problem_with, math.inf)
        return new_matcher(self._tokenizer, grammar)

    def allows(self, start, text):
        matcher, token_ids = start.deep_copy(), self.backend.encode(text).ids
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    def random_text(self, start, rng, scraps, begun=""):
        """Walk a grammar at random. Bytes alone would seldom spell a closing tag, so `scraps` are tried too."""
        matcher, output = start.deep_copy(), self.backend.encode(begun).ids
        assert matcher.consume_tokens(output)
        scraps = [self.backend.encode(each).ids for each in scraps]
        while len(output) < 20_000:
            if matcher.is_accepting() and rng.random() < 0.5:
                return self.backend.decode(output, skip_special_tokens=False)
            tried = [each for each in rng.sample(scraps, 4) if matcher.validate_tokens(each) == len(each)]
            allowed = [n for n, bias in enumerate(matcher.compute_logit_bias()) if bias and n != self.eos]
            assert not matcher.is_error(), (self.backend.decode(output, skip_special_tokens=False), matcher.get_error())
            if tried or allowed:
                output += (step := tried[0] if tried else [rng.choice(allowed)])
                assert matcher.consume_tokens(step)
        raise AssertionError("The walk does not end")


constrained = functools.cache(Constrained)
