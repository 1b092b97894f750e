"""Whatever a template's quirks, every message, call, result, tool and document reaches the prompt, or gets a 400."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from client.inputs.chat import Chat, ChatTemplate, read_template
from client.parsers.tools.formats import HERMES, LLAMA3, MISTRAL, MISTRAL_BARE, MISTRAL_NEMO
from engine_wire.errors import InvalidRequestError, StartupError
from tests.support import chat_templates as templates
from tests.support.chat_templates import FAMILIES, Model, byte_tokenizer, call, model_of, said, tool
from tests.support.checkpoints import edited_copy
from tests.support.trained import tokenizer_of

RULES, QUESTION, ANSWER, MORE = said("system", "W1"), said("user", "W2"), said("assistant", "W3"), said("user", "W4")
CALLING = said("assistant", "", tool_calls=[call("W5", {"city": "W6"})])
RESULT = said("tool", "W7", tool_call_id="abcdefgh1")
TOOLS = [tool("W8", description="Tides.", parameters={"type": "object", "properties": {}})]


@st.composite
def conversations(draw):
    """Each text is a word of its own."""
    words, messages = (f"W{n}x" for n in range(1000)), []
    for kind in draw(
        st.lists(
            st.sampled_from(["system", "developer", "user", "User", "assistant", "tool", 1, 2]), min_size=1, max_size=7
        )
    ):
        if isinstance(kind, str):
            messages.append(said(kind, next(words)))
            continue
        ids = [draw(st.sampled_from([None, f"call_{n}", f"abcdefgh{n}"])) for n in range(kind)]
        calls = [call(next(words), draw(st.sampled_from(['{"a": "%s"}', '{"a": "%s'])) % next(words), i) for i in ids]
        messages.append(said("assistant", draw(st.sampled_from([None, next(words)])), tool_calls=calls))
        messages += [said("tool", next(words), tool_call_id=each) for each in draw(st.permutations(ids))]
    tools = draw(st.sampled_from([None, [tool(next(words))], [tool(next(words), description=None), *TOOLS]]))
    return messages, tools, draw(st.sampled_from([None, [{"title": "Tides", "text": next(words)}]]))


@pytest.mark.parametrize("family", FAMILIES)
@given(conversations())
def test_nothing_vanishes_and_no_ordinary_chat_is_refused(family, conversation):
    messages, tools, documents = conversation
    if family == "channels":  # it takes the text beside a call for a thought
        messages = [each | {"content": None} if "tool_calls" in each else each for each in messages]
    prompt = model_of(family).text(messages, tools, documents=documents)
    expected = re.findall(r"W\d+x", json.dumps([messages, tools, documents]))
    assert sorted(re.findall(r"W\d+x", prompt)) == sorted(expected)


PLAIN = [
    [said("user", "  a < b, and [1] is <b>bold</b>\n")],
    [QUESTION, said("assistant", "<think>old</think>W3"), MORE],
    [QUESTION, said("assistant", ""), said("user", "")],
]


@pytest.mark.parametrize(
    ("family", "messages", "tools"),
    [
        *((family, messages, None) for family in FAMILIES for messages in PLAIN),
        *((family, [QUESTION, CALLING, RESULT], TOOLS) for family in ("thinker", "nemo", "llama", "channels", "named")),
        ("chatml", [RULES, RULES, QUESTION, MORE, RULES, said("narrator", "W9")], None),
        ("thinker", [RULES, QUESTION, CALLING | {"content": "W9"}, RESULT, RULES], [tool("think")]),
        ("nemo", [RULES, QUESTION, ANSWER, MORE], TOOLS),
        ("channels", [said("developer", "W1"), QUESTION, CALLING | {"content": "old"}, RESULT, ANSWER, MORE], TOOLS),
    ],
)
def test_what_a_template_shows_whole_keeps_the_ids_that_transformers_gives(family, messages, tools):
    assert model_of(family).ids(messages, tools) == model_of(family).transformers_ids(messages, tools)


SECOND_CALL, SECOND_RESULT = call("W9", {}, "abcdefgh2"), said("tool", "W0", tool_call_id="abcdefgh2")
CONVERSIONS = {
    "casing": ("thinker", [said("SYSTEM", "W1"), said("User", "W2")], [RULES, QUESTION]),
    "developer": ("chatml", [said("developer", "W1"), QUESTION], [RULES, QUESTION]),
    "two systems": ("one system", [RULES, said("developer", "W9"), MORE], [said("system", "W1\n\nW9"), MORE]),
    "late system": (
        "last system",
        [RULES, QUESTION, ANSWER, said("system", "W9"), MORE],
        [RULES, QUESTION, ANSWER, said("user", "W9\n\nW4")],
    ),
    "system after a result": ("nemo", [RULES, QUESTION, CALLING, RESULT], [said("user", "W1\n\nW2"), CALLING, RESULT]),
    "two users": ("alternating", [QUESTION, MORE], [said("user", "W2\n\nW4")]),
    "greeting": ("alternating", [ANSWER, MORE], [said("user", ""), ANSWER, MORE]),
    "user after a result": (
        "nemo",
        [QUESTION, CALLING, RESULT, MORE],
        [QUESTION, CALLING, RESULT, said("assistant", ""), MORE],
    ),
    "text on both sides of a call": (
        "nemo",
        [QUESTION, CALLING | ANSWER, RESULT, said("assistant", "W9"), MORE],
        [QUESTION, ANSWER, CALLING, RESULT, said("user", ""), said("assistant", "W9"), MORE],
    ),
    "a client's bookkeeping": (
        "thinker",
        [QUESTION | {"index": 1}, CALLING | {"model": "m"}, said("tool", None, timestamp=1.5, toolCallId="")],
        [QUESTION, CALLING, said("tool", "")],
    ),
    "text beside a call": ("llama", [QUESTION, CALLING | ANSWER, RESULT], [QUESTION, ANSWER, CALLING, RESULT]),
    "parallel calls": (
        "channels",
        [QUESTION, CALLING | {"tool_calls": [*CALLING["tool_calls"], SECOND_CALL]}, SECOND_RESULT, RESULT],
        [QUESTION, CALLING, RESULT, CALLING | {"tool_calls": [SECOND_CALL]}, SECOND_RESULT],
    ),
    "arguments as text": (
        "text arguments",
        [QUESTION, CALLING, RESULT],
        [QUESTION, CALLING | {"tool_calls": [call("W5", '{"city": "W6"}')]}, RESULT],
    ),
    "legacy call": (
        "thinker",
        [
            QUESTION,
            said("assistant", None, function_call={"name": "W5", "arguments": '{"city": "W6"}'}),
            said("function", "W7", name="W5"),
        ],
        [QUESTION, CALLING, RESULT],
    ),
    "refusal": ("chatml", [QUESTION, said("assistant", None, refusal="W3")], [QUESTION, ANSWER]),
    "types of part": (
        "chatml",
        [
            said("user", [{"type": "input_text", "text": "W2"}]),
            said("assistant", [{"type": "output_text", "text": "W3"}]),
        ],
        [QUESTION, ANSWER],
    ),
}


@pytest.mark.parametrize(("family", "messages", "converted"), CONVERSIONS.values(), ids=list(CONVERSIONS))
def test_a_conversation_is_converted_no_further_than_its_template_needs(family, messages, converted):
    assert model_of(family).ids(messages) == model_of(family).transformers_ids(converted)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_conversion_changes_the_order_of_a_conversation(family):
    messages = [QUESTION]
    for n in (10, 20):
        messages += [said("assistant", f"W{n}", tool_calls=[call(f"W{n + 1}", {})]), RESULT | {"content": f"W{n + 2}"}]
    words = re.findall(r"W(\d+)", model_of(family).text([*messages, said("assistant", "W30"), said("user", "W31")]))
    assert words == sorted(words, key=int)


def test_a_tool_gets_the_fields_that_its_template_needs():
    model, filled = model_of("channels"), tool("W8", description="", parameters={"properties": {}})
    assert model.ids([QUESTION], [tool("W8")]) == model.transformers_ids([QUESTION], [filled])


def test_a_python_function_is_a_tool():
    def tide(harbour: str):
        """Find the next high water.

        Args:
            harbour: Its name.
        """

    assert model_of("thinker").ids([QUESTION], [tide]) == model_of("thinker").transformers_ids([QUESTION], [tide])


@pytest.mark.parametrize("call_id", [None, "call_from_elsewhere"])
def test_a_call_and_its_result_share_an_id_that_the_template_takes(call_id):
    calling = said("assistant", None, tool_calls=[call("W5", "{}", call_id)])
    asked, answered = re.findall(
        r"#(\w+)", model_of("nemo").text([QUESTION, calling, RESULT | {"tool_call_id": call_id}])
    )
    assert (asked, len(asked)) == (answered, 9)


def test_arguments_are_never_shown_as_python_writes_them():
    source = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
    model = Model(source + "{{ c.function.arguments }}{% endfor %}{% endfor %}")
    assert model.text([QUESTION, CALLING, RESULT]) == 'W2W5{"city": "W6"}W7'


def test_a_name_that_is_shown_as_part_of_the_id_counts_as_shown():
    source = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.id }}"
    model = Model(source + "{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}")
    messages = [QUESTION, said("assistant", "", tool_calls=[call("W5", {"a": 1}, "functions.W5:0")]), RESULT]
    assert model.ids(messages) == model.transformers_ids(messages)


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "abc"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    ],
)
def test_a_thinking_part_reaches_the_template_as_reasoning(thought):
    model, parts = model_of("thinker"), [thought, {"type": "redacted_thinking", "data": "abc"}, "W3"]
    expected = model.transformers_ids([QUESTION, CALLING | ANSWER | {"reasoning_content": "Hm."}, RESULT])
    assert model.ids([QUESTION, CALLING | {"content": parts}, RESULT]) == expected


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (said("narrator", "W9"), "leave messages[1], which has the role 'narrator', out of the prompt"),
        ({"role": "user", "contents": "W9"}, "messages[1] has no content, and has the unknown key 'contents'"),
        ({"role": "user", "content": "", "parts": ["W9"]}, "unknown key 'parts'"),
        ({"role": "tool", "content": None, "output": "W9"}, "unknown key 'output'"),
        (CALLING | {"Content": "W9"}, "did you mean content?"),
        (CALLING | {"contnet": "W9"}, "did you mean content?"),
        (said("tool", "", output="W9"), "did you mean content?"),
        (ANSWER | {"functionCall": {"name": "W9"}}, "did you mean function_call?"),
        (MORE | {"images": ["abcd"]}, "image_url part"),
        (ANSWER | {"tool_calls": [{"function": {"name": "W5", "parameters": {"a": 1}}}]}, "with 'parameters' and no"),
        (ANSWER | {"tool_calls": [{"function": {"name": "W5"}, "arguments": "{}"}]}, "with 'arguments' and no"),
        (ANSWER | {"toolCalls": [SECOND_CALL]}, "did you mean tool_calls?"),
        (said("assistant", None, function_call={"arguments": "{}"}), "messages[1].function_call"),
        (said("user", [{"type": "input_text", "content": "W9"}]), "list of text parts"),
        (said("user", [{"type": "thinking", "thinking": "W9"}]), "only the assistant"),
        (said("user", "<" * (2**20 + 1)), "over 1048576"),
        (said("assistant", "", tool_calls=[call("W5", {"a": [0] * 2**18})]), "over 262144"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(message, words):
    with pytest.raises(InvalidRequestError, match=re.escape(words)) as refusal:
        model_of("thinker").ids([QUESTION, message])
    assert refusal.value.param == "messages"


def test_a_template_that_keeps_only_the_latest_turns_is_caught_on_a_longer_chat_than_any_probe():
    model = Model(templates.CHATML.replace("in messages", "in messages[-8:]"))
    assert model.text([QUESTION, ANSWER] * 4).count("W2") == 4
    with pytest.raises(InvalidRequestError, match=r"leave messages\[0\]"):
        model.ids([QUESTION, ANSWER] * 5)


def test_a_templates_own_refusal_is_passed_on_in_the_callers_words():
    with pytest.raises(InvalidRequestError, match=r"refused the messages: No <b>\.$"):
        Model("{{ raise_exception('No ' + messages[-1].content + '.') }}").ids([said("user", "<b>")])


def test_a_folders_tool_use_template_shows_past_calls_even_without_tools(tiny, tmp_path):
    folder = edited_copy(tiny, tmp_path)
    (folder / "chat_template.jinja").write_text(templates.NAMED["default"])
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(templates.NAMED["tool_use"])
    wrapper = tokenizer_of(folder).wrapper
    template = ChatTemplate(wrapper, None, "auto")
    for messages, name in [([QUESTION], "default"), ([QUESTION, CALLING, RESULT], "tool_use")]:
        expected = wrapper.apply_chat_template(messages, [], chat_template=templates.NAMED[name], tokenize=False)
        assert template.render(Chat(messages)) == expected


def writing(calls):
    source = "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}"
    return source + calls + "{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "form"),
    [
        (templates.CHATML, HERMES),
        ("{# tools tool_calls developer ipython [TOOL_CALLS] #}" + templates.CHATML, HERMES),
        (templates.THINKER, HERMES),
        (templates.NAMED, HERMES),
        (templates.TEXT_ARGUMENTS, HERMES),
        ('{% if tools %}{{ tools }} Answer <tool_call>{"name": …}{% endif %}' + templates.CHATML, HERMES),
        (templates.LLAMA, LLAMA3),
        (templates.NEMO, MISTRAL_NEMO),
        (templates.NEMO.replace("[TOOL_CALLS][", "[TOOL_CALLS] ["), MISTRAL),
        (writing("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), MISTRAL_BARE),
        (writing("<tool_call><function={{ f.name }}>{{ f.arguments | tojson }}"), None),
        (templates.CHANNELS, None),
    ],
)
def test_the_format_of_calls_is_the_one_that_the_template_writes(source, form):
    def chosen(parser):
        return ChatTemplate(byte_tokenizer(source), None, parser).call_format

    assert (chosen("auto"), chosen("llama3_json")) == (form, LLAMA3)
    assert chosen("mistral") == (form if form in (MISTRAL_NEMO, MISTRAL_BARE) else MISTRAL)


def test_a_forced_call_begins_as_the_templates_own_do():
    model = model_of("nemo")
    assert f"[/INST]{model.template.call_format.begin}{{" in model.text([QUESTION, CALLING, RESULT])


@pytest.mark.parametrize(
    ("variables", "is_off"),
    [
        ({"reasoning_effort": "none"}, True),
        ({"reasoning_effort": "low"}, False),
        ({"reasoning_effort": "none", "enable_thinking": True}, False),
    ],
)
def test_no_reasoning_effort_turns_thinking_off(variables, is_off):
    assert model_of("thinker").text([QUESTION], **variables).endswith("<think></think>") == is_off


@pytest.mark.parametrize("text", ["", " \n", "\ufeff"])
def test_an_empty_template_stops_the_start(tmp_path, text):
    (path := tmp_path / "empty.jinja").write_text(text)
    for option in (str(path), text.strip("\ufeff")):
        with pytest.raises(StartupError, match="is empty"):
            read_template(option)


def test_images_in_results_are_not_swapped_for_a_template_that_takes_one_call_a_turn():
    template = ChatTemplate(byte_tokenizer(templates.LLAMA, [*templates.SPECIAL, "<image>"]), None, "auto", "<image>")
    calling = said("assistant", "", tool_calls=[call("look", {"at": name}, name) for name in "ab"])
    first, second = (said("tool", [name, {"type": "image_url"}], tool_call_id=name) for name in "ab")
    for results in ([first, second], [second, first | {"content": "a"}]):
        assert "b<image>" in template.render(Chat([QUESTION, calling, *results], TOOLS))
    with pytest.raises(InvalidRequestError, match="in the calls' order"):
        template.render(Chat([QUESTION, calling, second, first], TOOLS))
