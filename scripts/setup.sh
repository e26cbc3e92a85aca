#!/usr/bin/env bash
# Installs Tercet, editable and with its test tools, into .venv. Does nothing if .venv is up to date.
# Set PYTHON to choose the interpreter (3.11 or newer).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The stamp is written last, so an interrupted install is taken up again.
wanted=$(cat requirements.txt constraints.txt pyproject.toml | cksum)
if [[ -f .venv/installed && $(<.venv/installed) == "$wanted" ]]; then
  exit 0
fi
echo "Installing Tercet into $PWD/.venv" >&2
"${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
echo "$wanted" >.venv/installed
