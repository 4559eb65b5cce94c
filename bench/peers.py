"""The peers of `scans.py`: peers.py NAME PATH.

Each prints the faults that it found, and the seconds of its work without its imports.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

Work = Callable[[], int]


def safetensors(path: str) -> Work:
    from safetensors.torch import load_file

    return lambda: sum(not tensor.isfinite().all() for tensor in load_file(path).values())


def tf_data(path: str) -> Work:
    import tensorflow as tf

    keys = [f"image/object/bbox/{side}" for side in ("xmin", "xmax", "ymin", "ymax")]
    features = {key: tf.io.RaggedFeature(tf.float32) for key in keys}
    features["image/encoded"] = tf.io.FixedLenFeature([], tf.string)

    def faults_in(records: Any) -> Any:
        parsed = tf.io.parse_example(records, features)
        left, right, top, bottom = (parsed[key].flat_values for key in keys)
        is_good = (left >= 0) & (left < right) & (right <= 1)
        is_good &= (top >= 0) & (top < bottom) & (bottom <= 1)
        is_jpeg = tf.io.is_jpeg(parsed["image/encoded"])
        return tf.math.count_nonzero(~is_good) + tf.math.count_nonzero(~is_jpeg)

    batches = tf.data.TFRecordDataset(path, buffer_size=1 << 20).batch(256)
    counts = batches.map(faults_in, tf.data.AUTOTUNE, deterministic=False).prefetch(2)
    return lambda: int(sum(counts))


def pycocotools(path: str) -> Work:
    from pycocotools.coco import COCO

    return lambda: sum(each["bbox"][2] < 0 for each in COCO(path).anns.values())


def datumaro(path: str) -> Work:
    from datumaro import Dataset
    from datumaro.plugins.validators import DetectionValidator

    def validate() -> int:
        dataset = Dataset.import_from(path, "coco_instances")
        reports = DetectionValidator().validate(dataset)["validation_reports"]
        return sum(report["anomaly_type"] == "NegativeLength" for report in reports)

    return validate


def pyarrow(path: str) -> Work:
    from pyarrow import csv

    return lambda: sum(column.null_count for column in csv.read_csv(path).columns)


PEERS = {peer.__name__: peer for peer in (safetensors, tf_data, pycocotools, datumaro, pyarrow)}

if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        work = PEERS[sys.argv[1]](sys.argv[2])
        start = time.perf_counter()
        faults = work()
    print(faults, time.perf_counter() - start)
