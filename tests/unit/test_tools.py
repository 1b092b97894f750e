"""Each tool call format: parsing it however it is chunked, and constraining a model to it."""

import contextlib
import json
import random
import tracemalloc

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from client.inputs.chat import Chat, ChatTemplate
from client.inputs.grammar.checker_link import GrammarLink, RuleSchema
from client.parsers.tools.formats import GEMMA4, HERMES, LLAMA3, MISTRAL, MISTRAL_BARE, QWEN3_CODER
from client.parsers.tools.grammar import CallGrammar
from client.parsers.tools.plan import ToolCallPlan
from tests.support import tool_calls
from tests.support.checkpoints import edited_copy, tokenizer_and_spec
from tests.support.servers import REAL_MODEL
from workers.sampling.grammar import GrammarMatcher, Grammars, tokens_in

EOS = frozenset([2])
FORMATS = {"hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL, "bare": MISTRAL_BARE}
SCHEMAS = {
    "get": {"properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"], "$defs": {"n": {"enum": [1, "}"]}}},
    "get_time": {"properties": {}},
}
RULES = {name: RuleSchema(schema) for name, schema in SCHEMAS.items()}
VALID_CALLS = [("get", '{"n": 1}'), ("get", '{"n": "}"}'), ("get_time", "{}")]


def read(form, pieces, is_parallel=True):
    return tool_calls.read(form, pieces, SCHEMAS, is_parallel=is_parallel)


GET, TIME = '{"name": "get", "arguments": {"n": 1}}', '{"name":"get_time","parameters":{}}'
BOTH = [("get", '{"n": 1}'), ("get_time", "{}")]
READINGS = [
    (HERMES, f"Hm <b>.\n<tool_call>\n{GET}\n</tool_call>\n<tool_call>{TIME}</tool_call>\n", "Hm <b>.", BOTH),
    (HERMES, f"<tool_call>[{GET}, {TIME}]</tool_call> [Done]", " [Done]", BOTH),
    (HERMES, '<tool_call>{"arguments": {"n": 1}, "name": "get"}</tool_call><tool_call>{"name": "get_time"}', "", BOTH),
    (HERMES, f"<tool_call>{GET[:-1]}</tool_call><tool_call>{TIME}", "", BOTH),
    (
        HERMES,
        r'<tool_call>{"name": "x", "arguments": {"a": "\"}</tool_call>\\"}}',
        "",
        [("x", r'{"a": "\"}</tool_call>\\"}')],
    ),
    (HERMES, '<tool_call>{"name": "get", "arguments": {"n"', "", [("get", '{"n"')]),
    (LLAMA3, f"<|python_tag|>{GET}; {TIME}", "", BOTH),
    (HERMES, f"<tool_call>{GET[:-2]}</tool_call><tool_call>{TIME}", "", BOTH),
    (HERMES, f'<tool_call>{GET[:-1]}, "id": {{}}}}', "", BOTH[:1]),
    (HERMES, f"<think><tool_call>{GET}</think>\n<tool_call>{TIME}", f"<think><tool_call>{GET}</think>", BOTH[1:]),
    (LLAMA3, f"\n{GET}", "", BOTH[:1]),
    (LLAMA3, f"{GET[:-1]}; {TIME[:-1]} Done", "Done", BOTH),
    (MISTRAL, f"[TOOL_CALLS] [{GET}]\n[1] Done", "\n[1] Done", BOTH[:1]),
    (MISTRAL, '[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}', "", BOTH[:1]),
    (MISTRAL, f"[1] [TOOL_CALLS] [{GET}, {TIME}]", "[1]", BOTH),
    (MISTRAL, '[TOOL_CALLS]get[ARGS]{"n": 1}[TOOL_CALLS]get_time[ARGS] {}', "", BOTH),
]
NO_CALLS = [
    (HERMES, f"{GET} <tool_call> is a tag, and so is </tool_call>. <tool_"),
    (HERMES, '<tool_call>{"name": 3}</tool_call><tool_call>{"name": '),
    (LLAMA3, '{"name": "Ada", "parameters": {"age": 36}}'),
    (LLAMA3, '{"name": "get", "age": 3}'),
    (LLAMA3, f"[1, 2] and then {GET} \n"),
    (MISTRAL, "[TOOL_CALLS] none today"),
]


