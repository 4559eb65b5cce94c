"""Real models from the hub, judged by running their graphs on PyTorch's float16 kernels."""

from __future__ import annotations

import importlib
from pathlib import Path

import onnx
import pytest

import whynan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded")]

TOLERANCE = 0.02


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    return importlib.import_module("precision_models").MODELS, importlib.import_module(
        "half_kernels"
    ).run


def test_resnet_is_sound_in_half_precision(tmp_path, bench):
    models, run = bench
    exported = models["resnet_50"](tmp_path)
    model, inputs = onnx.load(exported.path), exported.inputs
    assert run(model, inputs, all_half=True).error(run(model, inputs)) < TOLERANCE
    assert whynan.precision(exported.path, inputs).verdict == "healthy"


@pytest.mark.parametrize(("name", "culprit"), [("minilm", "/Mul"), ("flan_t5", "layer_norm/Pow")])
def test_a_model_that_breaks_is_named_and_repaired(tmp_path, bench, name, culprit):
    models, run = bench
    exported, fixed = models[name](tmp_path), tmp_path / "mixed.onnx"
    model, inputs = onnx.load(exported.path), exported.inputs
    assert run(model, inputs, all_half=True).error(run(model, inputs)) > 10 * TOLERANCE

    report = whynan.precision(exported.path, inputs, fix=fixed)
    assert report.verdict == "failing"
    causes = [finding for finding in report.findings if finding["role"] == "cause"]
    nodes = [place.get("node", "") for finding in causes for place in finding["where"]]
    assert any(node.endswith(culprit) for node in nodes), str(report)
    assert causes[0]["fixes"][0]["verified"]
    assert causes[0]["facts"]["trials"] <= 5
    for feeds in (inputs, exported.unseen):
        mended = run(onnx.load(fixed), feeds)
        assert mended.error(run(model, feeds)) < TOLERANCE
        assert mended.wide_nodes <= mended.float_nodes / 3
