"""Following a request by its id: in headers, the log, the metrics, incidents and spans."""

import contextlib
import http.client
import json
import logging
import re
import signal
import socket
import sys
from collections import Counter

import pytest

from client.incidents.files import IncidentFolder, read_incident
from client.incidents.report import as_plain_text, incident_report
from client.server.access_log import MAX_LINES_PER_S, AccessLog
from client.server.messages import Exchange, RequestHead
from client.server.span_link import SpanLink, check_tracing
from client.telemetry.calls import CallStats, RequestStats
from client.telemetry.instruments import Instruments
from engine_wire.errors import StartupError
from engine_wire.options.sampling_params import SamplingParams
from engine_wire.transport.reactor import Reactor
from tests.support.collectors import attributes_of, grpc_collector, http_collector
from tests.support.marks import slow
from tests.support.servers import COMPLETIONS, Server, wait_for

SITE = "https://chat.example.com"
TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
LOCAL = {"no_proxy": "127.0.0.1", "no_grpc_proxy": "127.0.0.1"}
SHORT = {"prompt": [5, 6], "max_tokens": 2, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 60_000}


@pytest.fixture(scope="module")
def collector():
    with http_collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(tiny, collector):
    flags = ["--log-format", "json", "--log-level", "debug", "--enable-fault-injection", "--allowed-origins", SITE]
    env = LOCAL | {PROTOCOL: "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "20"}
    with Server(tiny, *flags, "--otlp-traces-endpoint", collector.endpoint, env=env) as server:
        yield server.ready()
        assert [each for each in lines(server) if each["level"] == "error"] == []


def lines(server):
    return list(map(json.loads, server.log.split("\n")[:-1]))


def line_of(server, request_id):
    [line] = wait_for(lambda: [each for each in lines(server) if each.get("request_id") == request_id])
    return line


def begin(server, request_id, **body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", COMPLETIONS, json.dumps(body), {"x-request-id": request_id})
    return contextlib.closing(connection)


def first_event(connection):
    reply = connection.getresponse()
    next(line for line in reply if line.startswith(b"data: "))
    return reply


def counts(server):
    """Return the HTTP counters, by the values of their labels in alphabetical order of the names."""
    found = re.findall(
        r"(?m)^(?:http_requests|lockstep_http_responses)_total(.*) (\S+)$", server.exchange("GET", "/metrics").body
    )
    return Counter(
        {tuple(re.findall(r'(?:code|handler|method|status)="(.*?)"', labels)): float(n) for labels, n in found}
    )


@pytest.mark.parametrize(
    ("method", "path", "headers", "status", "route"),
    [
        ("GET", "/v1/models?key=private", {}, 200, "/v1/models"),
        ("POST", COMPLETIONS, {}, 400, COMPLETIONS),
        ("GET", "/private", {}, 404, "none"),
        ("GET", "//incidents/private/", {}, 404, "/incidents/{id}"),
        ("PRIVATE", COMPLETIONS, {}, 405, COMPLETIONS),
        ("POST", COMPLETIONS, {"origin": "https://private.example"}, 403, COMPLETIONS),
        ("GET", "/v1/models", {"host": "private.example"}, 403, "/v1/models"),
        ("OPTIONS", COMPLETIONS, {"origin": SITE, "access_control_request_method": "POST"}, 200, COMPLETIONS),
    ],
)
def test_every_response_has_the_id_and_is_logged_and_counted(server, request, method, path, headers, status, route):
    name, label = request.node.callspec.id[-100:].lower().replace("private", ""), method.replace("PRIVATE", "OTHER")
    before = counts(server)
    reply = server.exchange(method, path, x_request_id=name, authorization="Bearer private", **headers)
    assert (reply.status, reply.headers.get_all("x-request-id"), reply.headers["request-id"]) == (status, [name], name)
    assert counts(server) - before == {(route, label, f"{status // 100}xx"): 1, (str(status), route): 1}
    line = line_of(server, name)
    assert (line["method"], line["route"], line["status"]) == (label, route, status)
    assert line["ended"] == ("ok" if status == 200 else "error")
    assert "private" not in server.log.lower()


def test_a_page_may_read_the_id(server):
    exposed = server.exchange("GET", "/v1/models", origin=SITE).headers["access-control-expose-headers"]
    assert {"x-request-id", "request-id", "retry-after"} <= set(exposed.split(", "))


@pytest.mark.parametrize("given", [None, "", "x" * 129, "café", "a\x1b[2Jb", "a\tb"])
def test_an_id_is_made_unless_the_callers_is_short_and_printable(server, given):
    headers = {} if given is None else {"x_request_id": given}
    made = [server.exchange("GET", "/v1/models", **headers).headers["x-request-id"] for _ in range(2)]
    assert all(re.fullmatch("[0-9a-f]{32}", each) for each in made)
    assert made[0] != made[1]
    assert line_of(server, made[0])["status"] == 200


def test_an_id_cannot_pose_as_other_fields(server):
    name = 'a" ended=stop %s \\'
    assert server.exchange("GET", "/x", x_request_id=name).headers["x-request-id"] == name
    assert line_of(server, name)["message"].startswith(f"GET none 404 request_id={json.dumps(name)} ended=error ")


def test_probes_are_logged_only_at_debug_and_never_counted(server):
    for path in ("/health", "/live", "/metrics", "/status", "/history", "/incidents"):
        assert line_of(server, server.exchange("GET", path).headers["x-request-id"])["level"] == "debug"
    assert not {"/health", "/live", "/metrics"} & {label for labels in counts(server) for label in labels}


def test_the_line_and_the_span_agree_with_the_usage_and_hold_no_text(server, collector):
    body = {"prompt": ["confidential " * 20, "b"], "max_tokens": 3, "n": 2, "temperature": 0.5, "ignore_eos": True}
    server.post(COMPLETIONS, **body)
    parent = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "vendor=1"}
    usage = server.exchange("POST", COMPLETIONS, body, x_request_id="usage", **parent).body["usage"]
    line, span = line_of(server, "usage"), collector.span("usage")
    assert (line["level"], line["status"], line["ended"]) == ("info", 200, "length")
    assert (line["prompt_tokens"], line["generated_tokens"]) == (usage["prompt_tokens"], 12)
    assert line["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert 0 < line["first_token_s"] <= line["total_s"]
    assert {each["process"] for each in lines(server) if line["engine_id"] in each["message"]} == {
        "http",
        "client",
        "engine",
    }

    assert (span.name, span.kind, span.status.code) == ("llm_request", span.SPAN_KIND_SERVER, 0)
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE_ID, PARENT_ID, "vendor=1")
    found = {name.removeprefix("gen_ai."): value for name, value in attributes_of(span).items()}
    assert [found[f"request.{name}"] for name in ("max_tokens", "n", "temperature", "top_p")] == [3, 2, 0.5, 1.0]
    assert (found["usage.prompt_tokens"], found["usage.completion_tokens"]) == (usage["prompt_tokens"], 12)
    prefill_s, decode_s, inference_s = (found[f"latency.time_in_model_{n}"] for n in ("prefill", "decode", "inference"))
    assert inference_s == pytest.approx(prefill_s + decode_s)
    assert found["latency.time_in_queue"] + prefill_s < found["latency.time_to_first_token"] < found["latency.e2e"]
    assert found["latency.e2e"] == pytest.approx((span.end_time_unix_nano - span.start_time_unix_nano) / 1e9, abs=1e-4)
    assert collector.resources[-1]["service.name"] == "lockstep"
    assert "confidential" not in server.log + str(span)


def test_a_malformed_parent_begins_a_new_trace_and_an_unsampled_one_gives_no_span(server, collector):
    server.exchange("POST", COMPLETIONS, SHORT, x_request_id="unsampled", traceparent=f"00-{TRACE_ID}-{PARENT_ID}-00")
    odd = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "Malformed State"}
    server.exchange("POST", COMPLETIONS, SHORT, x_request_id="odd-state", **odd)
    server.exchange("POST", COMPLETIONS, SHORT, x_request_id="orphan", traceparent="00-zz")
    assert collector.span("orphan").parent_span_id == b""
    assert collector.span("odd-state").parent_span_id.hex() == PARENT_ID
    assert not collector.find("unsampled")
    assert "Malformed" not in server.log


