#!/usr/bin/env bash
# Installs the development build, and uses it as another CMake project would.
set -euo pipefail
cd "$(dirname "$0")/../.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'echo "$0:$LINENO failed: $BASH_COMMAND" >&2' ERR

cmake --install build/dev --prefix "$scratch/prefix" >/dev/null
cmake -S tests/packaging/consumer -B "$scratch/build" -G Ninja \
  -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
cmake --build "$scratch/build"

printf 'a,b\n1,2\n3,inf\n5,6\n' >"$scratch/table.csv"
diff <("$scratch/build/consumer" "$scratch/table.csv") <(printf 'nan=1 first_bad=2 mean=3\nfailing')
"$scratch/prefix/bin/whynan" explain >"$scratch/rules"
grep -q '[a-z]/[a-z]' "$scratch/rules"
cmake -S . -B "$scratch/lacking" -DCMAKE_DISABLE_FIND_PACKAGE_simdjson=ON &>"$scratch/said" && exit 1
grep -q 'apt-get install libsimdjson-dev' "$scratch/said"
echo "find_package(whynan) and the installed binary work"
