"""A real model from the hub, fine-tuned in other people's loops."""

from __future__ import annotations

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import whynan
from conftest import assert_cause, seed_everything, text_at
from whynan._options import Options

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("seeded"),
    pytest.mark.filterwarnings("ignore"),
]

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SAMPLES, BATCH, BAD_SAMPLE = 24, 4, 13
PLUMBING = ("/trainer", "/accelerate/", "/lightning/", "/torch/", "/utils/")


def model_of(labels):
    from transformers import AutoModelForSequenceClassification

    seed_everything()
    model = AutoModelForSequenceClassification.from_pretrained(
        NAME, num_labels=labels, num_hidden_layers=2
    )
    model.bert.embeddings.word_embeddings.requires_grad_(False)
    return model.train()


@pytest.fixture(scope="module")
def tokens():
    from transformers import AutoTokenizer

    texts = [f"the film was {'very ' * (index % 3)}good, {index} stars" for index in range(SAMPLES)]
    return dict(AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt"))


def records(tokens, labels, bad_label=None):
    """Scores for one label, and classes for more."""
    data = [{name: rows[index] for name, rows in tokens.items()} for index in range(SAMPLES)]
    for index, record in enumerate(data):
        label = index % labels if labels > 1 else index / SAMPLES
        is_bad = index == BAD_SAMPLE and bad_label is not None
        record["labels"] = torch.tensor(bad_label if is_bad else label)
    return data


def with_trainer(model, data, folder, **settings):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        logging_steps=2,
        disable_tqdm=True,
        use_cpu=True,
        report_to=[],
        **settings,
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8])
    trainer.train()
    trainer.evaluate()


def with_accelerate(model, data, folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, BATCH))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


def with_lightning(model, data, folder, **settings):
    import lightning

    class Tuner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch, index):
            labels = batch.pop("labels")
            logits = self.net(**batch).logits
            is_score = labels.is_floating_point()
            loss = F.mse_loss(logits[:, 0], labels) if is_score else F.cross_entropy(logits, labels)
            self.log("loss", loss, on_epoch=True, batch_size=BATCH)
            return loss

        def validation_step(self, batch, index):
            self.log("held_out", self.net(**batch).loss, batch_size=BATCH)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=1e-4)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    trainer = lightning.Trainer(
        default_root_dir=folder,
        max_epochs=1,
        accelerator="cpu",
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    trainer.fit(Tuner(), DataLoader(data, BATCH), DataLoader(data[:8], BATCH))


LOOPS = [with_trainer, with_accelerate, with_lightning]


def weights_after(loop, data, folder, **settings):
    model = model_of(1)
    loop(model, data, folder, **settings)
    return model.state_dict()


def assert_no_plumbing(finding):
    files = [place.get("file", "") for place in finding["where"]]
    assert not [file for file in files if any(part in file for part in PLUMBING)]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_run_is_bit_identical(loop, tokens, tmp_path):
    expected = weights_after(loop, records(tokens, 1), tmp_path)
    with whynan.watch() as watched:
        found = weights_after(loop, records(tokens, 1), tmp_path)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (watched.report.verdict, watched.report.findings) == ("healthy", [])
    assert "6 steps" in str(watched.report)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_score_that_is_nan(loop, tokens, tmp_path):
    data = records(tokens, 1, math.nan)
    where = {"sample": BAD_SAMPLE, "field": "labels", "step": 3, "epoch": 0}
    assert_no_plumbing(
        assert_cause(lambda: loop(model_of(1), data, tmp_path), "input/non-finite", **where)
    )


@pytest.mark.parametrize("loop", LOOPS)
def test_a_class_that_is_out_of_range(loop, tokens, tmp_path):
    data = records(tokens, 2, 2)
    where = {"sample": BAD_SAMPLE, "step": 3}
    cause = assert_cause(lambda: loop(model_of(2), data, tmp_path), "label/out-of-range", **where)
    assert_no_plumbing(cause)
    assert "loss" in text_at(cause["where"][0])


@pytest.mark.parametrize(
    ("loop", "settings"),
    [
        (with_trainer, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
        (with_trainer, {"gradient_accumulation_steps": 2, "bf16": True}),
        (with_lightning, {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}),
    ],
)
def test_with_accumulation_checkpointing_and_autocast(loop, settings, tokens, tmp_path):
    from accelerate.state import AcceleratorState

    data = records(tokens, 1, math.nan)
    try:
        cause = assert_cause(
            lambda: loop(model_of(1), data, tmp_path, **settings),
            "input/non-finite",
            sample=BAD_SAMPLE,
            step=1,
        )
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert_no_plumbing(cause)


@pytest.mark.parametrize(
    ("loop", "settings"), [(with_trainer, {"lr_scheduler_type": "constant"}), (with_lightning, {})]
)
def test_a_bad_batch_is_skipped(loop, settings, tokens, tmp_path, monkeypatch):
    data = records(tokens, 1, math.nan)
    expected = weights_after(loop, data[:12] + data[16:], tmp_path, **settings)
    for name, value in Options(on_nan="skip").as_environment().items():
        monkeypatch.setenv(name, value)
    with whynan.watch() as watched:
        found = weights_after(loop, data, tmp_path, **settings)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [each["where"][0]["sample"] for each in watched.report.findings] == [BAD_SAMPLE]
