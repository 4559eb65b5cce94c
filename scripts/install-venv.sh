#!/usr/bin/env bash
# Makes .venv, with whynan as an editable install and the extras named as arguments.
# Does nothing while the [project] tables of pyproject.toml stay as they were.
set -euo pipefail
cd "$(dirname "$0")/.."

extras=$(IFS=,; echo "$*")
stamp=.venv/installed-$extras
wanted=$(pwd; sed '/^\[tool\./,$d' pyproject.toml)
[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit 0

echo "Installing whynan[$extras] in .venv"
[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
# pip only links the Python sources. `make build` compiles the module, incrementally.
.venv/bin/pip install --quiet --editable ".[$extras]" \
  --config-settings wheel.cmake=false --config-settings editable.mode=inplace
echo "$wanted" >"$stamp"