def test_a_caller_who_leaves_is_logged_and_takes_no_namesake_along(server):
    with begin(server, "twin", **ENDLESS, stream=True) as staying:
        reply = first_event(staying)
        with begin(server, "twin", **ENDLESS):
            wait_for(lambda: server.status()["requests"]["running"] == 2)
        line = line_of(server, "twin")
        assert (line["status"], line["ended"], line["prompt_tokens"]) == (499, "disconnected", 2)
        server.assert_idle(but_for=1)
        reply.close()
    server.assert_idle()
    [stream] = wait_for(lambda: [each for each in lines(server) if each.get("request_id") == "twin" and each != line])
    assert (stream["status"], stream["ended"]) == (200, "disconnected")
    assert stream["generated_tokens"] > 0


def test_a_poison_stream_leads_from_its_id_to_the_incident_and_back(server, collector):
    name, body = "[bold]<poison>", {"prompt": [5, 9], "max_tokens": 4}
    server.inject(kind="nan", token=9)
    reply = server.exchange("POST", COMPLETIONS, body | {"stream": True}, x_request_id=name)
    refusal = server.exchange("POST", COMPLETIONS, body, x_request_id="copy")
    server.request("DELETE", "/faults")
    listed, line, span = server.incidents()[-1], line_of(server, name), collector.span(name)
    assert (reply.status, line["status"], line["ended"], line["incidents"]) == (200, 200, "error", [listed["id"]])
    assert (listed["guilty_request"], listed["guilty_http_id"], listed["http_ids"]) == (line["engine_id"], name, [name])
    assert span.status.code == span.status.STATUS_CODE_ERROR
    copy = line_of(server, "copy")
    assert (refusal.status, copy["error"], copy["incidents"]) == (500, "RequestFailedError", [listed["id"]])
    assert name not in str(refusal.body)

    folder = IncidentFolder(str(server.folder / "lockstep/incidents"))
    wait_for((path := folder.path / f"{listed['id']}.json").exists)
    assert [each.http_id for each in read_incident(path).requests] == [name]
    assert as_plain_text(incident_report(read_incident(path))).count(name) == 2
    assert any(name in each["message"] for each in lines(server) if each.get("incident") == listed["id"])


