"""The examples in the pages, taken from the pages. Each is run, or checked as far as it can be, or excused by name."""

import argparse
import json
import re
import runpy
import shutil
import subprocess
import sys

import pytest

from benchmarks.derived import write_adapter
from engine_wire.options.config import DEFAULT_MODEL, EngineConfig
from launcher import cli
from launcher.flags import read_flags
from tests.support import examples, trained
from tests.support.servers import CHAT, REAL_MODEL, ROOT, Launched, Server
from tests.support.vision_checkpoints import data_url, picture

ADDRESS = "127.0.0.1:8000"
COMMANDS = examples.commands()
PROGRAMS = [each for each in examples.blocks("python") if each.page != "docs/architecture.md"]  # that is an outline
LAUNCHES = [each for each in COMMANDS + examples.launcher_commands_in_prose() if each.launcher_arguments]
SERVERS = [each for each in LAUNCHES if each in COMMANDS and each.launcher_arguments[0] == "serve"]
FIRST_SERVER, *OTHER_SERVERS = (each for each in SERVERS if each.page != "docs/hosts.md")  # that needs a cluster
CURLS = [each for each in COMMANDS if each.text.startswith("curl ")]
BENCHMARKS = [each for each in COMMANDS if "python -m benchmarks." in each.text]
# Of these, only the files that they name are checked.
NOT_RUN = {
    "it is this suite": r"tests/run\.sh|(\.venv/bin/)?pytest ",
    "test_project.py compares its output": r"\.venv/bin/python -m launcher\.reference ",
    "test_packaging.py does it without an index": r"(/opt/lockstep/bin/)?pip (install|wheel) ",
    "it changes the host": r"useradd |python3 -m venv /opt|\(umask |cp deploy/|systemctl ",
    "it needs what is no dependency": r"docker |kubectl |lm_eval |git clone https://\S+/jsonschemabench ",
    "tests/hosts does it in namespaces": r"ray start ",
}


def each_of(found):
    assert found
    return pytest.mark.parametrize("example", found, ids=str)


def the_json_of(page):
    return json.loads(next(each for each in examples.blocks("json") if each.page == page).text)


def with_test_model(text):
    return text.replace(DEFAULT_MODEL, REAL_MODEL)


def serving(example, *more_flags, cwd=None):
    _, *flags = map(with_test_model, example.launcher_arguments)
    model = with_test_model(cli.parse(["serve", *flags]).model)
    return Server(model, *flags, "--port", 0, *more_flags, cwd=cwd)


def aimed_at(server, text):
    return with_test_model(text).replace(ADDRESS, f"127.0.0.1:{server.port}")


