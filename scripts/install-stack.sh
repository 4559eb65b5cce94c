#!/usr/bin/env bash
# Usage: install-stack.sh FOLDER REQUIREMENTS PYTHON
# Makes an environment in FOLDER with the packages of REQUIREMENTS, unless it has them already.
# whynan is not installed there but linked, so that several checkouts can take turns with it.
set -euo pipefail
folder=$1 requirements=$2 python=$3
checkout=$(cd "$(dirname "$0")/.." && pwd)

[[ -x $folder/bin/pip ]] || "$python" -m venv "$folder"
folder=$(cd "$folder" && pwd)
if ! cmp --silent "$requirements" "$folder/installed.txt"; then
  echo "Installing $requirements in $folder"
  # Most of these packages' modules are never imported, so compiling them all would waste minutes.
  "$folder/bin/pip" install --quiet --no-compile --requirement "$requirements"
  cp "$requirements" "$folder/installed.txt"
fi

packages=$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$checkout/python" >"$packages/whynan.pth"
cat >"$folder/bin/whynan" <<END
#!$folder/bin/python
import sys

from whynan._cli import main

sys.exit(main())
END
chmod +x "$folder/bin/whynan"
