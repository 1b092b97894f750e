"""Metrics as a real Prometheus reads them, the alert rules, and the log."""

import asyncio
import contextlib
import json
import logging
import re
import shutil
import subprocess
import threading
import urllib.parse
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.derived import write_adapter
from client.telemetry.collector import Telemetry
from client.telemetry.history import History
from client.telemetry.log import MAX_QUEUED_RECORDS, MAX_ROUTINE_RECORDS, access_log, log, log_queue
from engine_wire.messages.client_messages import Request, StepStats
from engine_wire.messages.status import RequestCounts, Status
from engine_wire.options.sampling_params import SamplingParams
from tests.support.servers import COMPLETIONS, ROOT, Launched, Server, wait_for
from tests.support.streams import SeededStream, unharmed_streams

needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")
ALERTS = ROOT / "deploy/alerts.yml"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    adapter = write_adapter(tiny, tmp_path_factory.mktemp("adapter"), 0)
    flags = ["--enable-fault-injection", "--log-format", "json", "--enable-lora", "--lora-modules", f"a={adapter}"]
    with Server(tiny, "--tp", 2, "--served-model-name", "base", *flags) as server:
        yield server.ready()


def scrape(server):
    with contextlib.closing(server.send("GET", "/metrics")) as connection:
        return connection.getresponse().read().decode()


def samples(server):
    return [sample for family in text_string_to_metric_families(scrape(server)) for sample in family.samples]


def value(server, name, **labels):
    [found] = [each.value for each in samples(server) if each.name == name and labels.items() <= each.labels.items()]
    return found


