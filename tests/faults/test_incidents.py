"""What an incident holds, where it is kept, and the commands that show it."""

import errno
import json
import os
import signal
import stat

import msgspec
import pytest

from client.incidents import files as incident_files
from client.incidents.files import IncidentFolder, read_incident
from client.incidents.report import as_plain_text, grouped_stacks, incident_report
from client.incidents.store import MAX_RECORDED_TOKENS, IncidentStore
from engine_wire.errors import LockstepError
from engine_wire.faults.incidents import Incident, RequestRecord
from engine_wire.system.resources import OomMonitor
from tests.support.servers import ROOT, Launched, Server, wait_for

SECRET = [7, 11, 13, 7, 11, 13]


def incident(number, **fields):
    known = {"kind": "link", "ranks": (), "epoch": 0, "step": 1, "summary": "It failed.", "detected_after_s": 2.0}
    return Incident(id=f"20260101-{number:06}-abcdef", **known | fields)


def command(*words):
    with Launched("-m", "launcher", *words, env={"COLUMNS": "200"}) as run:
        return run.finish(), run.out, run.log


def crash_once(server):
    server.inject(kind="crash", rank=1)
    assert server.request("POST", "/v1/completions", {"prompt": SECRET, "seed": 5})[0] == 200
    [brief] = server.incidents()
    return server.get(f"/incidents/{brief['id']}")[1]


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--tp", 3, "--enable-fault-injection") as server:
        server.incident = crash_once(server.ready())
        server.incident_dir = server.folder / "lockstep/incidents"
        wait_for(lambda: "request continued" in server.log)
        yield server


def test_an_incident_is_one_private_file_with_all_the_evidence_and_no_prompt(server):
    [path] = server.incident_dir.iterdir()
    saved = json.loads(path.read_text())
    assert saved == server.incident
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    for by_rank in ("progress", "processes", "heartbeat_ages_s", "collectives", "stacks"):
        assert list(saved[by_rank]) == ["0", "1", "2"]
    assert saved["processes"]["1"]["exit_code"] == -signal.SIGSEGV
    assert [list(request) for request in saved["requests"]] == [["request_id", "start", "end", "http_id"]]
    assert (saved["config"]["tp"], saved["config"]["kernels"]) == (3, "numba")
    assert saved["versions"]["msgspec"] == msgspec.__version__
    assert [event["text"].split()[0] for event in saved["timeline"]] == [
        "Verdict:",
        "Collected",
        "Epoch",
        "Step",
        "Serving",
    ]
    assert saved["recovered_after_s"] >= saved["timeline"][-1]["after_s"] > 0


@pytest.mark.slow
def test_prompts_are_recorded_on_request(tiny):
    with Server(tiny, "--tp", 2, "--enable-fault-injection", "--record-prompts") as server:
        [request] = crash_once(server.ready())["requests"]
        assert (request["token_ids"], request["params"]["seed"]) == (SECRET, 5)


@pytest.mark.slow
def test_the_incidents_command_reads_a_folder_a_file_or_a_server(server):
    name, folder = server.incident["id"], ("--incident-dir", server.incident_dir)
    for source in (folder, ("--port", server.port)):
        assert json.loads(command("incidents", "--json", *source)[1]) == server.incidents()
        assert json.loads(command("incidents", name, "--json", *source)[1]) == server.incident
        code, _, complaint = command("incidents", "nothing" * 50, *source)
        assert (code, complaint.startswith("lockstep: error: There is no")) == (1, True)
    assert f"{name}  rank_dead  1" in command("incidents", *folder)[1]
    report = command("incidents", server.incident_dir / f"{name}.json")[1]
    assert report.index("Rank 1:") < report.index("Ranks 0, 2:") < report.index("Serving again")
    assert command("incidents")[1].startswith("No incidents in")


def test_the_status_command_shows_ranks_and_stacks(server):
    code, shown, _ = command("status", "--port", server.port, "--stacks")
    assert (code, shown.split(",")[0]) == (0, "serving: epoch 1")
    for part in (str(server.rank_pid(2)), server.incident["id"], "Ranks 0, 1, 2:"):
        assert part in shown
    with Launched("-m", "launcher", "status", "--port", server.port, "--watch", "--json") as watch:
        wait_for(lambda: watch.out.count("\n") >= 2)
        assert json.loads(watch.out.splitlines()[1]) == server.status()