@pytest.mark.parametrize("kind", ["crash", pytest.param("engine_raise", marks=pytest.mark.slow)])
def test_a_recovery_names_its_suspects_and_is_an_event_of_their_spans(server, collector, kind):
    known = server.incidents()
    with begin(server, kind, **ENDLESS, stream=True) as connection, first_event(connection):
        server.inject(kind=kind)
        [incident] = wait_for(
            lambda: [each for each in server.incidents()[len(known) :] if each["recovered_after_s"]], 60
        )
    assert incident["http_ids"] == [kind]
    assert [each["http_id"] for each in server.get(f"/incidents/{incident['id']}")[1]["requests"]] == [kind]
    assert incident["id"] in line_of(server, kind)["incidents"]
    event = {f"lockstep.incident.{name}": incident[name] for name in ("id", "kind", "recovered_after_s")}
    assert event in map(attributes_of, collector.span(kind).events)
    server.assert_idle()


@pytest.mark.slow
def test_the_counts_outlast_an_http_process_and_its_calls_are_logged_as_lost(server):
    server.post(COMPLETIONS, **SHORT)
    before = counts(server)["200", COMPLETIONS]
    with begin(server, "cut", **ENDLESS, stream=True) as connection, first_event(connection):
        server.named("lockstep-http").kill()
        line = line_of(server, "cut")
    [incident] = wait_for(lambda: [each for each in server.incidents() if each["kind"] == "http_dead"])
    assert (line["status"], line["ended"], line["incidents"]) == (None, "lost", [incident["id"]])
    assert incident["http_ids"] == ["cut"]
    assert counts(server)["200", COMPLETIONS] == before > 0


@pytest.mark.slow
def test_a_lost_exporter_is_replaced_and_gets_the_spans_that_waited(server, collector):
    server.named("lockstep-spans").kill()
    wait_for(lambda: "The span exporter was killed by SIGKILL" in server.log)
    assert server.exchange("POST", COMPLETIONS, SHORT, x_request_id="waited").status == 200
    assert collector.span("waited")


