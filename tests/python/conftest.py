"""What the tests of the PyTorch adapter share: seeds, and ways to run a loop and read its cause."""

from __future__ import annotations

import linecache
import os
import random
import signal
import traceback
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np
import pytest
import torch

import whynan
from whynan._options import Options

# ONNX Runtime reads this when it is imported, and otherwise reports its use to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_sessionstart() -> None:
    # A shell starts a background job with Ctrl-C ignored, which the tests' children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `nohup` does the same to this one.


def seed_everything() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def seeded() -> Iterator[None]:
    """One thread, too: these models are far too small to gain from more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seed_everything()
    yield
    torch.set_num_threads(threads)


def regression(samples: int = 32) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(samples, 4)
    return inputs, inputs.sum(1, keepdim=True)


def network(outputs: int = 1) -> torch.nn.Sequential:
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, outputs))


def sgd(model: torch.nn.Module, rate: float = 0.01) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=rate)


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model: torch.nn.Module, batches: Any, epochs: int = 1, rate: float = 0.01) -> None:
    optimizer = sgd(model, rate)
    for _ in range(epochs):
        for inputs, targets in batches:
            descend(optimizer, torch.nn.functional.mse_loss(model(inputs), targets))


def are_finite(model: torch.nn.Module) -> bool:
    return all(bool(weight.isfinite().all()) for weight in model.parameters())


def text_at(place: dict[str, Any]) -> str:
    return linecache.getline(place.get("file", ""), place.get("line", 0)).strip()


def assert_finding(report: whynan.Report, rule: str, **expected: Any) -> dict[str, Any]:
    """The top finding has this rule, and its first place these keys. `line` is text on the line."""
    __tracebackhide__ = True
    assert report.findings, str(report)
    finding = report.findings[0]
    place = finding["where"][0]
    found = {key: place.get(key) for key in expected}
    if "line" in expected:
        found["line"] = expected["line"] if expected["line"] in text_at(place) else text_at(place)
    assert (finding["rule"], found) == (rule, expected), str(report)
    return finding


def failure_of(train: Callable[[], object]) -> whynan.Report:
    with pytest.raises(whynan.NumericError) as caught, whynan.watch():
        train()
    # A loader that is left to the cycle collector waits 5 s for each of its workers.
    for error in filter(None, (caught.value, caught.value.__cause__)):
        traceback.clear_frames(error.__traceback__)
    assert caught.value.report.verdict == "failing"
    return caught.value.report


def assert_cause(train: Callable[[], object], rule: str, **expected: Any) -> dict[str, Any]:
    __tracebackhide__ = True
    finding = assert_finding(failure_of(train), rule, **expected)
    assert finding["role"] == "cause"
    return finding


def also_names(finding: dict[str, Any], text: str) -> bool:
    return any(text in text_at(place) for place in finding["where"][1:])


@pytest.fixture
def with_options(monkeypatch):
    def set_options(**options):
        for name, value in Options(**options).as_environment().items():
            monkeypatch.setenv(name, value)

    return set_options