def test_equal_stacks_are_shown_once_and_the_odd_one_first():
    stacks = {
        rank: f'Thread {rank} (idle): "MainThread"\n    {"odd" if rank == 2 else "wait"} (a.py:1)\n'
        for rank in range(4)
    }
    assert as_plain_text(grouped_stacks(stacks)) == "Rank 2:\n  odd (a.py:1)\nRanks 0, 1, 3:\n  wait (a.py:1)"


def test_a_report_passes_on_no_markup_and_no_escape_code():
    assert "[/bold] [2J" in as_plain_text(incident_report(incident(1, summary="[/bold]\x1b[2J")))


def test_the_folder_drops_its_oldest_incidents_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(incident_files, "MAX_FILES", 4)
    monkeypatch.setattr(incident_files, "MAX_BYTES", 50_000)
    folder = IncidentFolder(str(tmp_path))
    (tmp_path / "0-notes.json").write_text("mine")
    paths = [folder.write(incident(number)) for number in (1, 2, 3, 4, 5, 5, 6)]
    assert folder.files() == [paths[2], paths[3], paths[4], paths[6]]
    large = [folder.write(incident(number, summary="x" * 20_000)) for number in (7, 8, 9)]
    assert sorted(tmp_path.iterdir()) == [tmp_path / "0-notes.json", *large[1:]]


def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def fail(_fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder, first = IncidentFolder(str(tmp_path)), incident(1)
    path = folder.write(first)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        folder.write(incident(1, summary="More."))
    assert (list(tmp_path.iterdir()), read_incident(path)) == ([path], first)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"{", "not an incident"), (b"\xff[]", "not an incident"), (b'{"format_version": 2}', "Upgrade")],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, content, words):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(LockstepError, match=f"a.json.*{words}"):
        read_incident(tmp_path / "a.json")


def test_a_file_of_format_1_opens_whole():
    path = ROOT / "tests/data/incident-format-1.json"
    stored, opened = json.loads(path.read_text()), json.loads(msgspec.json.encode(read_incident(path)))
    assert {name: opened[name] for name in stored} == stored
    assert "Rank 1:" in as_plain_text(incident_report(read_incident(path)))


def test_only_a_sigkill_just_after_the_oom_count_rose_is_put_down_to_it(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/pod\n")
    events = tmp_path / "sys/fs/cgroup/pod/memory.events"
    events.parent.mkdir(parents=True)
    events.write_text("oom 3\noom_kill 3\n")
    monitor = OomMonitor(tmp_path)
    assert not monitor.explains(-signal.SIGKILL)
    events.write_text("oom 4\noom_kill 4\n")
    monitor.poll()
    assert (monitor.explains(-signal.SIGKILL), monitor.explains(-signal.SIGSEGV)) == (True, False)
    monitor.poll()
    assert not monitor.explains(-signal.SIGKILL)


def test_a_report_tells_the_choices_of_a_request_apart():
    rows = tuple(RequestRecord("abc", 7, 8, choice=choice) for choice in (0, 2))
    lines = [" ".join(line.split()) for line in as_plain_text(incident_report(incident(1, requests=rows))).splitlines()]
    assert [line for line in lines if line.startswith("abc")] == ["abc 7 1", "abc, choice 2 7 1"]


def test_incidents_with_recorded_prompts_do_not_fill_the_memory(tmp_path):
    log = IncidentStore(str(tmp_path))

    def kept_after(number, share):
        request = RequestRecord("abc", 0, 1, token_ids=(0,) * int(share * MAX_RECORDED_TOKENS))
        log.record(incident(number, step=number, requests=(request,)), is_quiet=True)
        return [each.step for each in log.all()]

    kept = [kept_after(*each) for each in [(1, 0.4), (2, 0.4), (2, 0.4), (3, 0.4), (4, 2), (5, 0), (6, 0)]]
    assert kept == [[1], [1, 2], [1, 2], [2, 3], [4], [5], [5, 6]]
