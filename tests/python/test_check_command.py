"""`whynan check` as a command: its streams, exit statuses and the safety of `--fix`."""

import io
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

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


@pytest.mark.parametrize(
    "error", ["KeyError: 'mask'", "torch.OutOfMemoryError: CUDA out of memory."]
)
def test_a_logged_crash_exits_with_one(error):
    stack = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n'
    Path("train.log").write_text(f"step 1 loss 2.1\nstep 2 loss 2.0\n{stack}{error}\n")
    done = subprocess.run(
        [sys.executable, "-m", "whynan", "check", "train.log"], capture_output=True
    )
    assert (done.returncode, b"[error/" in done.stdout) == (1, True)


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


def write_voc(name, image):
    for folder in ("Annotations", "JPEGImages"):
        Path("voc", folder).mkdir(parents=True, exist_ok=True)
    Path(f"voc/Annotations/{name}.xml").write_text(
        f"<annotation><filename>{name}.jpg</filename><size><width>32</width><height>32</height>"
        "</size><object><name>cat</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax>"
        "<ymax>9</ymax></bndbox></object></annotation>"
    )
    Path(f"voc/JPEGImages/{name}.jpg").write_bytes(image)


def test_a_dropped_sample_leaves_no_image_and_no_line_in_a_split():
    stream = io.BytesIO()
    Image.radial_gradient("L").resize((32, 32)).save(stream, "JPEG")
    for name in "acde":
        write_voc(name, stream.getvalue())
    write_voc("b", b"")
    Path("voc/ImageSets/Main").mkdir(parents=True)
    Path("voc/ImageSets/Main/train.txt").write_text("a\nb\n")
    check("--fix", "out", "voc")
    assert Path("out/ImageSets/Main/train.txt").read_text() == "a\n"
    assert sorted(os.listdir("out/JPEGImages")) == ["a.jpg", "c.jpg", "d.jpg", "e.jpg"]
    assert whynan.check("out").verdict == "healthy"


def test_a_whole_class_is_not_dropped_for_being_numbered_from_one():
    Path("set/labels").mkdir(parents=True)
    Path("set/images").mkdir()
    Path("set/data.yaml").write_text("train: images\nval: images\nnames: [cat, dog]\n")
    rows = "1 0.5 0.5 0.2 0.2\n2 0.3 0.3 0.2 0.2\n"
    for index in range(10):
        Path(f"set/labels/{index}.txt").write_text(rows)
    done = check("--fix", "out", "set/data.yaml")
    assert Path("out/labels/0.txt").read_text() == rows
    assert "the copy still fails" in done.stdout


def test_training_records_that_hold_nothing():
    Path("train.record").touch()
    Path("pipeline.config").write_text(
        "model { ssd { num_classes: 1 } }\n"
        "train_config { batch_size: 8 }\n"
        'train_input_reader { tf_record_input_reader { input_path: "train.record" } }\n'
    )
    assert whynan.check("pipeline.config").findings[0]["rule"] == "label/nothing-to-learn"
