"""Thoughts are found in a reply, and chat templates are asked for them, in each family's way."""

import functools
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from client.inputs.chat import Chat, ChatTemplate
from client.parsers.events import Reasoning, Text, ToolCall
from client.parsers.reasoning import formats
from client.parsers.reasoning.formats import GEMMA4, GRANITE, HARMONY, MISTRAL, THINK, THINK_RESPONSE
from client.parsers.reply import ReplyParser, ReplyPlan
from client.parsers.tools.formats import HERMES
from client.parsers.tools.plan import ToolCallPlan
from engine_wire.errors import StartupError
from engine_wire.text.thoughts import ReasoningPlan
from tests.support.chat_templates import said
from tests.support.marks import slow
from tests.support.thinkers import TEMPLATES, thinker_tokenizer
from tests.support.tool_calls import real_template

CALLS = ToolCallPlan.of(HERMES, {"rm": {}}, is_parallel=True)
RM = '<tool_call>{"name": "rm", "arguments": {}}</tool_call>'
ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
TO_RM = "<|channel|>commentary to=functions.rm <|constrain|>json<|message|>{}"
HI = said("user", "Hi")


def parsed(plan, chunks, cut_before=None):
    """Return the reasoning, the content and the calls' arguments."""
    parser = ReplyParser(msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=ReplyPlan))
    pieces = [piece for chunk in chunks for piece in parser.push(chunk)]
    pieces += parser.push("", is_last=True, cut_before=cut_before)
    assert all(each.text for each in pieces if not isinstance(each, ToolCall))
    texts = ["".join(each.text for each in pieces if isinstance(each, kind)) for kind in (Reasoning, Text)]
    return *texts, "".join(each.arguments for each in pieces if isinstance(each, ToolCall))


def at_every_split(plan, text, cut_before=None):
    splits = [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]
    [result] = {parsed(plan, chunks, cut_before) for chunks in splits}
    return result


