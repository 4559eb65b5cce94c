#!/usr/bin/env bash
# Installs the wheel of `make wheel`, and then the last commit from its git URL, each in an
# environment that has nothing else. Set PYTHON to try another interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'echo "$0:$LINENO failed: $BASH_COMMAND" >&2' ERR
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
venv/bin/pip install --quiet --no-index "$root"/dist/whynan-*.whl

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

# Only what every Linux has may come from the system.
ldd venv/lib/*/site-packages/whynan/_core.*.so | grep '=>' | grep -v whynan.libs >from-system
if grep -Ev 'lib(c|m|gcc_s|stdc\+\+|z|pthread|dl|rt)\.so' from-system; then exit 1; fi

diagnose() {
  "$1/bin/whynan" check "$root/examples/exploded.log" >report || (($? == 1))
  grep -q 'divergence/loss-explodes' report
}
diagnose venv
echo "the wheel works without a framework or the system's libraries"

"${PYTHON:-python3}" -m venv from-git
from-git/bin/pip install --quiet "git+file://$root"
diagnose from-git
echo "an install from the git URL works"
