"""A wheel that pip builds from a git URL, installed where the checkout cannot be seen."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from engine_wire.system.resources import cache_folder
from tests.support.marks import slow
from tests.support.servers import COMPLETIONS, ROOT, Launched, Server

PACKAGES = ("client", "engine_proc", "engine_wire", "launcher", "lockstep", "workers")
SCRIPT = """
import sys
from client import Engine, SamplingParams
with Engine(sys.argv[1], tp=2) as engine:
    [result] = engine.generate("a", SamplingParams(guided_regex="ab"))
    print(result.outputs[0].text.strip(), sys.modules["client"].__file__)
"""
BESIDE_THEIRS = """
import importlib.resources, pickle, sys
import client, workers
from lockstep import Engine, SamplingParams
with Engine(sys.argv[1], tp=2) as engine:
    [result] = engine.generate("a", SamplingParams(guided_regex="ab"))  # which starts the grammar checker too
assert pickle.loads(pickle.dumps(result)) == result
assert importlib.resources.files("lockstep._client.http.page").joinpath("live.html").is_file()
print(result.outputs[0].text.strip(), client.OWNER, workers.OWNER)
"""
LEAVES_THEIRS_ALONE = """
import sys
import {}
from lockstep import *
assert (client.OWNER, Engine.__module__) == ("user", "lockstep._client.engine")
print(*[name for name in sys.modules if name.startswith(("client.", "workers"))])
"""


def run(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-index", "--no-cache-dir")


def files_under(folder):
    return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def sources():
    """What a commit of the working tree would hold."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def wheel(sources, tmp_path_factory):
    repository, wheels = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("wheels")
    for name in sources:
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    # In a hook, git's variables would point these commands at the checkout.
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for words in (["init"], ["add", "."], ["commit", "--message=sources"]):
        run("git", "-c", "user.name=test", "-c", "user.email=", *words, cwd=repository, env=env)
    pip("wheel", f"git+{repository.as_uri()}", "--no-build-isolation", "--wheel-dir", wheels)
    shutil.rmtree(repository)
    [path] = wheels.iterdir()
    return path


