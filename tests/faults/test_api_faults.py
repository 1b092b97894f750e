"""A stream of each API goes on unchanged through a recovery, and ends in its own error event if it is poison."""

import contextlib
import itertools
import os
import signal

import pytest

from tests.support.apis import APIS, MESSAGES, RESPONSES, chat_body, read_events, stream, streamed
from tests.support.servers import CHAT, Server, wait_for

pytestmark = pytest.mark.slow

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--tp", 2, "--enable-fault-injection", "--chat-template", TEMPLATE) as server:
        yield server.ready()


@pytest.mark.parametrize("victim", ["rank", "engine"])
def test_streams_go_on_unchanged_through_a_recovery(server, victim):
    bodies = {path: chat_body(path, "a b", max_tokens=300) | {"seed": 1, "ignore_eos": True} for path in APIS}
    expected = streamed(CHAT, stream(server, CHAT, bodies[CHAT]))
    server.inject(kind="slow", rank=0, seconds=0.1, token=7)  # so that no stream ends too soon
    num_before, status = len(server.incidents()), server.status()
    with contextlib.ExitStack() as stack:
        connections = [server.send("POST", path, bodies[path] | {"stream": True}) for path in APIS]
        streams = [read_events(stack.enter_context(contextlib.closing(each)).getresponse()) for each in connections]
        starts = [list(itertools.islice(each, 6)) for each in streams]
        pid = status["engine"]["pid"] if victim == "engine" else status["ranks"][1]["pid"]
        assert server.status()["requests"]["running"] == len(APIS)
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: len(server.incidents()) > num_before)
        assert server.request("DELETE", "/faults")[0] == 200
        found = [streamed(path, [*start, *rest]) for path, start, rest in zip(APIS, starts, streams, strict=True)]
    assert found == [expected] * len(APIS)
    assert len(server.incidents()) == num_before + 1


def test_poison_ends_a_stream_with_the_apis_own_error(server):
    server.inject(kind="raise", rank=0, token=6)
    try:
        failed = stream(server, RESPONSES, chat_body(RESPONSES, "ccc", max_tokens=4))[-1]
        error = stream(server, MESSAGES, chat_body(MESSAGES, "cccc", max_tokens=4))[-1]
    finally:
        server.request("DELETE", "/faults")
    response, known = failed["response"], wait_for(lambda: {each["id"] for each in server.incidents()})
    assert (failed["type"], response["status"], response["error"]["code"]) == (
        "response.failed",
        "failed",
        "invalid_prompt",
    )
    assert (error["type"], error["error"]["type"]) == ("error", "api_error")
    assert {response["error"]["incident"], error["error"]["incident"]} <= known
