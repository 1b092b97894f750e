"""One server as a team on vLLM starts it: with TLS, a key, a root path and several names."""

import asyncio
import codecs
import contextlib
import functools
import http.client
import json
import os
import shutil
import socket
import ssl
import subprocess

import psutil
import pytest

from client.http.handshakes import Handshakes
from client.server.config import ServerConfig
from client.server.tls import read_pem
from client.version import version
from engine_wire.errors import LockstepError, StartupError
from engine_wire.messages.status import Status
from launcher.remote import Remote
from tests.support.servers import COMPLETIONS, Launched, Server, wait_for

KEY, NAMES = "sesame", ["one", "org/two", "/models/three/"]
CONFIG = """
served-model-name: [one, org/two, /models/three/]
api-key: sesame
root-path: llm/a/
max_model_len: 8K
connection-timeout: 2
trust-remote-code: true
"""


def openssl(*words):
    subprocess.run(["openssl", *map(str, words)], check=True, capture_output=True)


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("no openssl on PATH")
    folder = tmp_path_factory.mktemp("pems")
    for name in ("own", "other"):
        kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        openssl("req", "-x509", *kind, *subject, "-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt")
    openssl("pkey", "-in", folder / "own.key", "-aes128", "-passout", "pass:word", "-out", folder / "locked.key")
    openssl("x509", "-in", folder / "own.crt", "-outform", "der", "-out", folder / "own.der")
    both = (folder / "own.crt").read_bytes() + (folder / "own.key").read_bytes()
    (folder / "both.pem").write_bytes(codecs.BOM_UTF8 + both.replace(b"\n", b"\r\n").rstrip())
    (folder / "cut.crt").write_bytes(both[:200])
    return folder


class TlsServer(Server):
    context: ssl.SSLContext

    def send(self, method, path, body=None, key=KEY):
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=60, context=self.context)
        connection.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {key}"})
        return connection

    def status_of(self, path, key):
        with contextlib.closing(self.send("GET", path, key=key)) as connection:
            return connection.getresponse().status

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)


@pytest.fixture(scope="module")
def server(tiny, pems, tmp_path_factory):
    """Its files are gone once it has started."""
    folder = shutil.copytree(pems, tmp_path_factory.mktemp("server") / "files")
    (folder / "serve.yaml").write_text(CONFIG)
    flags = [
        "--config",
        folder / "serve.yaml",
        "--ssl-certfile",
        folder / "own.crt",
        "--ssl_keyfile",
        folder / "own.key",
    ]
    with TlsServer(tiny, *flags, "-O3", entry=("-m", "launcher", "serve", tiny)) as server:
        server.context = ssl.create_default_context(cafile=pems / "own.crt")
        server.ready()
        shutil.rmtree(folder)
        yield server
        assert "Traceback" not in server.log
        assert KEY not in server.log


def test_the_log_has_the_url_and_each_unused_flag_once(server):
    assert f"at https://127.0.0.1:{server.port}/llm/a/v1" in wait_for(lambda: "Serving" in server.log and server.log)
    assert [server.log.count(f"{flag} has no effect") for flag in ("--trust-remote-code", "--optimization-level")] == [
        1,
        1,
    ]


def test_every_name_is_listed_retrieved_and_served(server):
    listed = server.get("/v1/models")[1]["data"]
    assert [(model["id"], model["max_model_len"]) for model in listed] == [(name, 8192) for name in NAMES]
    for model in listed:
        for path in (model["id"], model["id"].replace("/", "%2F")):
            assert server.get(f"/v1/models/{path}") == (200, model)
        assert server.post(COMPLETIONS, model=model["id"], prompt="a", max_tokens=1)["model"] == "one"
    status, body = server.get("/v1/models/org")
    assert (status, body["error"]["param"]) == (404, "model")
    assert server.request("POST", COMPLETIONS, {"model": server.model, "prompt": "a"})[0] == 404
    assert server.get("/version") == (200, {"version": version()})


