"""Runs the GPU tests, and reports what they measured."""

import collections
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

_ROOT = Path(__file__).resolve().parents[2]
_TESTS = ("tests/gpu", "tests/kernels/test_triton_kernels.py", "tests/kernels/test_triton_sampler.py")
_OUTCOMES = {"failure": "FAILED", "error": "FAILED", "skipped": "skipped"}


def run_tests(flags: Sequence[str]) -> tuple[bool, str]:
    """Return whether they passed, and a section of the report."""
    with tempfile.NamedTemporaryFile(suffix=".xml") as results:
        options = ["--gpu", f"--junitxml={results.name}", "-o", "junit_family=xunit1", *flags]
        exit_code = subprocess.call([sys.executable, "-m", "pytest", *options, *_TESTS], cwd=_ROOT)
        cases = list(ElementTree.parse(results.name).iter("testcase"))

    counts: collections.Counter[str] = collections.Counter()
    lines = []
    for case in cases:
        outcome = next((_OUTCOMES[child.tag] for child in case if child.tag in _OUTCOMES), "passed")
        notes = " ".join(f"{each.get('name')}: {each.get('value')}" for each in case.iter("property"))
        counts[outcome] += 1
        if outcome != "passed" or case.attrib["classname"].startswith("tests.gpu."):
            lines.append(f"| `{case.get('name')}` | {outcome} | {' '.join(notes.split())} |")
    total = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    head = ["## Tests\n", f"{total}. Kernel tests that passed are not listed.\n", "| test | | seen |", "|---|---|---|"]
    return exit_code == 0, "\n".join([*head, *sorted(lines), ""])
