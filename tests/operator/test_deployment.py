"""The files in deploy/, as far as they can be checked without systemd or a cluster, and the key as a variable."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import yaml

from client.server.api_keys import API_KEY_VARIABLE, VLLM_KEY_VARIABLE, find_api_keys
from launcher import cli
from tests.support.servers import ROOT, Server, sabotaged, wait_for

DEPLOY = ROOT / "deploy"
UNITS = ["lockstep.service", "lockstep-live.service", "lockstep-live.timer"]
LONGEST_RECOVERY_S = 3  # on CPU
EXIT_S = 10  # after the drain: closing the engine, and flushing the last events


def unit(name):
    lines = (DEPLOY / name).read_text().replace("\\\n", " ").splitlines()
    return dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))


SERVICE, LIVE = unit("lockstep.service"), unit("lockstep-live.service")
DEPLOYMENT, KUBERNETES_SERVICE = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]
PROBES = {name: CONTAINER[f"{name}Probe"] for name in ("startup", "liveness", "readiness")}


def parsed(flags):
    return cli.parse(["serve", *flags])


def status_of(server, path):
    with contextlib.closing(server.send("GET", path)) as connection:
        return connection.getresponse().status


def probe_statuses(server):
    return {name: status_of(server, probe["httpGet"]["path"]) for name, probe in PROBES.items()}


def start_command(line, server):
    """Start a unit's command, with a fake systemctl that echoes its arguments."""
    *shell, script = shlex.split(line.replace("$$", "$").replace(":8000/", f":{server.port}/"))
    env = os.environ | {"MAINPID": str(server.process.pid), "no_proxy": "", "http_proxy": "unusable://"}
    script = f'systemctl() {{ echo "$@"; }}; {script}'
    return subprocess.Popen([*shell, script], env=env, stdout=subprocess.PIPE, text=True)


def test_the_unit_agrees_with_its_flags():
    arguments = parsed(shlex.split(SERVICE["ExecStart"])[1:])
    assert int(SERVICE["TimeoutStopSec"]) >= arguments.drain_timeout + EXIT_S
    assert Path(arguments.incident_dir).is_relative_to(f"/var/lib/{SERVICE['StateDirectory']}")
    assert SERVICE["Environment"] == f"HOME=/var/cache/{SERVICE['CacheDirectory']}"
    assert f"http://{arguments.host}:{arguments.port}/health" in SERVICE["ExecStartPost"]
    assert f"http://{arguments.host}:{arguments.port}/live" in LIVE["ExecStart"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="it needs systemd-analyze")
def test_systemd_has_no_complaint_about_the_units(tmp_path):
    for name in UNITS:  # it checks that the program exists
        (tmp_path / name).write_text((DEPLOY / name).read_text().replace("/opt/lockstep", sys.prefix))
    done = subprocess.run(["systemd-analyze", "verify", *UNITS], cwd=tmp_path, capture_output=True, text=True)
    # An unknown key is only a warning, and the host's own units may earn some.
    assert (done.returncode, [line for line in done.stderr.splitlines() if "lockstep" in line]) == (0, [])


def test_the_pod_agrees_with_its_flags():
    arguments, [port] = parsed(CONTAINER["args"]), CONTAINER["ports"]
    assert (arguments.host, arguments.port) == ("0.0.0.0", port["containerPort"])
    assert POD["metadata"]["annotations"]["prometheus.io/port"] == str(arguments.port)
    assert {probe["httpGet"]["port"] for probe in PROBES.values()} == {port["name"]}
    assert KUBERNETES_SERVICE["spec"]["ports"][0]["targetPort"] == port["name"]
    assert KUBERNETES_SERVICE["spec"]["selector"] == POD["metadata"]["labels"]

    sleep_s = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert POD["spec"]["terminationGracePeriodSeconds"] >= sleep_s + arguments.drain_timeout + EXIT_S
    assert (PROBES["readiness"]["failureThreshold"] - 1) * PROBES["readiness"]["periodSeconds"] > LONGEST_RECOVERY_S

    variables = {each["name"]: each for each in CONTAINER["env"]}
    assert "secretKeyRef" in variables[API_KEY_VARIABLE]["valueFrom"]
    mounts = {each["name"]: each["mountPath"] for each in CONTAINER["volumeMounts"]}
    assert set(mounts) == {each["name"] for each in POD["spec"]["volumes"]}
    assert {variables["HOME"]["value"], os.path.dirname(arguments.incident_dir)} <= set(mounts.values())


@pytest.fixture
def lockstep(monkeypatch, capsys):
    def lockstep(*words, key, variable=API_KEY_VARIABLE):
        monkeypatch.setenv(variable, key)
        monkeypatch.setattr(sys, "argv", ["lockstep", *map(str, words)])
        try:
            code = cli.main()
        except SystemExit as exit:
            code = exit.code
        return code, "".join(capsys.readouterr())

    return lockstep


