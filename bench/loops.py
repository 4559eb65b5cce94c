"""Three healthy training loops, for `watch.py` to time. The last line printed is JSON."""

from __future__ import annotations

import argparse
import json
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES = 10
Loop = tuple[nn.Module, torch.Tensor, int, int]  # The model, its inputs, the batch size, the steps.


def mlp() -> Loop:
    hidden = [nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, CLASSES)), torch.randn(4096, 64), 32, 3000


def convnet() -> Loop:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 96, 2)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, CLASSES)]
    return nn.Sequential(*layers, *head), torch.randn(512, 3, 32, 32), 16, 80


def transformer() -> Loop:
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(512, 128), *blocks, nn.Flatten(), nn.Linear(8192, CLASSES))
    return model, torch.randint(512, (512, 64)), 8, 80


def main() -> None:
    loops = {loop.__name__: loop for loop in (mlp, convnet, transformer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=loops)
    parser.add_argument("--anomaly", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.autograd.set_detect_anomaly(options.anomaly)

    model, inputs, size, steps = loops[options.loop]()
    data = TensorDataset(inputs, torch.randint(CLASSES, (len(inputs),)))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    ends: list[float] = []
    while len(ends) < steps:
        for batch, labels in DataLoader(data, size, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch), labels)
            loss.backward()
            optimizer.step()
            ends.append(time.perf_counter())
    warm = ends[len(ends) // 10 :]
    mean = (warm[-1] - warm[0]) / (len(warm) - 1)
    print(json.dumps({"mean_s_per_step": mean, "final_loss": loss.item()}))


if __name__ == "__main__":
    main()
