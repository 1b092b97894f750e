"""Who is served: Origin, Host, API keys, tenants, and paths with extra slashes."""

import asyncio
import itertools
import json
import socket

import pytest
from starlette.requests import Request
from starlette.responses import Response

from client.http.app import guarded
from client.http.tenants import tenant_of
from client.server.config import ServerConfig
from tests.support.marks import slow
from tests.support.parity import tiny_prompt
from tests.support.servers import CHAT, COMPLETIONS, Server, wait_for

KEYS = ["first-secret", "second-secret", "third-secret"]
BODY = {"prompt": "a", "max_tokens": 1}
FOREIGN = "https://other.example"
ROUTES = [("POST", COMPLETIONS), ("POST", "/faults"), ("GET", "/stacks"), ("GET", "/metrics"), ("GET", "/")]
_SEEDS = itertools.count()


@pytest.fixture(scope="module")
def keyless(tiny):
    with Server(tiny, "--enable-fault-injection") as server:
        yield server.ready()
        assert server.incidents() == []
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def keyed(tiny):
    flags = ["--api-key", *KEYS[:2], "--api-key", KEYS[2], "--enable-fault-injection", "--record-prompts"]
    flags += ["--chat-template", "{{ messages[0].content }}"]
    with Server(tiny, *flags, env={"LOCKSTEP_API_KEY": "ours", "VLLM_API_KEY": "theirs"}) as server:
        yield server.ready()


@pytest.fixture
def prompt():
    """Two blocks and a token, which no other test has sent."""
    return tiny_prompt(33, next(_SEEDS))


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def assert_refused(reply, flag, status=403):
    assert reply.status == status
    assert set(reply.body["error"]) == {"message", "type", "param", "code"}
    assert flag in reply.body["error"]["message"]


def cached_tokens(server, prompt, fields=None, **settings):
    reply = server.exchange("POST", COMPLETIONS, BODY | {"prompt": prompt} | (fields or {}), **settings)
    return reply.body["usage"]["prompt_tokens_details"]["cached_tokens"]


def status_with(options, address="127.0.0.1", **headers):
    """Return the status of GET /live from an app that believes it is bound to `address`. No socket is opened."""
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "http_version": "1.1", "method": "GET", "path": "/live"}
    scope["server"] = ("192.0.2.7" if address == "0.0.0.0" else address, 8000)
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    asyncio.run(guarded(Response(), ServerConfig(**options), address)(scope, None, send))
    return sent[0]["status"]


@pytest.mark.parametrize(("method", "path"), [*ROUTES, ("OPTIONS", CHAT)])
def test_another_sites_page_is_refused_on_every_route(keyless, method, path):
    body = BODY | {"kind": "crash"} if method == "POST" else None
    reply = keyless.exchange(method, path, body, origin=FOREIGN, content_type="text/plain")
    assert_refused(reply, "--allowed-origins")
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    "origin", ["null", "", "http://127.0.0.1", "http://127.0.0.1:1", "http://127.0.0.1:{}.other.example", "http://["]
)
def test_an_origin_that_is_opaque_or_only_resembles_ours_is_foreign(keyless, origin):
    assert_refused(keyless.exchange("POST", COMPLETIONS, BODY, origin=origin.format(keyless.port)), "--allowed-origins")


@pytest.mark.parametrize(("kind", "status"), [("image", 403), ("iframe", 403), ("empty", 403), ("document", 200)])
def test_another_site_may_link_to_the_server_but_not_embed_it(keyless, kind, status):
    assert keyless.exchange("GET", "/status", sec_fetch_site="cross-site", sec_fetch_dest=kind).status == status


def test_a_key_does_not_excuse_a_foreign_origin(keyed):
    assert_refused(keyed.exchange("POST", COMPLETIONS, BODY, origin=FOREIGN, **bearer(KEYS[0])), "--allowed-origins")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://localhost:9000", "host": "localhost:9000"}, 200),  # a forwarded port
        ({"origin": "https://llm.example", "host": "llm.example"}, 200),  # a proxy that keeps Host
        ({"origin": "https://llm.example", "host": "LLM.example:443"}, 200),
        ({"origin": "https://llm.example", "sec_fetch_site": "same-origin"}, 200),  # a proxy that rewrites it
        ({"origin": "https://llm.example"}, 403),
        ({"origin": "https://llm.example", "x_forwarded_host": "llm.example"}, 403),
        ({"origin": "https://blog.llm.example", "host": "llm.example", "sec_fetch_site": "same-site"}, 403),
        ({"origin": "http://llm.example", "host": "llm.example", "sec_fetch_site": "cross-site"}, 403),
        ({"origin": "null", "sec_fetch_site": "same-origin"}, 403),
    ],
)
def test_our_own_origin_is_known_behind_a_proxy(keyed, headers, status):
    assert keyed.exchange("POST", COMPLETIONS, BODY, **headers, **bearer(KEYS[0])).status == status


