"""Suspects are tried on a spare engine that maps the same weights, and a tenant with poison is put on probation."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from client.models.config import describe_model
from client.models.files import ModelFiles
from engine_proc.core.kv_cache.sizing import CacheSize, block_bytes_by_rank, size_spare
from engine_wire.options.config import EngineConfig
from tests.support.engine_processes import ENGINE_AT_TP_2, engine_processes
from tests.support.marks import slow
from tests.support.servers import COMPLETIONS, Server, is_alive, wait_for
from tests.support.streams import SeededStream, unharmed_streams

POISON = 17
FLAGS = ("--tp", 2, "--enable-fault-injection", "--hang-timeout", 1)
ON_SPARE = "On the spare: "


@pytest.fixture
def server(tiny):
    with Server(tiny, *FLAGS) as server:
        yield server.ready()


def arm(server, fault):
    server.inject(kind=fault, token=POISON, **({} if fault == "engine_raise" else {"rank": 1}))


def complete(server, *prompt, source="127.0.0.2", **fields):
    body = {"prompt": prompt, "max_tokens": 8, "seed": 1, "logprobs": 1, "ignore_eos": True} | fields
    return server.exchange("POST", COMPLETIONS, body, source=source)


def verdicts(server):
    return [each for each in server.incidents() if each["kind"] == "bad_request"]


def weights_of(pid):
    maps = (line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return {fields[4] for fields in maps if "lockstep-weights" in "".join(fields[5:])}  # their inodes


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("crash", "rank_dead"), *slow(("hang", "rank_hung"), ("raise", "rank_error"), ("engine_raise", "engine_dead"))],
)
def test_a_poison_request_costs_the_others_two_recoveries_and_the_next_ones_none(server, fault, kind):
    expected = complete(server, 3, 4).body["choices"]
    arm(server, fault)
    with unharmed_streams(server, count=1) as incidents:
        first = complete(server, 5, POISON)
        assert (first.status, server.status()["epoch"]) == (500, 2)
        assert complete(server, 6, POISON).status == 500
        assert complete(server, 3, 4).body["choices"] == expected, "an innocent of the same tenant"
    assert [(each["kind"], each["summary"].startswith(ON_SPARE)) for each in incidents] == [
        *[(kind, False)] * 2,
        *[(kind, True), (kind, True), ("bad_request", False)] * 2,
    ]
    assert first.body["error"]["incident"] == incidents[4]["id"]
    assert "refused" in complete(server, 5, POISON).body["error"]["message"]
    assert weights_of(server.named("lockstep-spare1").pid) == weights_of(server.rank_pid(1)) != set()
    wait_for(lambda: all(each["recovered_after_s"] is not None for each in server.incidents()))

    server.process.terminate()
    assert server.finish(20) == 0


@pytest.mark.slow
@pytest.mark.parametrize("has_spare", [True, False])
@pytest.mark.parametrize(("fault", "fields"), [("hang", {}), ("hang", {"deadline_s": 0.5}), ("engine_raise", {})])
def test_a_suspect_that_its_caller_has_left_is_found_and_quarantined(tiny, fault, fields, has_spare):
    body = {"prompt": [5, POISON], "seed": 1} | fields
    with Server(tiny, *FLAGS, *["--no-enable-spare"] * (not has_spare)) as server:
        arm(server.ready(), fault)
        with contextlib.closing(server.send("POST", COMPLETIONS, body)) as connection:
            if fields:
                connection.getresponse().read()
            else:
                wait_for(server.incidents)
        assert not verdicts(server)
        [verdict] = wait_for(lambda: verdicts(server), 90)
        status, answer = server.request("POST", COMPLETIONS, body)
        assert (status, answer["error"]["incident"]) == (500, verdict["id"])
        assert server.status()["epoch"] == (2 if has_spare else 3)
        server.assert_idle()


@pytest.mark.slow
def test_streams_of_a_confined_tenant_keep_their_bits_on_the_spare_and_through_its_loss(server):
    late = [SeededStream(server, seed, prompt=[POISON, seed]).advance() for seed in (1, 2)]
    with unharmed_streams(server):
        arm(server, "raise")
        for stream in late:
            stream.join(90)
        assert len(verdicts(server)) == 2
        wait_for(lambda: not server.status()["kv"]["used_blocks"])
        os.kill(lost := server.status()["spare"]["pid"], signal.SIGKILL)
        wait_for(lambda: server.status()["spare"]["pid"] not in (None, lost), 60)
        assert (server.get("/health")[0], server.status()["epoch"]) == (200, 3)


@pytest.mark.slow
def test_poisons_that_the_spare_finds_cause_a_reload_only_while_no_other_tenant_is_served(server):
    arm(server, "nan")
    weights = weights_of(first_pid := server.rank_pid(0))
    assert [complete(server, n, POISON).status for n in range(3)] == [500] * 3
    wait_for(lambda: (last := server.incidents()[-1])["kind"] == "rank_error" and last["recovered_after_s"] is not None)
    wait_for(lambda: server.rank_pid(0) != first_pid and server.get("/health")[0] == 200)
    assert set() != (reloaded := weights_of(server.rank_pid(0))) and reloaded.isdisjoint(weights)
    wait_for(lambda: engine_processes(server) == ENGINE_AT_TP_2)

    with contextlib.closing(server.endless_stream()):
        epoch = server.status()["epoch"]
        assert [complete(server, n, n, POISON).status for n in range(8)] == [500] * 8
        assert server.status()["epoch"] == epoch


@pytest.mark.slow
def test_the_spare_ends_with_the_engine_whose_weights_it_maps(server):
    arm(server, "crash")
    assert complete(server, POISON).status == 500
    status = server.status()
    os.kill(status["engine"]["pid"], signal.SIGKILL)
    wait_for(lambda: not is_alive(status["spare"]["pid"]))
    assert complete(server, 4, POISON).status == 500
    assert weights_of(server.named("lockstep-spare0").pid) == weights_of(server.rank_pid(0))


@pytest.mark.parametrize(("room_for", "num_blocks"), [(-1, 0), (1, 0), (60, 30), (10**6, 1000)])
def test_a_spare_gets_half_of_the_memory_that_a_full_main_cache_leaves(tiny, room_for, num_blocks):
    config = EngineConfig(model=str(tiny), tp=2)
    spec, size = describe_model(ModelFiles(config), config), CacheSize(1000, 64, num_swap_blocks=200)
    free_bytes = (300 + 2 * 128) * 2**20 + (1200 + room_for) * sum(block_bytes_by_rank(config, spec))
    assert size_spare(config, spec, size, free_bytes) == num_blocks
