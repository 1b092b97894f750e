"""Responses and Messages render the same events, and what they return is understood when it is sent back."""

import asyncio
import json
from types import SimpleNamespace

import msgspec
import pytest

from client.http.apis.events import EventReader, Finish, Usage
from client.http.apis.messages.render import MessagesRenderer
from client.http.apis.messages.request import parse_messages
from client.http.apis.plan import CommonFields, PromptPlan, ResponsePlan
from client.http.apis.renderer import Names
from client.http.apis.response import _EventWriter
from client.http.apis.responses.render import ResponsesRenderer
from client.http.apis.responses.request import parse_responses
from client.inputs.chat.messages import read_messages
from client.outputs.results import Delta, TokenLogprob
from client.parsers.events import Reasoning, Text, ToolCall
from client.parsers.reasoning.formats import THINK
from client.parsers.reply import ReplyPlan
from client.parsers.tools.formats import HERMES
from client.parsers.tools.plan import ToolCallPlan
from engine_wire.options.sampling_params import SamplingParams
from engine_wire.text.thoughts import ReasoningPlan
from tests.support.apis import MESSAGES, RESPONSES, Said, chat_body, said_in, streamed

APIS = {RESPONSES: (parse_responses, ResponsesRenderer), MESSAGES: (parse_messages, MessagesRenderer)}
USAGE = Usage(10, 4, 7, 2)
EVENTS = [Reasoning("Hm"), Reasoning("m é."), Text("I"), Text(" will.")]
EVENTS += [ToolCall(0, "c1", "ls", '{"a"'), ToolCall(0, arguments=": 1}"), ToolCall(1, "c2", "ls", "{}")]


def renderer_for(path, **fields):
    parse, renderer_type = APIS[path]
    rendering = parse(chat_body(path, "a") | fields).rendering
    plan = ResponsePlan(CommonFields(), SamplingParams(), [PromptPlan("id", 10, (), "")], ReplyPlan(), {}, rendering)
    return renderer_type(plan, SimpleNamespace(), Names("model", "id"))


def rendered(path, events, **fields):
    """Return the whole response, after checking that the stream says the same."""
    whole, stream = renderer_for(path, **fields), renderer_for(path, **fields)
    whole.add(0, events)
    chunks = [*stream.start(USAGE), *(c for each in events for c in stream.push(0, [each], USAGE)), *stream.end(USAGE)]
    response, chunks = json.loads(msgspec.json.encode([whole.whole(USAGE), chunks]))
    assert streamed(path, chunks) == said_in(path, response)
    return response


def sent_back(path, output):
    fields = {"input": output} if path == RESPONSES else {"messages": [{"role": "assistant", "content": output}]}
    [turn] = read_messages(APIS[path][0](fields).fields.values["messages"], None)
    return (
        turn["reasoning"],
        turn["content"],
        [(each["id"], each["function"]["arguments"]) for each in turn["tool_calls"]],
    )


@pytest.mark.parametrize(("path", "key"), [(RESPONSES, "output"), (MESSAGES, "content")])
def test_a_thought_a_text_and_calls_make_the_round_trip(path, key):
    response = rendered(path, [*EVENTS, Finish("tool_calls")])
    assert said_in(path, response) == Said("Hmm é.", "I will.", [("ls", {"a": 1}), ("ls", {})], "tool_calls", (10, 7))
    assert sent_back(path, response[key]) == ("Hmm é.", "I will.", [("c1", {"a": 1}), ("c2", {})])


def test_a_thought_returns_in_its_opaque_field_alone():
    thought, *rest = rendered(RESPONSES, [*EVENTS, Finish("tool_calls")])["output"]
    assert sent_back(RESPONSES, [thought | {"content": None}, *rest])[0] == "Hmm é."
    blocks = rendered(MESSAGES, [*EVENTS, Finish("tool_calls")], thinking={"type": "adaptive", "display": "omitted"})
    assert (blocks["content"][0]["thinking"], sent_back(MESSAGES, blocks["content"])[0]) == ("", "Hmm é.")


@pytest.mark.parametrize("finish", [Finish("length", is_call_cut=True), Finish("stop", "rm", is_call_cut=True)])
def test_a_call_that_was_cut_short_cannot_pass_for_a_whole_one(finish):
    events = [ToolCall(0, "c", "sh", '{"input": "rm /tmp'), finish]
    response = rendered(RESPONSES, events, tools=[{"type": "custom", "name": "sh"}])
    assert (response["status"], *map(response["output"][0].get, ["status", "input"])) == (
        "incomplete",
        "incomplete",
        "",
    )
    message = rendered(MESSAGES, events)
    assert message["content"][0]["input"] == {"INVALID_JSON": '{"input": "rm /tmp'}
    assert message["stop_reason"] == ("max_tokens" if finish.reason == "length" else "stop_sequence")


def events_of(reply, tokens):
    """Read an output that max_tokens cut after these tokens."""
    reader = EventReader(msgspec.structs.replace(renderer_for(RESPONSES).plan, reply=reply), SimpleNamespace())
    deltas = [Delta("", 0, each, [0], [TokenLogprob(0, each.encode(), -1.0)], None) for each in tokens]
    return [event for delta in [*deltas, Delta("", 0, "", [], None, "length")] for event in reader.read(delta)]


def test_a_cut_in_a_call_that_is_not_returned_leaves_the_first_one_whole():
    reply = ReplyPlan(ToolCallPlan.of(HERMES, {"sh": {}}, is_parallel=False))
    text = HERMES.write([("sh", {"input": "ls"}), ("sh", {"input": "rm /tmp/a"})]).partition("/a")[0]
    [call] = rendered(RESPONSES, events_of(reply, text), tools=[{"type": "custom", "name": "sh"}])["output"]
    assert (call["status"], call["input"]) == ("completed", "ls")


def test_the_logprobs_of_a_text_have_none_of_the_thought_before_it():
    tokens = ["<", "think>", "Hm", "\n", "</", "think>", "Hi", "!"]
    _, message = rendered(RESPONSES, events_of(ReplyPlan(None, ReasoningPlan(THINK, "may_think")), tokens))["output"]
    assert [each["token"] for each in message["content"][0]["logprobs"]] == ["Hi", "!"]


def test_events_wait_for_a_slow_caller_one_at_a_time_and_no_ping_comes_between_them(monkeypatch):
    written, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))

    async def send(message):
        written.append(message["body"])
        for _ in range(5):
            await sleep(0)

    async def run():
        writer = _EventWriter(send, renderer_for(MESSAGES))
        pinging = asyncio.create_task(writer.keep_alive())
        await writer.emit([{"type": "a"}, {"type": "b"}])
        pinging.cancel()

    asyncio.run(run())
    assert written == [b'event: %b\ndata: {"type":"%b"}\n\n' % (name, name) for name in (b"a", b"b")]


def test_a_pause_has_events_that_reset_the_agents_timers():
    renderer = renderer_for(RESPONSES)
    events = {seconds: event["type"] for seconds in range(1, 31) if (event := renderer.keep_alive(seconds))}
    assert events == {15: "response.in_progress", 30: "response.in_progress"}
    assert renderer_for(MESSAGES).keep_alive(1) == {"type": "ping"}