@pytest.mark.parametrize(
    ("allowed", "origin", "status"),
    [(FOREIGN, FOREIGN, 200), (FOREIGN, "null", 403), ("null", "null", 200), ("*", FOREIGN, 200)],
)
def test_allowed_origins_are_served(allowed, origin, status):
    assert status_with({"allowed_origins": (allowed,)}, origin=origin) == status


def test_plain_curl_and_a_caller_without_a_host_are_served(keyless):
    assert keyless.exchange("POST", COMPLETIONS, BODY, content_type="application/x-www-form-urlencoded").status == 200
    with socket.create_connection(("127.0.0.1", keyless.port)) as link:
        link.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert link.makefile().readline().split()[1] == "200"


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_a_rebound_name_is_refused_on_every_route(keyless, method, path):
    host = f"other.example:{keyless.port}"
    assert_refused(keyless.exchange(method, path, host=host, origin=f"http://{host}"), "--allowed-hosts")


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost.:9", "127.0.0.1", "127.8.9.10:80", "[::1]", "[::1]:9", "[::ffff:127.0.0.1]:9"]
)
def test_loopback_is_our_host_at_any_port(keyless, host):
    assert keyless.exchange("GET", "/status", host=host).status == 200


@pytest.mark.parametrize(
    "host", ["localhost.other.example", "127.0.0.1.other.example", "a@localhost", "localhost/a", "192.0.2.7", "[", ""]
)
def test_a_host_that_only_resembles_loopback_is_foreign(keyless, host):
    assert_refused(keyless.exchange("GET", "/status", host=host), "--allowed-hosts")


@pytest.mark.parametrize(
    ("options", "address", "host", "status"),
    [
        ({}, "::1", "other.example", 403),
        ({}, "0.0.0.0", "other.example", 200),
        ({"api_key": ("k",)}, "127.0.0.1", "other.example", 200),
        ({"host": "box"}, "127.0.1.1", "box:8000", 200),
        ({"host": "box"}, "127.0.1.1", "other.example", 403),
        ({"allowed_hosts": ("*",)}, "127.0.0.1", "other.example", 200),
        ({"allowed_hosts": ("*.llm.example",)}, "127.0.0.1", "a.llm.example", 200),
        ({"allowed_hosts": ("*.llm.example",)}, "127.0.0.1", "allm.example", 403),
        ({"allowed_hosts": ("[fd00::5]",)}, "127.0.0.1", "[fd00::5]:80", 200),
        ({"allowed_hosts": ("llm.example",), "api_key": ("k",)}, "0.0.0.0", "other.example", 403),
        ({"allowed_hosts": ("llm.example",)}, "0.0.0.0", "192.0.2.7:8000", 200),  # a probe of the pod's address
    ],
)
def test_when_the_host_is_checked(options, address, host, status):
    assert status_with(options, address, host=host) == status


@pytest.mark.slow
def test_allowed_hosts_takes_words_json_and_repeats(tiny):
    flags = ["--allowed-hosts", "a.example", "B.example:8443", "--allowed-hosts", '["c.example"]']
    with Server(tiny, *flags) as server:
        assert [server.exchange("GET", "/live", host=f"{name}.example").status for name in "abcd"] == [200] * 3 + [403]


@pytest.mark.parametrize("host", ["https://llm.example", *slow("a.example,b.example", "")])
def test_an_allowed_host_that_could_never_match_stops_the_start(tiny, host):
    with Server(tiny, "--allowed-hosts", host) as server:
        assert server.finish() == 1
        assert server.log.startswith("lockstep: error: Invalid --allowed-hosts")


def test_each_key_of_the_flag_is_taken_and_none_from_the_environment(keyed):
    assert [keyed.exchange("GET", "/status", **bearer(key)).status for key in KEYS] == [200] * 3
    for key in ("ours", "theirs", " ".join(KEYS[:2]), KEYS[0][:-1], ""):
        assert_refused(keyed.exchange("GET", "/status", **bearer(key)), "--api-key", 401)
    assert keyed.exchange("GET", "/status", authorization=f"Basic {KEYS[0]}").status == 401


