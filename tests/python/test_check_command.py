"""`whynan check` as a command: its streams, exit statuses and the safety of `--fix`."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import whynan

GOOD = "height,weight\n" + "".join(f"{150 + row % 40},{50 + row % 31}.5\n" for row in range(2000))
BAD = GOOD.replace("151,51.5", "151,#DIV/0!", 1)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.csv").write_text(GOOD)
    Path("bad.csv").write_text(BAD)


def check(*arguments, **options):
    command = [sys.executable, "-m", "whynan", "check", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize(
    ("paths", "status"),
    [(["good.csv"], 0), (["bad.csv"], 1), (["good.csv", "no.csv"], 2), (["no.csv", "bad.csv"], 1)],
)
def test_exit_status(paths, status):
    assert check(*paths).returncode == status


def test_standard_input_and_json_on_standard_output():
    done = check("--json", "-", "-", input=BAD)
    place = json.loads(done.stdout)["findings"][0]["where"][0]
    assert (place["file"], place["line"], place["field"]) == ("<stdin>", 3, "weight")
    assert "whynan: failing" in done.stderr


def test_the_report_is_the_same_on_any_number_of_threads():
    for copy in range(12):
        Path(f"part {copy} é.CSV").write_text(BAD)
    assert whynan.check(".", jobs=1).to_json() == whynan.check(Path(), jobs=5).to_json()


def test_what_was_not_read_is_never_healthy():
    Path("empty").mkdir()
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("Remember to water the plants.\n")
    assert {whynan.check(path).verdict for path in ("empty", "notes", "notes/a.txt")} == {
        "incomplete"
    }
    assert whynan.check("notes", "good.csv").verdict == "healthy"


@pytest.mark.parametrize("option", ["--json", "--fix"])
def test_a_users_file_is_never_overwritten(option):
    done = check(option, "good.csv", "bad.csv")
    assert (done.returncode, Path("good.csv").read_text()) == (2, GOOD)
    assert "good.csv" in done.stderr


def test_a_copy_of_one_file_is_a_file_and_of_more_a_folder():
    assert check("--fix", "fixed.csv", "bad.csv").returncode == 1
    assert Path("fixed.csv").read_text() == GOOD.replace("151,51.5\n", "", 1)
    assert Path("fixed.csv.changes.txt").read_text().startswith("bad.csv:3")
    check("--fix", "out", "good.csv", "bad.csv")
    assert sorted(os.listdir("out")) == ["bad.csv", "good.csv", "whynan-changes.txt"]
    assert (whynan.check("out").verdict, Path("bad.csv").read_text()) == ("healthy", BAD)


def test_a_full_disk_leaves_nothing():
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    done = check("--fix", "fixed.csv", "bad.csv", preexec_fn=limit_file_size)
    assert (done.returncode, sorted(os.listdir())) == (2, ["bad.csv", "good.csv"])
    assert "cannot write the copy to 'fixed.csv'" in done.stderr
