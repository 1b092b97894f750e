"""What each family's own template writes for a call is read back as that call, however it is chunked or cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from client.parsers.events import Text
from client.parsers.tools import check_tool_call_parser
from client.parsers.tools.formats import FORMATS, PARSERS
from client.parsers.tools.plan import ToolCallPlan
from client.parsers.tools.prompting import next_call_number
from engine_wire.errors import StartupError
from tests.support.chat_templates import ALTERNATING, Model, byte_tokenizer, call, said, tool
from tests.support.marks import slow
from tests.support.tool_calls import FAMILIES, constrained, model_of, parsed, read, written_by_template

STRING = {"type": "string"}
PROPERTIES = {
    "code": STRING,
    "zip": {"$ref": "#/$defs/zip"},
    "empty": STRING,
    "note": {"anyOf": [STRING, {"type": "null"}]},
    "limit": {"type": ["integer", "null"]},
    "ratio": {"type": "number", "nullable": True},
    "force": {"type": "boolean"},
    "edits": {"type": "array", "items": {"type": "object", "properties": {"at": {"type": "integer"}, "to": STRING}}},
    "extra": {},
}
SCHEMAS = {
    "mcp__fs__write-file": {"type": "object", "properties": PROPERTIES, "required": ["code"], "$defs": {"zip": STRING}},
    "now": {"type": "object", "properties": {}},
}
ARGUMENTS = {
    "code": '\n    if a < b:\n\tprint("é\\n", {1: [2]})  # <b>😀\n\n',
    "zip": "123",
    "empty": "",
    "note": "true",
    "limit": None,
    "ratio": -1.5,
    "force": False,
    "edits": [{"at": 1, "to": "it's, }"}, {}],
    "extra": {"a": [True, None, []]},
}
WRITE = "mcp__fs__write-file"
CALLS = [(WRITE, ARGUMENTS), ("now", {})]
QWEN, GLM, GEMMA = FORMATS["qwen3_coder"], FORMATS["glm47"], FORMATS["gemma4"]


def sample(family):
    """Return the family's format, some calls, and the template's text for them."""
    form = model_of(family).template.call_format
    assert form.name == FAMILIES[family][0]
    calls = CALLS[:1] if family in ("llama3_1", "gptoss") else CALLS
    return form, calls, written_by_template(family, calls, SCHEMAS)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_survives_the_round_trip_through_its_template(family):
    form, calls, text = sample(family)
    content, found = whole = read(form, [text], SCHEMAS)
    assert (content, parsed(found)) == ("", parsed(calls))
    assert read(form, list(text), SCHEMAS) == whole
    assert read(form, list(text), SCHEMAS, is_parallel=False) == ("", found[:1])
    if form.needs_marker:
        assert read(form, list(f"I <will> do it.\n{text}"), SCHEMAS) == ("I <will> do it.", found)
    assert read(form, list(f"{text}Done."), SCHEMAS) == ("Done.", found)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_split_at_any_byte_changes_nothing_and_a_cut_there_leaks_no_markup(family):
    form, _, text = sample(family)
    _, found = whole = read(form, [text], SCHEMAS)
    data = text.encode()
    for kept in {data[:end].decode(errors="ignore") for end in range(len(data))}:  # part of a character is held back
        assert read(form, [kept, text[len(kept) :]], SCHEMAS) == whole
        for following in ("", text[len(kept) :][:3]):
            content, calls = read(form, [kept], SCHEMAS, cut_before=following)
            assert content.strip() in ("", "t", "to"), kept  # gpt-oss's marker starts like a word
            for (name, arguments), (full_name, full) in zip(calls, found, strict=False):
                assert (name, full.startswith(arguments)) == (full_name, True), kept


@pytest.mark.parametrize("has_tokens", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "qwen3_coder_v2"])  # it writes Python's lists
def test_the_grammar_accepts_what_the_template_writes(family, has_tokens):
    form, _, text = sample(family)
    model = constrained(form, has_tokens=has_tokens)
    if family == "gemma4":  # an early template writes Python's None, which the parser takes and no model need write
        text = text.replace("None", "null")
    assert model.allows(model.forced(SCHEMAS), text)
    assert model.allows(model.compile(model.grammar(SCHEMAS).optional(None)), text)


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_string_streams_as_it_comes(name):
    form = FORMATS[name]
    for key in ("code", "note"):
        reader = ToolCallPlan.of(form, SCHEMAS, is_parallel=True).reader()
        [first] = reader.push(form.write([(WRITE, {key: "import sys HERE"})]).partition("HERE")[0])
        [second] = reader.push("as s")
        assert (first.name, first.arguments, second.arguments) == (WRITE, f'{{"{key}": "import sys ', "as s")
        assert reader.is_in_arguments


@pytest.mark.parametrize("name", FORMATS)
def test_a_string_may_hold_the_formats_own_markup(name):
    form = FORMATS[name]
    markup = [*form.markers, *form.tokens, getattr(form.arguments, "closer", ""), form.arguments.first, "<think>"]
    for code in (*(f"a{gap}{each}{gap}b" for each in markup for gap in ("", "\n")), *form.markers):
        calls = [(WRITE, {"code": code, "edits": [{"to": '"' + "".join(markup[-3:-1])}], "zip": "1"})]
        content, found = read(form, list(form.write(calls)), SCHEMAS)
        assert (content, parsed(found)) == ("", parsed(calls))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "int"}, "12", 12),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "TRUE", True),
        (STRING, "null", "null"),
        (STRING, '"a"', '"a"'),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING | {"nullable": True}, "null", None),
        ({"type": ["string", "null"]}, "123", "123"),
        ({"type": ["string", "null"]}, "nullify it", "nullify it"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, "12 apples", "12 apples"),
        ({"oneOf": [STRING, {"type": "array"}]}, "[1]", [1]),
        ({"oneOf": [STRING, {"type": "array"}]}, "[1] and more", "[1] and more"),
        ({"allOf": [{"$ref": "#/properties/other"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "object"}, """{'a': [True, None, 'it\\'s "x"', "True"]}""", {"a": [True, None, 'it\'s "x"', "True"]}),
        ({"type": "array"}, "[1, ", "[1, "),
        ({"$ref": "#/properties/value"}, "1", 1),
        ({"$ref": "other.json#/a", "type": 3, "anyOf": "a"}, "words", "words"),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    for form in (QWEN, GLM):
        chunks = list(form.write([("f", {"value": text})]))
        _, found = read(form, chunks, {"f": {"properties": {"value": schema, "other": STRING}}})
        assert parsed(found) == parsed([("f", {"value": value})])


