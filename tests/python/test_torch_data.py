"""Causes that lie in the data: which sample, and which stage on its way to the model."""

from __future__ import annotations

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from conftest import are_finite, assert_cause, descend, fit, network, regression, sgd

pytestmark = [
    pytest.mark.usefixtures("seeded"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


class Samples(Dataset):
    def __init__(self, *transforms):
        self.inputs, self.targets = regression()
        self.transforms = transforms

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        features = self.inputs[index]
        for transform in self.transforms:
            features = transform(features)
        return {"features": features, "target": self.targets[index]}


class Shift:
    def __call__(self, features):
        return features + 1


class Rescale:
    def __call__(self, features):
        return (features - features.min()) / (features.max() - features.min())


def pairs(loader):
    return ((batch["features"], batch["target"]) for batch in loader)


def fit_samples(loader, epochs=1):
    model = network()
    optimizer = sgd(model)
    for _ in range(epochs):
        for inputs, targets in pairs(loader):
            descend(optimizer, F.mse_loss(model(inputs), targets))


def first_bad_batch(loader, epochs):
    """Step, epoch and row, as a loop with no watch finds them."""
    for epoch in range(epochs):
        for position, (inputs, _) in enumerate(pairs(loader)):
            rows = (~inputs.isfinite()).any(1).nonzero().flatten().tolist()
            if rows:
                return epoch * len(loader) + position, epoch, position * len(inputs) + rows[0]
    raise AssertionError("no batch is bad")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stored_nan_is_traced_to_its_sample_and_field(workers):
    samples = Samples(Shift())
    samples.inputs[21, 2] = math.nan
    loader = DataLoader(samples, batch_size=4, num_workers=workers)
    where = {"sample": 21, "field": "features", "step": 5, "epoch": 0, "phase": "data"}
    assert_cause(lambda: fit_samples(loader), "input/non-finite", **where)


def test_the_weights_are_not_spoiled_by_a_bad_batch():
    inputs, targets = regression()
    targets[13] = math.inf
    model, twin = network(), network()
    twin.load_state_dict(model.state_dict())
    loader = DataLoader(TensorDataset(inputs, targets), batch_size=4)
    assert_cause(lambda: fit(model, loader), "input/non-finite", sample=13, step=3)
    fit(twin, list(loader)[:3])
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_a_sample_of_nested_shuffled_subsets_has_its_index_in_the_whole_dataset():
    samples = Samples()
    samples.inputs[27, 0] = math.nan
    subset = Subset(Subset(samples, range(31, 7, -1)), range(0, 24, 2))
    loader = DataLoader(subset, batch_size=4, shuffle=True)
    assert_cause(lambda: fit_samples(loader), "input/non-finite", sample=27, epoch=0)


def test_a_sample_of_a_stream_has_its_position():
    inputs, targets = regression()
    inputs[18, 1] = math.nan

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(inputs, targets)

    loader = DataLoader(Stream(), batch_size=4)
    assert_cause(lambda: fit(network(), loader), "input/non-finite", sample=18, step=4)


def test_a_sentinel_is_blamed_and_not_the_square_that_overflows():
    samples = Samples()
    samples.targets[9] = -3.4e38
    loader = DataLoader(samples, batch_size=8)
    where = {"sample": 9, "field": "target", "step": 1}
    assert_cause(lambda: fit_samples(loader), "input/absurd-value", **where)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_transform_that_first_made_a_sample_bad_is_named(workers):
    samples = Samples(Shift(), Rescale(), Shift())
    samples.inputs[14] = 0.5
    loader = DataLoader(samples, batch_size=4, num_workers=workers)
    where = {"sample": 14, "transform": "Rescale", "line": "features.max() -", "step": 3}
    assert_cause(lambda: fit_samples(loader), "transform/non-finite-output", phase="data", **where)


class RandomGain:
    def __init__(self, draw):
        self.draw = draw

    def __call__(self, features):
        gain = int(self.draw() * 150)
        return features * gain / gain


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "draw",
    [lambda: random.random(), lambda: np.random.rand(), lambda: torch.rand(()).item()],
    ids=["python", "numpy", "torch"],
)
def test_a_random_transform_is_repeated_with_the_random_state_that_it_had(draw, workers):
    samples = Samples(RandomGain(draw))

    def run(loop):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        model = network()
        generator = torch.Generator().manual_seed(1)
        return loop(model, DataLoader(samples, 8, num_workers=workers, generator=generator))

    def train(model, loader):
        optimizer = sgd(model)
        for _ in range(40):
            for inputs, targets in pairs(loader):
                descend(optimizer, F.mse_loss(model(inputs), targets))

    step, epoch, sample = run(lambda _, loader: first_bad_batch(loader, 40))
    where = {"step": step, "epoch": epoch, "sample": sample, "transform": "RandomGain"}
    cause = assert_cause(
        lambda: run(train), "transform/non-finite-output", line="gain / gain", **where
    )
    assert cause["confidence"] == "proven"


def test_a_collate_function_that_spoils_clean_samples_is_named():
    samples = Samples()
    samples.inputs[8:12, 3] = 2.0

    def standardise(batch):
        features = torch.stack([sample["features"] for sample in batch])
        features = (features - features.mean(0)) / features.std(0)
        return {"features": features, "target": torch.stack([s["target"] for s in batch])}

    loader = DataLoader(samples, batch_size=4, collate_fn=standardise)
    where = {"line": "features.std(0)", "step": 2, "phase": "data"}
    assert_cause(lambda: fit_samples(loader), "transform/collation", **where)


def test_a_transform_that_changes_the_stored_sample_is_named():
    class Compress:
        def __call__(self, features):
            return features.log_()

    samples = Samples(Compress())
    samples.inputs = torch.full((32, 4), 20.0)
    samples.inputs[6, 1] = 0.5
    loader = DataLoader(samples, batch_size=4)
    where = {"sample": 6, "transform": "Compress", "line": "log_()", "step": 9, "epoch": 1}
    assert_cause(lambda: fit_samples(loader, 2), "transform/changes-stored-sample", **where)


def test_a_batch_that_is_spoiled_in_place_after_loading_is_not_blamed_on_the_dataset():
    samples = Samples()
    samples.targets[10] = 0

    def train():
        model = network()
        optimizer = sgd(model)
        for inputs, targets in pairs(DataLoader(samples, batch_size=4)):
            targets /= targets.abs()
            descend(optimizer, F.mse_loss(model(inputs), targets))

    where = {"line": "targets /= targets.abs()", "sample": 10, "step": 2, "phase": "data"}
    assert_cause(train, "domain/division-by-zero", **where)


def test_a_batch_that_is_spoiled_behind_torchs_back_is_not_blamed_on_the_dataset():
    def train():
        model = network()
        optimizer = sgd(model)
        for step, (inputs, targets) in enumerate(pairs(DataLoader(Samples(), batch_size=4))):
            if step == 3:
                targets.numpy()[1] = math.nan
            descend(optimizer, F.mse_loss(model(inputs), targets))

    assert_cause(train, "transform/changed-after-loading", sample=13, field="target", step=3)


def test_a_sample_that_is_clean_when_loaded_again_is_flaky():
    class BadOnce(Samples):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            sample = super().__getitem__(index)
            return {**sample, "target": torch.tensor([math.nan])} if self.loads == 43 else sample

    loader = DataLoader(BadOnce(), batch_size=4)
    where = {"sample": 10, "field": "target", "step": 10, "epoch": 1}
    assert_cause(lambda: fit_samples(loader, 2), "flaky/sample-differs", **where)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_that_is_cut_short_is_traced_to_its_sample(tmp_path, workers):
    for index in range(12):
        np.save(tmp_path / f"{index}.npy", np.ones(4, np.float32))
    damaged = tmp_path / "9.npy"
    damaged.write_bytes(damaged.read_bytes()[:-6])

    class Files(Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return np.load(tmp_path / f"{index}.npy"), torch.ones(1)

    loader = DataLoader(Files(), batch_size=4, num_workers=workers)
    where = {"sample": 9, "line": "np.load(", "step": 2, "phase": "data"}
    assert_cause(lambda: fit(network(), loader), "file/unreadable-sample", **where)


def test_a_class_beyond_the_last_one_is_traced_to_its_sample():
    labels = torch.arange(32) % 3
    labels[22] = 3
    model = network(3)

    def train():
        optimizer = sgd(model)
        for inputs, targets in DataLoader(TensorDataset(torch.randn(32, 4), labels), 4):
            descend(optimizer, F.cross_entropy(model(inputs), targets))

    assert_cause(train, "label/out-of-range", sample=22, step=5, epoch=0)
    assert are_finite(model)


def test_a_token_beyond_the_vocabulary_is_traced_to_its_sample_and_table():
    tokens = torch.randint(0, 10, (32, 4))
    tokens[17, 2] = 10
    model = nn.Sequential(nn.Embedding(10, 2), nn.Flatten(), nn.Linear(8, 1))
    loader = DataLoader(TensorDataset(tokens, torch.ones(32, 1)), batch_size=4)
    where = {"sample": 17, "module": "0", "step": 4}
    assert_cause(lambda: fit(model, loader), "limit/index-out-of-range", **where)


class TestWithoutALoader:
    @pytest.fixture
    def spoiled(self):
        inputs, targets = regression()
        inputs[19, 1] = math.nan
        return inputs, targets

    @staticmethod
    def step_of(order):
        return list(order).index(19) // 4

    def test_index_tensors(self, spoiled):
        inputs, targets = spoiled
        state = torch.get_rng_state()
        step = self.step_of(torch.randperm(32))

        def train():
            model = network()
            optimizer = sgd(model)
            torch.set_rng_state(state)
            for rows in torch.randperm(32).split(4):
                descend(optimizer, F.mse_loss(model(inputs[rows]), targets[rows]))

        assert_cause(train, "input/non-finite", sample=19, step=step)

    def test_slices_of_a_shuffled_copy(self, spoiled):
        order = torch.randperm(32)

        def train(inputs, targets):
            model = network()
            optimizer = sgd(model)
            shuffled, wanted = inputs[order], targets[order]
            for start in range(0, 32, 4):
                outputs = model(shuffled[start : start + 4])
                descend(optimizer, F.mse_loss(outputs, wanted[start : start + 4]))

        step = self.step_of(order)
        assert_cause(lambda: train(*spoiled), "input/non-finite", sample=19, step=step)

    def test_numpy_batches(self, spoiled):
        order = np.random.permutation(32)

        def train(inputs, targets):
            model = network()
            optimizer = sgd(model)
            for rows in np.split(order, 8):
                outputs = model(torch.from_numpy(inputs[rows]))
                descend(optimizer, F.mse_loss(outputs, torch.tensor(targets[rows])))

        arrays = [tensor.numpy() for tensor in spoiled]
        step = self.step_of(order)
        assert_cause(lambda: train(*arrays), "input/non-finite", sample=19, step=step)

    def test_the_search_for_the_rows_does_not_walk_the_whole_program(self, spoiled):
        opened = []

        class Remote:
            __slots__ = ("part",)

            def __getattribute__(self, name):
                opened.append(name)
                return object.__getattribute__(self, name)

        def train(framework):
            fit(network(), [spoiled])

        assert_cause(lambda: train({"plugins": [Remote()]}), "input/non-finite", sample=19)
        assert opened == []

    def test_the_whole_dataset_as_one_batch(self, spoiled):
        assert_cause(lambda: fit(network(), [spoiled]), "input/non-finite", sample=19, step=0)


@pytest.mark.parametrize("bad", [4, 5])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_a_batch_of_two_pairs_names_the_right_sample(bad, is_transposed):
    """Both a list of two samples and a pair of two lists, which detectors take, are 2 by 2."""
    samples = [(torch.randn(3, 4), torch.randn(3)) for _ in range(8)]
    samples[bad][1][0] = math.nan
    collate = (lambda batch: tuple(zip(*batch))) if is_transposed else list
    model = network()

    def train():
        optimizer = sgd(model)
        for batch in DataLoader(samples, batch_size=2, collate_fn=collate):
            inputs, targets = map(torch.cat, batch if is_transposed else zip(*batch))
            descend(optimizer, (model(inputs)[:, 0] - targets).square().mean())

    assert_cause(train, "input/non-finite", sample=bad, field="1", step=2)
