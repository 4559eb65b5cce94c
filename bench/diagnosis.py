"""From the start of a bad step to the written report, with its capsule and its verified fix."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rows import pinned, print_row

ROUNDS = 2


def steps_to_report(model: str) -> tuple[float, float]:
    """Also the seconds of a healthy step."""
    script = Path(__file__).with_name("bad_step.py")
    command = [sys.executable, "-m", "whynan", "run", "--json", "report.json", str(script), model]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        report = Path(folder, "report.json")
        finding = json.loads(report.read_text())["findings"][0]
        end = report.stat().st_mtime
    if finding["rule"] != "domain/log-of-zero" or not finding["fixes"][0]["verified"]:
        raise SystemExit(f"{model} got the wrong diagnosis:\n{done.stderr}")
    starts = [float(line) for line in done.stdout.split()]
    step = statistics.median(later - earlier for earlier, later in zip(starts[1:], starts[2:]))
    return (end - starts[-1]) / step, step


def main() -> None:
    for model in ("ResNet-50", "GPT-2"):
        with pinned(2):
            counts, steps = zip(*(steps_to_report(model) for _ in range(ROUNDS)))
        note = f"a step takes {statistics.median(steps):.2f} s"
        print_row(f"bad step to report: {model} / a step", counts, at_most=20, note=note)
