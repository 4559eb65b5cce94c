"""COCO files as pycocotools writes and reads them, and box lists as pandas does."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pycocotools import mask as mask_api
from pycocotools.coco import COCO

import whynan


def write_coco(path: Path, annotations: list[dict[str, Any]]) -> Path:
    common = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 20], "iscrowd": 0}
    dataset = {
        "images": [{"id": 1, "file_name": "café.jpg", "width": 300, "height": 200}],
        "annotations": [common | {"id": i} | each for i, each in enumerate(annotations, 1)],
        "categories": [{"id": 1, "name": "cat"}],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(dataset, indent=1))
    return path


def repaired(path: Path) -> Path:
    out = path.parent.parent / "out"
    command = [sys.executable, "-m", "whynan", "check", "--fix", str(out), str(path.parent)]
    subprocess.run(command, capture_output=True, check=False)
    assert whynan.check(out / path.name).findings == []
    return out / path.name


def test_masks_that_pycocotools_compressed_add_up(tmp_path: Path) -> None:
    random = np.random.default_rng(0)
    masks = []
    for share in (0, 0.0001, 0.01, 0.5, 1):
        pixels = np.asfortranarray(random.random((200, 300)) < share, dtype=np.uint8)
        counts = mask_api.encode(pixels)["counts"].decode()
        masks.append({"segmentation": {"size": [200, 300], "counts": counts}})
    assert whynan.check(write_coco(tmp_path / "good.json", masks)).findings == []

    masks[2]["segmentation"]["size"] = [100, 300]
    findings = whynan.check(write_coco(tmp_path / "bad.json", masks)).findings
    assert [finding["rule"] for finding in findings] == ["label/bad-segmentation"]


def test_pycocotools_loads_a_repaired_file(tmp_path: Path) -> None:
    faults: list[dict[str, Any]] = [
        {"bbox": [float("nan"), 2, 30, 20]},
        {"segmentation": [[0, 0, 10, 0, 10, 10, 0, 10]]},
        {"id": 2, "bbox": [31, 2, -30, 20]},
        {"image_id": 99},
        *[{}] * 6,
    ]
    coco = COCO(str(repaired(write_coco(tmp_path / "in/set.json", faults))))

    kept = coco.loadAnns(coco.getAnnIds(imgIds=[1]))
    assert [each["id"] for each in kept] == list(coco.anns) == [2, 11, *range(5, 11)]
    assert [each["bbox"] for each in kept] == [[1, 2, 30, 20]] * 8
    assert coco.annToMask(kept[0]).sum() == 100


def test_pandas_loads_a_repaired_box_list(tmp_path: Path) -> None:
    columns = ["filename", "class", "xmin", "ymin", "xmax", "ymax"]
    rows = [["a.jpg", "cat, big", 9.5, 2, 1, 8], ["b.jpg", "dog", None, 2, 9, 8]]
    good = [["c.jpg", "dog", 1, 2, side, 8] for side in (3, 4, 5)]
    path = tmp_path / "in/boxes.csv"
    path.parent.mkdir()
    pd.DataFrame(rows + good, columns=columns).to_csv(path, index=False)

    assert pd.read_csv(repaired(path)).to_numpy().tolist() == [
        ["a.jpg", "cat, big", 1, 2, 9.5, 8],
        *good,
    ]
