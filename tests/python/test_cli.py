"""The `whynan` command: its verbs, its `--json` file, and what it says to bad input."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import whynan
from whynan import _core

HEALTHY_REPORT = _core.Report().to_json()
MARKS_THAT_IT_RAN = "open('ran', 'w').close()\n"


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    (tmp_path / "train.py").write_text(MARKS_THAT_IT_RAN)
    return tmp_path


def call(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "whynan", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def test_the_console_script_prints_the_version() -> None:
    script = Path(sys.executable).with_name("whynan")
    done = subprocess.run([script, "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"whynan {whynan.__version__}\n")


def test_importing_whynan_imports_no_framework() -> None:
    code = "import sys, whynan; print({'torch', 'numpy', 'jax', 'tensorflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_explain_lists_rules_and_explains_them(folder: Path) -> None:
    rule = call(folder, "explain").stdout.split()[0]
    done = call(folder, "explain", rule)
    assert done.returncode == 0
    assert done.stdout.startswith(f"{rule}: ")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["explain", "error/no-step-sen"], "did you mean error/no-step-seen"),
        (["explain", "\udcff"], r"'\xff'"),
        (["run", "--colour", "train.py"], "--colour"),
        (["run", "missing.py"], "cannot open the script 'missing.py': No such file"),
        (["run", "\udcff.py"], "cannot open the script"),
        (["run", "sh", "train.py"], "whynan run -- sh"),
        (["run", "--", "no-such-program"], "cannot start 'no-such-program'"),
        (["run", "--", "./train.py"], "leave out the --"),
        (["run", "--json", "-", "train.py"], "standard output is the script's"),
        (["run", "--json", "missing/r.json", "train.py"], "'missing/r.json': No such file"),
        (["run", "--json", "train.py/r.json", "train.py"], "Not a directory"),
        (["run", "--json", "r" * 300, "train.py"], "too long"),
        (["run", "--json", ".", "train.py"], "it is a folder"),
        (["run", "--json", "./train.py", "train.py"], "is not a report"),
        (["run", "--json", "train.py", "-m", "train"], "is not a report"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(
    folder: Path, arguments: list[str], complaint: str
) -> None:
    done = call(folder, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("whynan: error: ")
    assert complaint in done.stderr
    assert os.listdir(folder) == ["train.py"]
    assert (folder / "train.py").read_text() == MARKS_THAT_IT_RAN


def test_a_link_to_the_script_is_not_overwritten(folder: Path) -> None:
    os.link(folder / "train.py", folder / "r.json")
    assert "is not a report" in call(folder, "run", "--json", "r.json", "train.py").stderr
    assert not (folder / "ran").exists()


def test_the_report_replaces_an_old_one_through_a_link_and_leaves_nothing_else(
    folder: Path,
) -> None:
    (folder / "old.json").write_text(HEALTHY_REPORT)
    (folder / "r.json").symlink_to("old.json")
    call(folder, "run", "--json", "r.json", "train.py")
    report = json.loads((folder / "old.json").read_text())
    assert report["script_exit"] == 0
    assert list(report) == ["schema", "verdict", "script_exit", "findings", "read", "skipped"]
    assert sorted(os.listdir(folder)) == ["old.json", "r.json", "ran", "train.py"]


def test_a_script_that_cannot_start_leaves_no_stale_report(folder: Path) -> None:
    (folder / "r.json").write_text(HEALTHY_REPORT)
    call(folder, "run", "--json", "r.json", "missing.py")
    report = json.loads((folder / "r.json").read_text())
    assert (report["verdict"], report["skipped"][0]["what"]) == ("incomplete", "missing.py")


def test_the_report_can_go_into_a_pipe(folder: Path) -> None:
    os.mkfifo(folder / "pipe")
    with open(os.open(folder / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        call(folder, "run", "--json", "pipe", "train.py")
        assert json.load(pipe)["schema"] == 1
    assert (folder / "pipe").is_fifo()


def test_the_findings_are_printed_even_if_the_reports_folder_vanishes(folder: Path) -> None:
    (folder / "out").mkdir()
    done = call(folder, "run", "--json", "out/r.json", "--", "rmdir", "out")
    assert done.returncode == 2
    assert "error/no-step-seen" in done.stderr
    assert "cannot write the report to 'out/r.json'" in done.stderr


@pytest.mark.parametrize(("no_colour", "is_coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_no_color_is_set(no_colour: str, is_coloured: bool) -> None:
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        subprocess.run(
            [sys.executable, "-m", "whynan", "run", "--", "true"],
            stderr=stderr,
            env={**os.environ, "TERM": "xterm", "NO_COLOR": no_colour},
        )
        assert (b"\x1b[" in shown.read(4096)) == is_coloured
