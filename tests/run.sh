#!/usr/bin/env bash
# Set up .venv if needed, then lint, check types and test. Arguments go to pytest, except a leading --all.
# That adds the tests that emulate other hardware, and a minute of the soak.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
selection="not emulated"
if [[ ${1:-} == --all ]]; then
    selection=""
    shift
fi
scripts/setup.sh dev
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports
# The tests start hundreds of processes, which would each compile the source under PYTHONDONTWRITEBYTECODE.
.venv/bin/python -m compileall -q client engine_proc engine_wire launcher workers
# Three, even on two cores: many tests mostly wait for a timeout.
.venv/bin/pytest --numprocesses 3 --dist loadfile -m "$selection" "$@"
if [[ -z $selection ]]; then
    .venv/bin/python -m benchmarks.soak --minutes 1 --profile tiny
fi