@pytest.fixture(scope="module")
def install(wheel, tmp_path_factory):
    """Its dependencies are ours. Python reads no .pth file in a folder that one adds, so the checkout stays unseen."""
    folder = tmp_path_factory.mktemp("install")
    venv.create(folder, symlinks=True)
    pip("--python", folder / "bin/python", "install", wheel)
    (packages_of(folder) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    (folder / "bin/py-spy").symlink_to(Path(sysconfig.get_path("scripts"), "py-spy"))
    return folder


def packages_of(install):
    return Path(sysconfig.get_path("purelib", vars={"base": install}))


@pytest.fixture(autouse=True)
def no_python_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def crowded(tmp_path):
    """A user's folder, with modules that have our names."""
    (folder := tmp_path / "crowded").mkdir()
    for name in ("client", "workers"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('their {name}')")
    return folder


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(wheel, sources):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {name for name in sources if name.split("/")[0] in PACKAGES}


def test_the_install_cannot_see_the_checkout(install):
    script = "import importlib.util as u, sys; print(*(getattr(u.find_spec(n), 'origin', None) for n in sys.argv[1:]))"
    found = run(install / "bin/python", "-P", "-c", script, *PACKAGES).split()
    assert found == [str(packages_of(install) / name / "__init__.py") for name in PACKAGES]


@pytest.mark.slow
def test_it_serves_from_a_crowded_folder_and_writes_nothing_to_the_install(install, tiny, crowded):
    before = files_under(install)
    with Server(tiny, "--tp", 2, python=install / "bin/python", cwd=crowded) as server:
        assert server.ready().post(COMPLETIONS, prompt="a", max_tokens=4, ignore_eos=True)["usage"]["total_tokens"] == 6
        asked = run(install / "bin/lockstep", "status", "--port", server.port, "--stacks", "--json", cwd=crowded)
        status = json.loads(asked)
        assert status["backends"]["kernels"] == "numba"
        assert "rank.py" in status["stacks"]["1"]
        # They hold no PYTHONPATH, and so they can find only the install.
        assert not any("PYTHONPATH" in process.environ() for process in server.processes())
        server.process.terminate()
        assert server.finish(20) == 0
    assert files_under(install) == before


@pytest.mark.slow
def test_kernels_are_compiled_into_the_users_cache(install, tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    script = """
from workers.backends.cpu.compilation import Formats, signatures
kernel, signature = signatures(Formats("float32", "float32"))["progress"]
kernel.compile(signature)
print(len(kernel.stats.cache_hits))
"""
    before = files_under(install)
    assert run(install / "bin/python", "-P", "-c", script) == "0\n"
    assert list(cache_folder().glob("kernels/*/progress.set_layer*.nbc"))
    assert files_under(install) == before
    assert run(sys.executable, "-P", "-c", script) == "1\n", "the checkout has the same sources, and so shares it"


@pytest.mark.slow
def test_a_script_may_run_from_a_crowded_folder_and_have_a_workers_py_beside_it_and_on_pythonpath(
    install, tiny, crowded, tmp_path
):
    shutil.copy(crowded / "workers.py", tmp_path)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with Launched(script, tiny, python=install / "bin/python", cwd=crowded, env={"PYTHONPATH": str(tmp_path)}) as user:
        assert user.finish() == 0
        assert user.out == f"ab {packages_of(install)}/client/__init__.py\n"


def test_the_command_survives_a_crowded_folder_on_pythonpath(install, crowded):
    env = os.environ | {"PYTHONPATH": str(crowded)}
    assert run(install / "bin/lockstep", "incidents", "--incident-dir", crowded, env=env).startswith("No incidents")


@pytest.mark.parametrize("arguments", [["script.py"], ["-m", "script"], ["-c", "import script"]])
def test_a_client_py_that_python_puts_first_is_the_users(install, crowded, arguments):
    (crowded / "script.py").write_text("import client")
    done = subprocess.run([install / "bin/python", *arguments], cwd=crowded, capture_output=True, text=True)
    assert done.stderr == "their client\n"


def test_safe_path_lets_a_script_beside_a_client_py_import_ours(install, crowded):
    (crowded / "script.py").write_text("from client import Engine; print(Engine.__name__)")
    assert run(install / "bin/python", "-P", "script.py", cwd=crowded) == "Engine\n"


def test_lockstep_is_the_client_package_if_nothing_shadows_that(install, tmp_path):
    script = "import lockstep, client; print(lockstep.Engine is client.Engine, lockstep.__file__)"
    out = run(install / "bin/python", "-c", script, cwd=tmp_path)
    assert out == f"True {packages_of(install)}/lockstep/__init__.py\n"


def test_lockstep_generates_beside_the_users_client_and_workers_also_on_pythonpath(install, tiny, tmp_path):
    for name in ("client", "workers"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'")
    (script := tmp_path / "script.py").write_text(BESIDE_THEIRS)
    with Launched(script, tiny, python=install / "bin/python", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}) as user:
        assert user.finish() == 0
        assert user.out == "ab user user\n"


@pytest.mark.parametrize(
    ("theirs", "place", "imports"),
    [
        ("client.py", "script", "lockstep, client"),
        *slow(
            ("client.py", "cwd", "client, lockstep"),
            ("client.py", "pythonpath", "lockstep, client"),
            ("client/__init__.py", "script", "client, lockstep"),
            ("client/__init__.py", "cwd", "lockstep, client"),
        ),
    ],
)
def test_lockstep_leaves_the_users_client_alone(install, tmp_path, theirs, place, imports):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("OWNER = 'user'")
    (script := tmp_path / "script.py").write_text(LEAVES_THEIRS_ALONE.format(imports))
    arguments = [script] if place == "script" else ["-c", script.read_text()]
    env = os.environ | ({"PYTHONPATH": str(tmp_path)} if place == "pythonpath" else {})
    assert run(install / "bin/python", *arguments, cwd=tmp_path if place == "cwd" else install, env=env) == "\n"


def test_lockstep_can_be_imported_while_client_is_a_mock(install):
    script = "import sys; sys.modules['client'] = mock = object(); import lockstep, client; print(client is mock)"
    assert run(install / "bin/python", "-P", "-c", script) == "True\n"
