"""Trains ResNet-50 or GPT-2 from random weights until its loss fails, for `diagnosis.py` to time.

Each step prints the time at which it began.
"""

from __future__ import annotations

import sys
import time

import torch
import transformers

BAD_STEP = 4


def main() -> None:
    torch.manual_seed(0)
    if sys.argv[1] == "ResNet-50":
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=100))
        inputs = torch.randn(8, 3, 224, 224)
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        inputs = torch.randint(50257, (2, 128))
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4)
    for step in range(BAD_STEP + 1):
        print(time.time(), flush=True)
        logits = model(inputs).logits.flatten(0, -2) * (1000 if step == BAD_STEP else 1)
        probabilities = logits.softmax(-1)
        labels = torch.randint(logits.shape[1], (len(logits), 1))
        loss = -probabilities.log().gather(1, labels).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
