"""Trains a small network on scikit-learn's handwritten digits. It has an everyday bug.

    whynan run examples/digits.py

The data is the UCI set "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak).
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

Image = NDArray[np.float32]
SIDE = 8


class RandomShift:
    def __call__(self, image: Image) -> Image:
        top, left = np.random.randint(0, 3, 2)
        return np.pad(image, 1)[top : top + SIDE, left : left + SIDE]


class Cutout:
    def __init__(self, probability: float) -> None:
        self.probability = probability

    def __call__(self, image: Image) -> Image:
        if np.random.rand() < self.probability:
            width = np.random.randint(1, 4)
            left = np.random.randint(0, SIDE - width + 1)
            image = image.copy()
            image[:, left : left + width] = 0
        return image


class Standardise:
    def __call__(self, image: Image) -> Image:
        return (image - float(image.mean())) / float(image.std())


class Digits(Dataset[tuple[Image, int]]):
    def __init__(self) -> None:
        digits = load_digits()
        self.images = digits.images.astype(np.float32)
        self.labels = digits.target
        self.transforms = (RandomShift(), Cutout(0.5), Standardise())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image, int]:
        image = self.images[index]
        for transform in self.transforms:
            image = transform(image)
        return image[None], self.labels[index]


def main() -> None:
    torch.manual_seed(0)
    loader = DataLoader(Digits(), batch_size=32, shuffle=True, num_workers=2)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU(),
        nn.Flatten(), nn.Linear(32 * 3 * 3, 10),
    )  # fmt: skip
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(60):
        losses = []
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")


if __name__ == "__main__":
    main()
