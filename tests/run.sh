#!/usr/bin/env bash
# Set up .venv if needed, then lint, check types and run the quick tests.
# A leading --all adds the slow tests, more random examples and a minute of the soak. Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
quick=(-m "not slow" --hypothesis-profile quick)
if [[ ${1:-} == --all ]]; then
    quick=()
    shift
fi
scripts/setup.sh dev
((${#quick[@]})) || scripts/setup.sh clients
SECONDS=0
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports
# Without bytecode, each of the hundreds of processes that the tests start would compile the source again.
unset PYTHONDONTWRITEBYTECODE
# Three workers, even on two cores: many tests mostly wait for a timeout.
.venv/bin/pytest --numprocesses 3 --durations 10 "${quick[@]}" "$@"
if ((${#quick[@]} == 0)); then
    .venv/bin/python -m benchmarks.soak --minutes 1 --profile tiny
    echo "The full run took $SECONDS s."
else
    echo "The quick run took $SECONDS s. Its budget is 300 s on two idle cores; see CONTRIBUTING.md."
fi
