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


def run(folder, script, *options):
    done = python(folder, "-m", "whynan", "run", "--json", "report.json", *options, script)
    return done, json.loads((folder / "report.json").read_text())


def test_the_demo_fails_in_a_transform(tmp_path):
    done, report = run(tmp_path, DIGITS, "--on-nan", "stop")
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
    done, report = run(tmp_path, script, "--on-nan", "stop")
    assert (done.returncode, done.stdout) == (1, "")
    assert report["findings"][0]["rule"] == "domain/negative-argument"
    assert "Traceback" not in done.stderr


FAILING_JOB = """
import os, random
import numpy as np

class Spectra(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        x = np.random.rand(4).astype("f") * (index != 9)
        x = np.log(x)
        if np.isfinite(x).all():
            np.save(f"sample{index}", x)
        return torch.from_numpy(x)

class Model(torch.nn.Sequential):
    def forward(self, x):
        print("forward", random.random(), file=log)
        print("batch of", len(x))
        return super().forward(x)

np.random.seed(0), random.seed(0)
log = open("log", "w")  # Left open, so only the end of the interpreter writes it.
model = Model(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(2):
    for x in torch.utils.data.DataLoader(Spectra(), 4):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        print(model[0].weight[0].tolist(), torch.rand(1).item())
    torch.save([model.state_dict(), optimizer.state_dict()], f"epoch{epoch}.pt")
"""


def test_a_failing_job_gives_the_output_files_and_weights_of_a_plain_run(tmp_path):
    script = script_in(tmp_path, FAILING_JOB)
    folders = [tmp_path / "plain", tmp_path / "watched"]
    for folder in folders:
        folder.mkdir()
    plain = python(folders[0], script)
    done = python(folders[1], "-m", "whynan", "run", "--no-capsule", script)
    written = [{each.name: each.read_bytes() for each in folder.iterdir()} for folder in folders]
    assert (plain.returncode, done.returncode) == (0, 1)
    assert "nan" in plain.stdout
    assert (done.stdout, written[1]) == (plain.stdout, written[0])
    assert {"epoch1.pt", "log", "sample8.npy"} < written[0].keys()
    assert done.stderr.startswith(plain.stderr)
    # At once, and again at the end.
    assert done.stderr.count("cause[transform/non-finite-output]") == 2


def test_an_exception_that_the_script_catches_only_to_fail_is_the_cause(tmp_path):
    script = script_in(
        tmp_path,
        """
        try:
            torch.nn.Embedding(4, 1)(torch.tensor([4]))
        except IndexError:
            raise SystemExit(3)
        """,
    )
    done, report = run(tmp_path, script)
    assert (done.returncode, report["findings"][0]["role"]) == (1, "cause")
