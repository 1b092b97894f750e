import tomllib

import setuptools

from launcher.reference import render
from tests.support.servers import ROOT


def test_the_options_page_is_current():
    assert (ROOT / "docs/options.md").read_text() == render()


def test_every_package_is_in_the_distribution():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    folders = {path.parent for root in tools["importlinter"]["root_packages"] for path in (ROOT / root).rglob("*.py")}
    found = setuptools.find_packages(ROOT, include=tools["setuptools"]["packages"]["find"]["include"])
    assert {".".join(folder.relative_to(ROOT).parts) for folder in folders} == set(found)
