"""Writes the inputs of `scans.py`, each with a few faults: inputs.py KIND PATH SCALE."""

from __future__ import annotations

import io
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

FAULTS = 3  # In each input.


def checkpoint(path: Path, scale: float) -> None:
    from safetensors.numpy import save_file

    weight = np.random.default_rng(0).standard_normal((1220, 4096), np.float32)
    state = {f"layers.{index}.weight": weight.copy() for index in range(round(100 * scale))}
    for name in list(state)[-FAULTS:]:
        state[name][-1, -1] = np.nan
    save_file(state, path)


def records(path: Path, scale: float) -> None:
    import tensorflow as tf
    from PIL import Image

    picture = io.BytesIO()
    blocks = np.random.default_rng(0).integers(256, size=(15, 20, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize((640, 480)).save(picture, "JPEG", quality=60)

    def record(right: float) -> bytes:
        example = tf.train.Example()
        features = example.features.feature
        features["image/encoded"].bytes_list.value.append(picture.getvalue())
        features["image/height"].int64_list.value.append(480)
        features["image/width"].int64_list.value.append(640)
        features["image/object/class/label"].int64_list.value.extend(range(1, 13))
        for key, value in {"xmin": 0.2, "ymin": 0.2, "ymax": 0.7, "xmax": 0.6}.items():
            last = right if key == "xmax" else value
            features[f"image/object/bbox/{key}"].float_list.value.extend([value] * 11 + [last])
        return bytes(example.SerializeToString())

    good = record(0.6)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for _ in range(int(2e9 * scale) // len(good)):
            writer.write(good)
        for _ in range(FAULTS):
            writer.write(record(0.1))


def coco(path: Path, scale: float) -> None:
    noise = random.Random(0)
    images, boxes = round(118_287 * scale), round(860_001 * scale)
    outlines = [
        json.dumps([[round(noise.uniform(10, 400), 2) for _ in range(2 * noise.randint(6, 50))]])
        for _ in range(1000)
    ]
    head = {
        "info": {},
        "licenses": [],
        "categories": [{"id": n, "name": f"c{n}", "supercategory": ""} for n in range(1, 81)],
        "images": [
            {"file_name": f"{n:012}.jpg", "height": 480, "width": 640, "id": n}
            for n in range(1, images + 1)
        ],
    }
    with path.open("w") as file:
        file.write(json.dumps(head)[:-1] + ', "annotations": [')
        for n in range(1, boxes + 1):
            width = 390.25 if n <= boxes - FAULTS else -5.5
            file.write(
                f'{{"segmentation": {noise.choice(outlines)}, "area": 2765.14865, "iscrowd": 0, '
                f'"image_id": {noise.randint(1, images)}, "bbox": [10.5, 10.75, {width}, 390.5], '
                f'"category_id": {n % 80 + 1}, "id": {n}}}{", " if n < boxes else "]}"}'
            )


def table(path: Path, scale: float) -> None:
    noise = random.Random(0)

    def row() -> str:
        numbers = (f"{noise.gauss(0, 10 ** (n % 4)):.6g}" for n in range(16))
        return f"{noise.choice(['north', 'south'])},{noise.randrange(90)},{','.join(numbers)}\n"

    rows = "".join(row() for _ in range(20_000))
    with path.open("w") as file:
        print("site", "age", *(f"x{n}" for n in range(16)), sep=",", file=file)
        for _ in range(round(1e9 * scale / len(rows))):
            file.write(rows)
        file.writelines(row().rpartition(",")[0] + ",\n" for _ in range(FAULTS))


def log(path: Path, scale: float) -> None:
    noise = random.Random(0)

    def line(step: int, loss: float) -> str:
        return (
            f"2024/04/19 10:13:06 - trainer - Iter(train) [{step}/90000000]  lr: 1.0000e-03  "
            f"eta: 0:04:21  time: 0.2358  memory: 3874  loss: {loss:.4f}  acc: 87.6281\n"
        )

    steps = int(1e9 * scale) // len(line(10**6, 2))
    with path.open("w") as file:
        file.writelines(line(step, 2 + noise.random() / 4) for step in range(steps))
        file.writelines(line(steps + late, float("nan")) for late in range(FAULTS))


WRITERS: dict[str, Callable[[Path, float], None]] = {
    writer.__name__: writer for writer in (checkpoint, records, coco, table, log)
}

if __name__ == "__main__":
    WRITERS[sys.argv[1]](Path(sys.argv[2]), float(sys.argv[3]))
