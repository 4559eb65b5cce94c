"""`whynan precision --actual` and `--runtime onnxruntime`: rounding, or a wrong kernel?"""

from __future__ import annotations

import json
import os

import ml_dtypes
import numpy as np
import pytest

import whynan
from conftest import assert_finding
from onnx_models import Net, all_tensors, around, features, rms_norm
from whynan._precision import comparison

X = features()
WEIGHTS = [np.random.default_rng(seed).normal(0, 0.3, (16, 16)) for seed in range(3)]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model(batch="batch"):
    net = Net()
    x = net.input("x", [batch, 16])
    for index, weight in enumerate(WEIGHTS):
        x = net.op("Tanh", net.op("MatMul", x, weight, name=f"fc{index}/y"), name=f"act{index}/y")
    return net.save(x)


def dump(dtype=np.float16, fault=lambda y: y):
    """What a device computes, with `fault` in its second product."""
    tensors, x = {}, X
    for index, weight in enumerate(WEIGHTS):
        y = x.astype(dtype).astype(np.float32) @ weight.astype(dtype).astype(np.float32)
        y = tensors[f"fc{index}/y"] = (fault(y) if index == 1 else y).astype(dtype)
        x = tensors[f"act{index}/y"] = np.tanh(y.astype(np.float32)).astype(dtype)
    return tensors


def reversed_columns(y):
    return y[:, ::-1]


def judged(tensors, path=None, **options):
    np.savez("device.npz", **tensors)
    return whynan.precision(path or model(), X, actual="device.npz", **options)


def figures(report):
    return {row[0]: row[1:] for row in json.loads(report.to_json())["tables"][0]["rows"]}


@pytest.mark.parametrize(("name", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_rounding_alone_is_healthy(name, dtype):
    report = judged(dump(dtype), dtype=name)
    assert (report.verdict, report.findings) == ("healthy", [])


@pytest.mark.parametrize("batch", ["batch", 2])
def test_the_wrong_kernel_is_named_and_not_those_that_inherit_its_error(batch):
    report = judged(dump(fault=reversed_columns), model(batch))
    finding = assert_finding(report, "mismatch/wrong-kernel", node="fc1/y")
    assert (len(report.findings), len(finding["where"]), finding["confidence"]) == (1, 1, "proven")


def test_no_model_is_offered_as_the_fix_for_a_wrong_kernel():
    assert "nothing was written" in str(judged(dump(fault=reversed_columns), fix="fixed.onnx"))
    assert not os.path.exists("fixed.onnx")


def test_a_partial_dump_names_the_stretch():
    tensors = {key: it for key, it in dump(fault=reversed_columns).items() if "act" in key}
    finding = assert_finding(judged(tensors), "mismatch/wrong-kernel", node="act1/y")
    assert finding["confidence"] == "likely"
    assert [place["node"] for place in finding["where"]] == ["act1/y", "fc1/y"]


def test_a_folder_of_flat_arrays_with_the_inputs_among_them():
    os.mkdir("dump")
    for name, array in {"x": X, **dump(fault=reversed_columns)}.items():
        np.save(f"dump/{name.replace('/', '_')}", array if name == "x" else array.ravel())
    assert_finding(whynan.precision(model(), actual="dump"), "mismatch/wrong-kernel", node="fc1/y")


def test_a_slight_fault_in_many_kernels_adds_up():
    net = Net()
    x, tensors, value = net.input("x", [6, 16]), {}, X
    for _ in range(4):
        x = net.op("Neg", x)
        value = tensors[x] = (value * -1.01).astype(np.float16)
    finding = assert_finding(judged(tensors, net.save(x)), "mismatch/wrong-kernel", node="Neg0")
    assert finding["confidence"] == "likely"


@pytest.mark.parametrize(("filler", "nodes"), [(-np.inf, []), (-65504, []), (0, ["Where0"])])
def test_a_mask_may_saturate_but_not_vanish(filler, nodes):
    net, kept = Net(), np.arange(16) < 9
    path = net.save(net.op("Exp", net.op("Where", kept, net.input("x", [6, 16]), -1e9)))
    masked = np.where(kept, X, filler).astype(np.float16)
    report = judged({"Where0": masked, "Exp1": np.exp(masked)}, path)
    assert [it["where"][0]["node"] for it in report.findings] == nodes


def test_channels_last_also_where_the_shape_does_not_show_it():
    net = Net()
    cube = net.op("Reshape", net.op("Tile", net.input("x", [6, 16]), [1, 4]), [6, 4, 4, 4])
    path = net.save(net.op("MaxPool", cube, kernel_shape=[2, 2]))
    tensors = {
        name: array.transpose(0, 2, 3, 1) if array.ndim == 4 else array
        for name, array in all_tensors(path, {"x": X}).items()
    }
    report = judged(tensors, path)
    assert (report.verdict, report.findings) == ("healthy", [])


def test_the_five_figures():
    expected = all_tensors(model(), {"x": X})["act2/y"]
    result = expected.copy()
    result[0, :3] += 0.5
    scale = np.abs(expected).max()
    found = figures(judged({"act2/y": result}))
    assert [row[0] for row in found.values()] == pytest.approx(
        [50 / scale, 150 / 96 / scale, 300 / 96, 50 * (3 / 96) ** 0.5 / scale, 1.5], rel=1e-3
    )
    assert [row[2] for row in found.values()] == ["Fail"] * 4 + [""]

    expected[0, 0] = np.nan
    assert [row[2] for row in figures(judged({"act2/y": expected})).values()][:4] == ["Fail"] * 4


def test_an_overflow_on_the_device_is_no_wrong_kernel():
    net = Net()
    path = net.save(net.op("Log", net.op("Exp", net.op("Add", net.input("x", [6, 16]), 11.0))))
    with np.errstate(over="ignore"):
        shifted = X.astype(np.float16) + np.float16(11)
        tensors = {"Add0": shifted, "Exp1": np.exp(shifted), "Log2": np.log(np.exp(shifted))}
    report = judged(tensors, path)
    assert_finding(report, "overflow/too-large", node="Exp1")
    assert len(report.findings) == 1


def test_a_dump_without_the_outputs_is_not_called_healthy():
    assert judged({"fc0/y": dump()["fc0/y"]}).verdict == "incomplete"


def test_a_dump_of_something_else_is_refused():
    with pytest.raises(ValueError, match="holds no result of the model: it has 'a', 'b'"):
        judged({"a": X, "b": X})
    with pytest.raises(ValueError, match=r"has the shape \[2, 16\], but .* gives \[6, 16\]"):
        judged({name: array[:2] for name, array in dump().items()})
    with pytest.raises(ValueError, match="does not hold the inputs"):
        whynan.precision(model(), actual="device.npz")


def test_onnx_runtime_is_compared_one_slice_after_another(monkeypatch):
    monkeypatch.setattr(comparison, "_SLICE_BYTES", 4000)
    net, output = around(rms_norm)
    report = whynan.precision(net.save(output), X, runtime="onnxruntime")
    assert report.verdict == "healthy"
    assert f"{len(net.nodes)} tensors from ONNX Runtime" in str(report)
    assert [row[2] for row in figures(report).values()][:4] == ["Pass"] * 4
