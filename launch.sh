#!/usr/bin/env bash
# Set up .venv if needed, then become `python -m launcher`.
set -euo pipefail
root=$(dirname "$(readlink -f "$0")")
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" -P -m launcher "$@"
