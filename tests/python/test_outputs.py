"""What the files that whynan writes may replace, and who may read them, under every verb."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import whynan
from onnx_models import around, features, rms_norm
from whynan import _core
from whynan._precision.subject import Subject

CAPSULE = Path(__file__).parents[1] / "stored" / "v1" / "torch.capsule"
TABLE = "a,b\n" + "".join(f"{row},{'' if row == 4 else row / 8}\n" for row in range(20))
FAILS = """
import sys, torch
for name in sys.argv[1:]:
    open(name, "w").write("mine")
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for salary in 3.0, 0.0:
    model(torch.tensor([[salary]]).log()).pow(2).mean().backward()
    optimizer.step()
"""
OF_A_RUN = {
    "--json": "r.json",
    "--html": "r.html",
    "--capsule": "r.capsule",
    "--save-state": "r.pt",
}
ALL_OF_A_RUN = [word for option in OF_A_RUN.items() for word in option]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    Path("train.py").write_text(FAILS)
    Path("data.csv").write_text(TABLE)
    yield
    os.umask(umask)


def call(*arguments):
    command = [sys.executable, "-m", "whynan", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def modes(*paths):
    return {os.stat(path).st_mode & 0o777 for path in paths}


def model_file():
    net, output = around(rms_norm)
    return net.save(output)


@pytest.mark.parametrize(
    "command",
    [
        *(["run", option, "data.csv", "train.py", "ran"] for option in OF_A_RUN),
        ["run", "--json", "data.csv", "missing.py"],
        ["run", "--json", "data.csv", "train.py", "ran", "--config=data.csv"],
        *(["check", option, "data.csv", "train.py"] for option in ("--json", "--html", "--fix")),
        *(["precision", option, "data.csv", "m.onnx"] for option in ("--json", "--html", "--fix")),
        *(["replay", option, "data.csv", CAPSULE] for option in ("--json", "--html")),
    ],
)
def test_a_users_file_is_refused_before_the_job(command):
    done = call(*command)
    assert (done.returncode, done.stdout) == (2, "")
    assert "to 'data.csv': " in done.stderr
    assert "exists" in done.stderr
    assert (sorted(os.listdir()), Path("data.csv").read_text()) == (["data.csv", "train.py"], TABLE)


def test_files_that_appear_during_a_run_are_kept_and_the_report_is_shown():
    done = call("run", *ALL_OF_A_RUN, "train.py", *OF_A_RUN.values())
    assert {Path(name).read_text() for name in OF_A_RUN.values()} == {"mine"}
    assert done.returncode == 2
    assert "domain/log-of-zero" in done.stderr
    for kind in "report", "page", "capsule", "state":
        assert f"is not a {kind} of whynan's" in " ".join(done.stderr.split())
    assert not list(Path().glob(".whynan*"))


def test_one_refused_file_does_not_cost_the_other():
    call("run", "--json", "r.json", "--html", "r.html", "--", "cp", "data.csv", "r.json")
    assert Path("r.json").read_text() == TABLE
    assert "no-step-seen" in Path("r.html").read_text()


def test_what_a_run_writes_is_private_and_the_next_run_replaces_it():
    assert call("run", *ALL_OF_A_RUN, "train.py").returncode == 1
    assert (modes("r.html", "r.capsule", "r.pt"), modes("r.json")) == ({0o600}, {0o644})
    first = {name: os.stat(name).st_ino for name in OF_A_RUN.values()}
    assert call("run", *ALL_OF_A_RUN, "train.py").returncode == 1
    assert all(os.stat(name).st_ino != first[name] for name in first)
    assert torch.load("r.pt", weights_only=True, mmap=True)["step"] == 1
    assert whynan.check("r.pt").verdict == "healthy"


def save_archive(path):
    np.savez(path, weight=np.ones(3))


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        file["weight"] = np.ones(3)


@pytest.mark.parametrize(
    ("name", "save", "load"), [("s.npz", save_archive, np.load), ("s.h5", save_hdf5, h5py.File)]
)
def test_a_state_opens_as_usual_and_is_the_users_once_they_save_over_it(name, save, load):
    for _ in range(2):
        with _core.Draft(_core.OutputKind.STATE, name) as draft:
            save(draft.path)
            draft.publish()
    with load(name) as state:
        assert list(state["weight"]) == [1, 1, 1]
    if zipfile.is_zipfile(name):
        with zipfile.ZipFile(name) as archive:
            assert archive.comment == b"whynan.state"
    save(name)
    with pytest.raises(OSError, match="not a state of whynan's"):
        _core.require_writable(_core.OutputKind.STATE, name)


@pytest.mark.parametrize("mode", [0o644, 0o640, 0o600])
def test_what_a_check_writes_is_as_readable_as_the_data(mode):
    os.chmod("data.csv", mode)
    call("check", "--json", "r.json", "--html", "r.html", "--fix", "out.csv", "data.csv")
    call("check", "--fix", "out/", "data.csv")
    assert modes("r.json", "r.html", "out.csv", "out.csv.changes.txt") == {mode}
    assert modes(*Path("out").iterdir()) == {mode}
    assert modes("out") == {mode | (mode & 0o444) >> 2}


def test_a_page_of_standard_input_is_private():
    command = [sys.executable, "-m", "whynan", "check", "--html", "r.html", "-"]
    subprocess.run(command, input=TABLE, text=True, capture_output=True)
    assert modes("r.html") == {0o600}


def test_a_page_of_a_replay_is_as_private_as_its_capsule():
    os.chmod(shutil.copy(CAPSULE, "a.capsule"), 0o600)
    call("replay", "--html", "r.html", "a.capsule")
    assert modes("r.html") == {0o600}


@pytest.mark.parametrize("private", [None, "model.onnx", "x.npy"])
def test_a_repaired_model_is_as_readable_as_the_model_and_its_inputs(private):
    np.save("x.npy", features())
    model = model_file()
    if private:
        os.chmod(private, 0o600)
    whynan.precision(model, "x.npy", fix="fixed.onnx")
    assert modes("fixed.onnx") == {0o600 if private else 0o644}


def test_a_model_that_cannot_take_its_name_does_not_cost_the_report(monkeypatch):
    stage = Subject.stage

    def stage_too_late(subject, repair):
        Path("fixed.onnx").write_text("mine")
        return stage(subject, repair)

    monkeypatch.setattr(Subject, "stage", stage_too_late)
    report = whynan.precision(model_file(), features(), fix="fixed.onnx")
    assert (report.verdict, Path("fixed.onnx").read_text()) == ("failing", "mine")
    assert "fixed.onnx exists" in json.loads(report.to_json())["skipped"][0]["why"]


def test_the_list_of_changes_shows_control_characters_as_escapes():
    Path("data.csv").write_text(TABLE.replace("b", "b\x1b\x9b2J\u202e\u2028c"), encoding="utf-8")
    call("check", "--fix", "out.csv", "data.csv")
    assert Path("out.csv.changes.txt").read_text() == (
        "data.csv:6, record 4: dropped the row: `b\\x1b\\x9b2J\\u202e\\u2028c` is missing\n"
    )


@pytest.mark.parametrize("indent", [2, None])
def test_a_stored_report_shows_its_findings(indent):
    stored = json.loads(CAPSULE.with_suffix(".json").read_text())
    Path("run").mkdir()
    Path("run/config.yaml").write_text("lr: 0.001\nepochs: 3\n")
    Path("run/report.json").write_text(json.dumps(stored, indent=indent))
    assert whynan.check("run/report.json").findings == stored["findings"]
    assert whynan.check("run").findings == stored["findings"]
    assert whynan.check("run", CAPSULE).findings == stored["findings"]
    Path("run/report.json").write_text(json.dumps(stored)[:-9])
    assert whynan.check("run").verdict == "incomplete"


def test_an_old_report_does_not_fail_data_that_was_mended():
    call("check", "--json", "r.json", "--html", "r.html", ".")
    assert len(whynan.check(".").findings) == len(whynan.check("r.json", ".").findings) == 1
    assert whynan.check("r.html").verdict == "incomplete"
    Path("data.csv").write_text(TABLE.replace("4,\n", "4,0.5\n"))
    assert (whynan.check(".").verdict, whynan.check("r.json").verdict) == ("healthy", "failing")
    os.rename("data.csv", "mended.csv")
    assert call("check", "--json", "r.json", ".").returncode == 0
