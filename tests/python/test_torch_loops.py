"""The same few faults, in the many shapes that a training loop takes."""

from __future__ import annotations

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from conftest import are_finite, assert_cause, descend, fit, network, regression, sgd

pytestmark = pytest.mark.usefixtures("seeded")

NEGATIVE = "domain/negative-argument"


@pytest.fixture
def loader():
    """Sample 21, in batch 5, has a negative target."""
    targets = torch.rand(32, 1) + 1
    targets[21] = -1
    return DataLoader(TensorDataset(torch.randn(32, 4), targets), batch_size=4)


def log_error(outputs, targets):
    return (outputs - targets.log()).square().mean()


def assert_the_log(train, **where):
    assert_cause(train, NEGATIVE, line="targets.log()", sample=21, **where)


@pytest.mark.parametrize("through_data", [False, True])
def test_updates_by_hand(loader, through_data):
    weight = torch.zeros(4, 1, requires_grad=True)

    def train():
        for inputs, targets in loader:
            log_error(inputs @ weight, targets).backward()
            if through_data:
                weight.data.sub_(0.01 * weight.grad.data)
            else:
                with torch.no_grad():
                    weight.sub_(0.01 * weight.grad)
            weight.grad.zero_()

    assert_the_log(train, step=5)
    assert weight.isfinite().all()


def test_an_update_by_hand_that_is_itself_at_fault():
    model = nn.Linear(4, 1, bias=False)
    inputs, targets = regression()

    def train():
        for step in range(4):
            inputs[:, 0] = 0 if step == 2 else 1
            model.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            with torch.no_grad():
                model.weight -= 0.01 * model.weight.grad / model.weight.grad.abs()

    where = {"line": "model.weight -=", "step": 2, "phase": "update"}
    assert "`weight.grad`" in str(assert_cause(train, "domain/division-by-zero", **where)["notes"])


def test_accumulated_passes_make_one_step(loader):
    model = network()

    def train():
        optimizer = sgd(model)
        for position, (inputs, targets) in enumerate(loader):
            log_error(model(inputs), targets).backward()
            if position % 2:
                optimizer.step()
                optimizer.zero_grad()

    assert_the_log(train, step=2, epoch=0, phase="loss")
    assert are_finite(model)


def test_two_optimizers_make_one_step_and_their_models_go_by_name():
    class Root(nn.Module):
        def forward(self, inputs):
            return (inputs + self.shift).sqrt()

    def train():
        generator, critic = network(4), nn.Sequential(Root(), network())
        for_generator, for_critic = sgd(generator), sgd(critic)
        for step in range(5):
            critic[0].shift = -100 if step == 3 else 100
            fakes = generator(torch.randn(8, 4))
            descend(for_critic, critic(fakes.detach()).mean())
            descend(for_generator, -critic(fakes).mean())

    assert_cause(train, NEGATIVE, line=".sqrt()", module="critic.0", step=3, phase="forward")


def test_the_closure_of_lbfgs(loader):
    model = nn.Linear(4, 1)

    def train():
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        for inputs, targets in loader:

            def closure(inputs=inputs, targets=targets):
                optimizer.zero_grad()
                loss = log_error(model(inputs), targets)
                loss.backward()
                return loss

            optimizer.step(closure)

    assert_the_log(train, step=5, phase="loss")
    assert are_finite(model)


def test_an_overflow_under_autocast_is_not_left_to_the_scaler():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    nn.init.constant_(model[0].weight, 8)
    nn.init.constant_(model[1].weight, 8)

    def train():
        optimizer, scaler = sgd(model, 1e-9), torch.amp.GradScaler("cpu")
        for level in (1, 2, 60):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.full((8, 4), float(level))).float().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    assert_cause(train, "overflow/too-large", module="1", phase="forward", line="loss = model(")
    assert are_finite(model)


def test_a_singular_gradient_that_no_scale_cures():
    model = network()

    def train():
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
        for _ in range(30):
            with torch.autocast("cpu", torch.float16):
                outputs = model(torch.randn(8, 4)).float()
            loss = (outputs - outputs.detach()).square().sum().sqrt()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    assert_cause(train, "gradient/singular", line=".sum().sqrt()", phase="backward")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_nan_in_evaluation(mode):
    inputs, targets = regression()
    inputs[6, 3] = math.nan
    model = network()

    def train():
        fit(model, DataLoader(TensorDataset(*regression()), batch_size=8), epochs=2)
        model.eval()
        total = 0
        with mode():
            for batch, wanted in DataLoader(TensorDataset(inputs, targets), batch_size=4):
                total += F.mse_loss(model(batch), wanted).item()

    assert_cause(train, "input/non-finite", sample=6, step=8, epoch=1)


def test_a_loss_that_a_module_leaves_on_an_attribute():
    class Regularised(nn.Linear):
        floor = 0

        def forward(self, inputs):
            outputs = super().forward(inputs)
            self.penalty = (outputs.square() - self.floor).log().mean()
            return outputs

    model = nn.Sequential(Regularised(4, 1))

    def train():
        optimizer = sgd(model)
        for model[0].floor in (-1, -1, 1000):
            inputs, targets = regression()
            descend(optimizer, F.mse_loss(model(inputs), targets) + model[0].penalty)

    assert_cause(train, NEGATIVE, line="self.penalty =", module="0", step=2)


def test_the_backward_of_a_custom_function():
    class Magnitude(torch.autograd.Function):
        @staticmethod
        def forward(context, inputs):
            context.save_for_backward(inputs)
            return inputs.abs()

        @staticmethod
        def backward(context, gradient):
            (inputs,) = context.saved_tensors
            return gradient * inputs / inputs.abs()

    model = nn.Linear(4, 1, bias=False)

    def train():
        optimizer = sgd(model)
        for level in (2.0, 1.0, 0.0):
            descend(optimizer, Magnitude.apply(model(torch.full((8, 4), level))).mean())

    where = {"line": "inputs / inputs.abs()", "step": 2, "phase": "backward"}
    assert_cause(train, "gradient/singular", **where)
    assert are_finite(model)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("is_in_module", [False, True])
def test_a_singular_gradient_in_a_checkpointed_block(use_reentrant, is_in_module):
    class Length(nn.Module):
        def forward(self, inputs):
            return inputs.square().sum(1).sqrt()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.length = nn.Linear(4, 4, bias=False), Length()

        def forward(self, inputs):
            return checkpoint(self.length, self.embed(inputs), use_reentrant=use_reentrant)

    model = Model()

    def train():
        optimizer = sgd(model)
        forward = model if is_in_module else model.forward
        for level in (2.0, 1.0, 0.0):
            descend(optimizer, forward(torch.full((8, 4), level)).mean())

    assert_cause(train, "gradient/singular", line=".sum(1).sqrt()", step=2, phase="backward")
    assert are_finite(model)