@pytest.mark.parametrize(
    ("form", "phase", "text", "reasoning", "content"),
    [
        (THINK, "may_think", "<think>\na < b\n\nc\n</think>\n\n  Hi\n", "a < b\n\nc", "  Hi\n"),
        (THINK, "may_think", "\n<think>a</think>Hi", "a", "Hi"),
        (THINK, "may_think", "<think>\n\n</think>\n\nHi", "", "Hi"),
        (THINK, "may_think", "\n <b>Hi</b>", "", "\n <b>Hi</b>"),
        (THINK, "may_think", "<thin", "", "<thin"),
        (THINK, "may_think", "Write <think>a</think>.", "", "Write <think>a</think>."),
        (THINK, "may_think", '<think>a</think>{"tag": "</think>"}', "a", '{"tag": "</think>"}'),
        (THINK, "may_think", "<think>a</think>\n<think>b</think>Hi", "ab", "Hi"),
        (THINK, "opened", "a</think>Hi", "a", "Hi"),
        (THINK, "opened", "<think>\na</think></think>Hi", "a", "Hi"),
        (THINK, "opened", "<b> and no end </th", "<b> and no end </th", ""),
        (THINK, "thinking", " on</think>Hi", " on", "Hi"),
        (THINK, "closed", "Hi", "", "Hi"),
        (THINK, "closed", "<think>a</think>Hi", "a", "Hi"),
        (THINK, "answering", "<think> is a tag", "", "<think> is a tag"),
        (MISTRAL, "may_think", "[THINK]a [1][/THINK][1] Hi", "a [1]", "[1] Hi"),
        (GEMMA4, "may_think", "<|channel>thought\na\n<channel|>Hi", "a", "Hi"),
        (GRANITE, "may_think", "Here is my thought process: Here. Here's my response: Hi", "Here.", "Hi"),
        (GRANITE, "may_think", "Here is my cat.", "", "Here is my cat."),
        (THINK_RESPONSE, "may_think", "<think>a</think><response>\nHi <b>\n</response>\n", "a", "Hi <b>"),
        (THINK_RESPONSE, "may_think", "<response>XML</response>", "", "<response>XML</response>"),
        (HARMONY, "may_think", f"{ANALYSIS}a{NEXT}{FINAL}Hi\n", "a", "Hi\n"),
        (HARMONY, "may_think", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        (HARMONY, "may_think", f"<|channel|>commentary<|message|>Wait.{NEXT}{ANALYSIS}a<|end|>", "a", "Wait."),
        (HARMONY, "may_think", f"{ANALYSIS}a{NEXT}{TO_RM}", "a", TO_RM),
        (HARMONY, "may_think", f"{ANALYSIS}a{NEXT} to=functions.rm{ANALYSIS}1", "a", f" to=functions.rm{ANALYSIS}1"),
        (HARMONY, "may_think", "<|channel|>analysis to=python<|message|>1 + 1", "1 + 1", ""),
        (HARMONY, "may_think", "to be", "", "to be"),
        (HARMONY, "answering", f" there{NEXT}{FINAL}!", "", " there!"),
    ],
)
def test_a_reply_splits_into_its_thought_and_its_answer(form, phase, text, reasoning, content):
    assert at_every_split(ReplyPlan(reasoning=ReasoningPlan(form, phase)), text) == (reasoning, content, "")


@pytest.mark.parametrize(
    ("form", "phase", "text", "cut_before", "reasoning", "content"),
    [
        (THINK, "may_think", "<think>a b", "", "a b", ""),
        (THINK, "may_think", "<thi", "", "", ""),
        (GRANITE, "closed", "Here", "", "", "Here"),
        (THINK, "opened", "a</thi", "", "a", ""),
        (THINK, "opened", "a <", "3", "a <", ""),
        (THINK, "opened", "a\n", "</think>", "a", ""),
        (THINK_RESPONSE, "opened", "a</think><response>Hi</resp", "", "a", "Hi"),
        (HARMONY, "may_think", f"{ANALYSIS}a{NEXT}<|channel|>fin", "", "a", ""),
    ],
)
def test_a_cut_leaves_no_thought_or_marker_in_the_content(form, phase, text, cut_before, reasoning, content):
    plan = ReplyPlan(CALLS, ReasoningPlan(form, phase))
    assert at_every_split(plan, text, cut_before) == (reasoning, content, "")


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        (ReasoningPlan(THINK, "opened"), f"Maybe {RM}? No.</think>Hi", (f"Maybe {RM}? No.", "Hi", "")),
        (ReasoningPlan(THINK, "opened"), f"Maybe {RM}", (f"Maybe {RM}", "", "")),
        (ReasoningPlan(MISTRAL, "may_think"), f"[THINK]{RM}[/THINK]\n{RM}", (RM, "", "{}")),
        (ReasoningPlan(THINK, "may_think"), f"So <think>{RM}</think>", ("", f"So <think>{RM}</think>", "")),
        (None, f"<think>{RM}</think>{RM}", ("", f"<think>{RM}</think>", "{}")),
        (None, f"<think>{RM}</th", ("", f"<think>{RM}</th", "")),
    ],
)
def test_a_call_that_is_only_thought_about_is_not_made(reasoning, text, expected):
    assert at_every_split(ReplyPlan(CALLS, reasoning), text) == expected


def test_arguments_may_quote_a_marker():
    arguments = json.dumps({"path": "<think>"})
    text = f"a</think>{RM.replace('{}', arguments)}{RM}"
    assert at_every_split(ReplyPlan(CALLS, ReasoningPlan(THINK, "opened")), text) == ("a", "", arguments + "{}")


@given(st.data(), st.sampled_from(formats.FORMATS), st.sampled_from(["may_think", "opened", "thinking", "closed"]))
def test_any_text_parses_alike_however_it_is_chunked(data, form, phase):
    words = [*form.markers, *(each[:3] for each in form.markers), "\n", " ", "a", RM, "<|end|>", "x" * 600]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=10)))
    plan, cut_before = ReplyPlan(CALLS, ReasoningPlan(form, phase)), data.draw(st.sampled_from([None, ""]))
    assert parsed(plan, [text], cut_before) == parsed(plan, list(text), cut_before)


def test_a_thought_streams_as_it_comes():
    parser = ReplyParser(ReplyPlan(reasoning=ReasoningPlan(THINK, "may_think")))
    steps = [(parser.push(each), parser.is_reasoning) for each in ("<think>", "a", " b", "</think>", "Hi")]
    assert steps == [
        ([], True),
        ([Reasoning("a")], True),
        ([Reasoning(" b")], True),
        ([], False),
        ([Text("Hi")], False),
    ]


