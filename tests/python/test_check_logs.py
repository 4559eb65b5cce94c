"""`check` on the logs and metrics that real training writes."""

from __future__ import annotations

import contextlib
import json
import math
import subprocess
import sys

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import whynan
from conftest import descend, network, regression, sgd

pytestmark = pytest.mark.usefixtures("seeded")

BAD_STEP = 23


def top_of(*paths):
    report = whynan.check(*paths)
    assert report.verdict == "failing", str(report)
    return report.findings[0]


def assert_healthy(*paths):
    report = whynan.check(*paths)
    assert (report.verdict, report.findings) == ("healthy", []), str(report)


def train_torch(folder, fault, rate=0.01):
    """Leaves a bar, JSON Lines and an event file. Returns the losses."""
    folder.mkdir()
    model = network()
    optimizer = sgd(model, rate)
    torch.manual_seed(1)
    losses = []
    with contextlib.ExitStack() as stack:
        console = stack.enter_context((folder / "console.txt").open("w", encoding="utf-8"))
        lines = stack.enter_context((folder / "metrics.jsonl").open("w"))
        events = stack.enter_context(SummaryWriter(folder / "events"))
        bar = stack.enter_context(tqdm(total=60, file=console, mininterval=0, miniters=1))
        for step in range(1, 61):
            inputs, targets = regression(64)
            if step == BAD_STEP and fault == "sample":
                inputs[3, 0] = math.nan
            if step == BAD_STEP and fault == "rate":
                optimizer.param_groups[0]["lr"] = 1.0
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            descend(optimizer, loss)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf).item()
            losses.append(loss.item())
            values = {"loss": loss.item(), "grad_norm": norm, "lr": optimizer.param_groups[0]["lr"]}
            bar.set_postfix(values, refresh=False)
            bar.update()
            print(json.dumps({"step": step, **values}), file=lines)
            for name, value in values.items():
                events.add_scalar(f"train/{name}", value, step)
            events.add_histogram("inputs", inputs[0], step)
    return losses


@pytest.mark.parametrize("name", ["console.txt", "metrics.jsonl", "events", "."])
def test_each_file_of_a_torch_run_tells_the_same(tmp_path, name):
    train_torch(tmp_path / "healthy", None)
    assert_healthy(tmp_path / "healthy" / name)

    train_torch(tmp_path / "sample", "sample")
    findings = whynan.check(tmp_path / "sample" / name).findings
    assert [(it["rule"], it["where"][0]["step"]) for it in findings] == [
        ("input/sudden-nan", BAD_STEP)
    ]

    losses = train_torch(tmp_path / "rate", "rate")
    first_bad = 1 + next(at for at, loss in enumerate(losses) if not math.isfinite(loss))
    finding = top_of(tmp_path / "rate" / name)
    assert finding["rule"] == "divergence/loss-explodes"
    assert BAD_STEP < finding["facts"]["onset_step"] <= BAD_STEP + 2 < first_bad
    assert finding["facts"]["first_bad_step"] == first_bad
    assert finding["facts"]["learning_rate"] == 1.0


def test_two_torch_runs_fail_at_the_same_step(tmp_path):
    train_torch(tmp_path / "fast", "sample", 0.01)
    train_torch(tmp_path / "slow", "sample", 0.001)
    [finding] = whynan.check(tmp_path).findings
    assert (finding["rule"], finding["where"][0]["step"]) == ("input/same-step", BAD_STEP)


def test_a_log_is_read_from_a_pipe(tmp_path):
    train_torch(tmp_path / "run", "sample")
    done = subprocess.run(
        [sys.executable, "-m", "whynan", "check", "--json", "-", "-"],
        input=(tmp_path / "run/console.txt").read_text(encoding="utf-8").encode("utf-16"),
        capture_output=True,
        check=False,
    )
    place = json.loads(done.stdout)["findings"][0]["where"][0]
    assert (done.returncode, place["file"], place["step"]) == (1, "<stdin>", BAD_STEP)


