#!/usr/bin/env bash
# Builds into dist/ a wheel that carries the C++ libraries that it needs.
# Set PYTHON to build for another interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"${PYTHON:-python3}" -m venv "$scratch/venv"
PATH=$scratch/venv/bin:$PATH
pip install --quiet auditwheel patchelf
pip wheel --quiet --no-deps --wheel-dir "$scratch" .
rm -f dist/whynan-*.whl
auditwheel repair --wheel-dir dist "$scratch"/whynan-*.whl
