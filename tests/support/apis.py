"""One chat in each of the three APIs, and their responses in one shape, checked against the makers' own types."""

import contextlib
import json
import re
from typing import NamedTuple

import anthropic.types
import openai.types.chat
import openai.types.responses
import pydantic

from tests.support.servers import CHAT

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
APIS = [CHAT, RESPONSES, MESSAGES]

_EVENTS = {
    CHAT: pydantic.TypeAdapter(openai.types.chat.ChatCompletionChunk),
    RESPONSES: pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent),
    MESSAGES: pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent),
}
_RESPONSE_ORDER = re.compile(
    r"created (in_progress )+(output_item.added ("
    r"content_part.added (\w+_text).delta (\4.delta )*\4.done content_part.done |(\w+).delta (\6.delta )*\6.done "
    r")output_item.done )*(completed|incomplete) "
)
_MESSAGE_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )+content_block_stop )*message_delta message_stop "
)


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of (name, arguments)
    ending: str  # stop, length or tool_calls
    usage: tuple  # tokens in and out


def chat_body(path, question, *, system=None, image=None, tools=None, forced=None, schema=None, max_tokens=None):
    """Return a request in one API's shape. `tools` has schemas by name, and `forced` is a name or "required"."""
    tools = [{"name": name, "description": f"The {name}.", "parameters": each} for name, each in (tools or {}).items()]
    is_named = forced not in (None, "required")
    if path == CHAT:
        parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": question}]
        turn = {"role": "user", "content": parts if image else question}
        body = {
            "messages": [*[{"role": "system", "content": system}] * bool(system), turn],
            "tools": [{"type": "function", "function": each} for each in tools],
            "tool_choice": {"type": "function", "function": {"name": forced}} if is_named else forced,
            "response_format": schema and {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            "max_completion_tokens": max_tokens,
            "stream_options": {"include_usage": True},
        }
    elif path == RESPONSES:
        parts = [{"type": "input_image", "image_url": image}, {"type": "input_text", "text": question}]
        body = {
            "instructions": system,
            "input": [{"role": "user", "content": parts}] if image else question,
            "tools": [{"type": "function", **each} for each in tools],
            "tool_choice": {"type": "function", "name": forced} if is_named else forced,
            "text": schema and {"format": {"type": "json_schema", "name": "a", "schema": schema}},
            "max_output_tokens": max_tokens,
        }
    else:
        source = {"type": "base64", "media_type": "image/png", "data": (image or "").partition(",")[2]}
        parts = [{"type": "image", "source": source}, {"type": "text", "text": question}]
        body = {
            "system": system,
            "messages": [{"role": "user", "content": parts if image else question}],
            "tools": [{"input_schema": each.pop("parameters"), **each} for each in tools],
            "tool_choice": forced and ({"type": "tool", "name": forced} if is_named else {"type": "any"}),
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
            "max_tokens": max_tokens,
        }
    return {name: value for name, value in body.items() if value}


def read_events(lines):
    """Yield the events of a stream, but for pings. One that has a type must be named by it."""
    name = None
    for line in lines:
        if line.startswith(b"event: "):
            name = line[7:].strip().decode()
        elif line.startswith(b"data: {"):
            event = json.loads(line[6:])
            assert event.get("type") == name
            if name != "ping":
                yield event


def stream(server, path, body):
    with contextlib.closing(server.send("POST", path, body | {"stream": True})) as connection:
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return list(read_events(reply))


def ask(server, path, body):
    """Ask twice, and return what both the stream and the whole response say."""
    said = said_in(path, server.post(path, **body))
    assert streamed(path, stream(server, path, body)) == said
    return said


def said_in(path, whole):
    if path == CHAT:
        [choice] = openai.types.chat.ChatCompletion.model_validate(whole).choices
        message, usage = choice.message, (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"])
        calls = [(each.function.name, _parsed(each.function.arguments)) for each in message.tool_calls or ()]
        return Said(getattr(message, "reasoning", "") or "", message.content or "", calls, choice.finish_reason, usage)
    if path == RESPONSES:
        response = openai.types.responses.Response.model_validate(whole)
        thoughts = [part.text for item in response.output if item.type == "reasoning" for part in item.content]
        calls = [(item.name, _parsed(item.arguments)) for item in response.output if item.type == "function_call"]
        ending = "length" if response.status == "incomplete" else "tool_calls" if calls else "stop"
        usage = response.usage.input_tokens, response.usage.output_tokens
        assert response.usage.total_tokens == sum(usage)
        return Said("".join(thoughts), response.output_text, calls, ending, usage)
    message = anthropic.types.Message.model_validate(whole)
    thought, text = ("".join(getattr(each, key, "") for each in message.content) for key in ("thinking", "text"))
    calls = [(each.name, each.input) for each in message.content if each.type == "tool_use"]
    ending = {"max_tokens": "length", "tool_use": "tool_calls"}.get(message.stop_reason, "stop")
    usage = message.usage.input_tokens + message.usage.cache_read_input_tokens, message.usage.output_tokens
    return Said(thought, text, calls, ending, usage)


def streamed(path, events):
    """Build the response from its deltas alone, and check the order of the events."""
    for event in events:
        _EVENTS[path].validate_python(event)
    return said_in(path, {CHAT: _chat_of, RESPONSES: _response_of, MESSAGES: _message_of}[path](events))


def _chat_of(chunks):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    message = {key: "".join(each["delta"].get(key) or "" for each in choices) for key in ("content", "reasoning")}
    calls = {}
    for call in (call for each in choices for call in each["delta"].get("tool_calls", ())):
        if calls.setdefault(call["index"], call) is not call:
            calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
    choice = choices[-1] | {"message": message | {"role": "assistant", "tool_calls": list(calls.values())}}
    return chunks[-1] | {"object": "chat.completion", "choices": [choice]}


def _response_of(events):
    order = "".join(each["type"].removeprefix("response.") + " " for each in events)
    assert _RESPONSE_ORDER.fullmatch(re.sub(r"(?<!created )in_progress ", "", order)), order
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    response = events[-1]["response"]
    assert response["output"] == [each["item"] for each in events if each["type"] == "response.output_item.done"]
    for index, item in enumerate(response["output"]):
        own = [each for each in events if each.get("output_index") == index]
        assert {each.get("item_id") or each["item"]["id"] for each in own} == {item["id"]}
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(each.get("delta", "") for each in own) == text
    return response


def _message_of(events):
    assert _MESSAGE_ORDER.fullmatch("".join(each["type"] + " " for each in events))
    blocks = [dict(each["content_block"]) for each in events if "content_block" in each]
    for event in events:
        if event["type"] == "content_block_delta":
            [key] = event["delta"].keys() - {"type"}
            blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + event["delta"][key]
    for block in blocks:
        assert block.get("signature") != ""
        if "partial_json" in block:
            block["input"] = _parsed(block.pop("partial_json"))
    return events[0]["message"] | events[-2]["delta"] | {"content": blocks, "usage": events[-2]["usage"]}


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return {"INVALID_JSON": arguments}
