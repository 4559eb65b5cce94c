"""Check that each C++ folder includes only the lower layers of docs/architecture.md."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

PAGE = "docs/architecture.md"
ROW = re.compile(r"^\| (\d+) \| `(?:\w+/)?(\w+)/` \|", re.MULTILINE)
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([\w.]+)/')
# Rules judge evidence, and never read a file.
FORBIDDEN = {("rules", "io"), ("rules", "formats")}


def sources(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield each C++ file with the name of its folder."""
    for folder in sorted([root / "bindings", *root.glob("src/*"), *root.glob("include/*")]):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".cc", ".h"):
                yield folder.name, path


def breaks(root: Path) -> Iterator[str]:
    layers = {folder: int(layer) for layer, folder in ROW.findall((root / PAGE).read_text("utf-8"))}
    for own, path in sources(root):
        name = path.relative_to(root)
        if own not in layers:
            yield f"{name}: `{own}` has no layer in {PAGE}"
            continue
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
            include = INCLUDE.match(line)
            other = include[1] if include else own
            if other == "..":
                yield f"{name}:{number}: an include must not start with `..`"
            elif other == own or other not in layers:
                continue
            elif layers[other] >= layers[own] or (own, other) in FORBIDDEN:
                yield f"{name}:{number}: `{own}` may not include `{other}`; see {PAGE}"


if __name__ == "__main__":
    sys.exit("\n".join(breaks(Path(sys.argv[1] if sys.argv[1:] else "."))) or 0)