KERAS_RUN = """
import contextlib, json, os
import keras, numpy as np, tensorflow as tf

for name in ("healthy", "sample"):
    os.mkdir(name)
    keras.utils.set_random_seed(0)
    inputs = np.random.default_rng(0).normal(size=(640, 4)).astype("float32")
    targets = inputs.sum(1, keepdims=True)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.002), "mse", metrics=["mae"])

    def batches():
        for step in range(1, 1000):
            at = step % 10 * 64
            scale = np.nan if name == "sample" and step == 36 else 1
            yield inputs[at : at + 64] * np.float32(scale), targets[at : at + 64]

    # Keras draws a frame only every 50 ms, and from another thread.
    class EveryFrame(keras.callbacks.ProgbarLogger):
        def _maybe_init_progbar(self):
            super()._maybe_init_progbar()
            self.progbar.interval = -1

        def on_train_batch_end(self, batch, logs=None):
            super().on_train_batch_end(batch, logs)

    callbacks = [
        EveryFrame(),
        keras.callbacks.CSVLogger(f"{name}/history.csv"),
        keras.callbacks.TensorBoard(f"{name}/board", write_graph=False),
        keras.callbacks.ModelCheckpoint(
            "best.weights.h5", save_best_only=True, save_weights_only=True, verbose=1
        ),
    ]
    with open(f"{name}/fit.log", "w") as log, contextlib.redirect_stdout(log):
        history = model.fit(
            batches(), steps_per_epoch=10, epochs=6, callbacks=callbacks,
            validation_data=(inputs[:64], targets[:64]),
        )
    with open(f"{name}/history.json", "w") as file:
        json.dump(history.history, file)

weight = tf.Variable(1.0)
with tf.summary.create_file_writer("loop").as_default():
    for step in range(80):
        rate = 0.01 if step < 30 else 20.0
        with tf.GradientTape() as tape:
            loss = weight**2
        weight.assign_sub(rate * tape.gradient(loss, weight))
        tf.summary.scalar("loss", loss, step)
        tf.summary.text("note", "a text", step)
"""


@pytest.fixture(scope="module")
def keras_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    subprocess.run([sys.executable, "-c", KERAS_RUN], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("name", ["fit.log", "history.csv", "history.json", "board", "."])
def test_each_file_of_a_keras_run_tells_the_same(keras_runs, name):
    assert_healthy(keras_runs / "healthy" / name)
    [finding] = whynan.check(keras_runs / "sample" / name).findings
    place = finding["where"][0]
    assert finding["rule"] == "input/sudden-nan"
    # The 36th batch is the sixth of the fourth epoch, and the event file's steps are epochs.
    expected = {"board": (None, 3), "history.csv": (3, None), "history.json": (3, None)}
    assert (place.get("epoch"), place.get("step")) == expected.get(name, (3, 6))


def test_an_explosion_in_tensorflow_summaries(keras_runs):
    finding = top_of(keras_runs / "loop")
    assert (finding["rule"], finding["where"][0]["step"]) == ("divergence/loss-explodes", 31)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [False, True])
def test_the_trainer_of_transformers_hides_nan_as_zero(tmp_path, fault):
    import transformers

    class Model(torch.nn.Linear):
        calls = 0

        def forward(self, inputs, labels):
            self.calls += 1
            scale = math.nan if fault and self.calls == BAD_STEP else 1
            return {"loss": torch.nn.functional.mse_loss(super().forward(inputs * scale), labels)}

    data = [{"inputs": x, "labels": y} for x, y in zip(*regression(1280))]
    arguments = transformers.TrainingArguments(
        tmp_path / "out",
        num_train_epochs=1,
        per_device_train_batch_size=32,
        learning_rate=0.01,
        logging_steps=1,
        report_to=["tensorboard"],
        use_cpu=True,
    )
    log = tmp_path / "train.log"
    with log.open("w") as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
        transformers.Trainer(Model(4, 1), arguments, train_dataset=data).train()
    [state] = tmp_path.glob("out/checkpoint-*/trainer_state.json")
    [events] = tmp_path.glob("**/events.out.*")
    if not fault:
        assert_healthy(log, state, events)
        return
    assert json.loads(state.read_text())["log_history"][BAD_STEP]["loss"] == 0
    for paths in ([log], [state], [events], [log, state, events]):
        [finding] = whynan.check(*paths).findings
        assert (finding["rule"], finding["where"][0]["step"]) == ("input/sudden-nan", BAD_STEP)


@pytest.mark.slow
def test_lightning_names_the_term_that_fails_first(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(2)

        def training_step(self, batch, index):
            inputs, targets = batch
            outputs = self.net(inputs)
            depth = -targets.abs() if self.global_step == BAD_STEP else targets.abs() + 1
            terms = {
                "fit": (outputs[:, :1] - targets).square().mean(),
                "depth": (outputs[:, 1:] - depth.log()).square().mean(),
            }
            loss = sum(terms.values())
            self.log_dict({"train_loss": loss, **terms})
            return loss

        def configure_optimizers(self):
            return sgd(self)

    data = torch.utils.data.TensorDataset(*regression(320))
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    trainer = lightning.Trainer(
        max_epochs=4, logger=logger, log_every_n_steps=1, enable_checkpointing=False
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(data, batch_size=32))
    finding = top_of(tmp_path)
    place = finding["where"][0]
    assert (finding["rule"], place["field"], place["step"], place["epoch"]) == (
        "label/one-loss-term",
        "depth",
        BAD_STEP,
        2,
    )
    assert finding["facts"]["last_good_step"] == BAD_STEP - 1
