#!/usr/bin/env bash
# Make .venv with the tested versions, unless it is up to date. `setup.sh dev` adds the test tools, and
# `setup.sh clients` the libraries that tests/clients drives.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."

kind=${1:-base}
wanted=$({ pwd; cat pyproject.toml constraints.txt; } | sha256sum)
exec 9<pyproject.toml
flock 9 # two first launches at once share one install
stamps=(".venv/installed-$kind")
[[ $kind == clients ]] || stamps+=(.venv/installed-dev) # which has all the other extras
for stamp in "${stamps[@]}"; do
    if [[ -x .venv/bin/python && -f $stamp && $(<"$stamp") == "$wanted" ]]; then
        exit 0
    fi
done

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Lockstep needs Python 3.11 or newer. Name one with PYTHON=/path/to/python." >&2
    exit 1
fi
echo "Installing into $PWD/.venv; the first time takes a few minutes." >&2
[[ -x .venv/bin/pip && -x .venv/bin/python ]] || "$python" -m venv --clear .venv
target=.
[[ $kind == base ]] || target=".[$kind]"
install=(.venv/bin/python -m pip install --disable-pip-version-check --constraint constraints.txt)
[[ $kind != clients ]] || install+=(--no-compile) # most of their modules are never imported
"${install[@]}" --editable "$target" >&2
# The tests read TRL's copies of real chat templates. They never import it, and so need none of its dependencies.
[[ $kind != dev ]] || "${install[@]}" --no-deps --no-compile trl >&2
# Without this, a script beside a checkout named lockstep would import that folder instead of the package inside it.
pwd >"$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/lockstep-checkout.pth"
echo "$wanted" >".venv/installed-$kind"