@pytest.mark.parametrize("prefix", ["", "/llm/a", "//llm/a/"])
def test_routes_and_the_key_check_are_the_same_under_the_root_path(server, prefix):
    for path in ("" if prefix else "/", "/", "/health", "/live", "/metrics", "/version"):
        assert server.status_of(prefix + path, "wrong") == 200, path
    for path in ("/status", "/v1/models", "/v1/models/one", "/v1/models/health"):
        assert server.status_of(prefix + path, "wrong") == 401, path
    assert server.post(prefix + COMPLETIONS, prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_only_the_whole_root_path_is_a_prefix_and_only_once(server):
    for path in ("/llm/health", "/llm/ahealth", "/llm/a/llm/a/health"):
        assert server.status_of(path, KEY) == 404, path


def test_large_bodies_and_streams_pass_whole(server):
    assert server.post("/detokenize", tokens=[9] * 100_000)["prompt"] == "ab" * 100_000
    body = {"prompt": "a", "seed": 1, "max_tokens": 50, "ignore_eos": True}
    whole, events = server.post(COMPLETIONS, **body), server.events(COMPLETIONS, **body)
    assert "".join(event["choices"][0]["text"] for event in events) == whole["choices"][0]["text"]


def test_a_caller_who_hangs_up_aborts_its_request(server):
    body = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    before = server.status()["step"]
    with contextlib.closing(server.send("POST", COMPLETIONS, body)) as connection, connection.getresponse() as reply:
        assert reply.readline().startswith(b"data: ")
    server.assert_idle()
    assert server.status()["step"] < before + 8000


@pytest.mark.slow
def test_stalled_handshakes_hold_up_nobody_and_are_closed(server):
    with contextlib.ExitStack() as opened:
        stalled = [opened.enter_context(server.connect()) for _ in range(40)]
        for each in stalled[::2]:
            each.sendall(b"\x16\x03\x01\x02\x00\x01")  # the start of a ClientHello
        assert server.get("/health")[0] == 200
        assert [each.recv(1) for each in stalled] == [b""] * 40


def test_a_burst_of_handshakes_waits_for_other_addresses_and_for_its_own_newest_connection():
    async def order():
        handshakes, done = Handshakes(), asyncio.Queue()
        burst = [("busy", age) for age in range(1, 50)]
        for each in [*burst[:20], ("busy", 99), *burst[20:], ("other", 0)]:
            handshakes.run(*each, functools.partial(done.put_nowait, each))
        return [await done.get() for _ in range(51)]

    first = asyncio.run(order())[:4]
    assert ("other", 0) in first
    assert ("busy", 99) in first


def test_plain_http_is_told_to_use_https_and_garbage_is_dropped(server):
    reply = server.exchange("GET", "/health")
    assert (reply.status, reply.body["error"]["code"]) == (400, "https_required")
    with server.connect() as connection:
        connection.sendall(bytes(100))
        assert len(connection.makefile("rb").read()) < 20  # at most an alert


def test_a_response_that_ends_the_connection_ends_with_close_notify(server):
    with server.context.wrap_socket(server.connect(), server_hostname="127.0.0.1", suppress_ragged_eofs=False) as tls:
        tls.sendall(b"GET /version HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n")
        assert b'{"version":' in tls.makefile("rb").read()


def test_the_commands_find_tls_and_check_the_certificate_when_told_to(server, pems, monkeypatch):
    def state(**flags):
        return Remote(port=server.port, api_key=KEY, **flags).get("/status", Status).state

    assert state() == state(ssl_ca_certs=str(pems / "own.crt")) == "serving"
    with pytest.raises(LockstepError, match="is not trusted"):
        state(ssl_ca_certs=str(pems / "other.crt"))
    with pytest.raises(LockstepError, match="Cannot read --ssl-ca-certs"):
        state(ssl_ca_certs=str(pems / "none.crt"))
    monkeypatch.setattr("launcher.remote.is_loopback", lambda _: False)
    with pytest.raises(LockstepError, match="is not trusted"):
        state()


def test_a_replaced_http_process_serves_tls_without_the_files(server):
    [old] = server.status()["http"]
    psutil.Process(old["pid"]).kill()
    [incident] = wait_for(lambda: "http_dead" in server.log and server.incidents())
    assert server.status()["http"] != [old]
    assert "PRIVATE KEY" not in json.dumps(server.get(f"/incidents/{incident['id']}"))


@pytest.mark.parametrize(
    ("certfile", "keyfile", "words"),
    [
        ("none.crt", "own.key", "Cannot read --ssl-certfile .*none.crt: No such file"),
        ("own.crt", "none.key", "Cannot read --ssl-keyfile"),
        ("own.key", "own.crt", "holds no certificate"),
        ("own.crt", "own.crt", "--ssl-keyfile .* holds no private key"),
        ("own.crt", None, "Without --ssl-keyfile"),
        (None, "own.key", "needs --ssl-certfile"),
        ("own.der", "own.key", "not text in the PEM format"),
        ("cut.crt", "own.key", "damaged"),
        ("own.crt", "other.key", "the key is not the certificate's"),
        ("own.crt", "locked.key", "is encrypted"),
    ],
)
def test_a_bad_certificate_or_key_is_explained(pems, certfile, keyfile, words):
    certfile, keyfile = (name and os.path.join(pems, name) for name in (certfile, keyfile))
    with pytest.raises(StartupError, match=words):
        read_pem(ServerConfig(ssl_certfile=certfile, ssl_keyfile=keyfile))


def test_one_file_may_hold_both_and_ciphers_are_checked(pems):
    assert read_pem(ServerConfig(ssl_certfile=str(pems / "both.pem"), ssl_ciphers="ECDHE+AESGCM"))
    with pytest.raises(StartupError, match="names no cipher"):
        read_pem(ServerConfig(ssl_certfile=str(pems / "both.pem"), ssl_ciphers="none-such"))


@pytest.mark.slow
def test_a_bad_certificate_stops_the_start_before_the_port_is_bound(pems):
    with Launched(
        "-m", "launcher", "serve", "./no/such/folder", "--port", 0, "--ssl-certfile", pems / "own.crt"
    ) as run:
        assert (run.finish(), run.log.count("\n"), "holds no private key" in run.log) == (1, 1, True)
