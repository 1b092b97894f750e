import ast
import re
import tomllib

import setuptools

import client
import lockstep
from launcher.reference import render
from tests.support.servers import ROOT


def test_the_options_page_is_current():
    assert (ROOT / "docs/options.md").read_text() == render()


def test_every_package_is_in_the_distribution():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    folders = {path.parent for root in tools["importlinter"]["root_packages"] for path in (ROOT / root).rglob("*.py")}
    found = setuptools.find_packages(ROOT, include=tools["setuptools"]["packages"]["find"]["include"])
    assert {".".join(folder.relative_to(ROOT).parts) for folder in folders} == set(found)


def test_lockstep_exports_the_whole_api_at_run_time_and_to_type_checkers():
    assert lockstep.__all__ == client.__all__
    assert all(getattr(lockstep, name) is getattr(client, name) for name in client.__all__)
    declared = re.findall(r"from client import (\w+) as \1$", (ROOT / "lockstep/__init__.py").read_text(), re.MULTILINE)
    assert sorted(declared) == sorted(client.__all__)


def test_the_client_never_imports_itself_by_name():
    """That would find a user's client.py, beside which `lockstep` loads the package under another name."""

    def absolute_imports(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        return [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []

    offenders = [
        f"{path}:{node.lineno}"
        for path in (ROOT / "client").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if any(name.partition(".")[0] == "client" for name in absolute_imports(node))
    ]
    assert offenders == []