@pytest.mark.parametrize(("form", "text", "content", "calls"), READINGS + [(*each, each[1], []) for each in NO_CALLS])
def test_calls_are_found_and_all_else_stays_content(form, text, content, calls):
    assert read(form, [text]) == read(form, list(text)) == (content, calls)
    assert read(form, list(text), is_parallel=False) == (content, calls[:1])


def test_arguments_stream_as_they_come():
    reader = ToolCallPlan.of(HERMES, SCHEMAS, is_parallel=True).reader()
    [first], [second] = reader.push('<tool_call>{"name": "get", "arguments": {"n'), reader.push('": 1')
    assert (first.name, first.arguments, second.id, second.arguments) == ("get", '{"n', None, '": 1')


SCRAPS = ["<think>", "</think>", GET, TIME, GET[:-9], "get", "a", " ", '"', "\\", *"{}[],<", '{"name": "\\ud83e"}']


@given(st.sampled_from(list(FORMATS.values())), st.data())
def test_how_the_text_is_cut_changes_nothing(form, data):
    text = "".join(data.draw(st.lists(st.sampled_from(SCRAPS + 3 * [*form.tokens]), max_size=12)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    content, calls = read(form, [text])
    assert read(form, [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]) == (
        content,
        calls,
    )
    assert calls or content == text


@pytest.fixture(scope="module", params=["markers as text", "markers as tokens"])
def model(request, tiny, tmp_path_factory):
    """As in Qwen, Hermes' markers are added tokens that are not special. The others are special."""
    folder = edited_copy(tiny, tmp_path_factory.mktemp("tools"), vocab_size=49_200)
    wrapper = transformers.PreTrainedTokenizerFast.from_pretrained(REAL_MODEL)
    if request.param == "markers as tokens":
        wrapper.add_tokens([*HERMES.tokens, "<think>", "</think>"])
        wrapper.add_tokens([*LLAMA3.tokens, *MISTRAL.tokens], special_tokens=True)
    wrapper.save_pretrained(folder)
    tokenizer, spec = tokenizer_and_spec(folder)
    with contextlib.closing(GrammarLink(spec)) as link:
        grammars = Grammars(spec)
        yield tokenizer, lambda guide: grammars.compile(link.compile("guided_grammar", guide))


def random_text(model, grammar, seed, start=""):
    """Return what a model that samples at random would write after `start`."""
    (tokenizer, compiled), rng = model, random.Random(seed)
    matcher, output = GrammarMatcher(compiled(grammar), EOS), tokenizer.encode(start, add_special_tokens=False)
    while (token_id := rng.choice(tokens_in(matcher.mask_after(np.array(output, np.intp))))) != 2:
        output.append(token_id)
        assert len(output) < 2000
    return b"".join(tokenizer.token_bytes[each] for each in output).decode()


@pytest.mark.parametrize("name", FORMATS)
def test_a_constrained_call_is_always_valid(model, name):
    form, control_ids = FORMATS[name], model[0].control_ids

    def calls(start, grammar):
        readings = [read(form, [start + random_text(model, grammar, seed)]) for seed in range(12)]
        assert all(not content and found and set(found) <= set(VALID_CALLS) for content, found in readings), readings
        return [found for _, found in readings]

    assert max(map(len, calls(*CallGrammar(form, RULES, control_ids, is_parallel=True).forced()))) > 1
    assert max(map(len, calls(*CallGrammar(form, RULES, control_ids, is_parallel=False).forced()))) == 1
    named = calls(*CallGrammar(form, {"get": RULES["get"]}, control_ids, is_parallel=True).forced(is_named=True))
    assert {call for [call] in named} == set(VALID_CALLS[:2])


@pytest.mark.parametrize("name", FORMATS)
def test_an_optional_call_is_valid_too_and_an_answer_may_come_instead(model, name):
    (tokenizer, compiled), form = model, FORMATS[name]
    calls = CallGrammar(form, RULES, tokenizer.control_ids, is_parallel=True)
    words = "<think>Hm.</think> So" if form.needs_marker else ""
    for seed in range(5):
        content, found = read(form, [random_text(model, calls.optional(None), seed, words + form.marker)])
        assert (content, bool(found), set(found) - set(VALID_CALLS)) == (words, True, set())
    answer = np.array(tokenizer.encode(f"{words}No {{call}}.", add_special_tokens=False))
    assert 2 in tokens_in(GrammarMatcher(compiled(calls.optional(None)), EOS).mask_after(answer))

    seven = calls.optional(RuleSchema({"const": 7}))
    readings = [read(form, [random_text(model, seven, seed)]) for seed in range(12)]
    assert {(content, bool(found)) for content, found in readings} == {("7", False), ("", True)}


def test_a_template_gets_arguments_as_objects_and_no_null_fields(tiny):
    source = "{{ messages | tojson }}"
    template = ChatTemplate(transformers.PreTrainedTokenizerFast.from_pretrained(tiny), source, "auto")
    call = {"id": "call_from_elsewhere", "function": {"name": "get", "arguments": '{"n": 1}'}}
    messages = [
        {"role": "assistant", "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": call["id"]},
    ]
    asked, answered = json.loads(template.render(Chat(messages)))
    assert (asked["tool_calls"][0]["function"]["arguments"], "refusal" in asked) == ({"n": 1}, False)
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"]


TWO_CALLS = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "tool_calls": [{"function": {"name": name}} for name in SCHEMAS]},
    *({"role": "tool", "content": result} for result in ("one", "two")),
]