@pytest.mark.slow
def test_grpc_is_the_default_and_the_last_spans_leave_at_shutdown(tiny):
    env = LOCAL | {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "mine"}
    with grpc_collector() as collector:
        with Server(tiny, "--otlp-traces-endpoint", collector.endpoint, "--api-key", "sesame", env=env) as server:
            assert (
                server.ready().exchange("GET", "/v1/models", x_request_id="keyless").headers["request-id"] == "keyless"
            )
            server.exchange("POST", COMPLETIONS, SHORT, x_request_id="last", authorization="Bearer sesame")
            server.process.send_signal(signal.SIGTERM)
            assert server.finish() == 0
            keyless, last = re.findall(r"INFO \[http \d+\] (.*)", server.log)
        assert keyless.startswith("GET /v1/models 401 request_id=keyless ended=error total_s=")
        tokens = "prompt_tokens=2 cached_tokens=0 generated_tokens=2"
        assert last.startswith(f"POST /v1/completions 200 request_id=last ended=length {tokens} first_token_s=")
        assert collector.span("last")
        assert collector.resources[0]["service.name"] == "mine"


@pytest.mark.slow
def test_a_collector_that_never_answers_holds_up_neither_requests_nor_the_exit(tiny):
    env = LOCAL | {PROTOCOL: "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    with socket.create_server(("127.0.0.1", 0)) as mute:
        flags = ["--otlp-traces-endpoint", f"127.0.0.1:{mute.getsockname()[1]}", "--disable-uvicorn-access-log"]
        with Server(tiny, *flags, env=env) as server:
            server.ready().post(COMPLETIONS, **SHORT)
            mute.settimeout(60)
            with mute.accept()[0]:
                server.post(COMPLETIONS, **SHORT)
                server.process.send_signal(signal.SIGTERM)
                assert server.finish() == 0
            assert "request_id" not in server.log


@pytest.mark.parametrize(
    ("protocol", "headers", "words"),
    [
        ("http/protobuf", "", "127.0.0.1"),
        *slow(("grpc", "", "127.0.0.1"), ("http/protobuf", "a=b, Authorization: Bearer sesame", "Header format")),
    ],
)
def test_a_warning_holds_none_of_the_collectors_credentials(monkeypatch, caplog, protocol, headers, words):
    variables = {PROTOCOL: protocol, "OTEL_EXPORTER_OTLP_HEADERS": headers, "OTEL_BSP_SCHEDULE_DELAY": "20"}
    for name, value in (LOCAL | variables).items():
        monkeypatch.setenv(name, value)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{dead.getsockname()[1]}/sesame é?key=sesame"
        link = SpanLink(reactor := Reactor(), f"http://{place}", "model")
        with contextlib.closing(link):
            link.export(Exchange(RequestHead("id", "POST", COMPLETIONS, "", 0.0, {}), 1.0, 200), CallStats())
            reactor.run_until(lambda: "Exporting spans" in caplog.text, 60)
    assert words in caplog.text
    assert "sesame" not in caplog.text


def test_without_the_extra_the_flag_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk", None)
    with pytest.raises(StartupError, match=re.escape("pip install '.[otel]'")):
        check_tracing("localhost:4317")


@pytest.mark.parametrize(
    ("protocol", "endpoint", "words"),
    [
        ("grpc", "", "give a collector's address"),
        ("grpc", "localhost:port", "grpc://localhost:4317"),
        ("http/protobuf", "grpc://localhost:4317", "http://localhost:4318/v1/traces"),
        ("http/json", "localhost:4318", "must be grpc or http/protobuf"),
    ],
)
def test_a_wrong_endpoint_or_protocol_stops_the_start(monkeypatch, protocol, endpoint, words):
    monkeypatch.setenv(PROTOCOL, protocol)
    with pytest.raises(StartupError, match=words):
        check_tracing(endpoint)


def test_a_flood_of_refusals_is_counted_in_full_and_logged_up_to_a_limit(caplog):
    caplog.set_level(logging.INFO, "lockstep")
    access = AccessLog(instruments := Instruments())

    def add(name, call=None):
        access.add(Exchange(RequestHead(name, "GET", "none", "", 1.0), 2.0, 404), call, pid=1)

    for _ in range(MAX_LINES_PER_S + 6):
        add("flood")
    add("refused", CallStats())
    add("call", CallStats([RequestStats("a", 1, SamplingParams())]))
    access.end_second()
    add("later")
    *_, call, warning, later = caplog.messages
    assert (len(caplog.messages), "=call" in call, "=later" in later) == (MAX_LINES_PER_S + 3, True, True)
    assert warning.startswith("7 more requests")
    labels = {"handler": "none", "code": "404"}
    assert instruments.registry.get_sample_value("lockstep_http_responses_total", labels) == MAX_LINES_PER_S + 9
