"""A dataset that a spawned worker can import."""

from __future__ import annotations

import torch
from torch.utils.data import Dataset

BAD_SAMPLE = 5


class Standardise:
    def __call__(self, row):
        return (row - row.mean()) / row.std()


class Standardised(Dataset):
    """Now and then, the augmentation blanks one of the samples."""

    def __init__(self):
        self.rows = torch.randn(8, 4)
        self.standardise = Standardise()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        is_blank = index == BAD_SAMPLE and torch.rand(()) < 0.15
        return self.standardise(self.rows[index] * (not is_blank)), torch.ones(1)
