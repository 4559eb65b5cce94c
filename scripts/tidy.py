"""Run clang-tidy on the C++ files that changed, or on all of them.

"Changed" is relative to the first of these that exists:

1. `--base`;
2. the point where HEAD left its upstream branch, if HEAD is ahead of it;
3. the last commit that is 12 hours older than HEAD. A fresh clone, as in CI, does not know which
   commits are new, so it checks the latest stretch of work.

With none of them, every file counts as changed. A pass is remembered in the user's cache under a
hash of all that went into it, so the same input is never checked twice.

The static analyser takes longer than all the other checks together, so only `--analyse` runs it.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "dev"
# The build's compile commands, without GCC's precompiled headers, which clang cannot read.
COMMANDS = BUILD / "tidy" / "compile_commands.json"
PRECOMPILING = re.compile(r" -(fpch-preprocess|Winvalid-pch|include \S+cmake_pch\.hxx)")
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "whynan-tidy"
# Version 22 leaves system headers alone, and so takes a quarter of the time.
CLANG_TIDY = shutil.which("clang-tidy-22") or "clang-tidy-19"
OUR_FOLDERS = [ROOT / name for name in ("bindings", "include", "src", "tests")]
RECENT_SECONDS = 12 * 3600


@dataclass(frozen=True)
class Unit:
    """A source file, how it is compiled, and every file that it reads."""

    source: Path
    command: str
    inputs: frozenset[Path]


def output_of(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def git_answer(*arguments: str) -> str:
    """Git's output, or "" when it has no answer."""
    done = subprocess.run(["git", *arguments], cwd=ROOT, text=True, capture_output=True)
    return done.stdout.strip() if done.returncode == 0 else ""


def is_ours(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in OUR_FOLDERS)


def load_units() -> list[Unit]:
    inputs: dict[str, set[Path]] = {}
    for record in output_of("ninja", "-C", str(BUILD), "-t", "deps").split("\n\n"):
        head, *paths = record.splitlines()
        inputs[head.split(":")[0]] = {Path(os.path.normpath(BUILD / p.strip())) for p in paths}

    COMMANDS.parent.mkdir(exist_ok=True)
    COMMANDS.write_text(PRECOMPILING.sub("", (BUILD / COMMANDS.name).read_text()))
    units = []
    for entry in json.loads(COMMANDS.read_text()):
        source = Path(entry["file"]).resolve()
        if not is_ours(source):
            continue
        words = entry["command"].split()
        target = words[words.index("-o") + 1]
        if target not in inputs:
            sys.exit(f"{source} has not been compiled yet: run `make tidy`")
        settings = {folder / ".clang-tidy" for folder in source.parents}
        read = {*inputs[target], source, *(path for path in settings if path.exists())}
        units.append(Unit(source, entry["command"], frozenset(read)))
    return units


def default_base() -> str:
    head = git_answer("rev-parse", "HEAD")
    if not head:
        return ""
    fork = git_answer("merge-base", "HEAD", "@{upstream}")
    if fork and fork != head:
        return fork
    cutoff = int(output_of("git", "log", "-1", "--format=%ct")) - RECENT_SECONDS
    return output_of("git", "rev-list", "-1", "--first-parent", f"--min-age={cutoff}", "HEAD")


def changed_since(base: str) -> set[Path]:
    edited = output_of("git", "diff", "--name-only", "--relative", base, "--")
    added = output_of("git", "ls-files", "--others", "--exclude-standard")
    return {ROOT / name for name in (*edited.splitlines(), *added.splitlines())}


def select(units: list[Unit], changed: set[Path]) -> list[Unit]:
    """Each changed source, one reader of each changed header, and all under changed settings."""
    settings = {path for path in changed if path.name == ".clang-tidy"}
    chosen = [unit for unit in units if unit.source in changed or unit.inputs & settings]
    for header in sorted(path for path in changed if path.suffix == ".h" and path.exists()):
        readers = [unit for unit in units if header in unit.inputs]
        own = [unit for unit in readers if unit.source == header.with_suffix(".cc")]
        if not readers:
            print(f"clang-tidy: nothing includes {header.relative_to(ROOT)}, so it is not checked")
        elif not any(unit in chosen for unit in own or readers):
            chosen.append(min(own or readers, key=lambda unit: len(unit.inputs)))
    return chosen


@cache
def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def record_of(unit: Unit, checker: str) -> Path:
    """The file that exists if this very input has passed, in this checkout or another."""
    parts = [checker, unit.command, *sorted(digest_of(path) for path in unit.inputs)]
    return PASSES / hashlib.sha256("\n".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def check(unit: Unit, flags: list[str]) -> subprocess.CompletedProcess[str]:
    command = [CLANG_TIDY, *flags, "--quiet", "-p", str(COMMANDS.parent), str(unit.source)]
    return subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def check_all(units: list[Unit], flags: list[str], jobs: int) -> int:
    """Return the number of files that fail."""
    checker = " ".join([output_of(CLANG_TIDY, "--version"), *flags])
    records = {unit: record_of(unit, checker) for unit in units}
    due = [unit for unit in units if not records[unit].exists()]
    print(f"clang-tidy: {len(due)} to check, {len(units) - len(due)} passed before", flush=True)
    # The heaviest go first, so that no core is left waiting for one at the end.
    due.sort(key=lambda unit: len(unit.inputs), reverse=True)
    PASSES.mkdir(parents=True, exist_ok=True)
    failures = 0
    with ThreadPoolExecutor(jobs) as pool:
        running = {pool.submit(check, unit, flags): unit for unit in due}
        for future in as_completed(running):
            unit, done = running[future], future.result()
            if done.returncode == 0:
                records[unit].touch()
                print(f"  ok    {unit.source.relative_to(ROOT)}", flush=True)
            else:
                failures += 1
                print(f"  FAIL  {unit.source.relative_to(ROOT)}\n{done.stdout}", flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--all", action="store_true", help="check every file")
    scope.add_argument("--base", metavar="COMMIT", help="check what changed since COMMIT")
    scope.add_argument("--only", metavar="PATH", nargs="+", type=Path, help="check these files")
    parser.add_argument("--analyse", action="store_true", help="run the static analyser too")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()

    units = load_units()
    if options.only:
        chosen, reason = select(units, {path.resolve() for path in options.only}), "as named"
    elif not options.all and (base := options.base or default_base()):
        chosen, reason = select(units, changed_since(base)), f"changed since {base[:12]}"
    else:
        chosen, reason = units, "as asked" if options.all else "with no older commit to compare"
    print(f"clang-tidy: {len(chosen)} of {len(units)} files, {reason}")
    if options.only and not chosen:
        sys.exit("none of those files is part of the build")
    # The deep mode spends most of its time inside the standard library.
    shallow = ["-Xclang", "-analyzer-config", "-Xclang", "mode=shallow"]
    flags = [f"--extra-arg={word}" for word in shallow]
    if not options.analyse:
        print("clang-tidy: without the static analyser, which `make test-full` adds")
        flags = ["--checks=-clang-analyzer-*"]
    return 1 if check_all(chosen, flags, options.jobs) else 0


if __name__ == "__main__":
    sys.exit(main())
