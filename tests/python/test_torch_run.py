"""`whynan run` around real torch scripts. Each process costs seconds, so there are few."""

from __future__ import annotations

import json
import subprocess
import sys
import textwrap
from pathlib import Path

from conftest import text_at

DIGITS = Path(__file__).parents[2] / "examples" / "digits.py"
ONE_STEP = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
model(torch.randn(8, 4)).square().mean().backward()
"""


def script_in(folder, text):
    (folder / "train.py").write_text(ONE_STEP + textwrap.dedent(text))
    return folder / "train.py"


def python(folder, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def run(folder, script):
    done = python(folder, "-m", "whynan", "run", "--json", "report.json", script)
    return done, json.loads((folder / "report.json").read_text())


def test_the_demo_fails_in_a_transform(tmp_path):
    done, report = run(tmp_path, DIGITS)
    cause = report["findings"][0]
    place = cause["where"][0]
    assert (done.returncode, cause["rule"]) == (1, "transform/non-finite-output")
    assert (place["transform"], place["phase"]) == ("Standardise", "data")
    assert "image.std()" in text_at(place)
    assert place["epoch"] == len(done.stdout.splitlines()) == place["step"] // 57
    assert "nan" not in done.stdout
    assert cause["rule"] in done.stderr


def test_an_unrelated_crash_prints_the_traceback_that_it_would_alone(tmp_path):
    script = script_in(
        tmp_path,
        """
        print(model.weight.grad.tolist())
        try:
            torch.nn.functional.softmax(torch.ones(2), dim=3)
        except IndexError:
            model(torch.ones(2, 5))
        """,
    )
    plain = python(tmp_path, script)
    done, report = run(tmp_path, script)
    assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)
    assert plain.stderr.count("Traceback") == 2
    assert done.stderr.startswith(plain.stderr)
    assert report["verdict"] == "incomplete"


def test_a_script_that_catches_every_exception_is_stopped_all_the_same(tmp_path):
    script = script_in(
        tmp_path,
        """
        try:
            (model(torch.randn(8, 4)) - 9).log().mean().backward()
        except Exception:
            pass
        print("went on")
        """,
    )
    done, report = run(tmp_path, script)
    assert (done.returncode, done.stdout) == (1, "")
    assert report["findings"][0]["rule"] == "domain/negative-argument"
    assert "Traceback" not in done.stderr
