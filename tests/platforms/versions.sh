#!/usr/bin/env bash
# Runs the quick tests and PyTorch's on the oldest and the newest Python and PyTorch that we declare.
# Needs uv, which finds or fetches each Python. PyTorch from PyPI takes several GB.
set -euo pipefail
cd "$(dirname "$0")/../.."

check() {
  local venv=.venv-$1
  # The test extra pins the PyTorch that CI uses. The oldest Inductor imports setuptools.
  uv venv -q --allow-existing --python "$2" "$venv"
  uv pip install -q --python "$venv" --override <(echo "$3") -e ".[test]" setuptools
  "$venv/bin/python" -c "import sys, torch; print('Python', sys.version.split()[0], 'PyTorch', torch.__version__)"
  "$venv/bin/python" -m pytest -q -n auto -m quick
  "$venv/bin/python" -m pytest -q -n auto -m "not sweep" tests/takeput/pytorch tests/takeput/backend
}

for end in ${@:-oldest newest}; do
  case $end in
    oldest) check oldest 3.10 "torch==2.9.*" ;;
    newest) check newest 3.14 "torch==2.16.*" ;;
    *) echo "usage: $0 [oldest] [newest]" >&2; exit 2 ;;
  esac
done
