"""`check` on the errors that PyTorch and TensorFlow really print."""

from __future__ import annotations

import os
import subprocess
import sys
import traceback
import warnings

import pytest
import torch
from PIL import Image
from torch.nn import functional

import whynan
from conftest import descend, network, regression, sgd, text_at

CALM = "".join(f"step {step} loss {2 + 1 / step:.4f}\n" for step in range(1, 10))


def check_failure(fail, folder, *more):
    """Checks a log that ends as a script would which calls `fail`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fail()
        except Exception:
            error = traceback.format_exc()
        else:
            pytest.fail("nothing was raised")
    printed = [warnings.formatwarning(w.message, w.category, w.filename, w.lineno) for w in caught]
    log = folder / "train.log"
    log.write_text(CALM + "".join(printed) + error)
    report = whynan.check(log, *more)
    assert report.verdict == "failing", log.read_text()
    return report


def bad_target():
    functional.cross_entropy(torch.zeros(2, 3), torch.tensor([0, 7]))


def bad_token():
    functional.embedding(torch.tensor([9]), torch.zeros(4, 2))


def batch_of_one():
    torch.nn.BatchNorm1d(2)(torch.zeros(1, 2))


def large_mask():
    torch.zeros(2, dtype=torch.half).masked_fill(torch.tensor([True, False]), -1e9)


def huge_tensor():
    torch.empty(2**56)


def wrong_shape():
    torch.zeros(2, 3) @ torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("fail", "rule", "code"),
    [
        (bad_target, "label/out-of-range", "cross_entropy("),
        (bad_token, "limit/index-out-of-range", "embedding("),
        (batch_of_one, "norm/degenerate-batch", "BatchNorm1d("),
        (large_mask, "overflow/too-large", "masked_fill("),
        (huge_tensor, "error/out-of-memory", "torch.empty("),
        (wrong_shape, "error/run-crashed", " @ "),
    ],
)
def test_an_error_of_torch_is_decoded_and_placed(tmp_path, fail, rule, code):
    (finding,) = check_failure(fail, tmp_path).findings
    assert finding["rule"] == rule
    assert code in text_at(finding["where"][1])


NAN = torch.full((2,), float("nan"))


def clip_nan():
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = NAN
    torch.nn.utils.clip_grad_norm_(weight, 1, error_if_nonfinite=True)


@pytest.mark.parametrize(
    "fail",
    [
        clip_nan,
        lambda: torch.multinomial(NAN, 1),
        lambda: torch.distributions.Normal(NAN, 1, validate_args=True),
        lambda: torch.distributions.Categorical(probs=NAN, validate_args=True),
        lambda: functional.binary_cross_entropy(NAN, torch.zeros(2)),
        lambda: int(NAN[0].item()),
    ],
)
def test_code_that_refuses_nan_is_not_called_the_cause(tmp_path, fail):
    (finding,) = check_failure(fail, tmp_path).findings
    assert finding["confidence"] == "possible"
    assert finding["rule"] != "error/run-crashed"


def test_anomaly_detection_leads_to_the_forward_call(tmp_path):
    def fail():
        with torch.autograd.set_detect_anomaly(True):
            distance = torch.zeros(2, requires_grad=True).pow(2).sum().sqrt()
            distance.backward()

    finding = check_failure(fail, tmp_path).findings[0]
    assert finding["rule"] == "gradient/singular"
    assert ".sqrt()" in text_at(finding["where"][1])


def test_a_failed_load_leads_to_the_file_that_is_cut(tmp_path):
    path = tmp_path / "last.pt"
    torch.save({"weight": torch.ones(64, 64)}, path)
    path.write_bytes(path.read_bytes()[:2000])
    (alone,) = check_failure(lambda: torch.load(path), tmp_path).findings
    assert (alone["rule"], alone["role"]) == ("file/truncated", "cause")
    cause, symptom = check_failure(lambda: torch.load(path), tmp_path, path).findings
    assert (cause["role"], symptom["role"]) == ("cause", "symptom")
    assert cause["where"][0]["file"].endswith("last.pt")


def test_a_loader_worker_is_not_blamed_for_its_image(tmp_path):
    path = tmp_path / "cat.jpg"
    path.write_bytes(b"<html>")

    def fail():
        loader = torch.utils.data.DataLoader(
            [path], num_workers=1, collate_fn=lambda paths: Image.open(paths[0])
        )
        try:
            list(loader)
        except OSError as error:
            # A loader that is left to the cycle collector waits 5 s for its worker.
            traceback.clear_frames(error.__traceback__)
            raise

    (finding,) = check_failure(fail, tmp_path).findings
    assert finding["rule"] == "file/corrupt-image"
    assert finding["where"][0]["sample"] == str(path)


def leave_a_run(folder, inputs, targets, rate_at):
    """Trains on rows in their order, four at a time, with a log and a checkpoint every 5 steps."""
    model = network()
    optimizer = sgd(model)
    lines = [f"Namespace(batch_size=4, lr={rate_at(40)}, shuffle=False)\n"]
    for step, (x, y) in enumerate(zip(inputs.split(4), targets.split(4)), 1):
        optimizer.param_groups[0]["lr"] = rate_at(step)
        loss = functional.mse_loss(model(x), y)
        descend(optimizer, loss)
        lines.append(f"step {step} loss {loss.item():.5g} lr {rate_at(step)}\n")
        if step % 5 == 0:
            torch.save({"model": model.state_dict(), "step": step}, folder / f"step-{step}.pt")
    (folder / "train.log").write_text("".join(lines))
    rows = (",".join(map(str, row)) for row in torch.cat([inputs, targets], 1).tolist())
    (folder / "train.csv").write_text("a,b,c,d,target\n" + "\n".join(rows))
    return whynan.check(folder)


def notes_of(finding):
    return {note["label"]: note["text"] for note in finding["notes"]}


def test_a_bad_row_is_the_cause_of_the_nan_in_the_log_and_in_the_checkpoints(tmp_path, seeded):
    inputs, targets = regression(160)
    inputs[90, 2] = float("nan")
    report = leave_a_run(tmp_path, inputs, targets, lambda step: 0.01)
    cause, *rest = report.findings
    assert (cause["where"][0]["record"], cause["where"][0]["step"]) == (90, 23), str(report)
    assert "records 88 to 91" in notes_of(cause)["records"]
    assert "step-20.pt, the last sound checkpoint" in notes_of(cause)["resume"]
    assert [finding["role"] for finding in rest] == ["symptom", "symptom"], str(report)


def test_a_checkpoint_of_the_last_finite_step_may_be_a_symptom_too(tmp_path, seeded):
    report = leave_a_run(
        tmp_path, *regression(160), lambda step: float("nan") if step == 20 else 0.01
    )
    failure, saved = report.findings
    assert failure["where"][0]["step"] == 21
    assert (saved["rule"], saved["role"]) == ("weights/non-finite", "symptom")
    assert "step-15.pt" in notes_of(failure)["resume"]


def test_an_explosion_is_resumed_from_before_it_began(tmp_path, seeded):
    report = leave_a_run(tmp_path, *regression(160), lambda step: 0.01 if step < 23 else 2.0)
    cause, *rest = report.findings
    assert cause["rule"].startswith("divergence/"), str(report)
    assert cause["facts"]["rate_to_try"] == 0.2
    assert "step-20.pt, the last sound checkpoint" in notes_of(cause)["resume"]
    assert {finding["role"] for finding in rest} == {"symptom"}, str(report)


JOB = """
import os, signal, sys, time, torch
import torch.distributed as dist

