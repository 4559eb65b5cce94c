"""A model in another thread is not watched, and the verdict says so. Helper threads do no harm."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import whynan
from conftest import fit, network, regression
from whynan._torch import private

pytestmark = pytest.mark.usefixtures("seeded")


def with_an_optimizer():
    fit(network(), [regression()])


def by_hand():
    weight = torch.ones(4, requires_grad=True)
    (regression()[0] @ weight).sum().backward()


def with_grad():
    weight = torch.ones(4, requires_grad=True)
    torch.autograd.grad((regression()[0] @ weight).sum(), weight)


def evaluation():
    with torch.no_grad():
        network().eval()(regression()[0])


def prefetching():
    transform = nn.Sequential(nn.Dropout(), nn.LayerNorm(4).requires_grad_(False))
    return [transform(inputs) for inputs, _ in DataLoader(TensorDataset(*regression()), 8)]


def logging():
    return [weight.norm().item() for weight in network().parameters()]


def report_with(work):
    with whynan.watch() as watched, ThreadPoolExecutor(1) as thread:
        fit(network(), [regression()])
        thread.submit(work).result()
    return watched.report


@pytest.mark.parametrize("work", [with_an_optimizer, by_hand, with_grad, evaluation])
def test_a_model_in_another_thread_bars_healthy(work):
    report = report_with(work)
    assert report.verdict == "incomplete"
    assert "in another thread" in str(report)


@pytest.mark.parametrize("work", [prefetching, logging])
def test_a_helper_thread_does_not(work):
    assert report_with(work).verdict == "healthy"


def test_torch_says_whether_a_thread_is_inside_a_backward_pass():
    weight, seen = torch.ones(1, requires_grad=True), [private.is_in_backward()]
    weight.register_hook(lambda _: seen.append(private.is_in_backward()))
    weight.sum().backward()
    assert seen == [False, True]
