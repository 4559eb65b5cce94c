"""What `whynan check` takes for a checkpoint of 2 GB, beside `cat` and loading it.

    python bench/checkpoints.py [--rounds N] [--whynan PATH] [--folder PATH]

The file is in the page cache. Times are the medians of rounds in which all commands take turns.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WRITE = """
import sys, torch
from safetensors.torch import save_file
path, dtype = sys.argv[1], getattr(torch, sys.argv[2])
weight = torch.randn((1 << 13) // dtype.itemsize, 1 << 12).to(dtype)
state = {f"layers.{index}.weight": weight.clone() for index in range(64)}
(save_file if path.endswith("safetensors") else torch.save)(state, path)
"""
LOAD = """
import sys, torch
from safetensors.torch import load_file
state = (load_file if sys.argv[1].endswith("safetensors") else torch.load)(sys.argv[1])
assert all(tensor.isfinite().all() for tensor in state.values())
"""


def measure(command: list[str]) -> tuple[float, float, float]:
    """Return the seconds that passed, the CPU seconds and the peak RSS in MB."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        raise SystemExit(f"{command[0]} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def compare(path: Path, whynan: str, rounds: int) -> None:
    ways = {
        "cat": ["cat", str(path)],
        "whynan": [whynan, "check", str(path)],
        "load and isfinite": [sys.executable, "-c", LOAD, str(path)],
    }
    samples = [[measure(command) for command in ways.values()] for _ in range(rounds)]
    for way, figures in zip(ways, zip(*samples)):
        passed, cpu, memory = map(statistics.median, zip(*figures))
        print(f"{path.name:22} {way:18} {passed:6.2f} s {cpu:6.2f} s CPU {memory:6.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--whynan", default="build/dev/whynan")
    parser.add_argument("--folder")
    options = parser.parse_args()
    for name in ("float32.safetensors", "bfloat16.safetensors", "float32.pt"):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path = Path(folder, name)
            subprocess.run([sys.executable, "-c", WRITE, path, path.stem], check=True)
            compare(path, options.whynan, options.rounds)


if __name__ == "__main__":
    main()