def train(rank):
    store = dist.FileStore("store", 3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    for step in range(1, 20):
        fails = rank == 1 and step == 12
        if fails and sys.argv[1] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        loss = torch.nn.functional.cross_entropy(torch.zeros(1, 3), torch.tensor([7 * fails]))
        dist.all_reduce(loss)
        if rank == 0:
            print(f"step {step} loss {loss:.4f}", flush=True)

if "RANK" in os.environ:
    train(int(os.environ["RANK"]))
else:
    torch.multiprocessing.start_processes(train, nprocs=3, start_method="fork")
"""
TORCHRUN = (
    "-m torch.distributed.run --nproc-per-node 3 --local-addr 127.0.0.1 --rdzv-backend c10d "
    "--rdzv-conf store_type=file --rdzv-endpoint rendezvous"
)


@pytest.mark.parametrize(
    ("launcher", "fault", "rule"),
    [
        pytest.param(
            TORCHRUN, "label", "label/out-of-range", id="torchrun", marks=pytest.mark.slow
        ),
        pytest.param(TORCHRUN, "kill", "error/run-crashed", id="killed", marks=pytest.mark.slow),
        pytest.param("", "label", "label/out-of-range", id="spawn"),
    ],
)
def test_the_rank_that_failed_first_is_named(tmp_path, launcher, fault, rule):
    (tmp_path / "job.py").write_text(JOB)
    local = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    log = tmp_path / "job.log"
    with log.open("w") as output:
        subprocess.run(
            [sys.executable, *launcher.split(), "job.py", fault],
            cwd=tmp_path,
            env={**os.environ, **local, "OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
            timeout=300,
        )
    found = [(one["rule"], one["where"][0].get("rank")) for one in whynan.check(log).findings]
    assert found == [(rule, 1)], log.read_text()


@pytest.mark.slow
def test_errors_of_tensorflow_are_decoded(tmp_path):
    import tensorflow as tf

    def top(fail, *more):
        return check_failure(fail, tmp_path, *more).findings[0]

    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(3)])
    model.compile("sgd", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    label = top(lambda: model.fit(tf.ones((2, 2)), tf.constant([0, 7]), verbose=0))
    assert label["message"] == "a label is 7, but the model has 3 classes"

    masks = tf.data.Dataset.from_tensors(262).map(
        lambda count: tf.reshape(tf.zeros((count, 116, 116)), (200, 116 * 116))
    )
    assert top(lambda: list(masks))["facts"] == {"instances": 262, "limit": 200}

    records = tmp_path / "train.record"
    with tf.io.TFRecordWriter(str(records)) as writer:
        for value in range(3):
            example = tf.train.Example()
            example.features.feature["depth"].float_list.value.append(value)
            writer.write(example.SerializeToString())
    records.write_bytes(records.read_bytes()[:-5])
    cut = top(lambda: list(tf.data.TFRecordDataset(str(records))), records)
    assert (cut["rule"], cut["where"][0]["record"]) == ("file/truncated", 2)

    checked = top(lambda: tf.debugging.check_numerics(tf.sqrt(-1.0), "depth"))
    assert checked["confidence"] == "possible"

    tf.debugging.enable_check_numerics()
    try:
        assert top(lambda: tf.math.log(tf.zeros(2)))["rule"] == "domain/log-of-zero"
    finally:
        tf.debugging.disable_check_numerics()

    assert top(lambda: tf.ones((2**28, 2**28)))["rule"] == "error/out-of-memory"
