"""The server's own options and guards, and any body at all, on a tiny model."""

import contextlib
import json
import os
import signal
import socket
import time

import openai
import psutil
import pytest
from hypothesis import HealthCheck, given
from hypothesis import strategies as st

from client.http.apis import aliases
from client.http.apis.chat_request import CHAT_FIELDS
from tests.support.checkpoints import edited_copy
from tests.support.marks import more_examples
from tests.support.servers import CHAT, COMPLETIONS, Launched, Server, wait_for

TEMPLATE = "{{ opening }}{% for message in messages %}{{ message.content }}{% endfor %}"
HALF_A_BODY = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{"
ORIGIN = "http://page.test"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = edited_copy(tiny, tmp_path_factory.mktemp("guarded"))
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "top_k": 1, "max_new_tokens": 5}')
    (folder / "own.txt").write_text(TEMPLATE, "utf-8-sig")
    with Server(
        folder, "--chat-template", folder / "own.txt", "--connection-timeout", 1, "--tp", 2, "--hang-timeout", 30
    ) as server:
        server.http_pid = server.ready().status()["http"][0]["pid"]
        yield server
        assert server.incidents() == []
        assert "Traceback" not in server.log


def exchange(server, method, path, **headers):
    reply = server.exchange(method, path, **headers)
    return reply.status, reply.headers["access-control-allow-origin"]


def test_the_key_guards_all_but_probes_and_cors_admits_only_the_listed_origins(tiny):
    with Server(
        tiny, "--api-key", "sesame", "--served-model-name", "small", "--allowed-origins", f'["{ORIGIN}"]'
    ) as server:
        server.ready()
        assert server.client("sesame").completions.create(model="small", prompt="a").model == "small"
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").completions.create(model="small", prompt="a")
        paths = (
            "/live",
            "/status",
            "/incidents",
            "/v1/models",
            "/tokenize",
            "/detokenize",
            "/nowhere",
            "/health/../status",
        )
        assert [server.get(path)[0] for path in paths] == [200] + [401] * 7
        preflight = {"access_control_request_method": "POST", "access_control_request_headers": "authorization"}
        assert exchange(server, "OPTIONS", CHAT, origin=ORIGIN, **preflight) == (200, ORIGIN)
        assert exchange(server, "GET", "/status", origin=ORIGIN) == (401, ORIGIN)
        assert exchange(server, "GET", "/live", origin="http://other.test") == (403, None)


def test_cors_is_off_by_default(server):
    assert exchange(server, "GET", "/live", origin=ORIGIN) == (403, None)


def test_a_template_from_a_file_gets_the_requests_variables(server):
    body = {"messages": [{"role": "user", "content": "b"}], "chat_template_kwargs": {"opening": "c"}}
    assert server.post("/tokenize", **body, return_token_strs=True)["token_strs"] == ["▁", "c", "b"]


@pytest.mark.parametrize(("template", "words"), [("{% for %}", "error in line 1"), ("missing.jinja", "cannot be read")])
@pytest.mark.slow
def test_a_wrong_template_stops_the_start(tiny, template, words):
    with Server(tiny, "--chat-template", template) as server:
        assert server.finish() == 1
        assert words in server.log


def test_unset_fields_take_the_models_generation_config(server):
    def tokens(**fields):
        reply = server.post(CHAT, messages=[{"role": "user", "content": "a"}], ignore_eos=True, logprobs=True, **fields)
        return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]

    assert tokens(seed=1) == tokens(temperature=0) != tokens(seed=1, top_k=0)
    assert (len(tokens()), len(tokens(max_tokens=7))) == (5, 7)


