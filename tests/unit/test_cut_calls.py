"""A response with tool calls may be truncated at any byte, and its markup never becomes content."""

import dataclasses
import json
from types import SimpleNamespace

import msgspec
import pytest

from client.http.apis.chat.render import ChatRenderer
from client.http.apis.events import EventReader
from client.http.apis.plan import CommonFields
from client.http.apis.planning import plan_response
from client.http.apis.renderer import Names
from client.http.apis.requests import ApiRequest
from client.http.apis.tool_use import ToolUse
from client.inputs.chat import Chat
from client.outputs.results import Delta
from client.parsers.tools.formats import HERMES, LLAMA3, MISTRAL, MISTRAL_BARE
from client.parsers.tools.plan import ToolCallPlan
from engine_wire.messages.client_messages import Request
from engine_wire.options.sampling_params import SamplingParams
from tests.support.marks import slow

FORMATS = {"hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL, "bare": MISTRAL_BARE}
CALLS = [("météo", {"at": ["Zürich <", "[x]"]}), ("clock", {})]
ARGUMENTS = [json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS]
EOS, NEWLINE = 0, 1
TABLE = SimpleNamespace(vocabulary=SimpleNamespace(eos_token_ids={EOS}), prompt_token_bytes=[b"</s>", b"\n"])


def respond(form, text, reason, stop_reason=None, start="", last=None):
    """Return the content, the calls and the finish reason, and check that streaming gives the same."""
    tool_use = ToolUse([], ToolCallPlan.of(form, {name: {} for name, _ in CALLS}, is_parallel=True), start)
    chat = Chat([last or {"role": "user"}], continue_final_message=bool(last), response_prefix=start)
    request = ApiRequest(CommonFields(), [chat], SamplingParams(), tool_use=tool_use)
    plan = plan_response(request, [Request("", (), request.params)], None, {})
    ending = Delta("", 0, "", [], None, reason, stop_reason)
    renderer, reader = ChatRenderer(plan, TABLE, Names("m", "id")), EventReader(plan, TABLE)
    renderer.add(0, reader.read(dataclasses.replace(ending, text=text)))
    [whole] = json.loads(msgspec.json.encode(renderer.whole(reader.usage(0))))["choices"]
    calls = [
        (each["function"]["name"], each["function"]["arguments"]) for each in whole["message"].get("tool_calls", ())
    ]
    found = whole["message"]["content"] or "", calls, whole["finish_reason"]

    plan.common.stream = True
    stream, reader, content, streamed = ChatRenderer(plan, TABLE, Names("m", "id")), EventReader(plan, TABLE), "", {}
    for delta in [*(Delta("", 0, each, [], None, None) for each in text), ending]:
        [[chunk]] = (each["choices"] for each in stream.push(0, reader.read(delta), reader.usage(0)))
        content += chunk["delta"]["content"] or ""
        for call in chunk["delta"].get("tool_calls", ()):
            name, arguments = streamed.get(call["index"], (call["function"].get("name"), ""))
            streamed[call["index"]] = name, arguments + call["function"]["arguments"]
    assert (content, list(streamed.values()), chunk["finish_reason"]) == found
    return found


def outputs(form, choice):
    """Return the end of the prompt, the text before the calls, and the model's whole output."""
    if choice == "auto":
        words = "Let me see." if form.needs_marker else ""
        return "", words, words + form.write(CALLS)
    if choice == "auto, after a marker":
        return "", "", ("" if form.needs_marker else form.marker) + form.write(CALLS)
    start = form.begin + (form.opening(CALLS[0][0]) if choice == "named" else "")
    return start, "", form.write(CALLS[:1] if choice == "named" else CALLS).removeprefix(start)


@pytest.mark.parametrize("reason", ["stop", "length", *slow("deadline", "abort")])
@pytest.mark.parametrize("choice", ["auto", "named", *slow("auto, after a marker", "required")])
@pytest.mark.parametrize("name", FORMATS)
def test_no_cut_leaks_markup_or_claims_a_finished_call(name, choice, reason):
    form = FORMATS[name]
    start, words, text = outputs(form, choice)
    data = text.encode()
    for end in range(len(data) + (reason != "stop")):
        kept = data[:end].decode(errors="ignore" if reason == "stop" else "replace")
        stop = text[len(kept) :][:3] if reason == "stop" else None
        content, calls, found_reason = respond(form, kept, reason, stop, start)
        assert content == words[:end], kept
        for (found_name, arguments), (call_name, _), whole in zip(calls, CALLS, ARGUMENTS, strict=False):
            assert (found_name, whole.startswith(arguments.rstrip("\ufffd"))) == (call_name, True)
        assert len(calls) >= sum(whole in kept for whole in ARGUMENTS)
        is_complete = reason == "stop" and calls and calls[-1][1] in ARGUMENTS
        assert found_reason == ("tool_calls" if is_complete else reason), kept


@pytest.mark.parametrize("name", FORMATS)
def test_text_that_resembles_a_marker_stays_if_the_model_ended_there(name):
    form = FORMATS[name]
    for text in (f"So a \n{form.marker[:length]}" for length in range(len(form.marker))):
        for stop_reason in (None, EOS, NEWLINE, "\n\n"):
            assert respond(form, text, "stop", stop_reason) == (text, [], "stop")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "Words, and then\n"),
        (HERMES, "A <b"),
        (HERMES, "A </"),
        (HERMES, "<thi"),
        (HERMES, "<think>Perhaps <tool_"),
        (HERMES, '{"name": "clock"'),
        (MISTRAL, "See [1"),
        (LLAMA3, '{"age": 3, "name": "cl'),
        (LLAMA3, '{"name": "Ada'),
    ],
)
def test_text_that_can_be_no_call_survives_a_cut(form, text):
    assert respond(form, text, "length") == (text, [], "length")


@pytest.mark.parametrize("name", ["hermes", "mistral", "bare"])
def test_a_call_that_the_final_message_began_comes_back_whole(name):
    text = FORMATS[name].write(CALLS[:1])
    for cut in (len(FORMATS[name].marker), text.index("Zürich")):
        last = {"role": "Assistant", "content": f"Let me see. {text[:cut]}"}
        assert respond(FORMATS[name], text[cut:], "stop", last=last) == ("", [("météo", ARGUMENTS[0])], "tool_calls")
