"""The command line's HTTP client, against stub servers on loopback."""

import contextlib
import http.server
import socket
import threading

import pytest

from engine_wire.errors import LockstepError
from launcher.http_client import HttpClient
from launcher.remote import Remote


@contextlib.contextmanager
def stub(status=200, body=b"{}", host="127.0.0.1", **headers):
    """Yield the port of a server that gives one fixed response, and the Authorization headers that it has seen."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    class Server(http.server.HTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    with Server((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port, seen
        finally:
            server.shutdown()


def test_the_key_is_sent_in_utf_8_and_never_to_a_proxy(monkeypatch):
    with stub() as (port, seen), stub() as (proxy_port, seen_by_proxy):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy_port}")
        monkeypatch.setenv("no_proxy", "")
        assert Remote(port=port, api_key="clé€").get("/status", dict) == {}
    assert ([each.encode("latin-1").decode() for each in seen], seen_by_proxy) == (["Bearer clé€"], [])


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_no_redirect_is_followed(status):
    with stub() as (other_port, seen), stub(status, Location=f"http://127.0.0.1:{other_port}/") as (port, _):
        assert HttpClient(f"http://127.0.0.1:{port}", 10, "key").fetch("/status")[0] == status
    assert seen == []


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (401, b'{"error": {"message": "no"}}', "API key is missing or wrong"),
        (404, b'{"error": {"message": "No such incident."}}', "No such incident"),
        (200, b"<html>", "not a Lockstep server"),
        (502, b"\xff", "not a Lockstep server"),
    ],
)
def test_a_bad_response_is_explained(status, body, words):
    with stub(status, body) as (port, _), pytest.raises(LockstepError, match=words):
        Remote(port=port).get("/status", dict)


def test_a_server_that_refuses_or_stays_silent_is_reported(monkeypatch):
    monkeypatch.setattr("launcher.remote._TIMEOUT_S", 0.05)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        remote = Remote(port=listener.getsockname()[1])
        with pytest.raises(LockstepError, match=r"No server answers at .* \(\[Errno 111\] Connection refused\)"):
            remote.get("/status", dict)
        listener.listen()
        with pytest.raises(LockstepError, match=r"No server answers at .* \(timed out\)"):
            remote.get("/status", dict)


def test_an_ipv6_host_works():
    with contextlib.ExitStack() as opened:
        try:
            port, _ = opened.enter_context(stub(host="::1"))
        except OSError:
            pytest.skip("needs IPv6 on loopback")
        assert Remote(host="::1", port=port).get("/status", dict) == {}
