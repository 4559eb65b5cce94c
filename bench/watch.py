"""What the watch costs, beside a plain run and `detect_anomaly`.

    python bench/watch.py [--rounds N] [SCRIPT [ARGS...]]

Each round runs a training script once in each way, in a process of its own and on one core. The
script must print, as its last line, JSON with `mean_s_per_step` and `final_loss`. Without one, the
loops of `bench/loops.py` are timed.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

WHYNAN = [sys.executable, "-m", "whynan", "run"]


class Peer(NamedTuple):
    name: str
    flag: str  # It makes the script turn the peer on.
    time_key: str


def measure(command: list[str], time_key: str) -> tuple[float, float]:
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    result = json.loads(output.splitlines()[-1])
    return result[time_key], result["final_loss"]


def compare(script: list[str], rounds: int, peer: Peer) -> None:
    ways = {
        "whynan": [*WHYNAN, *script],
        peer.name: [sys.executable, *script, peer.flag],
    }
    plain_times = []
    ratios: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(rounds):
        plain_time, plain_loss = measure([sys.executable, *script], peer.time_key)
        plain_times.append(plain_time)
        for way, command in ways.items():
            time, loss = measure(command, peer.time_key)
            if way == "whynan" and loss != plain_loss:
                sys.exit(f"{way} changed the final loss from {plain_loss} to {loss}")
            ratios[way].append(time / plain_time)
    spreads = [
        f"{way} {statistics.median(found):.3f}x ({min(found):.3f} to {max(found):.3f})"
        for way, found in ratios.items()
    ]
    step = statistics.median(plain_times) * 1e3
    print(f"{script[-1]}: plain {step:.2f} ms a step, {', '.join(spreads)}", flush=True)


def main(description: str, peer: Peer, loops_file: str, names: tuple[str, ...]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    loops = str(Path(__file__).with_name(loops_file))
    own = [[loops, name] for name in names]
    for script in [options.script] if options.script else own:
        compare(script, options.rounds, peer)


if __name__ == "__main__":
    peer = Peer("detect_anomaly", "--anomaly", time_key="mean_s_per_step")
    main(__doc__, peer, "loops.py", ("mlp", "convnet", "transformer"))
