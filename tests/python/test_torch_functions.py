"""A custom `autograd.Function`, whose `apply` is written in Python or, from torch 2.14, in C."""

from __future__ import annotations

import pytest
import torch

import whynan
from conftest import assert_cause, descend, network, regression, seed_everything, sgd

pytestmark = [pytest.mark.usefixtures("seeded"), pytest.mark.filterwarnings("ignore")]


class Root(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor, shift):
        return (tensor + shift).sqrt()

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(output)

    @staticmethod
    def backward(context, gradient):
        return gradient / (2 * context.saved_tensors[0]), None


ROOT_FROM_BEFORE = Root.apply
# Each makes the function inside the watch.
USES = {
    "plain": lambda: lambda tensor: Root.apply(tensor, 1),
    "taken before the watch": lambda: lambda tensor: ROOT_FROM_BEFORE(tensor, 1),
    "under vmap": lambda: torch.vmap(lambda row: Root.apply(row, 1)),
    "compiled": lambda: compiled(lambda tensor: Root.apply(tensor, 1)),
    "taken before, and compiled": lambda: compiled(lambda tensor: ROOT_FROM_BEFORE(tensor, 1)),
}


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager", fullgraph=True)


def train(root):
    seed_everything()
    model, (inputs, _) = network(), regression()
    optimizer = sgd(model)
    for _ in range(2):
        descend(optimizer, root(model(inputs).abs()).mean())
    return [weight.tolist() for weight in model.parameters()]


@pytest.mark.parametrize("use", USES)
def test_the_weights_are_those_of_a_plain_run(use):
    with whynan.watch() as watched:
        weights = train(USES[use]())
    assert (watched.report.verdict, weights) == ("healthy", train(USES[use]()))


def test_a_fault_in_its_derivative_is_named():
    def fail():
        train(lambda tensor: Root.apply(tensor * 0, 0))

    assert_cause(fail, "gradient/singular", line="gradient / (2", phase="backward")