def run_curl(example, server):
    words = [aimed_at(server, word) for word in example.words]
    return subprocess.run([*words, "--fail", "--noproxy", "*"], cwd=server.folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def server():
    """The README's, for the examples that need one."""
    with serving(FIRST_SERVER, "--enable-fault-injection") as server:
        yield server.ready()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The reader's, with the adapters that the pages suppose."""
    folder = tmp_path_factory.mktemp("reader")
    write_adapter(REAL_MODEL, folder / "pirate-lora", 0, spread=0.01, target_modules=["q_proj"])
    shutil.copytree(folder / "pirate-lora", folder / "sql-lora")
    return folder


def test_no_example_is_overlooked():
    assert examples.languages() <= {"python", "sh", "bash", "json", "text", "toml", "yaml"}
    excused = [each for each in COMMANDS if re.match("|".join(NOT_RUN.values()), each.text)]
    assert [f"{each}: {each.text}" for each in COMMANDS if each not in LAUNCHES + CURLS + BENCHMARKS + excused] == []


@pytest.mark.slow
@each_of(PROGRAMS)
def test_a_program_runs_and_prints_what_it_says(example, server, folder, tmp_path):
    (script := tmp_path / "example.py").write_text(aimed_at(server, example.text))
    with Launched(script, cwd=folder, env={"no_proxy": "127.0.0.1"}) as program:
        assert program.finish(240) == 0
        assert "Traceback" not in program.log
        assert program.out.strip()
        assert not program.out.endswith("None")  # as from a chunk without content
        assert [promise for promise in example.promises if promise not in program.out] == [], program.out


@each_of(CURLS)
@pytest.mark.slow
def test_curl_gets_an_answer(example, server):
    assert ADDRESS in example.text
    done = run_curl(example, server)
    assert server.request("DELETE", "/faults")[0] == 200
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_readmes_curl_gives_the_same_sensible_answer_every_time(server):
    example = next(each for each in CURLS if each.page == "README.md")
    body = json.loads(example.words[-1])
    [choice] = json.loads(run_curl(example, server).stdout)["choices"]
    assert (body["temperature"], choice["finish_reason"]) == (0, "stop")
    assert choice["message"]["content"] == trained.chat(body["messages"]).text
    assert "Paris" in choice["message"]["content"]


@each_of([each for each in LAUNCHES if each in COMMANDS and each.launcher_arguments[0] == "generate"])
@pytest.mark.slow
def test_generate_gives_the_same_sensible_answer_every_time(example):
    arguments = cli.parse(example.launcher_arguments)
    assert arguments.temperature == 0
    with Launched("-m", "launcher", *example.launcher_arguments, "--model", REAL_MODEL) as run:
        assert run.finish(240) == 0
        assert run.out == trained.chat([{"role": "user", "content": arguments.text}]).text + "\n"
        assert "Paris" in run.out


@pytest.mark.slow
def test_the_status_has_the_fields_that_are_shown(server):
    def paths(value, path=""):
        if isinstance(value, dict):
            return {each for name in value for each in paths(value[name], f"{path}.{name}")}
        return paths(value[0], path) if isinstance(value, list) and value else {(path, type(value))}

    assert paths(the_json_of("docs/http.md")) <= paths(server.status())


@each_of(OTHER_SERVERS)
@pytest.mark.slow
def test_a_server_starts_and_each_of_its_models_answers(example, folder):
    message = {"role": "user", "content": "Hello"}
    if example.page == "docs/vision.md":  # its image is cut short
        message = the_json_of(example.page)
        message["content"][0]["image_url"]["url"] = data_url(picture(60, 40))
    with serving(example, cwd=folder) as server:
        models = [model["id"] for model in server.ready().get("/v1/models")[1]["data"]]
        assert models[0] == server.model
        for model in models:
            assert server.post(CHAT, model=model, messages=[message], max_tokens=1)["usage"]["completion_tokens"] == 1


@each_of(examples.blocks("yaml"))
def test_a_config_file_is_valid(example, tmp_path):
    (path := tmp_path / "serve.yaml").write_text(example.text)
    assert read_flags(cli.parse(["--config", str(path)]), EngineConfig).model != DEFAULT_MODEL


@each_of(LAUNCHES)
def test_the_launcher_takes_these_arguments(example, capsys):
    """Each command has tests of its own, which run it."""
    try:
        cli.parse(example.launcher_arguments)
    except SystemExit:
        said = capsys.readouterr()
        is_only_a_name = example not in COMMANDS and "the following arguments are required" in said.err
        assert is_only_a_name or "--help" in example.words, said.err


@each_of(BENCHMARKS)
def test_a_benchmark_takes_these_arguments(example, monkeypatch):
    """They take minutes, so each is stopped when it has read them."""
    parse = argparse.ArgumentParser.parse_args

    class ParsedError(Exception):
        pass

    def parse_and_stop(parser):
        raise ParsedError(parse(parser))

    module, *arguments = example.words[example.words.index("-m") + 1 :]
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    monkeypatch.delitem(sys.modules, module, raising=False)  # or runpy warns
    with pytest.raises(ParsedError):
        runpy.run_module(module, run_name="__main__")


@pytest.mark.parametrize("page", examples.PAGES)
def test_the_files_and_headings_that_a_page_names_exist(page):
    text = examples.PAGES[page]
    tops = "benchmarks|client|deploy|docs|engine_proc|engine_wire|launcher|tests|workers"
    paths = re.findall(rf"(?<=[` ])(?:{tops})/[\w/*-]*(?:\.\w+)?", text)
    assert [path for path in paths if not any(ROOT.glob(path))] == []
    for link, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / link if link else ROOT / page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], link


def test_the_names_in_the_recipes_are_in_the_files_that_they_give():
    places = re.findall(r"`(\w+)`\s+in\s+`([\w/]+\.py)`", examples.PAGES["CONTRIBUTING.md"])
    assert places
    assert [(name, path) for name, path in places if not re.search(rf"\b{name}\b", (ROOT / path).read_text())] == []