def test_the_probes_need_no_key_and_follow_the_server_from_loading_to_draining(tiny, lockstep):
    env = sabotaged("load:sleep_for_ever:0") | {API_KEY_VARIABLE: "sesame\n"}
    with Server(tiny, "--drain-timeout", 200, env=env) as server:
        stuck = server.named("lockstep-rank0")
        with start_command(SERVICE["ExecStartPost"], server) as starting:
            assert probe_statuses(server) == {"startup": 200, "liveness": 200, "readiness": 503}
            with start_command(LIVE["ExecStart"], server) as watching:
                assert (watching.stdout.read(), watching.wait()) == ("", 0)
            assert starting.poll() is None
            (server.folder / "healthy").touch()
            stuck.kill()
            assert starting.wait() == 0
        assert probe_statuses(server) == {"startup": 200, "liveness": 200, "readiness": 200}
        assert status_of(server, POD["metadata"]["annotations"]["prometheus.io/path"]) == 200

        assert status_of(server, "/status") == 401
        assert lockstep("status", "--port", server.port, key="sesame")[0] == 0
        assert lockstep("incidents", "--port", server.port, "--api-key", "sesame", key="wrong")[0] == 0
        code, said = lockstep("status", "--port", server.port, key="wrong")
        assert code == 1
        assert API_KEY_VARIABLE in said

        request = {"model": server.model, "prompt": "a", "max_tokens": 60_000, "extra_body": {"ignore_eos": True}}
        stream = server.client("sesame").completions.create(**request, stream=True)
        server.process.terminate()
        wait_for(lambda: "Draining" in server.log)
        wait_for(lambda: probe_statuses(server) == {"startup": 200, "liveness": 200, "readiness": 503})
        server.process.terminate()
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
        assert server.finish(20) == 0
        assert "sesame" not in server.log


def test_the_units_give_up_on_a_launcher_that_is_gone():
    with Server("./no/such/folder") as server:
        assert server.finish() == 1
        with start_command(SERVICE["ExecStartPost"], server) as starting:
            assert starting.wait() == 1
        with start_command(re.sub(r"--retry \d+", "--retry 0", LIVE["ExecStart"]), server) as watching:
            assert watching.stdout.read() == "--no-block try-restart lockstep.service\n"


@pytest.mark.parametrize("key", ["", " \n", "open\nsesame"])
def test_an_unusable_key_in_the_environment_does_not_leave_a_server_open(lockstep, key):
    code, said = lockstep("--port", 0, "--model", "./no/such/folder", key=key)
    assert code == 1
    assert said.startswith(f"lockstep: error: {API_KEY_VARIABLE} is empty or")


def test_the_key_in_the_environment_is_not_in_the_help_and_does_not_make_incidents_ask_a_server(lockstep, tmp_path):
    code, said = lockstep("--help", key="sesame")
    assert (code, "sesame" in said, API_KEY_VARIABLE in said) == (0, False, True)
    code, said = lockstep("incidents", "--incident-dir", tmp_path, key="sesame")
    assert (code, said.startswith("No incidents in")) == (0, True)


@pytest.mark.slow
def test_vllms_variable_guards_a_server_and_the_commands_read_it(tiny, lockstep):
    with Server(tiny, env={VLLM_KEY_VARIABLE: "sesame"}) as server:
        assert status_of(server.ready(), "/v1/models") == 401
        assert [each.id for each in server.client("sesame").models.list()] == [server.model]
        for command in ("status", "incidents"):
            assert lockstep(command, "--port", server.port, key="sesame", variable=VLLM_KEY_VARIABLE)[0] == 0
        assert lockstep("status", "--port", server.port, key="wrong")[0] == 1  # ours wins
        assert lockstep("status", "--port", server.port, key='["sesame", "other"]')[0] == 0


@pytest.mark.parametrize(
    ("text", "keys"), [("a, b", ("a, b",)), ("[a]", ("[a]",)), ('["a", "b c"]\n', ("a", "b c")), ('[ "a" ]', ("a",))]
)
def test_a_variable_holds_one_key_or_a_json_list(monkeypatch, text, keys):
    monkeypatch.setenv(API_KEY_VARIABLE, text)
    assert find_api_keys(None) == keys


@pytest.mark.parametrize(
    ("flags", "variable", "key", "source"),
    [
        (["--api-key", "sesame", ""], API_KEY_VARIABLE, "fine", "--api-key"),
        ([], API_KEY_VARIABLE, '["sesame", ""]', API_KEY_VARIABLE),
        ([], API_KEY_VARIABLE, '["sesame", 1', API_KEY_VARIABLE),
        ([], API_KEY_VARIABLE, "[]", API_KEY_VARIABLE),
        ([], VLLM_KEY_VARIABLE, "", VLLM_KEY_VARIABLE),
    ],
)
def test_an_unusable_key_stops_the_start_without_showing_the_others(lockstep, flags, variable, key, source):
    code, said = lockstep("--port", 0, "--model", "./no/such/folder", *flags, key=key, variable=variable)
    assert (code, said.startswith(f"lockstep: error: {source} "), "sesame" in said) == (1, True, False)


@pytest.mark.parametrize("command", ["incidents", "replay"])
def test_a_commands_key_does_not_swallow_the_id_after_it(command):
    arguments = cli.parse([command, "--api-key", "sesame", "some-id"])
    assert (arguments.api_key, arguments.id) == ("sesame", "some-id")
