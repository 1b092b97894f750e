"""No file imports a test module or a conftest. What tests share belongs in tests/support."""

import ast

import pytest

from tests.support.servers import ROOT


def imports_a_test(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
    return any(part.startswith("test_") or part == "conftest" for name in names for part in name.split("."))


def test_no_file_imports_a_test_module():
    paths = [path for folder in ("tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    assert [str(path.relative_to(ROOT)) for path in paths if imports_a_test(path.read_text())] == []


@pytest.mark.parametrize(
    "source", ["import tests.api.test_a", "from tests.api.test_a import b", "from . import test_a", "import conftest"]
)
def test_each_form_of_import_is_found(source):
    assert imports_a_test(source)