def rendered(tiny, source, chat):
    return ChatTemplate(transformers.PreTrainedTokenizerFast.from_pretrained(tiny), source, "auto").render(chat)


def test_a_template_that_takes_one_call_a_turn_gets_them_so(tiny):
    source = """{% for each in messages %}{% if each.tool_calls | length > 1 %}
{{ raise_exception('Only single tool-calls') }}{% endif %}{% for call in each.tool_calls %}
{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{{ each.content }};{% endfor %}"""
    assert rendered(tiny, source, Chat(TWO_CALLS)) == "Go;get{};one;get_time{};two;"


def test_a_template_that_takes_only_turns_of_user_and_assistant_gets_tools_in_those(tiny):
    source = """{% for each in messages %}{% if each.role != loop.cycle('user', 'assistant') %}
{{ raise_exception('Out of turn') }}{% endif %}{{ each.content }}|{% endfor %}"""
    asked, called, answered, _ = rendered(tiny, source, Chat(TWO_CALLS, [{"function": {"name": "get"}}])).split("|")
    assert (asked.endswith("Go"), '{"name": "get"}' in asked) == (True, True)
    assert (called.count("<tool_call>"), answered.count("<tool_response>")) == (2, 2)


@pytest.mark.parametrize(
    ("form", "start"),
    [
        *(
            (HERMES, each)
            for each in ["", "<think>", '<tool_call>{"a": "', '<tool_call>{"name": "f", "arguments": {"a": "']
        ),
        *(
            (QWEN3_CODER, "<tool_call><function=f>" + each)
            for each in ["", "<parameter=", "<parameter=a>", "<parameter=a>["]
        ),
        *((GEMMA4, "<|tool_call>call:f{" + each) for each in ["", "a:", 'a:<|"|>']),
    ],
)
@pytest.mark.parametrize("unit", "# ")
def test_a_long_output_is_not_copied_for_each_character(form, start, unit):
    """A copy shows as memory that is taken and given back within one step of the parser."""
    reader = ToolCallPlan.of(form, {"f": {}}, is_parallel=True).reader()
    reader.push(start)
    reader.push(unit * 20_000)
    num_copies = 0
    tracemalloc.start()
    for _ in range(50):
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        reader.push(unit)
        num_copies += tracemalloc.get_traced_memory()[1] - before > 10_000
    tracemalloc.stop()
    assert num_copies <= 1  # a list may have to grow
