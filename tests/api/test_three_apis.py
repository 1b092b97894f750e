"""Chat completions, Responses and Messages give one answer, whole or streamed."""

import json

import pytest

from tests.support.apis import APIS, MESSAGES, RESPONSES, ask, chat_body, said_in, stream, streamed
from tests.support.marks import slow
from tests.support.servers import CHAT

QUESTION = "What is the capital of France?"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'


def agreed(server, extra=None, **chat):
    first, *others = (
        ask(server, path, chat_body(path, QUESTION, **chat) | {"temperature": 0} | (extra or {})) for path in APIS
    )
    assert others == [first, first]
    return first


def test_a_reply_is_the_same_in_each_api(server):
    said = agreed(server, system="Be brief.")
    assert ("Paris" in said.text, said.ending) == (True, "stop")


@pytest.mark.slow
def test_a_schema_holds_in_each_api(server):
    assert json.loads(agreed(server, schema=CITY).text)["city"] in ("Paris", "Oslo")


@pytest.mark.parametrize("forced", ["weather", *slow("required")])
def test_a_forced_call_is_the_same_in_each_api(server, forced):
    said = agreed(server, {"parallel_tool_calls": False}, tools={"weather": CITY}, forced=forced)
    [(name, arguments)] = said.calls
    assert (name, list(arguments), said.text, said.ending) == ("weather", ["city"], "", "tool_calls")


def test_max_tokens_ends_each_api_alike(server):
    said = agreed(server, max_tokens=2)
    assert (said.ending, said.usage[1]) == ("length", 2)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_the_count_is_the_prompts_even_if_that_does_not_fit(server, path):
    count_path = path + ("/count_tokens?beta=true" if path == MESSAGES else "/input_tokens")
    body = chat_body(path, QUESTION, system="Be brief.", tools={"weather": CITY}, forced="weather")
    used = said_in(path, server.post(path, **body, n_predict=1)).usage[0]
    assert server.post(count_path, **body)["input_tokens"] == used
    counts = [server.post(count_path, **chat_body(path, "a" + " word" * n))["input_tokens"] for n in (0, 50_000)]
    assert counts[1] - counts[0] == 50_000


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_an_agents_max_tokens_is_lowered_to_what_fits(server, path):
    assert (
        ask(server, path, chat_body(path, QUESTION, max_tokens=64_000) | {"guided_choice": ["Paris"]}).text == "Paris"
    )
    status, reply = server.request("POST", path, chat_body(path, " word" * 5000, max_tokens=64_000))
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert "prompt is too long: 5031 tokens > 4096 maximum" in reply["error"]["message"]
    assert reply["error"].get("code") == ("context_length_exceeded" if path == RESPONSES else None)


def test_messages_counts_cached_tokens_apart(server):
    body = chat_body(MESSAGES, "Say the numbers again: " + " ".join(map(str, range(30))), max_tokens=1)
    first, second = (server.post(MESSAGES, **body, cache_salt="apart")["usage"] for _ in range(2))
    assert first["cache_read_input_tokens"] == 0 < second["input_tokens"] <= 16
    assert second["input_tokens"] + second["cache_read_input_tokens"] == first["input_tokens"]


def test_messages_names_its_stop_sequence_and_continues_the_assistant(server):
    turns = [{"role": "user", "content": "Name the days."}, {"role": "assistant", "content": "Monday, Tuesday,"}]
    reply = server.post(MESSAGES, messages=turns, max_tokens=9, temperature=0, stop_sequences=[", Thu"])
    assert reply["content"] == [{"type": "text", "text": " Wednesday"}]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", ", Thu")


def test_responses_gives_the_logprobs_of_its_text(server):
    fields = {"temperature": 0, "top_logprobs": 2}
    chat = server.post(CHAT, **chat_body(CHAT, QUESTION, max_tokens=3), **fields, logprobs=True)
    events = stream(server, RESPONSES, chat_body(RESPONSES, QUESTION, max_tokens=3) | fields)
    deltas = [entry for each in events if each["type"].endswith(".delta") for entry in each["logprobs"]]
    assert (
        deltas
        == events[-1]["response"]["output"][0]["content"][0]["logprobs"]
        == chat["choices"][0]["logprobs"]["content"]
    )


def test_responses_returns_custom_calls_and_namespaces(server):
    weather = {"type": "function", "name": "weather", "parameters": CITY}
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "mcp__maps", "description": "Maps.", "tools": [weather]},
    ]
    output = "Yes." + CALL % ("patch", '{"input": "a\\nb"}') + CALL % ("mcp__maps__weather", "{}")
    body = {"input": QUESTION, "tools": [*tools, {"type": "web_search"}], "guided_choice": [output]}
    events = stream(server, RESPONSES, body)
    assert streamed(RESPONSES, events).text == "Yes."
    _, patch, call = events[-1]["response"]["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", "a\nb")
    assert (call["type"], call["name"], call["namespace"]) == ("function_call", "weather", "mcp__maps")


@pytest.mark.parametrize(
    ("method", "path", "fields"),
    [
        ("POST", RESPONSES, {"previous_response_id": "resp_1"}),
        ("POST", RESPONSES, {"conversation": "conv_1"}),
        ("POST", RESPONSES, {"background": True}),
        ("POST", RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("GET", f"{RESPONSES}/resp_1", None),
        ("POST", f"{RESPONSES}/resp_1/cancel", {}),
        ("POST", "/v1/conversations", {}),
    ],
)
def test_what_needs_stored_state_is_refused(server, method, path, fields):
    status, reply = server.request(method, path, fields and {"input": QUESTION} | fields)
    assert (status, "stores no responses" in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("method", "body", "status", "kind"),
    [
        ("POST", b"{", 400, "invalid_request_error"),
        ("POST", chat_body(MESSAGES, "a") | {"model": "claude"}, 404, "not_found_error"),
        ("POST", b"[" * 300_000, 413, "request_too_large"),
        ("GET", None, 405, "invalid_request_error"),
    ],
    ids=lambda each: each if isinstance(each, int) else "",
)
def test_messages_has_anthropics_errors(server, method, body, status, kind):
    found, reply = server.request(method, MESSAGES, body)
    assert (found, reply["type"], reply["error"]["type"], set(reply["error"])) == (
        status,
        "error",
        kind,
        {"type", "message"},
    )
