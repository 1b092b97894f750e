"""A model whose template opens the thought, over HTTP: each API returns the thought apart from the answer."""

import json

import pytest

from tests.support.apis import APIS, MESSAGES, RESPONSES, ask, chat_body
from tests.support.marks import slow
from tests.support.servers import CHAT, Server
from tests.support.thinkers import write_thinker

FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
RM = '<tool_call>{"name": "rm", "arguments": {"on": true}}</tool_call>'
EFFORT = {
    CHAT: {"reasoning_effort": "low"},
    RESPONSES: {"reasoning": {"effort": "low"}},
    MESSAGES: {"thinking": {"type": "adaptive"}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It thinks only for requests that ask."""
    model = write_thinker(tmp_path_factory.mktemp("thinker"), "deepseek v3.1", "special")
    template = (model / "chat_template.jinja").read_text().replace("if thinking", "if thinking | default(true)")
    flags = ["--chat-template", template, "--default-chat-template-kwargs", '{"enable_thinking": false}']
    with Server(model, *flags) as server:
        yield server.ready()


def thinking(path, **more):
    return chat_body(path, "Is it <think>?", max_tokens=200, **more) | EFFORT[path] | {"seed": 1, "min_tokens": 5}


@pytest.mark.parametrize("path", APIS)
def test_a_call_that_is_only_thought_about_is_not_made(server, path):
    said = ask(server, path, thinking(path, tools={"rm": FLAG}) | {"guided_choice": [f"Maybe {RM}? No.</think>\n\nHi"]})
    assert said[:4] == (f"Maybe {RM}? No.", "Hi", [], "stop")


@pytest.mark.parametrize("path", [CHAT, *slow(RESPONSES, MESSAGES)])
def test_a_schema_applies_after_the_thought(server, path):
    said = ask(server, path, thinking(path, schema=FLAG) | {"thinking_token_budget": 5})
    assert (bool(said.reasoning), list(json.loads(said.text)), said.ending) == (True, ["on"], "stop")


@pytest.mark.parametrize(
    ("path", "forced"), [(CHAT, "required"), *slow((CHAT, "rm"), (RESPONSES, "rm"), (MESSAGES, "required"))]
)
def test_a_forced_call_follows_the_thought(server, path, forced):
    body = thinking(path, tools={"rm": FLAG}, forced=forced) | {
        "thinking_token_budget": 5,
        "parallel_tool_calls": False,
    }
    said = ask(server, path, body)
    assert (bool(said.reasoning), said.text, said.ending) == (True, "", "tool_calls")
    assert {(name, *arguments) for name, arguments in said.calls} == {("rm", "on")}


def test_the_servers_default_turns_thinking_off(server):
    said = ask(
        server, CHAT, chat_body(CHAT, "Hi", schema=FLAG, max_tokens=40) | {"seed": 1, "thinking_token_budget": 5}
    )
    assert (said.reasoning, list(json.loads(said.text))) == ("", ["on"])


def test_a_thought_is_counted_even_if_it_is_left_out(server):
    body = thinking(CHAT) | {"thinking_token_budget": 5, "guided_choice": ["yes"], "include_reasoning": False}
    reply = server.post(CHAT, **body)
    assert (reply["choices"][0]["message"].get("reasoning"), reply["choices"][0]["message"]["content"]) == (None, "yes")
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5 + 1}  # and the end marker


def test_a_continued_thought_goes_on(server):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>One,"}]
    body = {"messages": messages, "continue_final_message": True, "seed": 1, "guided_choice": [" two</think>Three"]}
    assert ask(server, CHAT, chat_body(CHAT, "") | body)[:2] == (" two", "Three")
