"""Time `whynan check` on large logs beside `grep -ciE 'nan|inf'`, and measure its peak memory.

Each log is written to a temporary folder, and ends with a NaN that the check has to find.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROUNDS = 3


def plain(step: int, loss: float) -> str:
    return f"iter {step}: loss {loss:.4f}, time 61.02ms, mfu 6.10%\n"


def logger(step: int, loss: float) -> str:
    return (
        f"2024/04/19 10:13:06 - trainer - INFO - Iter(train) [{step}/90000000]  lr: 1.0000e-03  "
        f"eta: 0:04:21  time: 0.2358  memory: 3874  loss: {loss:.4f}  loss_cls: {loss / 3:.4f}  "
        f"acc: 87.6281  loss_bbox: {loss * 2 / 3:.4f}\n"
    )


def bar(step: int, loss: float) -> str:
    frame = f"\r 40%|████      | {step}/90000000 [00:07<00:10, 11.25it/s, loss={loss:.3f}]"
    return frame + ("\n" if step % 1000 == 0 else "")


def chatty(step: int, loss: float) -> str:
    noise = f"[rank{step % 8}]: loader.py: fetched shard {step % 977} from the cache, 64 records\n"
    return noise * 9 + f"[rank0]: step={step} loss={loss:.4f} grad_norm=0.8312\n"


def write_log(path: Path, record: Callable[[int, float], str], size: int) -> int:
    """Returns the step at which the loss is NaN."""
    noise = random.Random(0)
    step = 0
    with path.open("wb") as log:
        while log.tell() < size:
            steps = range(step, step + 1000)
            log.write("".join(record(at, 2 + noise.random() / 4) for at in steps).encode())
            step = steps.stop
        log.write(record(step, float("nan")).encode())
    return step


def measure(command: list[str], output: Path) -> tuple[float, float]:
    """The best time of several rounds in seconds, and the peak resident memory in MB."""
    times, peaks = [], []
    for _ in range(ROUNDS):
        with output.open("wb") as sink:
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=sink, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            times.append(time.perf_counter() - start)
        process.returncode = os.waitstatus_to_exitcode(status)
        peaks.append(usage.ru_maxrss / 1024)
    return min(times), max(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--whynan", default=str(Path(sys.executable).with_name("whynan")))
    options = parser.parse_args()
    columns = ("whynan, s", "grep, s", "ratio", "peak RSS, MB")
    print(f"{f'{options.megabytes} MB':<10}" + "".join(f"{column:>15}" for column in columns))
    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder, "train.log"), Path(folder, "output")
        for record in (plain, logger, bar, chatty):
            step = write_log(log, record, options.megabytes * 1_000_000)
            seconds, peak = measure([options.whynan, "check", "--json", "-", str(log)], output)
            found = json.loads(output.read_text())["findings"][0]["where"][0]["step"]
            if found != step:
                raise SystemExit(f"the NaN is at step {step}, but whynan says {found}")
            peer, _ = measure(["grep", "-ciE", "nan|inf", str(log)], output)
            figures = (seconds, peer, seconds / peer, peak)
            print(f"{record.__name__:<10}" + "".join(f"{it:>15.2f}" for it in figures), flush=True)


if __name__ == "__main__":
    main()
