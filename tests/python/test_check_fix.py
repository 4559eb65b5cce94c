"""`check --fix` neither drops nor invents good data."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import whynan

BOX = "0 0.5 0.5 0.2 0.2\n"
SWAPPED, MENDED = "0 0.3 0.3 -0.2 0.1\n", "0 0.3 0.3 0.2 0.1\n"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fix(*arguments):
    command = [sys.executable, "-m", "whynan", "check", "--fix", "out", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def write_image(name, kind=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(name, kind, **options)


def write_coco(names, objects):
    images = [{"id": i, "file_name": it, "width": 64, "height": 48} for i, it in enumerate(names)]
    common = {"image_id": 0, "category_id": 1, "bbox": [2, 2, 20, 20]}
    annotations = [common | {"id": i} | each for i, each in enumerate(objects)]
    dataset = {"images": images, "annotations": annotations, "categories": [{"id": 1}]}
    write("in/set.json", json.dumps(dataset))
    return dataset


@pytest.mark.parametrize("options", [[], ["--impute", "median"]])
@pytest.mark.parametrize("index", [pd.RangeIndex(30), pd.date_range("2025-01-01", periods=30)])
@pytest.mark.parametrize("levels", [["ab", "xy"], [[1, 2], [0, 1]], ["ab", [1, 2], "xy"]])
def test_pandas_finds_its_header_of_several_rows_again(levels, index, options):
    columns = pd.MultiIndex.from_product(map(list, levels))
    values = np.random.default_rng(0).normal(size=(30, len(columns))).round(3)
    table = pd.DataFrame(values, index.rename("when"), columns)
    table.iloc[7, 1] = np.nan
    table.to_csv("t.csv")
    assert [each["where"][0]["record"] for each in whynan.check("t.csv").findings] == [7]
    fix(*options, "t.csv")
    copy = pd.read_csv("out", header=list(range(len(levels))), index_col=0)
    np.testing.assert_allclose(copy, table.fillna(table.median()) if options else table.dropna())
    assert copy.index.name == "when"


@pytest.mark.parametrize("options", [[], ["--impute", "mean"]])
@pytest.mark.parametrize("text", ["X", "10+", "<0.5", "12 kg", "placebo"])
@pytest.mark.parametrize("step", [1, 0.5])
def test_text_among_numbers_stays(step, text, options):
    cells = [text, *(1 + row % 22 * step for row in range(198)), text, text]
    write("t.csv", "kind,score\n" + "".join(f"{cell},{i}\n" for i, cell in enumerate(cells)))
    fix(*options, "t.csv")
    assert Path("out").read_text() == Path("t.csv").read_text()


@pytest.mark.parametrize("options", [[], ["--impute", "mean"]])
def test_a_header_of_wavelengths_stays(options):
    rows = "".join(f"{row},0.{row},1.{row},2.{row},{row % 3}\n" for row in range(40))
    write("t.csv", ",400.5,410.5,420.5,kind\n" + rows)
    fix(*options, "t.csv")
    assert Path("out").read_text() == Path("t.csv").read_text()


@pytest.mark.parametrize(("strays", "kept"), [(2, 0), (9, 9)])
def test_a_class_that_the_config_lacks_is_not_dropped(strays, kept):
    labels = [row % 3 for row in range(90)] + [3] * strays
    write("in/c.yaml", "num_classes: 3\nlr: 0.001\n")
    write("in/t.csv", "x,label\n" + "".join(f"{i},{label}\n" for i, label in enumerate(labels)))
    rows = "".join(f"{label} 0.5 0.5 0.{i + 100} 0.2\n" for i, label in enumerate(labels))
    write("in/labels/a.txt", rows)
    fix("in")
    assert Path("out/t.csv").read_text().count(",3\n") == kept
    assert Path("out/labels/a.txt").read_text().count("\n3 ") == kept


def test_neither_a_label_nor_an_empty_column_of_an_array_is_made_up():
    inputs = np.random.default_rng(0).normal(size=(40, 3))
    targets = inputs[:, 0].copy()
    inputs[5, 0] = inputs[:, 2] = targets[9] = np.nan
    np.savez("a.npz", x=inputs, y=targets)
    fix("--impute", "mean", "a.npz")
    with np.load("out") as copy:
        assert np.isnan(copy["x"]).sum(0).tolist() == [0, 0, 40]
        np.testing.assert_array_equal(copy["y"], targets)


@pytest.mark.parametrize(
    ("extension", "kind"),
    [("avif", "AVIF"), ("TIF", "TIFF"), ("jp2", "JPEG2000"), ("Jpg", "JPEG"), ("tga", "TGA")],
)
def test_labels_of_any_kind_of_image_stay(extension, kind):
    for index in range(12):
        write(f"in/labels/{index}.txt", BOX)
        if index < 10:
            write_image(f"in/images/{index}.png")
    write_image(f"in/images/10.{extension}", kind)
    write("in/images/11.json", "{}")
    fix("in")
    assert set(os.listdir("out/labels")) == {f"{index}.txt" for index in range(11)}
    assert Path(f"out/images/10.{extension}").exists()
    assert whynan.check("out").findings == []


def test_coco_keeps_the_labels_of_an_image_that_is_foreign_renamed_or_turned():
    names = [f"{index}.png" for index in range(20)]
    for name in [*names, "renamed.png"]:
        write_image(f"in/{name}")
    Path("in/scan.nii").write_bytes(bytes(300) + b"n+1")
    exif = Image.Exif()
    exif[274] = 6
    write_image("in/turned.jpg", exif=exif)
    names += ["scan.nii", "renamed.jpg", "turned.jpg"]
    dataset = write_coco(names, [{"image_id": index} for index in range(len(names))])
    fix("in")
    assert json.loads(Path("out/set.json").read_text()) == dataset


@pytest.mark.parametrize(
    "row",
    [
        "0 0.9 0.3 1.04 0.44 0.9 0.58 0.76 0.44\n",  # An oriented box with a corner outside.
        "0 0.9 0.0 1.3 0.4 0.9 0.8 0.5 0.4\n",  # Far outside.
        "0 10 10 30 12 28 40 8 38\n",  # In pixels.
        "0 0.5 0.5 0.2 0.2 0.78\n",  # With an angle.
    ],
)
def test_an_oriented_yolo_box_stays(row):
    for index in range(8):
        write(f"in/labels/{index}.txt", row if index == 3 else SWAPPED if index == 4 else BOX)
        write_image(f"in/images/{index}.png")
    fix("in")
    assert [Path(f"out/labels/{index}.txt").read_text() for index in (3, 4)] == [row, MENDED]


def test_only_upright_boxes_are_clipped():
    write("in/boxes.csv", "file,width,height,cx,cy,w,h,angle\n")
    with open("in/boxes.csv", "a") as boxes:
        boxes.write("a.png,64,48,60,20,12,4,80\na.png,64,48,60,20,12,4,0\n")
    outside = {"bbox": [50, 2, 20, 20]}
    write_coco(["a.png"], [outside | {"attributes": {"rotation": 80}}, outside])
    corners = "<bndbox><xmin>50</xmin><ymin>2</ymin><xmax>70</xmax><ymax>9</ymax></bndbox>"
    angle = "<attributes><attribute><name>rotation</name><value>80</value></attribute></attributes>"
    objects = "".join(f"<object><name>a</name>{corners}{more}</object>" for more in (angle, ""))
    size = "<size><width>64</width><height>48</height></size>"
    write("in/a.xml", f"<annotation>{size}{objects}</annotation>")
    fix("in")
    assert pd.read_csv("out/boxes.csv")["w"].tolist() == [12, 10]
    annotations = json.loads(Path("out/set.json").read_text())["annotations"]
    assert [each["bbox"][2] for each in annotations] == [20, 14]
    assert [part[:2] for part in Path("out/a.xml").read_text().split("<xmax>")[1:]] == ["70", "64"]


def test_boxes_in_pixels_stay_when_the_size_of_their_image_is_unknown():
    for index in range(8):
        write(f"in/labels/{index}.txt", BOX if index else "0 320 240 20 20\n")
    assert "the copy still fails" in fix("in").stdout
    assert Path("out/labels/0.txt").read_text() == "0 320 240 20 20\n"


def test_a_copy_that_was_not_read_is_not_called_free_of_causes():
    write("in/labels/0.txt", "0 320 240 20 20\n")
    assert "could not be checked" in fix("in/labels").stdout


def write_gaps(count, name="in/t.csv", rows=20):
    write(name, "a,b\n" + "".join(f"{i},{'' if i < count else i / 8}\n" for i in range(rows)))


def write_missing_images(count):
    for index in range(20):
        write(f"in/labels/{index}.txt", BOX)
        if index >= count:
            write_image(f"in/images/{index}.png")


def write_orphans(count):
    write_coco(["a.png"], [{"image_id": 9 if index < count else 0} for index in range(20)])


def write_empty_boxes(count):
    write_coco(["a.png"], [{"bbox": [2, 2, 0 if index < count else 9, 9]} for index in range(20)])


def write_small_split(count):
    write_gaps(0, "in/train.csv", rows=500)
    write_gaps(count, "in/val.csv")


@pytest.mark.parametrize(
    ("write_data", "unit"),
    [
        (write_gaps, "rows"),
        (write_small_split, "rows of in/val.csv"),
        (write_missing_images, "images"),
        (write_orphans, "objects"),
        (write_empty_boxes, "objects"),
    ],
)
@pytest.mark.parametrize("count", [4, 5])
def test_a_repair_may_drop_a_fifth_and_no_more(write_data, unit, count):
    write_data(count)
    done = fix("in")
    if count == 4:
        assert Path("out/whynan-changes.txt").read_text().count("dropped") == 4
    else:
        assert (done.returncode, os.listdir()) == (2, ["in"])
        assert f"it would lack 5 of the 20 {unit}" in done.stderr
        assert "dropped" in done.stderr


def test_gaps_that_are_too_many_to_drop_can_be_filled():
    write_gaps(8)
    assert "the copy has no cause" in fix("--impute", "median", "in").stdout