def test_the_counts_agree_with_the_usage_that_callers_see(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total"]
    names += [f"{name}_seconds_count" for name in ("time_to_first_token", "e2e_request_latency", "inter_token_latency")]
    before = [value(server, f"vllm:{name}") for name in names]
    for _ in range(2):
        usage = server.post(COMPLETIONS, prompt=[7] * 40, max_tokens=5, n=2, ignore_eos=True)["usage"]
    server.assert_idle()
    gains = [value(server, f"vllm:{name}") - old for name, old in zip(names, before, strict=True)]
    assert gains == [80, 20, usage["prompt_tokens_details"]["cached_tokens"], 2, 2, 16]
    assert all(each.labels["model_name"] == "base" for each in samples(server))


def test_vllms_newer_series_have_the_values_of_a_known_request(server):
    def read():
        return {(each.name, *sorted(each.labels.values())): each.value for each in samples(server)}

    server.post(COMPLETIONS, prompt=[8] * 40, max_tokens=1)
    before = read()
    usage = server.post(COMPLETIONS, prompt=[8] * 40, max_tokens=5, ignore_eos=True)["usage"]
    after, cached = read(), usage["prompt_tokens_details"]["cached_tokens"]

    def gain(name, *labels):
        key = (f"vllm:{name}", *sorted(["0", "base", *labels]))
        return after[key] - before[key]

    assert gain("prompt_tokens_cached_total") == cached > 0
    sources = ("local_compute", "local_cache_hit", "external_kv_transfer")
    assert [gain("prompt_tokens_by_source_total", each) for each in sources] == [40 - cached, cached, 0]
    assert (gain("iteration_tokens_total_count"), gain("iteration_tokens_total_sum")) == (5, 40 - cached + 4)
    names = ("prefill_kv_computed_tokens", "params_max_tokens", "params_n", "max_num_generation_tokens")
    assert [gain(f"request_{name}_sum") for name in names] == [40 - cached, 5, 1, 5]
    assert gain("request_time_per_output_token_seconds_count") == 1
    mean_s = gain("inter_token_latency_seconds_sum") / 4
    assert gain("request_time_per_output_token_seconds_sum") == pytest.approx(mean_s)
    parts_s = gain("request_prefill_time_seconds_sum") + gain("request_decode_time_seconds_sum")
    assert gain("request_inference_time_seconds_sum") == pytest.approx(parts_s)


def test_a_request_is_deferred_only_while_other_adapters_fill_the_slots():
    telemetry = Telemetry()
    for number, adapter in enumerate(["a", "a", "b", None]):
        telemetry.opened(Request(str(number), (1,), SamplingParams(adapter=adapter)))
    assert telemetry.num_without_slot(1) == 0
    telemetry.stepped(StepStats(0.1, [0.1], ["0"], 1))
    assert (telemetry.num_without_slot(1), telemetry.num_without_slot(2)) == (1, 0)


def test_the_gauges_that_the_inference_gateway_reads(server):
    stream = SeededStream(server, 0, model="a").advance()
    assert (value(server, "vllm:num_requests_running"), value(server, "vllm:num_requests_waiting")) == (1, 0)
    assert [value(server, "vllm:num_requests_waiting_by_reason", reason=each) for each in ("capacity", "deferred")] == [
        0,
        0,
    ]
    assert 0 < value(server, "vllm:kv_cache_usage_perc") < 1
    assert value(server, "vllm:lora_requests_info", running_lora_adapters="a", max_lora="4") > 1e9
    assert value(server, "vllm:cache_config_info", num_gpu_blocks=str(server.status()["kv"]["total_blocks"])) == 1
    stream.disconnect()
    server.assert_idle()
    assert value(server, "vllm:num_requests_running") == value(server, "vllm:kv_cache_usage_perc") == 0


def test_a_fault_counts_once_and_is_logged_with_its_rank(server):
    with unharmed_streams(server, 1) as incidents:
        server.inject(kind="crash", rank=1)
    assert value(server, "lockstep_incidents_total", kind="rank_dead") == 1
    assert value(server, "lockstep_recovery_seconds_sum") == incidents[0]["recovered_after_s"]
    wait_for(lambda: "requests continued" in server.log or "request continued" in server.log)
    lines = list(map(json.loads, server.log.splitlines()))
    assert {line["process"] for line in lines} >= {"client", "engine", "rank"}
    assert {tuple(line["ranks"]) for line in lines if line.get("incident") == incidents[0]["id"]} == {(1,)}
    assert [line["pid"] for line in lines if line["process"] == "rank"][-1] == server.rank_pid(1)


def test_a_slow_rank_has_the_lag(server):
    before = [value(server, "lockstep_rank_lag_seconds_total", rank=rank) for rank in "01"]
    server.inject(kind="slow", rank=1, seconds=0.2)
    server.post(COMPLETIONS, prompt=[7], max_tokens=1)
    assert value(server, "lockstep_rank_lag_seconds_total", rank="0") == before[0]
    assert value(server, "lockstep_rank_lag_seconds_total", rank="1") > before[1] + 0.2


def test_statistics_are_logged_every_ten_seconds_while_busy_and_never_when_idle():
    lines = []
    history = History(lines.append, now=0)
    for second in range(1, 61):
        is_busy = 10 < second <= 30
        history.tally.output_tokens = 7 * is_busy
        history.tick(second, lambda is_busy=is_busy: Status(requests=RequestCounts(running=int(is_busy))))
    assert [line.partition(" KV")[0] for line in lines] == [
        "Tokens/s: 0.0 in, 7.0 out. Requests: 1 running, 0 waiting."
    ] * 2


def log_from_a_loop(*messages):
    async def write():
        for message in messages:
            log.warning(message)

    log_queue.start()
    asyncio.run(write())


def test_a_full_log_queue_counts_what_it_drops_and_outlives_a_handler_that_raises(caplog):
    is_blocked, is_read = threading.Event(), threading.Event()

    class BlockedPipe(logging.Handler):
        def emit(self, record):
            if record.msg == "first":
                is_blocked.set()
                is_read.wait(60)
                raise BrokenPipeError

    log.addHandler(handler := BlockedPipe())
    try:
        log_from_a_loop("first")
        assert is_blocked.wait(60)
        log_from_a_loop(*map(str, range(MAX_QUEUED_RECORDS + 7)))
    finally:
        is_read.set()
        log.removeHandler(handler)
    wait_for(lambda: "7 messages were dropped" in caplog.text)
    assert [each for each in caplog.messages if each.isdigit()] == list(map(str, range(MAX_QUEUED_RECORDS)))
    assert {record.name for record in caplog.records} == {"lockstep"}


def test_a_flood_of_request_lines_leaves_a_faults_lines_their_room(caplog):
    async def write():
        with caplog.handler.lock:  # which holds the listener back
            for _ in range(MAX_ROUTINE_RECORDS + MAX_QUEUED_RECORDS):
                access_log.warning("request", extra={"is_routine": True})
            for _ in range(MAX_QUEUED_RECORDS):
                log.warning("fault")

    log_queue.start()
    asyncio.run(write())
    wait_for(lambda: caplog.messages.count("fault") == MAX_QUEUED_RECORDS)
    assert caplog.messages.count("request") - MAX_ROUTINE_RECORDS in (0, 1)  # the listener may have held one


def test_a_queued_line_shows_its_arguments_as_they_were(caplog):
    async def write():
        with caplog.handler.lock:  # which holds the listener back
            log.warning("%s", values := [1])
            values.clear()

    log_queue.start()
    asyncio.run(write())
    log_queue.drain()
    assert caplog.messages == ["[1]"]


LAUNCHER_LOG = """
import asyncio, logging, os, sys
from launcher.logs import LogConfig, set_up_logging
async def write(name, message, count=1):
    for _ in range(count):
        logging.getLogger(name).warning(message)
set_up_logging(LogConfig())
"""


def test_an_unread_stderr_blocks_neither_uvicorn_nor_the_exit():
    script = """
os.dup2(os.pipe()[1], 2)
asyncio.run(write("uvicorn.error", "a" * 1000, 2000))
asyncio.run(write("lockstep", "b"))
"""
    with Launched("-c", LAUNCHER_LOG + script) as run:
        assert run.finish(60) == 0


def test_the_last_lines_are_written_once_by_a_process_and_by_its_fork():
    script = """
asyncio.run(write("uvicorn.error", "before", 100))
is_parent = os.fork()
asyncio.run(write("lockstep", "parent" if is_parent else "child", 100))
if is_parent:
    os.wait()
"""
    with Launched("-c", LAUNCHER_LOG + script) as run:
        assert run.finish(60) == 0
        assert [run.log.count(f"] {word}\n") for word in ("before", "parent", "child")] == [100] * 3


def test_the_line_of_statistics_can_be_turned_off_alone():
    script = """
set_up_logging(LogConfig(disable_log_stats=True))
from client.telemetry.collector import Telemetry
from engine_wire.messages.status import RequestCounts, Status
history = Telemetry().history
for _ in range(10):
    history.tick(history.tally.since + 2, lambda: Status(requests=RequestCounts(running=1)))
asyncio.run(write("lockstep.access", "kept"))
"""
    with Launched("-c", LAUNCHER_LOG + script) as run:
        assert run.finish(60) == 0
        assert [line.rpartition("] ")[2] for line in run.log.splitlines()] == ["kept"]


def test_the_manual_and_the_alerts_name_real_metrics(server):
    server.status()  # an HTTP request that is counted
    names = {re.sub("_(bucket|sum|count)$", "", each.name) for each in samples(server)}
    pattern = r"(?:vllm:|lockstep_|http_request)\w+"
    assert set(re.findall(pattern, (ROOT / "docs/monitoring.md").read_text())) == names
    assert {name.removesuffix("_bucket") for name in re.findall(pattern, ALERTS.read_text())} <= names


@needs_prometheus
def test_promtool_objects_only_to_vllms_names(server):
    lint = subprocess.run(["promtool", "check", "metrics"], input=scrape(server), capture_output=True, text=True)
    complaints = (lint.stdout + lint.stderr).splitlines()
    assert complaints
    others = [line for line in complaints if not re.fullmatch(r"vllm:\w+ metric names should not contain ':'", line)]
    assert others == ['vllm:iteration_tokens_total non-counter metrics should not have "_total" suffix']


@needs_prometheus
def test_each_alert_fires_when_it_should():
    cases = ROOT / "tests/data/alert-cases.yml"
    done = subprocess.run(["promtool", "test", "rules", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(re.findall(r"alert: (\w+)", ALERTS.read_text())) == set(
        re.findall(r'alertname="(\w+)', cases.read_text())
    )


@needs_prometheus
@pytest.mark.slow
def test_prometheus_scrapes_it(server, tmp_path):
    job = {
        "job_name": "lockstep",
        "scrape_interval": "200ms",
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
    }
    (config := tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [job], "rule_files": [str(ALERTS)]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path}", "--web.listen-address=127.0.0.1:0"]
    with open(log := tmp_path / "log", "w") as file, subprocess.Popen(["prometheus", *flags], stderr=file) as process:

        def ranks():
            query = urllib.parse.urlencode({"query": 'lockstep_ranks{model_name="base"}'})
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with contextlib.suppress(OSError), opener.open(f"http://{address}/api/v1/query?{query}") as reply:
                return [each["value"][1] for each in json.load(reply)["data"]["result"]]

        try:
            address = wait_for(lambda: re.search(r"address=(127.0.0.1:[1-9]\d*)", log.read_text()))[1]
            assert wait_for(ranks) == ["2"]
        finally:
            process.kill()
