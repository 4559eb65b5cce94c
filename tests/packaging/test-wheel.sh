#!/usr/bin/env bash
# Builds the wheel and uses it in an environment that has nothing else.
# Set PYTHON to try another interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'echo "$0:$LINENO failed: $BASH_COMMAND" >&2' ERR
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"
venv/bin/pip install --quiet --no-index dist/whynan-*.whl

venv/bin/python - <<'PYTHON'
import importlib.util
from pathlib import Path

import whynan

assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("numpy")
found = whynan.stats([[1, 2], [float("nan"), 6]])
assert (found.nan, found.first_bad, found.mean) == (1, 2, 3), found
package = Path(whynan.__file__).parent
assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
assert len(list(package.glob("_core.*.so"))) == 1
PYTHON
venv/bin/whynan explain >rules
grep -q '[a-z]/[a-z]' rules
echo "$(basename dist/*.whl) works without a framework"
