"""Workers, the compiler, a signal and a notebook: what stands around a real training loop."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import whynan
from conftest import assert_cause, descend, failure_of, fit, network, seed_everything, sgd
from workers_dataset import BAD_SAMPLE, Standardised

pytestmark = pytest.mark.usefixtures("seeded")
slow = pytest.mark.slow


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=slow)])
def test_a_persistent_worker_fails_in_a_later_epoch(start):
    loader = DataLoader(
        Standardised(), 4, num_workers=1, persistent_workers=True, multiprocessing_context=start
    )
    where = {"sample": BAD_SAMPLE, "transform": "Standardise", "line": "row.std()"}
    cause = assert_cause(lambda: fit(network(), loader, 50), "transform/non-finite-output", **where)
    assert cause["where"][0]["epoch"] > 0


def test_workers_from_before_the_block_still_give_the_sample():
    loader = DataLoader(Standardised(), 4, shuffle=True, num_workers=2, persistent_workers=True)
    next(iter(loader))
    cause = assert_cause(lambda: fit(network(), loader, 50), "input/non-finite", sample=BAD_SAMPLE)
    assert cause["confidence"] == "likely"


def batches_with_a_nan():
    batches = [(torch.randn(4, 4), torch.ones(4, 1)) for _ in range(5)]
    batches[3][0][1, 1] = torch.nan
    return batches


@slow
def test_the_steps_of_a_compiled_optimizer_are_counted():
    def train():
        model = network()
        optimizer = sgd(model)
        update = torch.compile(optimizer.step, backend="eager")
        for inputs, targets in batches_with_a_nan():
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            update()

    assert_cause(train, "input/non-finite", step=3)


def test_a_compiled_model_keeps_its_names():
    model = torch.compile(nn.Sequential(nn.BatchNorm1d(4), network()), backend="eager")
    report = failure_of(lambda: fit(model, batches_with_a_nan()))
    assert report.findings[1]["where"][0]["tensor"] == "0.running_mean"


@slow
@pytest.mark.filterwarnings("ignore")
def test_inductor_gives_the_same_bits_and_a_fault_is_found():
    def train(batches):
        seed_everything()
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        fit(torch.compile(model), batches)
        return model.state_dict()

    batches = batches_with_a_nan()
    with whynan.watch():
        found = train(batches[:3])
    torch.testing.assert_close(found, train(batches[:3]), rtol=0, atol=0)
    assert_cause(lambda: train(batches), "input/non-finite", step=3)


def test_a_bad_gradient_that_the_script_keeps_is_not_held_against_later_steps():
    model = network()
    optimizer = sgd(model)

    def loss_of(scale):
        return (model(torch.randn(4, 4)) * scale).abs().sqrt().mean()

    with whynan.watch() as watched:
        kept = torch.autograd.grad(loss_of(0), list(model.parameters()))
        for gradient in kept:
            gradient.nan_to_num_()
        descend(optimizer, loss_of(1))
        kept[0].fill_(torch.inf)  # Now a buffer for something else.
        loss_of(0).backward()
        optimizer.zero_grad()
        descend(optimizer, loss_of(1))
    assert [finding["role"] for finding in watched.report.findings] == ["warning"]


@slow
def test_sigterm_reaches_the_script_and_the_report_so_far_is_written(tmp_path):
    script = """
        import os, signal, torch
        def save_and_die(number, _):
            print("saved", flush=True)
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        signal.signal(signal.SIGTERM, save_and_die)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(5):
            optimizer.zero_grad()
            (model(torch.randn(8, 4)).abs() - 99 * (step == 2)).log().mean().backward()
            optimizer.step()
        print("ready", flush=True)
        signal.pause()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "whynan", "run", "--on-nan", "skip", "--json", "report.json"]
    with subprocess.Popen(
        [*command, "train.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert process.communicate(timeout=60)[0] == "saved\n"
    report = json.loads((tmp_path / "report.json").read_text())
    assert process.returncode == -signal.SIGTERM
    assert report["skipped_steps"] == [2]
    rules = [finding["rule"] for finding in report["findings"]]
    assert rules == ["domain/negative-argument", "error/script-crashed"]


CELLS = (
    """
    import torch, whynan
    from torch.utils.data import DataLoader, TensorDataset
    inputs = torch.randn(16, 4)
    weights = torch.ones(16, 1)
    weights[9] = -1
    loader = DataLoader(TensorDataset(inputs, weights), 4)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    def train():
        for rows, weight in loader:
            loss = (model(rows).square() * weight.sqrt()).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """,
    """
    with whynan.watch():
        train()
    """,
    """
    import sys
    print(sys.last_value.batch[1].flatten().tolist())
    """,
    """
    weights.abs_()
    with whynan.watch() as watched:
        train()
    print(watched.report.verdict)
    """,
)


def run_cell(client, cell):
    messages = []
    client.execute_interactive(textwrap.dedent(cell), output_hook=messages.append, timeout=120)
    contents = [message["content"] for message in messages]
    return "".join(each.get("text", "") + each.get("evalue", "") for each in contents)


@slow
@pytest.mark.filterwarnings("ignore")
def test_a_jupyter_kernel_shows_the_cause_and_hands_over_the_batch(tmp_path, monkeypatch):
    from jupyter_client.manager import KernelManager

    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        _, error, batch, rerun = [run_cell(client, cell) for cell in CELLS]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "sample 9" in error
    assert "weight.sqrt()" in error
    assert (batch, rerun) == ("[1.0, -1.0, 1.0, 1.0]\n", "healthy\n")