NOW = ("now", {})
TWO = (WRITE, {"code": "a", "limit": 1})
SLIPS = [
    (QWEN, f"<function={WRITE}><parameter=code>a</parameter><parameter=limit>1</parameter></function>", TWO),
    (
        QWEN,
        f"<tool_call><function={WRITE}>\n<parameter=code>\na\n<parameter=limit>\n1\n</function>\n</tool_call>\n",
        TWO,
    ),
    (QWEN, f"<tool_call><function={WRITE}>\n<parameter=code>\na\n</parameter>\n<parameter=limit>\n1", TWO),
    (QWEN, "<tool_call>\n<function=unlisted>\n</tool_call>", ("unlisted", {})),
    (
        GLM,
        f"<tool_call>{WRITE}\n<arg_key>code</arg_key> <arg_value>a</arg_value><arg_key>limit</arg_key><arg_value>1",
        TWO,
    ),
    (GEMMA, f'<|tool_call>call:{WRITE}{{ <|"|>code<|"|>: a, "limit":1,<tool_call|><|tool_response>', TWO),
    (GEMMA, f'<|tool_call>call:{WRITE}{{code:"a, \\"}}",zip:1}}<tool_call|>', (WRITE, {"code": 'a, "}', "zip": "1"})),
    (GEMMA, "<|tool_call>call:f{page[size]:2}<tool_call|>", ("f", {"page[size]": 2})),
    (FORMATS["kimi_k2"], "<|tool_call_begin|> now:3 <|tool_call_argument_begin|><|tool_call_end|>", NOW),
    (FORMATS["granite"], '[{"name": "now", "arguments": {}}]', NOW),
    (FORMATS["granite"], '<tool_call>[\n {\n  "arguments": {},\n  "name": "now"\n }\n]', NOW),
    (FORMATS["hermes"], '<tool_call>{"name": "f", "arguments": {"a": ["\n"</tool_call>', ("f", {"a": ["\n"]})),
    (FORMATS["openai"], "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}<|call|>", NOW),
    (FORMATS["openai"], "<|channel|>analysis to=functions.now code<|message|>{}", NOW),
    (FORMATS["openai"], "<|channel|>commentary to=browser.open<|message|>{}", ("browser.open", {})),
]


