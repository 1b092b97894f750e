"""`lockstep replay`, on the incidents of a real server."""

import json

import msgspec
import pytest

from client import SamplingParams
from client.incidents.replay import replay
from client.session import Session
from engine_wire.faults.incidents import Incident
from tests.support.checkpoints import edited_copy
from tests.support.marks import slow
from tests.support.servers import COMPLETIONS, Launched, Server, sabotaged, wait_for
from tests.support.streams import SeededStream

POISON = 17


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("incidents")


@pytest.fixture(scope="module")
def server(tiny, folder):
    flags = ["--enable-fault-injection", "--record-prompts", "--incident-dir", folder]
    with Server(tiny, "--tp", 2, *flags) as server:
        yield server.ready()


def replayed(incident, folder, *flags, **settings):
    wait_for((folder / f"{incident['id']}.json").exists)
    with Launched("-m", "launcher", "replay", incident["id"], "--incident-dir", folder, *flags, **settings) as command:
        return command.finish(), command.out, command.log


def caused(server, **fault):
    seen, stream = len(server.incidents()), SeededStream(server, 1).advance()
    server.inject(**fault)
    [incident] = wait_for(lambda: server.incidents()[seen:])
    stream.advance().disconnect()
    server.assert_idle()
    return incident


@pytest.mark.parametrize("fault", [{"kind": "crash", "rank": 1}, {"kind": "engine_raise"}], ids=["rank", "engine"])
@pytest.mark.slow
def test_a_fault_that_came_once_does_not_repeat(server, folder, fault):
    incident = caused(server, **fault)
    files = set(folder.iterdir())
    code, out, _ = replayed(incident, folder)
    assert (code, set(folder.iterdir())) == (0, files)
    assert "The fault does not repeat" in out


@pytest.mark.parametrize("kind", ["crash", *slow("nan")])
def test_a_poison_request_fails_again_at_another_tp_too(server, folder, kind):
    server.inject(kind=kind, rank=1, token=POISON)
    status, answer = server.request("POST", COMPLETIONS, {"prompt": [3, 4, POISON, len(kind)]})
    server.request("DELETE", "/faults")
    assert status == 500
    code, out, _ = replayed({"id": answer["error"]["incident"]}, folder, "--json", "--tp", 3)
    finding = json.loads(out)
    assert (code, finding["repeats"]) == (3, True)
    assert finding["row_errors"] if kind == "nan" else finding["new_incident"]["ranks"] == [1]


@pytest.mark.slow
def test_a_real_bug_repeats_at_its_own_token_and_no_longer_once_it_is_mended(tiny, tmp_path):
    bug = sabotaged("sampler:raise_error")
    with Server(tiny, "--record-prompts", "--incident-dir", tmp_path, env=bug) as server:
        body = {"prompt": [3, 4], "seed": 666, "max_tokens": 20, "ignore_eos": True}
        incident = {"id": server.ready().request("POST", COMPLETIONS, body)[1]["error"]["incident"]}
        code, out, _ = replayed(incident, tmp_path, env=bug)
        assert code == 3
        assert "ZeroDivisionError('planted')" in out
        assert replayed(incident, tmp_path)[0] == 0


@pytest.mark.slow
def test_a_request_is_replayed_without_defaults_that_it_never_had(server, tiny, tmp_path, monkeypatch):
    """As when the server ran with --generation-config vllm."""
    greedy = edited_copy(tiny, tmp_path / "greedy", "generation_config.json", do_sample=False, repetition_penalty=2.0)
    incident = msgspec.convert(
        server.get(f"/incidents/{caused(server, kind='raise')['id']}")[1], Incident, str_keys=True
    )
    steps, run = [], Session.replay
    monkeypatch.setattr(Session, "replay", lambda session, step: steps.append(step) or run(session, step))
    assert not replay(incident, {"model": greedy, "tp": 1, "incident_dir": tmp_path}).repeats
    [[row]] = [step.rows for step in steps]
    assert row.request.params == msgspec.convert(incident.requests[0].params, SamplingParams)


@pytest.mark.parametrize(
    ("edit", "words"), [({"token_ids": None}, "only with --record-prompts"), ({"end": 10**6}, "a row runs from")]
)
@pytest.mark.slow
def test_what_cannot_be_replayed_says_why(server, folder, tmp_path, edit, words):
    incident = server.get(f"/incidents/{caused(server, kind='raise')['id']}")[1]
    incident["requests"][0] |= edit
    (tmp_path / f"{incident['id']}.json").write_text(json.dumps(incident))
    code, _, log = replayed(incident, tmp_path)
    assert code == 1
    assert words in log