def test_no_key_reaches_the_log_the_status_or_an_incident(keyed):
    def ask(method, path, body=None):
        reply = keyed.exchange(method, path, body, **bearer(KEYS[1]))
        assert reply.status == 200
        return reply.body

    ask("POST", "/faults", {"kind": "raise", "rank": 0})
    ask("POST", COMPLETIONS, BODY)
    brief, *_ = wait_for(lambda: ask("GET", "/incidents"))
    files = wait_for(lambda: list(keyed.folder.glob("lockstep/incidents/*.json")))
    answers = [ask("GET", path) for path in ("/", "/status", "/metrics", "/stacks", f"/incidents/{brief['id']}")]
    assert "-secret" not in keyed.log + json.dumps(answers) + "".join(file.read_text() for file in files)


def test_each_key_has_its_own_prefix_cache_from_any_address(keyed, prompt):
    first, second = bearer(KEYS[0]), bearer(KEYS[1])
    assert [cached_tokens(keyed, prompt, **key) for key in (first, second, first, second)] == [0, 0, 32, 32]
    assert cached_tokens(keyed, prompt, source="127.0.0.2", **first) == 32


def test_a_salt_narrows_a_tenant_and_does_not_join_two(keyed, prompt):
    first, second, salt = bearer(KEYS[0]), bearer(KEYS[1]), {"cache_salt": "shared"}
    assert cached_tokens(keyed, prompt, **first) == 0
    assert [cached_tokens(keyed, prompt, salt, **key) for key in (first, second, first)] == [0, 0, 32]


def test_chat_is_scoped_too(keyed):
    body = {"messages": [{"role": "user", "content": "a b c " * 20}], "max_tokens": 1}
    usages = [keyed.exchange("POST", CHAT, body, **bearer(KEYS[n])).body["usage"] for n in (0, 1, 0)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, False, True]


def test_without_keys_each_address_has_its_own_prefix_cache(keyless, prompt):
    sources = ["127.0.0.1", "127.0.0.2"] * 2
    assert [cached_tokens(keyless, prompt, source=source) for source in sources] == [0, 0, 32, 32]


@pytest.mark.parametrize("header", ["x_forwarded_for", "x_real_ip", "forwarded", "authorization"])
def test_no_unchecked_header_chooses_the_tenant(keyless, prompt, header):
    claim = {header: {"forwarded": "for=127.0.0.2", "authorization": "Bearer 127.0.0.2"}.get(header, "127.0.0.2")}
    assert cached_tokens(keyless, prompt, source="127.0.0.2", **claim) == 0
    assert cached_tokens(keyless, prompt, **claim) == 0
    assert cached_tokens(keyless, prompt) == 32


def test_an_ipv4_mapped_address_is_the_same_tenant_and_a_key_is_never_an_address():
    def tenant(address, **more):
        return tenant_of(Request({"type": "http", "client": (address, 1234), **more}))

    assert tenant("::ffff:192.0.2.1") == tenant("192.0.2.1") != tenant("::ffff:192.0.2.2")
    assert tenant("192.0.2.1", auth="192.0.2.1") != tenant("192.0.2.1")


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1//chat/completions"),
        ("POST", "//v1/completions/"),
        ("POST", "/v1/%2Ftokenize"),
        ("GET", "/v1//models"),
        ("GET", "/v1/models//?a=b"),
        ("GET", "//status"),
        ("GET", "/incidents/"),
    ],
)
def test_extra_slashes_are_served_without_a_redirect_and_need_the_key(keyed, method, path):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1} if "chat" in path else BODY
    statuses = [keyed.exchange(method, path, body, **key).status for key in (bearer(KEYS[0]), {})]
    assert statuses == [200, 401]


def test_an_open_path_with_extra_slashes_opens_nothing_else(keyed):
    assert [keyed.exchange("GET", path).status for path in ("//", "/live/", "//metrics")] == [200] * 3
    paths = ("/live//status", "//live/../status", "/live/%2e%2e/status", "/live%0A")
    assert [keyed.exchange("GET", path).status for path in paths] == [401] * 4


def test_anthropics_header_carries_a_key_and_gets_its_own_error(keyed):
    assert keyed.exchange("GET", "/status", x_api_key=KEYS[1]).status == 200
    assert keyed.exchange("GET", "/status", x_api_key=KEYS[1], **bearer("left over")).status == 200
    for key in ("", KEYS[1][:-1]):
        reply = keyed.exchange("POST", "/v1/messages", BODY, x_api_key=key)
        assert (reply.status, reply.body["type"], reply.body["error"]["type"]) == (401, "error", "authentication_error")
