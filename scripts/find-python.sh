#!/usr/bin/env bash
# Usage: find-python.sh VERSION
# Prints the path of that Python, which is on the PATH or among those of pyenv.
set -euo pipefail
shopt -s nullglob
version=$1

for python in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
  # A shim of pyenv is on the PATH even where it refuses to run.
  "$python" -c 'import sys; print(sys.executable)' 2>/dev/null && exit 0
done
echo "Python $version is neither on the PATH nor in pyenv. Install it: pyenv install $version" >&2
exit 1
