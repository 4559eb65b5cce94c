"""Runs that look like failures and are none. The watch must not change a bit of them."""

from __future__ import annotations

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import whynan
from conftest import assert_finding, descend, fit, network, regression, seed_everything, sgd

pytestmark = [
    pytest.mark.usefixtures("seeded"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def outcome_of(train):
    """The bytes of the tensors that `train` returns, and the next draw of every generator."""
    seed_everything()
    tensors = [tensor.detach().numpy().tobytes() for tensor in train()]
    return tensors, torch.get_rng_state().tolist(), np.random.rand(), random.random()


def report_of_identical_run(train):
    plain = outcome_of(train)
    with whynan.watch() as watched:
        under_watch = outcome_of(train)
    assert under_watch == plain
    assert watched.report.verdict == "healthy", str(watched.report)
    return watched.report


def state_of(model):
    return model.state_dict().values()


def attention_mask():
    model = nn.Linear(4, 4)
    optimizer = sgd(model)
    future = torch.ones(4, 4, dtype=torch.bool).triu(1)
    for _ in range(4):
        scores = model(torch.randn(4, 4)).masked_fill(future, -math.inf)
        descend(optimizer, scores.softmax(1)[:, 0].mean())
    return state_of(model)


def masked_nan_targets():
    model = network()
    optimizer = sgd(model)
    inputs, targets = regression()
    targets[::3] = math.nan
    for batch, wanted in DataLoader(list(zip(inputs, targets)), batch_size=8):
        known = ~wanted.isnan()
        descend(optimizer, F.mse_loss(model(batch)[known], wanted[known]))
    with torch.no_grad():
        assert math.isfinite((model(inputs) - targets).abs().nanmean().item())
    return state_of(model)


def steps_that_the_scaler_skips(first_scale=2.0**24, gain=1):
    model = network()
    optimizer, scaler = sgd(model, 0.01 / gain), torch.amp.GradScaler("cpu", first_scale)
    for _ in range(20):
        inputs, targets = regression()
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(inputs), targets) * gain
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert first_scale / 2**19 < scaler.get_scale() < first_scale
    return state_of(model)


def steps_that_the_scaler_skips_at_a_low_scale():
    return steps_that_the_scaler_skips(first_scale=512.0, gain=1e4)


def spike_that_recovers():
    model = network()
    optimizer = sgd(model)
    for step in range(40):
        inputs, targets = regression()
        loss = F.mse_loss(model(inputs * (1e3 if step == 20 else 1)), targets)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return state_of(model)


def fast_path_of_a_transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    tokens = torch.randn(4, 6, 16)
    descend(sgd(layer), layer(tokens).square().mean())
    with torch.no_grad(), torch.profiler.profile() as profile:
        outputs = layer.eval()(tokens)
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}
    return [outputs, *state_of(layer)]


class Noisy(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.randn(4) + np.random.rand() + random.random(), torch.tensor([index / 16])


def random_everything(workers=0):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    fit(model, DataLoader(Noisy(), batch_size=4, shuffle=True, num_workers=workers), epochs=2)
    return state_of(model)


def random_everything_in_workers():
    return random_everything(workers=2)


def lbfgs_with_a_line_search():
    model = network()
    inputs, targets = regression()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        return loss

    return [optimizer.step(closure), optimizer.step(closure=closure), *state_of(model)]


@pytest.mark.parametrize(
    "train",
    [
        attention_mask,
        masked_nan_targets,
        steps_that_the_scaler_skips,
        steps_that_the_scaler_skips_at_a_low_scale,
        spike_that_recovers,
        fast_path_of_a_transformer,
        random_everything,
        random_everything_in_workers,
        lbfgs_with_a_line_search,
    ],
)
def test_a_healthy_run_is_bit_identical_and_raises_no_alarm(train):
    report = report_of_identical_run(train)
    assert report.findings == [], str(report)


@pytest.mark.parametrize("remedy", ["mend", "skip"])
def test_a_script_that_deals_with_its_bad_gradients_gets_one_warning(remedy):
    def train():
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(8):
            outputs = model(torch.randn(8, 4))
            anchors = outputs.detach() + (0 if step in (2, 5) else 1)
            optimizer.zero_grad()
            (outputs - anchors).square().sum().sqrt().backward()
            if remedy == "mend":
                for weight in model.parameters():
                    weight.grad.nan_to_num_(0, 0, 0)
            elif not all(weight.grad.isfinite().all() for weight in model.parameters()):
                continue
            optimizer.step()
        return state_of(model)

    report = report_of_identical_run(train)
    assert [finding["role"] for finding in report.findings] == ["warning"]
    assert_finding(report, "gradient/singular", line=".sqrt().backward()", step=2)