def test_an_echo_has_offsets_in_the_callers_text_though_the_tokenizer_adds_to_it(server):
    [choice] = server.post(COMPLETIONS, prompt="a bé a", echo=True, logprobs=0, max_tokens=0)["choices"]
    assert choice["logprobs"]["tokens"] == ["<s>", " a", " b", "\\xc3", "\\xa9", " a"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a bé a", [0, 0, 1, 3, 4, 4])


def is_held(server, link):
    ports = [each.raddr.port for each in psutil.Process(server.http_pid).net_connections() if each.raddr]
    return link.getsockname()[1] in ports


@pytest.mark.parametrize(
    "sent", [b"", b"GET /hea", b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\nPOST /", HALF_A_BODY]
)
def test_a_connection_that_brings_no_request_is_closed(server, sent):
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(sent)
        wait_for(lambda: is_held(server, link))
        wait_for(lambda: not is_held(server, link))


@pytest.mark.slow
def test_a_reader_that_stalls_delays_nobody_and_is_cut_off(server):
    body = {"prompt": "a", "max_tokens": 5000, "n": 19, "logprobs": 19, "ignore_eos": True, "stream": True}
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        link.connect(("127.0.0.1", server.port))
        data = json.dumps(body).encode()
        link.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
        )
        wait_for(lambda: server.status()["requests"]["running"])
        assert len(server.events(COMPLETIONS, prompt="a", max_tokens=300, ignore_eos=True)) == 300
        wait_for(lambda: not is_held(server, link), 120)
    server.assert_idle()


@pytest.mark.slow
def test_a_stalled_reader_is_cut_long_before_the_kernel_would_stop_queueing(server):
    def num_steps():
        return server.status()["step"]

    data, first = json.dumps({"prompt": "a", "max_tokens": 60_000, "ignore_eos": True, "stream": True}), num_steps()
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        link.connect(("127.0.0.1", server.port))
        link.sendall(f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
        wait_for(lambda: num_steps() > first + 100)
        os.kill(
            engine := server.status()["engine"]["pid"], signal.SIGSTOP
        )  # so the output stays far below what the kernel would queue
        try:
            wait_for(lambda: not is_held(server, link), 20)
        finally:
            os.kill(engine, signal.SIGCONT)
    server.assert_idle()


@pytest.mark.slow
def test_a_reader_that_is_only_slow_gets_all_of_a_large_response(server):
    body = {"prompt": [4] * 500, "max_tokens": 0, "n": 15, "prompt_logprobs": 19}
    with contextlib.closing(server.send("POST", COMPLETIONS, body)) as connection:
        reply, pieces = connection.getresponse(), []
        for _ in range(30):  # three timeouts, at a rate that does not drain the kernel's queue in one
            pieces.append(reply.read(40_000))
            time.sleep(0.1)
        assert len(json.loads(b"".join(pieces) + reply.read())["choices"]) == 15


@pytest.mark.slow
def test_a_slow_response_is_no_dead_connection(server):
    assert server.post(COMPLETIONS, prompt="a", max_tokens=4000, ignore_eos=True)["usage"]["completion_tokens"] == 4000


def test_stuck_background_jobs_delay_neither_other_jobs_nor_the_exit():
    script = """
import asyncio, threading
from client.background import in_thread
async def main():
    stuck = [asyncio.create_task(in_thread(threading.Event().wait)) for _ in range(100)]
    await asyncio.sleep(0)
    print(await in_thread(lambda: len(stuck)))
asyncio.run(main())
"""
    with Launched("-c", script) as run:
        assert (run.finish(60), run.out) == (0, "100\n")


WORDS = ["type", "text", "json_schema", "json_object", "schema", "function", "name", "parameters", "strict", "role"]
WORDS += ["content", "tool_calls", "arguments", "user", "tool", "properties", "required", "regex", "top_k", "1", "a"]
WORDS += ["", "[1]", '["a"]', "{}", "1,2", "include_usage", "auto", "rep_pen", "é\0"]
NUMBERS = [0, 1, 2, -1, 18, 19, 0.5, 2.0, 1e-320, 1e308, 2**31, 2**63, -(2**63) - 1, 10**400]
SCALARS = st.sampled_from([*NUMBERS, *WORDS, True, False, None]) | st.text(max_size=4)
VALUES = SCALARS | st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=8,
)
NAMES = {*CHAT_FIELDS, "prompt", "tokens", "response_format", "structured_outputs", "do_sample", "dynamic_temperature"}
NAMES |= {*aliases._UNSUPPORTED, *aliases._GUIDE_NAMES, *(name for each in aliases._ALIASES.values() for name in each)}
NAMES |= {"dynatemp_low", "dynatemp_high", "dynatemp_range"}
TOOLS = st.builds(lambda schema: [{"function": {"name": "a", "strict": True, "parameters": schema}}], VALUES)
MESSAGES = st.builds(
    lambda more: [{"role": "user", "content": "a"} | more], st.dictionaries(st.sampled_from(WORDS), VALUES)
)
FIELDS = st.builds(
    lambda anything, shaped: shaped | anything,
    st.dictionaries(st.sampled_from(sorted(NAMES)), VALUES, max_size=3),
    st.fixed_dictionaries({}, optional={"tools": TOOLS}) | st.fixed_dictionaries({"messages": MESSAGES}) | st.just({}),
)


@more_examples(6, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([COMPLETIONS, CHAT, CHAT, "/tokenize", "/detokenize"]), FIELDS)
def test_no_body_gets_a_5xx(server, path, fields):
    valid = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "tokens": [4], "max_tokens": 2}
    with contextlib.closing(server.send("POST", path, valid | fields)) as connection:
        reply = connection.getresponse()
        text = reply.read().decode()
    if reply.status == 200:
        assert '{"error":' not in text
    else:
        error = json.loads(text)["error"]
        assert (reply.status // 100, error["type"]) == (4, "invalid_request_error"), error
        assert error["param"], error
