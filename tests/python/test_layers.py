"""The check of the layers, which `make lint` runs."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("folder", "header", "complaint"),
    [
        ("scan", "rules/catalog.h", ""),
        ("scan", "scan/reader.h", ""),
        ("scan", "repair/change.h", "src/scan/a.cc:1: `scan` may not include `repair`"),
        ("blame", "report/json.h", "`blame` may not include `report`"),
        ("rules", "io/text.h", "`rules` may not include `io`"),
        ("rules", "../io/text.h", "must not start with `..`"),
        ("unlisted", "base/text.h", "`unlisted` has no layer"),
    ],
)
def test_a_folder_includes_only_lower_layers(tmp_path, folder, header, complaint):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    (tmp_path / "src" / folder).mkdir(parents=True)
    (tmp_path / "src" / folder / "a.cc").write_text(f'#include "{header}"\n')
    command = [sys.executable, ROOT / "scripts" / "layers.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == (1 if complaint else 0)
    assert complaint in done.stderr
