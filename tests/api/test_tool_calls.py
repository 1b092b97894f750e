"""Tool calls through a server: the choice of tools, and formats that are found from a model's real template."""

import json

import pytest

from tests.support.chat_templates import byte_tokenizer, said, tool
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import CHAT, Server
from tests.support.tool_calls import real_template

PROPERTIES = {"zip": {"enum": ["0150", "123"]}, "days": {"type": "integer", "minimum": 1, "maximum": 1}}
WEATHER = tool("weather", description="Forecasts.", parameters={"properties": PROPERTIES, "required": [*PROPERTIES]})
QUESTION = [said("user", "What is the weather in Paris?")]
HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"]


def calls_in(server, **body):
    """Return the names and arguments of a response's calls, which must be the same when streamed."""
    body = {"messages": QUESTION, "seed": 1, "max_tokens": 300, "parallel_tool_calls": False} | body
    [choice] = server.post(CHAT, **body)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls"), choice
    [function] = (each["function"] for each in choice["message"]["tool_calls"])
    deltas = (chunk["choices"][0]["delta"] for chunk in server.events(CHAT, **body))
    pieces = (call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ()))
    assert "".join(pieces) == function["arguments"]
    return function["name"], json.loads(function["arguments"])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tokens"), [("qwen3_5_think", []), ("gptoss", HARMONY)])
def test_a_forced_call_comes_in_the_templates_format_after_any_thought(tmp_path, family, tokens):
    wrapper = byte_tokenizer(special=["</s>", *tokens], markup=["<think>", "</think>", "<tool_call>", "</tool_call>"])
    wrapper.add_special_tokens({"eos_token": "</s>"})
    folder = write_checkpoint(tmp_path, vocab_size=len(wrapper), eos_token_id=wrapper.eos_token_id)
    wrapper.save_pretrained(folder)
    with Server(folder, "--chat-template", real_template(family), "--max-model-len", 4096) as server:
        name, arguments = calls_in(server.ready(), tools=[WEATHER], tool_choice="required", thinking_token_budget=3)
    assert (name, arguments["zip"] in ("0150", "123"), arguments["days"]) == ("weather", True, 1)


@pytest.mark.parametrize(
    "choice",
    [
        {"allowed_tools": {"mode": "required", "tools": [tool("clock")]}},
        {"mode": "required", "tools": [{"type": "function", "name": "clock"}]},
    ],
)
def test_only_an_allowed_tool_is_called(server, choice):
    assert calls_in(server, tools=[WEATHER, tool("clock")], tool_choice={"type": "allowed_tools"} | choice) == (
        "clock",
        {},
    )


@pytest.mark.parametrize(
    ("allowed", "words"),
    [({"tools": [tool("other")]}, "'other'"), ({"mode": "required", "tools": []}, "at least one"), ({}, "tools")],
)
def test_allowed_tools_must_be_among_the_tools(server, allowed, words):
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    status, reply = server.request("POST", CHAT, {"messages": QUESTION, "tools": [WEATHER], "tool_choice": choice})
    assert (status, reply["error"]["param"], words in reply["error"]["message"]) == (400, "tool_choice", True)
