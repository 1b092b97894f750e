"""Run the GPU tests and the benchmark, and write a report. Nothing is downloaded.

    python -m benchmarks.gpu [--report gpu-report.md] [--only tests|speed] [-- further pytest flags]

The benchmark has the shape of Llama 3.1 8B, with random weights. It needs 24 GB on the GPU and 16 GB in $TMPDIR.
"""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu.checks import run_tests
from benchmarks.gpu.speed import measure_speed


def describe_machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    cards = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"# GPU report\n\n{cards}; CUDA {torch.version.cuda}, NCCL {nccl}, {libraries}.\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", choices=["tests", "speed"])
    parser.add_argument("pytest_flags", nargs="*")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU.")

    sections, have_passed = [describe_machine()], True
    try:
        if arguments.only != "speed":
            have_passed, section = run_tests(arguments.pytest_flags)
            sections.append(section)
        if arguments.only != "tests":
            sections.append(measure_speed())
    finally:
        arguments.report.write_text("\n".join(sections))
        print(*sections, f"This report is in {arguments.report}.", sep="\n")
    return 0 if have_passed else 1


sys.exit(main())
