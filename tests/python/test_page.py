"""`--html`, `--ignore` and `--strict`, and the text of users in every form of a report."""

import base64
import json
import math
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import whynan

MARKUP = "<img src=x onerror=alert(1)>'\"&\x1b[2J"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(*arguments):
    command = [sys.executable, "-m", "whynan", "check", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def write_boxes(name="cat.png", label="cat", corners=(40, 10, -30, 20)):
    Path("set").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(Path("set", name), "PNG")
    box = {"image_id": 1, "category_id": 1, "iscrowd": 0}
    dataset = {
        "images": [{"id": 1, "file_name": name, "width": 64, "height": 48}],
        "annotations": [box | {"id": 1, "bbox": [2, 2, 20, 20]}, box | {"id": 2, "bbox": corners}],
        "categories": [{"id": 1, "name": label}],
    }
    Path("set/boxes.json").write_text(json.dumps(dataset))


def write_explosion():
    losses = [2 * 0.99**step for step in range(60)] + [6.0, 90.0, 4e3, 7e8, 3e19, math.nan]
    lines = [f"step {step} loss {loss:.4g}\n" for step, loss in enumerate(losses)]
    Path("train.log").write_text("".join(lines))


def test_the_page_holds_the_guilty_image_and_marks_its_box():
    write_boxes()
    assert check("--html", "page.html", "set").returncode == 1
    elements = Page(Path("page.html").read_text()).elements
    (address,) = [attributes["href"] for tag, attributes in elements if tag == "image"]
    assert base64.b64decode(address.partition(",")[2]) == Path("set/cat.png").read_bytes()
    assert [attributes["class"] for tag, attributes in elements if tag == "g"] == ["box", "guilty"]


def test_an_explosion_is_drawn_with_its_onset():
    write_explosion()
    done = check("--html", "page.html", "train.log")
    assert "began at step 60" in Page(Path("page.html").read_text()).text
    assert re.search("curve: +loss ▁+[▁-█]+█✕", done.stdout)


def test_names_stay_text_in_the_page_the_terminal_and_the_list_of_changes():
    write_boxes(name=f"={MARKUP}.png", label=MARKUP)
    done = check("--html", "page.html", "--fix", "out", "set")
    shutil.copy("set/boxes.json", "=SUM(A1).json")
    check("--fix", "copy.json", "=SUM(A1).json")
    for page in Page(Path("page.html").read_text()), Page(whynan.check("set")._repr_html_()):
        assert "<img src=x onerror=alert(1)>" in page.text
        assert not any(tag == "img" or "onerror" in found for tag, found in page.elements)
    changes = Path("out/whynan-changes.txt").read_text()
    changes += Path("copy.json.changes.txt").read_text()
    assert "SUM(A1)" in changes
    assert "onerror" in done.stdout
    assert "\x1b" not in done.stdout + changes
    assert not any(line.startswith(tuple("=+-@")) for line in changes.splitlines())


def test_a_page_replaces_only_an_earlier_report():
    write_explosion()
    Path("index.html").write_text("<p>mine</p>")
    assert check("--html", "index.html", "train.log").returncode == 2
    assert Path("index.html").read_text() == "<p>mine</p>"
    assert [check("--html", "page.html", "train.log").returncode for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("options", "status"),
    [([], 1), (["--ignore", "label"], 0), (["--ignore", "input"], 1), (["--ignore", "lable"], 2)],
)
def test_an_ignored_cause_does_not_fail(options, status):
    write_boxes()
    assert check(*options, "set").returncode == status


def test_a_warning_fails_only_when_strict():
    write_boxes(corners=(30, 10, 20, 20))
    Image.new("RGB", (64, 48)).save("set/cat.png")
    (warning,) = whynan.check("set").findings
    assert warning["role"] == "warning"
    assert check("set").returncode == 0
    assert check("--strict", "set").returncode == 1
    assert check("--strict", "--ignore", warning["rule"], "set").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_dark", [False, True])
def test_a_browser_shows_the_page_on_a_narrow_screen(is_dark):
    write_explosion()
    write_boxes()
    check("--html", "page.html", "train.log", "set")
    width = 500  # The narrowest window that Chromium opens.
    command = [shutil.which("chromium") or "chromium-browser", "--headless", "--no-sandbox"]
    command += ["--user-data-dir=profile", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--hide-scrollbars", f"--window-size={width},2400", "--screenshot=page.png"]
    command += [f"--blink-settings=preferredColorScheme={0 if is_dark else 1}"]
    subprocess.run([*command, Path("page.html").resolve().as_uri()], check=True, timeout=120)

    pixels = np.asarray(Image.open("page.png").convert("L"), dtype=float)
    assert (np.median(pixels) < 60) if is_dark else (np.median(pixels) > 200)
    assert pixels.std() > 10
    # What does not fit would run into the margin.
    assert np.ptp(pixels[:400, -4:]) == 0