@pytest.mark.parametrize(("form", "text", "meant"), SLIPS)
def test_what_models_write_besides_the_templates_text_is_understood(form, text, meant):
    content, found = read(form, list(text), SCHEMAS)
    assert (content, parsed(found)) == ("", parsed([meant]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "A <tool_call> has <function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>"),
        ("glm47", "<tool_call> is a tag, and <tool_call>now"),
        ("gemma4", "<|tool_call>call: me <tool_call|>"),
        ("kimi_k2", "<|tool_calls_section_begin|> none <|tool_calls_section_end|>"),
        ("deepseek_v3", "```json\n{}\n```"),
        ("granite", '[{"name": "Ada", "arguments": {}}]'),
        ("openai", "Send it to=functions.now, or to"),
        ("openai", "<|channel|>now<|message|>{}"),
    ],
)
def test_what_is_no_call_stays_content(name, text):
    assert read(FORMATS[name], list(text), SCHEMAS) == (text, [])


def test_a_stop_string_that_is_the_closing_tag_finishes_the_call():
    text = GLM.write([TWO]).removesuffix("</tool_call>")
    assert read(GLM, [text], SCHEMAS, cut_before="</tool_call>") == ("", [(WRITE, json.dumps(TWO[1]))])
    assert read(GLM, [text], SCHEMAS, cut_before="") == ("", [(WRITE, '{"code": "a", "limit": ')])


@pytest.mark.parametrize(
    "name", ["qwen3_coder", "gemma4", *slow("glm45", "deepseek_v32", "deepseek_v3", "openai", "granite")]
)
@given(data=st.data())
def test_broken_markup_reads_the_same_however_it_is_chunked(name, data):
    form = FORMATS[name]
    whole = form.write([(WRITE, {"code": "a", "note": "b", "limit": 1, "edits": [{"at": 1}]}), NOW])
    places = st.integers(0, len(whole))
    parts = st.builds(lambda start, end: whole[start:end], st.just(0) | places, places)
    text = "".join(data.draw(st.lists(parts | st.sampled_from([*form.markers, *' \n"\\{}[],<']), max_size=8)))
    cut_before = data.draw(st.sampled_from([None, "", form.markers[-1]]))
    content, calls = read(form, [text], SCHEMAS, cut_before=cut_before)
    assert read(form, [*text, ""], SCHEMAS, cut_before=cut_before) == (content, calls)
    if cut_before is None:
        assert calls or content == text
        assert form.arguments.is_json or all(isinstance(json.loads(each), dict) for _, each in calls)


def test_content_and_calls_come_in_their_order():
    text = f"First{QWEN.write([NOW])} then{QWEN.write([NOW])} last"
    pieces = ToolCallPlan.of(QWEN, SCHEMAS, is_parallel=True).reader().push(text, is_last=True)
    assert [each.text if isinstance(each, Text) else each.index for each in pieces] == ["First", 0, " then", 1, " last"]


def test_kimis_ids_name_the_tool_go_on_counting_and_return_to_the_prompt_unchanged():
    def turn(name, call_id):
        return [
            said("assistant", None, tool_calls=[call(name, "{}", call_id)]),
            said("tool", "ok", tool_call_id=call_id),
        ]

    model, messages = model_of("kimi"), [said("user", "Go"), *turn("now", "functions.now:6")]
    form = model.template.call_format
    reader = ToolCallPlan.of(form, SCHEMAS, is_parallel=True, first_number=next_call_number(messages)).reader()
    ids = [each.id for each in reader.push(form.write([NOW, NOW]), is_last=True)]
    assert ids == ["functions.now:7", "functions.now:8"]
    assert model.text([*messages, *turn("now", ids[0])], [tool("now")]).count(ids[0]) == 2
    # Another server's ids would hide the names from the model.
    prompt = model.text([said("user", "Go"), *turn("now", "call_a"), *turn("then", "call_a")], [tool("now")])
    assert (prompt.count("functions.now:0"), prompt.count("functions.then:1")) == (2, 2)