@functools.cache
def template_of(family, parser="auto", tags="text", **defaults):
    return ChatTemplate(thinker_tokenizer(family, tags), None, "auto", reasoning_parser=parser, defaults=defaults)


def prompt_and_phase(template, messages=(HI,), continues=False, **variables):
    chat = Chat(messages, continue_final_message=continues, chat_template_kwargs=variables)
    prompt = template.render(chat)
    return prompt, template.plan_reasoning(chat, prompt).phase


@pytest.mark.parametrize(
    ("family", "form", "phases"),
    [
        ("qwen3", THINK, ["may_think", "closed", "may_think"]),
        ("qwq", THINK, ["opened", "opened", "opened"]),
        ("prefilled", THINK, ["thinking", "thinking", "thinking"]),
        ("early r1", THINK, ["may_think", "closed", "may_think"]),
        ("deepseek v3.1", THINK, ["closed", "closed", "opened"]),
        ("gemma 4", GEMMA4, ["closed", "closed", "may_think"]),
        ("mistral", MISTRAL, ["may_think", "closed", "may_think"]),
        ("granite 3.2", GRANITE, ["closed", "closed", "may_think"]),
        ("granite 3.3", THINK_RESPONSE, ["closed", "closed", "may_think"]),
        ("gpt-oss", HARMONY, ["may_think", "may_think", "may_think"]),
    ],
)
def test_the_format_and_the_switch_are_found_from_the_template(family, form, phases):
    template = template_of(family)
    assert (template.reasoning_format, template.may_think) == (form, True)
    efforts = [{}, {"reasoning_effort": "none"}, {"reasoning_effort": "medium"}]
    for text in ("Hi", "k", *form.markers, f"{form.starts[0]} or"):
        assert [prompt_and_phase(template, [said("user", text)], **each)[1] for each in efforts] == phases


@pytest.mark.parametrize(
    ("name", "form", "phases"),
    [
        ("qwen3", THINK, ["may_think", "closed", "may_think"]),
        ("qwen3_8", THINK, ["opened", "closed", "opened"]),
        ("deepseekv3_v5", THINK, ["closed", "closed", "opened"]),
        *slow(
            ("qwen3_5_nothink", THINK, ["closed", "closed", "opened"]),
            ("deepseek_r1_distill", THINK, ["opened", "opened", "opened"]),
            ("glm4moe", THINK, ["may_think", "closed", "may_think"]),
            ("glm4_7", THINK, ["opened", "closed", "opened"]),
            ("gemma4_v10", GEMMA4, ["closed", "closed", "may_think"]),
            ("mistral_medium_3_5", MISTRAL, ["may_think", "closed", "may_think"]),
            ("gptoss", HARMONY, ["may_think", "may_think", "may_think"]),
        ),
    ],
)
def test_the_real_families_templates_are_understood(name, form, phases):
    template = template_of(real_template(name).read_text(encoding="utf-8"))
    efforts = [{}, {"reasoning_effort": "none"}, {"reasoning_effort": "high"}]
    assert template.reasoning_format == form
    assert [prompt_and_phase(template, **each)[1] for each in efforts] == phases


def test_a_model_that_does_not_think_is_left_alone():
    assert template_of("plain").reasoning_format is None
    shares_tokenizer = template_of("plain", tags="added")
    assert (shares_tokenizer.reasoning_format, shares_tokenizer.may_think) == (THINK, False)
    assert prompt_and_phase(shares_tokenizer)[1] == "closed"


def test_the_option_overrides_what_is_found():
    assert template_of("qwq", "none", "added").reasoning_format is None
    assert template_of("qwq", "mistral").reasoning_format == MISTRAL
    assert prompt_and_phase(template_of("plain", "deepseek_r1"))[1] == "may_think"
    assert [template_of(each, "granite").reasoning_format for each in ("granite 3.3", "plain")] == [
        THINK_RESPONSE,
        GRANITE,
    ]
    with pytest.raises(StartupError, match=r"--reasoning-parser is 'qwen'.* Did you mean qwen3\?"):
        template_of("plain", "qwen")


