"""Habits of real scripts that the watch must neither disturb nor be misled by."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, TensorDataset, get_worker_info

import whynan
from conftest import assert_cause, descend, fit, network, regression, seed_everything, sgd

pytestmark = pytest.mark.usefixtures("seeded")


def same_when_watched(train):
    seed_everything()
    plain = train()
    seed_everything()
    with whynan.watch() as watched:
        assert train() == plain
    assert watched.report.verdict == "healthy", str(watched.report)
    return watched.report


def batches(samples=32):
    return DataLoader(TensorDataset(*regression(samples)), 8)


def kink(outputs):
    return (outputs - outputs.detach()).square().sum().sqrt()


class Counting(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.body, self.count = network(), lambda: calls.append(1) or len(calls)

    def forward(self, inputs):
        return self.body(inputs) * min(1, self.count() / 20)


def test_a_scaler_that_skips_at_a_low_scale_causes_no_extra_call():
    def train():
        calls = []
        model = Counting(calls)
        optimizer, scaler = sgd(model, 1e-4), torch.amp.GradScaler("cpu", init_scale=1024)
        for _ in range(14):
            with torch.autocast("cpu", torch.float16):
                loss = ((model(torch.randn(8, 4)).float() - 30) * 10).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 1024
        return len(calls), loss.item()

    same_when_watched(train)


def test_a_mended_gradient_is_explained_only_after_the_training():
    def train():
        calls = []
        model = Counting(calls)
        optimizer = sgd(model)
        for step in range(6):
            outputs = model(torch.randn(8, 4))
            optimizer.zero_grad()
            (outputs.square().mean() + (kink(outputs) if step == 2 else 0)).backward()
            for weight in model.parameters():
                weight.grad.nan_to_num_(0)
            optimizer.step()
        return len(calls), outputs.tolist()

    [warning] = same_when_watched(train).findings
    assert (warning["rule"], warning["where"][0]["step"]) == ("gradient/singular", 2)


def test_a_scaler_that_skips_every_step_is_not_healthy():
    def train():
        model = network()
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(kink(model(torch.randn(8, 4)))).backward()
            scaler.step(optimizer)
            scaler.update()

    assert_cause(train, "gradient/singular", op="sqrt", step=0)


def test_forward_called_directly_keeps_its_fast_path():
    def train():
        fit(network(), batches())
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 1).eval()
        padding = torch.tensor([[False, False, True]] * 2)
        with torch.no_grad():
            return encoder.forward(torch.randn(2, 3, 4), src_key_padding_mask=padding).tolist()

    same_when_watched(train)


def test_tensors_can_be_swapped_and_arrays_resized():
    def train():
        model = network()
        fit(model, batches())
        model.zero_grad()
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(8)))
        array = np.ones(3)
        torch.tensor(array)
        array.resize(5)
        return model[0].bias.tolist()

    same_when_watched(train)


def test_lazy_normalisation():
    same_when_watched(lambda: fit(nn.Sequential(nn.LazyBatchNorm1d(), network()), batches()))


@pytest.mark.filterwarnings("ignore:std")
def test_the_spread_of_a_single_bias_is_no_failure():
    def train():
        model = network()
        fit(model, batches())
        return math.isnan(model[2].bias.std().item())

    same_when_watched(train)


@pytest.mark.parametrize("spoil", [math.nan, -1.0], ids=["stored", "by an op"])
@pytest.mark.parametrize("drops", [False, True])
def test_a_collate_function_that_sorts_or_drops(spoil, drops):
    samples = [(torch.rand(1 + index % 8, 4), torch.randn(1)) for index in range(32)]
    samples[17][0][0, 0] = spoil

    def collate(batch):
        batch = [sample for sample in batch if sample is not samples[16] or not drops]
        batch.sort(key=lambda sample: -len(sample[0]))
        inputs, targets = zip(*batch)
        return nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.stack(targets)

    def train():
        model = network()
        optimizer = sgd(model)
        for inputs, targets in DataLoader(samples, 8, collate_fn=collate):
            descend(optimizer, (model(inputs.sqrt()).mean(1) - targets).square().mean())

    rule = "input/non-finite" if math.isnan(spoil) else "domain/negative-argument"
    assert_cause(train, rule, sample=17, step=2)


def test_a_dataset_that_is_indexed_with_whole_lists():
    inputs, targets = regression()
    inputs[21, 0] = math.nan
    loader = DataLoader(
        TensorDataset(inputs, targets), None, sampler=BatchSampler(range(32), 8, False)
    )
    assert_cause(lambda: fit(network(), loader), "input/non-finite", sample=21, step=2)


def test_a_nan_that_the_script_writes_into_its_data_is_data():
    def train():
        inputs, targets = regression()
        inputs[3, 1] = math.nan
        fit(network(), [(inputs[:8], targets[:8])])

    assert_cause(train, "input/non-finite", sample=3, step=0)


class NeedsWorker(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.ones(4) / int(self.generator.integers(0, 12)), torch.zeros(1)


def seed_worker(_):
    get_worker_info().dataset.generator = np.random.default_rng(1)


def test_a_generator_that_only_the_worker_has():
    def train():
        fit(network(), DataLoader(NeedsWorker(), 8, num_workers=1, worker_init_fn=seed_worker))

    first_zero = np.random.default_rng(1)
    sample = next(index for index in range(64) if first_zero.integers(0, 12) == 0)
    assert_cause(train, "transform/non-finite-output", sample=sample, transform="NeedsWorker")


def test_gradients_from_autograd_grad():
    def train():
        model = network()
        weights = list(model.parameters())
        gradients = torch.autograd.grad(kink(model(torch.randn(8, 4))), weights)
        optimizer = sgd(model)
        for weight, gradient in zip(weights, gradients):
            weight.grad = gradient
        optimizer.step()

    assert_cause(train, "gradient/singular", op="sqrt", step=0)


def test_a_projection_after_the_update():
    def train():
        model = network()
        fit(model, batches())
        with torch.no_grad():
            model[0].weight[0] = 0
            model[0].weight.div_(model[0].weight.sum(1, keepdim=True))

    assert_cause(train, "domain/division-by-zero", line="div_", step=3, phase="update")


def test_an_update_that_assigns_data():
    def train():
        model = network()
        model(torch.randn(8, 4)).square().mean().backward()
        for weight in model.parameters():
            weight.data = weight.data - 0.01 * weight.grad.sqrt()

    assert_cause(train, "domain/negative-argument", op="sqrt", step=0, phase="update")


@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_a_function_that_the_watch_did_not_see_compiled_stays_one_graph(is_compiled_first):
    torch.compiler.reset()
    scale = torch.compile(lambda x: x.sin() * 2, backend="eager", fullgraph=True)
    if is_compiled_first:
        scale(torch.ones(2))

    def train():
        fit(network(), batches())
        torch.compiler.reset()
        return scale(torch.ones(2)).tolist()

    with whynan.watch() as watched:
        assert train() == (torch.ones(2).sin() * 2).tolist()
    assert watched.report.verdict == "healthy"
