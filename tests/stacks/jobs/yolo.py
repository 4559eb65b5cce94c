"""Ultralytics trains and validates a small YOLO, which has a SimAM attention block added.

The fault: the images are so small that the block gets one pixel, and its variance is 0 / 0.
"""

from pathlib import Path

import numpy as np
import torch
import yaml
from common import IS_FAULTY, print_weights
from PIL import Image
from ultralytics import YOLO, settings
from ultralytics.nn import tasks
from ultralytics.utils import USER_CONFIG_DIR


class SimAM(torch.nn.Module):
    def forward(self, features):
        others = features.shape[2] * features.shape[3] - 1
        distance = (features - features.mean((2, 3), keepdim=True)).square()
        variance = distance.sum((2, 3), keepdim=True) / others
        return features * torch.sigmoid(distance / (4 * (variance + 1e-4)) + 0.5)


def write_dataset(folder):
    random = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for index in range(8):
        pixels = random.integers(0, 80, (64, 64, 3), dtype=np.uint8)
        pixels[16:48, 16:48, index % 2] = 255
        Image.fromarray(pixels).save(folder / "images" / f"{index}.png")
        (folder / "labels" / f"{index}.txt").write_text(f"{index % 2} 0.5 0.5 0.5 0.5\n")
    return {"path": str(folder), "train": "images", "val": "images", "names": ["red", "green"]}


settings.update(sync=False, tensorboard=False)
# Even offline, Ultralytics would ask a server for this font. Nothing is drawn with it here.
(USER_CONFIG_DIR / "Arial.ttf").touch()
tasks.SimAM = SimAM
layers = {
    "nc": 2,
    "backbone": [*([-1, 1, "Conv", [8, 3, 2]] for _ in range(5)), [-1, 1, "SimAM", []]],
    "head": [[[2, 5], 1, "Detect", ["nc"]]],
}
Path("tiny.yaml").write_text(yaml.safe_dump(layers))
Path("data.yaml").write_text(yaml.safe_dump(write_dataset(Path("squares").resolve())))

torch.manual_seed(0)
model = YOLO("tiny.yaml", task="detect")
model.train(
    data="data.yaml",
    imgsz=32 if IS_FAULTY else 64,
    epochs=2,
    batch=4,
    nbs=4,
    device="cpu",
    workers=0,
    amp=False,
    plots=False,
    project=str(Path("runs").resolve()),
)
print_weights(model.trainer.model)
