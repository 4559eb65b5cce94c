"""Three healthy training loops, for `watch.py` to time."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from turns import Turns

CLASSES = 10
# The model, its inputs, the batch size, and the steps in a turn.
Loop = tuple[nn.Module, torch.Tensor, int, int]


def mlp() -> Loop:
    hidden = [nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, CLASSES)), torch.randn(4096, 64), 32, 128


def convnet() -> Loop:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 96, 2)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, CLASSES)]
    return nn.Sequential(*layers, *head), torch.randn(512, 3, 32, 32), 16, 4


def transformer() -> Loop:
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(512, 128), *blocks, nn.Flatten(), nn.Linear(8192, CLASSES))
    return model, torch.randint(512, (512, 64)), 8, 4


def main() -> None:
    loops = {loop.__name__: loop for loop in (mlp, convnet, transformer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=loops)
    parser.add_argument("--peer", action="store_true", help="train under detect_anomaly")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.autograd.set_detect_anomaly(options.peer)

    model, inputs, size, steps = loops[options.loop]()
    data = TensorDataset(inputs, torch.randint(CLASSES, (len(inputs),)))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def losses() -> Iterator[torch.Tensor]:
        while True:
            for batch, labels in DataLoader(data, size, shuffle=True):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(batch), labels)
                loss.backward()
                optimizer.step()
                yield loss

    training, turns = losses(), Turns()
    while turns.begin():
        for _ in range(steps):
            loss = next(training)
        turns.end(steps, loss.item())


if __name__ == "__main__":
    main()
