"""The peak memory of a job with its diagnosis, beside that of the same job without whynan."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rows import print_row, ratios

# The gaps in the heap, and so the peak of a job, differ from one run to the next.
ROUNDS = 3
SHAPES = ("activations", "weights", "both", "logits", "checkpointed")
RULES = {"loss": "domain/log-of-zero", "gradient": "gradient/singular"}


def peak_of(*command: str, folder: str) -> int:
    """Above what the process held before it made its model."""
    done = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True)
    start, peak = map(int, done.stdout.split())
    return peak - start


def peaks_of(shape: str, fault: str) -> tuple[int, int]:
    job = (str(Path(__file__).with_name("failing_jobs.py")), shape, fault)
    with tempfile.TemporaryDirectory() as folder:
        plain = peak_of(*job, folder=folder)
        watched = peak_of("-m", "whynan", "run", "--json", "report.json", *job, folder=folder)
        finding = json.loads(Path(folder, "report.json").read_text())["findings"][0]
    if finding["rule"] != RULES[fault] or not finding["fixes"][0]["verified"]:
        raise SystemExit(f"{shape} with a bad {fault} got the wrong diagnosis:\n{finding}")
    return plain, watched


def main() -> None:
    for shape in SHAPES:
        for fault in RULES:
            plain, watched = zip(*(peaks_of(shape, fault) for _ in range(ROUNDS)))
            note = f"a plain run takes {statistics.median_low(plain) >> 20} MB"
            label = f"peak of a diagnosis: {shape}, bad {fault}"
            print_row(label, ratios(watched, plain), at_most=1.2, note=note)