def test_a_marker_that_ends_the_prompt_is_the_users_if_the_template_adds_nothing():
    template = template_of("{% for m in messages %}{{ m.content }}{% endfor %}", "qwen3")
    assert prompt_and_phase(template, [said("user", "What is <think>")]) == ("What is <think>", "may_think")


@pytest.mark.parametrize(
    ("family", "fields", "phase"),
    [
        ("qwen3", {"content": "<think>\n"}, "opened"),
        ("qwen3", {"content": "<think>So"}, "thinking"),
        ("qwen3", {"content": "<think>So</think>"}, "closed"),
        ("qwen3", {"content": "<think>So</think>Use <think>"}, "answering"),
        ("qwen3", {"content": "", "reasoning": "So"}, "closed"),
        ("qwen3", {"content": ""}, "may_think"),
        ("qwq", {"content": "Use <think>"}, "answering"),
        ("mistral", {"content": "", "reasoning": "So"}, "closed"),
        ("gpt-oss", {"content": "", "reasoning": "So"}, "answering"),
    ],
)
def test_a_continued_message_goes_on_where_it_stops(family, fields, phase):
    messages = [said("user", "<think>"), {"role": "assistant", **fields}]
    assert prompt_and_phase(template_of(family), messages, continues=True)[1] == phase


@pytest.mark.parametrize(
    ("family", "effort", "used"),
    [
        *[("mistral", "low", "high"), ("mistral", "none", "none"), ("mistral", "max", "high")],
        *[("gpt-oss", "none", "low"), ("gpt-oss", "medium", "medium"), ("gpt-oss", "xhigh", "high")],
    ],
)
def test_an_effort_that_the_model_lacks_becomes_the_nearest(family, effort, used):
    assert prompt_and_phase(template_of(family), reasoning_effort=effort)[0].startswith(f"effort={used}")


@pytest.mark.parametrize(
    ("defaults", "variables", "phase"),
    [
        ({"enable_thinking": True}, {}, "opened"),
        ({"reasoning_effort": "low"}, {}, "opened"),
        ({"enable_thinking": False}, {"reasoning_effort": "low"}, "opened"),
        ({"thinking": True}, {"reasoning_effort": "none"}, "closed"),
        ({"thinking": True}, {"enable_thinking": False}, "closed"),
        ({}, {"reasoning_effort": "high", "thinking": False}, "closed"),
    ],
)
def test_a_requests_variables_win_over_the_servers(defaults, variables, phase):
    assert prompt_and_phase(template_of("deepseek v3.1", **defaults), **variables)[1] == phase


def test_default_variables_reach_the_template_and_bad_ones_stop_the_start():
    template = template_of("{{ a }}{{ b }}{{ messages[0].content }}", a=1, b=2)
    assert template.render(Chat([HI], chat_template_kwargs={"b": 3})) == "13Hi"
    for family, defaults, cause in [
        ("qwen3", {"tokenize": True}, "cannot set tokenize"),
        ("mistral", {"reasoning_effort": "hihg"}, "No such effort"),
    ]:
        with pytest.raises(StartupError, match=f"--default-chat-template-kwargs .*{cause}"):
            template_of(family, **defaults)


@pytest.mark.parametrize("family", ["qwen3", "gemma 4", "mistral", "gpt-oss"])
@pytest.mark.parametrize("answer", ["Hello", None])
def test_past_thoughts_reach_the_template_under_the_name_that_it_reads(family, answer):
    parts = [{"type": "thinking", "thinking": "pondered"}, {"type": "text", "text": answer or ""}]
    turns = [
        said("assistant", answer, reasoning="pondered"),
        said("assistant", answer, reasoning_content="pondered", reasoning=""),
        said("assistant", parts),
    ]
    [prompt] = {template_of(family).render(Chat([HI, turn, HI])) for turn in turns}
    assert prompt.count("pondered") == 1


def test_a_turn_with_only_a_thought_is_dropped_for_a_template_that_refuses_empty_turns():
    refusal = "{% for m in messages if not m.content %}{{ raise_exception('Empty turn') }}{% endfor %}"
    template = template_of(refusal + TEMPLATES["plain"])
    assert template.render(Chat([HI, said("assistant", None, reasoning="So"), HI])) == template.render(Chat([HI, HI]))
