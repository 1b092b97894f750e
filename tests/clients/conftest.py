"""Points every client at the test's server, and at nothing else."""

import os
import socket

import pytest

OWN_SETTINGS = ("ANTHROPIC_", "HOSTED_VLLM_", "LANGCHAIN_", "LANGSMITH_", "LITELLM_", "LOGFIRE_", "OPENAI_", "OTEL_")
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_MODE": "PRODUCTION",  # or it loads a .env file
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
}


@pytest.fixture(autouse=True)
def only_the_server(server, api_key, monkeypatch):
    for name in list(os.environ):
        if name.startswith(OWN_SETTINGS) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    address = ("127.0.0.1", server.port)
    url = "http://{}:{}".format(*address)
    places = {"ANTHROPIC_BASE_URL": url, "HOSTED_VLLM_API_BASE": f"{url}/v1", "OPENAI_BASE_URL": f"{url}/v1"}
    keys = {f"{provider}_API_KEY": api_key for provider in ("ANTHROPIC", "HOSTED_VLLM", "OPENAI")}
    for name, value in (OFFLINE | places | keys).items():
        monkeypatch.setenv(name, value)

    strays, look_up, connect = [], socket.getaddrinfo, socket.socket.connect

    def check(host, port, *_):
        if (host.decode() if isinstance(host, bytes) else host, port) != address:
            strays.append((host, port))  # a client may swallow the error
            raise ConnectionRefusedError(f"{host}:{port} is not the test's server")

    monkeypatch.setattr(socket, "getaddrinfo", lambda *given, **named: check(*given) or look_up(*given, **named))
    monkeypatch.setattr(socket.socket, "connect", lambda self, to: check(*to) or connect(self, to))
    yield
    assert strays == []
