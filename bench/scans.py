"""`whynan check` on one large file of each kind in the page cache, beside its peers, on two cores.

whynan is timed as a whole command. Each side has to find the faults that `inputs.py` planted.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from inputs import FAULTS
from rows import pinned, print_row, ratios

HERE = Path(__file__).parent
STANDALONE = HERE.parent / "build" / "dev" / "whynan"
# Datumaro needs older libraries than the other peers, so `make bench` gives it a folder of its own.
DATUMARO = HERE.parent / "build" / "datumaro"
ROUNDS = 3


class Run(NamedTuple):
    seconds: float
    megabytes: float  # Peak resident memory.
    output: str


def run(*command: str | Path) -> Run:
    # A child's own figure for its memory would start from that of this process.
    timed = ["time", "--quiet", "--format", "%M", *command]
    start = time.perf_counter()
    done = subprocess.run(timed, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode > 1 or "Traceback" in done.stderr:
        raise SystemExit(f"{command} failed:\n{done.stderr}")
    return Run(seconds, int(done.stderr.split()[-1]) / 1000, done.stdout)


def whynan(path: Path, rule: str, jobs: int = 2) -> Run:
    done = run(STANDALONE, "check", "--jobs", str(jobs), "--json", "-", path)
    finding = json.loads(done.output)["findings"][0]
    if finding["rule"] != rule:
        raise SystemExit(f"expected {rule}, and whynan found {finding}")
    return done


def require_faults(peer: str, found: str) -> None:
    if int(found) != FAULTS:
        raise SystemExit(f"{peer} found {found} faults, not {FAULTS}")


def peer(name: str, path: Path, *, counts_imports: bool = False) -> Run:
    libraries = ["env", f"PYTHONPATH={DATUMARO}"] if name == "datumaro" else []
    done = run(*libraries, sys.executable, HERE / "peers.py", name, path)
    found, seconds = done.output.split()
    require_faults(name, found)
    return done if counts_imports else done._replace(seconds=float(seconds))


def grep(path: Path) -> Run:
    done = run("grep", "-ciE", "nan|inf", path)
    require_faults("grep", done.output)
    return done


def race(*ways: Callable[[], Run], rounds: int = ROUNDS) -> list[tuple[Run, ...]]:
    return list(zip(*([way() for way in ways] for _ in range(rounds))))


def times(runs: tuple[Run, ...]) -> list[float]:
    return [each.seconds for each in runs]


def compare(label: str, above: tuple[Run, ...], below: tuple[Run, ...], **target: float) -> None:
    note = " / ".join(
        f"{statistics.median(times(runs)):.2f} s in {runs[0].megabytes:.0f} MB"
        for runs in (above, below)
    )
    values = ratios(times(above), times(below))
    print_row(
        label, values, at_most=target.get("at_most"), at_least=target.get("at_least"), note=note
    )


@contextmanager
def made(kind: str, name: str, scale: float = 1) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, pinned(2):
        path = Path(folder, "annotations", name)  # Datumaro looks for this folder.
        path.parent.mkdir()
        run(sys.executable, HERE / "inputs.py", kind, path, str(scale))
        os.sync()  # Or the kernel would write it out during the race.
        yield path


def scaling(kind: str, path: Path, rule: str) -> None:
    with made(kind, path.name, 0.1) as tenth:
        one, two, small = race(
            *(partial(whynan, it, rule, jobs) for it, jobs in ((path, 1), (path, 2), (tenth, 2)))
        )
    compare("  one core / two", one, two, at_least=1.7)
    compare("  all of it / a tenth", two, small, at_most=10)


def checkpoint() -> None:
    rule = "weights/non-finite"
    with made("checkpoint", "model.safetensors") as path:
        ours, loaded, copied = race(
            partial(whynan, path, rule),
            partial(peer, "safetensors", path, counts_imports=True),
            partial(run, "sh", "-c", 'cat "$0" >/dev/null', path),
        )
        compare("2 GB checkpoint: safetensors and isfinite / whynan", loaded, ours, at_least=5)
        compare("  whynan / cat", ours, copied, at_most=1.5)
        scaling("checkpoint", path, rule)


def records() -> None:
    rule = "label/swapped-corners"
    with made("records", "train.tfrecord") as path:
        ours, theirs = race(partial(whynan, path, rule), partial(peer, "tf_data", path))
        compare("2 GB TFRecord: tf.data / whynan", theirs, ours, at_least=5)
        scaling("records", path, rule)


def coco() -> None:
    rule = "label/swapped-corners"
    with made("coco", "instances_train.json") as path:
        ours, loaded = race(partial(whynan, path, rule), partial(peer, "pycocotools", path))
        compare("COCO, 860k polygons: pycocotools / whynan", loaded, ours, at_least=10)
        print_row(
            "  memory: whynan / pycocotools",
            [ours[0].megabytes / loaded[0].megabytes],
            at_most=0.25,
        )
        scaling("coco", path, rule)


def validator() -> None:
    with made("coco", "instances_train.json", 0.1) as path:
        (path.parents[1] / "images" / "train").mkdir(parents=True)  # Datumaro insists on it.
        ways = partial(whynan, path, "label/swapped-corners"), partial(peer, "datumaro", path)
        ours, validated = race(*ways, rounds=2)
        compare("a tenth of that COCO file: Datumaro / whynan", validated, ours, at_least=50)


def table() -> None:
    rule = "input/missing-cell"
    with made("table", "readings.csv") as path:
        ours, theirs = race(partial(whynan, path, rule), partial(peer, "pyarrow", path))
        compare("1 GB CSV: pyarrow / whynan", theirs, ours, at_least=1)
        scaling("table", path, rule)


def log() -> None:
    rule = "input/sudden-nan"
    with made("log", "train.log") as path:
        ours, theirs = race(partial(whynan, path, rule), partial(grep, path))
        compare("1 GB log: whynan / grep", ours, theirs, at_most=5)
        scaling("log", path, rule)


def start() -> None:
    script = Path(sys.executable).with_name("whynan")
    with made("log", "train.log", 1e-5) as path:
        ways = race(*(partial(run, it, "check", path) for it in (STANDALONE, script)), rounds=20)
    for way, runs, target in zip(("standalone", "through Python"), ways, (20, 100)):
        print_row(
            f"a small file, {way}", [1e3 * each for each in times(runs)], unit=" ms", at_most=target
        )
