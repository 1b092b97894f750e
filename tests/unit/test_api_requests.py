"""Responses and Messages requests become the chat request that OpenAI's chat would send."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from client.http.apis.messages.request import parse_messages
from client.http.apis.plan import DeclaredTool
from client.http.apis.responses.request import parse_responses
from client.inputs.chat.messages import read_messages
from engine_wire.errors import InvalidRequestError
from tests.support.marks import more_examples

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "ls", "description": "Lists.", "parameters": SCHEMA}}
CALLS = [
    {"id": f"c{n}", "type": "function", "function": {"name": "ls", "arguments": f'{{"path": "{n}"}}'}} for n in (1, 2)
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CHAT = [
    {"role": "system", "content": "Rules."},
    {"role": "user", "content": [IMAGE, "Look."]},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm."}, "I will."], "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "c1", "content": "one"},
    {"role": "tool", "tool_call_id": "c2", "content": ["two", IMAGE]},
    {"role": "user", "content": "Go on."},
    {"role": "system", "content": "Late rules."},
]

INPUT_IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto", "file_id": None}
RESPONSES = {
    "instructions": "Rules.",
    "input": [
        {"role": "user", "content": [INPUT_IMAGE, {"type": "input_text", "text": "Look."}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hmm."}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "another server's"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "I will."}]},
        *({"type": "function_call", "call_id": each["id"], "namespace": None, **each["function"]} for each in CALLS),
        {"type": "function_call_output", "call_id": "c1", "output": "one"},
        {
            "type": "function_call_output",
            "call_id": "c2",
            "output": [{"type": "input_text", "text": "two"}, INPUT_IMAGE],
        },
        {"role": "user", "content": "Go on."},
        {"type": "message", "role": "system", "content": "Late rules."},
    ],
    "tools": [{"type": "function", **TOOL["function"], "strict": None}, {"type": "web_search"}],
    "tool_choice": {"type": "function", "name": "ls"},
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low", "summary": "auto"},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}, "verbosity": "low"},
    "max_output_tokens": 7.0,
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "prompt_cache_key": "a",
    "top_k": 3,
}

IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
MESSAGES = {
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=abc;"},
        {"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral"}},
    ],
    "messages": [
        {"role": "user", "content": [IMAGE_BLOCK, {"type": "text", "text": "Look."}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm.", "signature": "s"}]},
        {
            "role": "assistant",
            "content": [
                {"type": "redacted_thinking", "data": "x"},
                {"type": "text", "text": "I will.", "citations": None},
                *({"type": "tool_use", "id": f"c{n}", "name": "ls", "input": {"path": str(n)}} for n in (1, 2)),
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": "one", "is_error": False},
                {"type": "text", "text": "Go on."},
                {"type": "tool_result", "tool_use_id": "c2", "content": [{"type": "text", "text": "two"}, IMAGE_BLOCK]},
            ],
        },
        {"role": "system", "content": "Late rules."},
    ],
    "tools": [{"name": "ls", "description": "Lists.", "input_schema": SCHEMA}, {"type": "web_search_1", "name": "w"}],
    "tool_choice": {"type": "tool", "name": "ls", "disable_parallel_tool_use": True},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "max_tokens": 7.0,
    "metadata": {"user_id": "a"},
    "top_k": 3,
}
BOTH = [pytest.param(parse_responses, RESPONSES, id="responses"), pytest.param(parse_messages, MESSAGES, id="messages")]


def as_read(messages):
    return read_messages(messages, lambda part, _: f"<{part['image_url']['url'].partition(',')[2]}>")


@pytest.mark.parametrize(("parse", "body"), BOTH)
def test_an_agents_request_becomes_the_same_chat(parse, body):
    request = parse(body)
    values = request.fields.values
    assert as_read(values.pop("messages")) == as_read(CHAT)
    assert values.pop("tool_choice")["function"] == {"name": "ls"}
    assert not values.pop("chat_template_kwargs", None)
    assert values == {
        "tools": [TOOL],
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "guided_json": SCHEMA,
        "max_tokens": 7,
        "top_k": 3,
    }
    assert [each.startswith("tools[type=web_search") for each in request.skipped] == [True]


@pytest.mark.parametrize(
    ("thinking", "expected"),
    [
        ({"type": "enabled", "budget_tokens": 99}, (True, "high", 99, False)),
        ({"type": "adaptive", "display": "omitted"}, (True, "high", None, True)),
        ({"type": "disabled"}, (False, "none", None, False)),
        ({}, (None, "high", None, False)),
    ],
)
def test_anthropics_thinking_sets_the_switch_and_the_budget(thinking, expected):
    request = parse_messages(MESSAGES | {"thinking": thinking, "output_config": {"effort": "high"}})
    values, is_omitted = request.fields.values, request.rendering.omits_thoughts
    effort, budget = values["reasoning_effort"], values.get("thinking_token_budget")
    assert (values["chat_template_kwargs"].get("enable_thinking"), effort, budget, is_omitted) == expected


def test_documents_and_failures_reach_the_model():
    document = {"type": "document", "title": "Title", "source": {"type": "text", "data": "Body"}}
    failure = {"type": "tool_result", "tool_use_id": "c", "content": [document], "is_error": True}
    [result] = as_read(parse_messages({"messages": [{"role": "user", "content": [failure]}]}).fields.values["messages"])
    assert result["content"] == "The tool failed.\nTitle\nBody"


@pytest.mark.parametrize(
    ("last", "is_continued"),
    [("Once", True), ("", False), ([{"type": "tool_use", "id": "c", "name": "ls", "input": {}}], False)],
)
def test_only_the_assistants_final_text_is_continued(last, is_continued):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": last}]
    assert parse_messages({"messages": turns}).fields.values.get("continue_final_message", False) is is_continued


def test_custom_and_namespaced_tools_keep_one_name_through_the_history():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    inner = [{"type": "function", "name": "ls"}, {"type": "custom", "name": "patch", "format": grammar}]
    tools = [{"type": "function", "name": "ls"}, {"type": "namespace", "name": "mcp__a__", "tools": inner}]
    call = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "namespace": "mcp__a__", "input": "text"}
    request = parse_responses(
        {"input": ["a", call], "tools": tools, "tool_choice": {"type": "custom", "name": "patch"}}
    )
    values, patch = request.fields.values, DeclaredTool("patch", "mcp__a__", is_custom=True)
    assert [each["function"]["name"] for each in values["tools"]] == ["ls", "mcp__a__ls", "mcp__a__patch"]
    assert "start: PATCH" in str(values["tools"][2])
    assert values["tool_choice"]["function"]["name"] == "mcp__a__patch"
    assert values["messages"][1]["tool_calls"][0]["function"] == {
        "name": "mcp__a__patch",
        "arguments": {"input": "text"},
    }
    assert request.rendering.declared_tools == {
        "ls": DeclaredTool("ls"),
        "mcp__a__ls": DeclaredTool("ls", "mcp__a__"),
        **dict.fromkeys(["patch", "mcp__a__patch"], patch),
    }


def test_a_null_text_of_the_assistant_or_a_tool_is_empty_as_in_chat():
    def read_with(text):
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": text}]
        result = {"type": "function_call_output", "call_id": "c", "output": text}
        requests = parse_messages({"messages": turns}), parse_responses({"input": [*turns, result]})
        return [each.fields.values for each in requests]

    assert read_with(None) == read_with("")


def test_results_take_the_order_of_their_calls_in_each_turn():
    items, turns = ["Go"], [{"role": "user", "content": "Go"}]
    for called, answered in [("abc", "cxab"), ("ba", "ab")]:
        items += [{"type": "function_call", "call_id": each, "name": "ls", "arguments": "{}"} for each in called]
        items += [{"type": "function_call_output", "call_id": each, "output": each} for each in answered]
        turns += [{"role": "assistant", "content": [{"type": "tool_use", "id": each, "name": "ls"} for each in called]}]
        turns += user(*({"type": "tool_result", "tool_use_id": each, "content": each} for each in answered))
    responses = parse_responses({"input": items})
    for request in (responses, parse_messages({"messages": turns})):
        assert "|".join(each["content"] for each in as_read(request.fields.values["messages"])) == "Go||a|b|c|x||b|a"
    assert responses.places[2:6] == ["input[6]", "input[7]", "input[4]", "input[5]"]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("parse", "fields", "words"),
    [
        (parse_responses, {"input": [], "instructions": ""}, "input has no message"),
        (parse_responses, {"input": [{"type": "web_search_call"}]}, "input[0] has the type 'web_search_call'"),
        (parse_responses, {"input": [{"role": "user"}]}, "input[0]: object missing required field content"),
        (parse_responses, {"input": [{"id": "msg_1"}]}, "input[0] stands for stored items"),
        (
            parse_responses,
            {"input": user({"type": "input_file", "file_data": "a"})},
            "input[0].content[0] has the type",
        ),
        (parse_responses, {"input": user({"type": "input_image", "file_id": "a"})}, "names a stored file"),
        (parse_responses, {"input": [CHAT[2]]}, "input[0] has tool_calls"),
        (parse_responses, {"input": ["a"] * 8193}, "input has 8193 entries"),
        (parse_responses, {"tools": [{"type": "functon", "name": "a"}]}, "tools[0] has the type 'functon'"),
        (parse_responses, {"tool_choice": {"type": "web_search"}}, "tool_choice asks for 'web_search'"),
        (
            parse_responses,
            {"text": {"format": {"type": "json_schema"}}},
            "text.format has the type json_schema, and no",
        ),
        (parse_responses, {"n": 2}, "n is not supported"),
        (parse_messages, {"messages": []}, "messages must have at least one"),
        (parse_messages, {"messages": [CHAT[3]]}, "messages[0].role: invalid enum value 'tool'"),
        (parse_messages, {"messages": [CHAT[2]]}, "messages[0] has tool_calls"),
        (
            parse_messages,
            {"messages": user({"type": "document", "source": {}})},
            "is a document that is not plain text",
        ),
        (parse_messages, {"messages": user({"type": "tool_result"})}, "messages[0].content[0]: object missing"),
        (parse_messages, {"messages": 2 * user(*[{"type": "tool_result", "tool_use_id": ""}] * 5000)}, "after 8192"),
        (parse_messages, {"tools": [TOOL]}, "tools[0] has OpenAI's shape"),
        (parse_messages, {"tools": MESSAGES["tools"][1:]}, "which this server does not run"),
        (parse_messages, {"thread": {"type": "create"}}, "thread is set"),
        (parse_messages, {"mcp_servers": [{}]}, "mcp_servers is set"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_the_place_and_the_cause(parse, fields, words):
    with pytest.raises(InvalidRequestError) as refusal:
        parse((RESPONSES if parse is parse_responses else MESSAGES) | fields)
    assert words in str(refusal.value)
    assert refusal.value.param.split(".")[0] in fields


def test_a_later_error_has_the_callers_names():
    request = parse_responses(RESPONSES)
    with pytest.raises(InvalidRequestError) as refusal, request.errors_in_callers_words():
        read_messages(request.fields.values["messages"], None)
    assert (str(refusal.value).split(";")[0], refusal.value.param) == (
        "input[0] has a part of type 'image_url'",
        "input",
    )


def places_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, each in children for place in [(*path, key), *places_in(each, (*path, key))]]


@pytest.mark.parametrize(("parse", "body"), BOTH)
@more_examples(10)
@given(st.data(), st.sampled_from([None, True, 1, "", "text", [], [None], [[]], {}, {"type": {}}, {"type": "text"}]))
def test_any_wrong_value_is_taken_or_refused_by_its_field(parse, body, data, value):
    *path, last = data.draw(st.sampled_from(places_in(body)))
    holder = body = copy.deepcopy(body)
    for key in path:
        holder = holder[key]
    holder[last] = value
    try:
        assert parse(body).fields.values["messages"]
    except InvalidRequestError as error:
        assert error.param.split(".")[0] in body