@pytest.mark.parametrize(
    "family", ["glm4_7", "gemma4_v10", "kimi", "deepseekv3_v5", "deepseek_v32", "gptoss", "granite"]
)
def test_markup_in_a_users_text_an_argument_or_a_result_stays_text(family):
    form = model_of(family).template.call_format
    model = Model(model_of(family).wrapper.chat_template, byte_tokenizer(markup=list(form.tokens)))

    def tokens(text):
        calling = said("assistant", None, tool_calls=[call("f", {"a": text})])
        messages = [said("user", text), calling, said("tool", text, tool_call_id="abcdefgh1")]
        return model.added_tokens(messages, [tool("f", description=text)])

    assert tokens(form.write([NOW]) + "".join(form.tokens)) == tokens("words")
    assert set(form.tokens) & set(tokens("words"))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_with_only_a_name_and_a_call_that_was_cut_short_reach_the_prompt(family):
    calling = said("assistant", None, tool_calls=[call("clock", '{"zone": "Euro')])
    messages = [said("user", "Go"), calling, said("tool", "Bad JSON", tool_call_id="abcdefgh1")]
    prompt = model_of(family).text(messages, [tool("clock"), tool("other")])
    assert all(each in prompt for each in ("other", "Euro", "Bad JSON"))


def loop_with(family, *messages):
    """Return the prompt for a chat that goes on with these messages, and has thinking on."""
    opening = [said("system", "Rules"), said("user", "Go")]
    return model_of(family).text([*opening, *messages], [tool("clock")], enable_thinking=True)


def step(thought, arguments="{}", text=None):
    calling = said("assistant", text, reasoning=thought, tool_calls=[call("clock", arguments)])
    return calling, said("tool", "Noon", tool_call_id="abcdefgh1")


@pytest.mark.parametrize("family", ["qwen3_5_think", *slow("glm4_7", "gemma4_v10", "gptoss")])
@pytest.mark.parametrize(
    "later",
    [step("Hum", '{"zone": "Euro'), (*step("Hum"), said("system", "Late")), step("Hum", text="I will")],
    ids=["a cut call", "a late system message", "text beside a call"],
)
def test_a_tool_loop_keeps_its_thoughts_and_its_prefix_whatever_comes_next(family, later):
    before, after = loop_with(family, *step("Hmm")), loop_with(family, *step("Hmm"), *later)
    assert after.startswith(before[: before.index("Noon")])
    assert all(each in after for each in ("Hmm", "Hum"))


def test_a_conversion_of_the_system_messages_leaves_calls_and_thoughts_in_the_templates_own_form():
    model, rest = model_of("qwen3_5_think"), [said("user", "Go"), *step("Hmm")]
    two = model.text([said("developer", "A"), said("developer", "B"), *rest], [tool("clock")])
    assert two == model.text([said("system", "A\n\nB"), *rest], [tool("clock")])


def test_granites_results_keep_their_role_if_the_template_takes_it():
    messages = [said("user", "Go"), said("assistant", None, tool_calls=[call("now", "{}")]), said("tool", "Noon")]
    assert "}]<|end|><|start|>tool\nNoon" in model_of("granite").text(messages, [tool("now")])
    assert "<tool_response>\nNoon" in Model(ALTERNATING, parser="granite").text(messages, [tool("now")])


def test_every_format_is_tested_with_a_template():
    tested = {name for name, _, _ in FAMILIES.values()} | {"mistral", "mistral_nemo"}  # test_conversations.py has those
    assert tested == set(FORMATS)


def test_a_mistyped_parser_gets_a_suggestion():
    for name in ("auto", *PARSERS):
        check_tool_call_parser(name)
    with pytest.raises(StartupError, match=r"--tool-call-parser 'qwen3-coder'.* Did you mean qwen3_coder\?"):
        check_tool_call_parser("qwen3-coder")
