"""`whynan precision` on ONNX models: the causes that it names, and the models that it writes."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

import whynan
from conftest import assert_finding
from onnx_models import Net, around, features, rms_norm, run_whole
from whynan._precision.values import NARROW_TYPES, rounded


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(middle, **options):
    net, output = around(middle)
    return net.save(output, **options)


def assert_healthy(report):
    __tracebackhide__ = True
    assert report.verdict == "healthy", str(report)


def error_of(result, expected):
    return np.abs(result - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(("name", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_rounding_is_that_of_numpy(name, dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, 200_003, np.uint32)
    ties = np.arange(2**20, dtype=np.uint32) << 12
    values = np.concatenate([bits, ties]).view(np.float32)
    with np.errstate(all="ignore"):
        expected = values.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(rounded(values, NARROW_TYPES[name]), expected)


def softmax_by_hand(net, x):
    powers = net.op("Exp", net.op("Mul", x, 40.0), name="exp")
    return net.op("Div", powers, net.op("ReduceSum", powers, [-1]))


def multiplied_mask(net, x):
    padding = net.op("Cast", net.op("Greater", net.op("Mul", x, 0.0), 1.0), to=TensorProto.FLOAT)
    return net.op("Softmax", net.op("Add", x, net.op("Mul", padding, -1e9, name="mask")))


def guarded_log(net, x):
    shares = net.op("Mul", net.op("Sigmoid", x), np.arange(16.0) % 2)
    guarded = net.op("Add", shares, 1e-10, name="guard")
    return net.op("Mul", net.op("Log", guarded), 0.05)


def tiny_detour(net, x):
    small = net.op("Mul", net.op("Mul", x, 1e-4), 1e-4, name="shrink")
    return net.op("Mul", net.op("Mul", small, 1e4), 1e4)


def large_offset(net, x):
    return net.op("Sub", net.op("Add", x, 3000.0, name="offset"), 3000.0)


FAULTS = [
    (rms_norm, "overflow/too-large", "square"),
    (softmax_by_hand, "overflow/too-large", "exp"),
    (multiplied_mask, "overflow/constant-out-of-range", "mask"),
    (guarded_log, "underflow/lost-epsilon", "guard"),
    (tiny_detour, "underflow/rounds-to-zero", "shrink"),
    (large_offset, "rounding/too-few-digits", "offset"),
]


@pytest.mark.parametrize(("middle", "rule", "node"), FAULTS)
def test_a_fault_is_named_and_its_repair_holds_on_other_inputs(middle, rule, node):
    model = saved(middle)
    report = whynan.precision(model, features(), fix="fixed.onnx")
    finding = assert_finding(report, rule, node=node, file=model)
    assert [it["role"] for it in report.findings].count("cause") == 1
    assert (finding["confidence"], finding["fixes"][0]["verified"]) == ("proven", True)
    facts = finding["facts"]
    assert facts["trials"] <= 5
    assert 0 < facts["nodes_in_float32"] <= facts["nodes"] / 3

    other = features(seed=2, rows=32)
    assert whynan.precision(model, other).verdict == "failing"
    assert_healthy(whynan.precision("fixed.onnx", other))
    onnx.shape_inference.infer_shapes(onnx.load("fixed.onnx"), check_type=True, strict_mode=True)
    (result,), (expected,) = (run_whole(it, {"x": other}) for it in ("fixed.onnx", model))
    assert 0 < error_of(result, expected) < 0.02
    assert sorted(os.listdir()) == ["fixed.onnx", model]


def test_an_input_beyond_the_range_is_blamed_on_the_input():
    net = Net()
    model = net.save(net.op("Mul", net.input("x", ["batch", 16]), 1e-3))
    report = whynan.precision(model, features(scale=1e5))
    assert_finding(report, "overflow/input-out-of-range", tensor="x")
    assert_healthy(whynan.precision(model, features(scale=1e3)))


def test_a_sum_that_only_a_device_might_overflow_is_a_warning():
    net = Net()
    model = net.save(net.op("ReduceMean", net.input("x", ["batch", 16]), [-1], name="mean"))
    report = whynan.precision(model, features() + 5000)
    assert assert_finding(report, "overflow/hidden-sum", node="mean")["role"] == "warning"
    assert not whynan.precision(model, features() + 500).findings


def test_many_small_losses_are_an_accumulated_error():
    def adding(times):
        net = Net()
        x = net.input("x", ["batch", 16])
        for _ in range(times):
            x = net.op("Add", x, 4e-4)  # Less than half a step of float16 at 1.
        return whynan.precision(net.save(x), np.ones((2, 16), np.float32))

    assert_finding(adding(200), "rounding/accumulated-error")
    assert_healthy(adding(3))


def test_every_cause_is_named_though_the_first_hides_the_rest():
    def three_faults(net, x):
        x = net.layers(multiplied_mask(net, x), 1)
        return rms_norm(net, net.layers(guarded_log(net, x), 1))

    report = whynan.precision(saved(three_faults), features())
    causes = [it["where"][0]["node"] for it in report.findings if it["role"] == "cause"]
    assert causes == ["mask", "guard", "square"]


def test_harmless_infinities_cost_no_trials():
    def middle(net, x):
        x = net.op("Clip", net.layers(multiplied_mask(net, x), 1), -3e38, 3e38)
        x = net.op("Min", selected_mask(net, overflow_that_saturates(net, x)), 1e9)
        return rms_norm(net, net.layers(x, 1), gain=2e4)

    report = whynan.precision(saved(middle), features(), fix="fixed.onnx")
    assert [it["where"][0]["node"] for it in report.findings] == ["mask", "square"]
    assert report.findings[0]["facts"]["trials"] <= 5


def test_a_fix_also_widens_what_nearly_overflows():
    model = saved(lambda net, x: rms_norm(net, x, gain=300.0))
    assert_healthy(whynan.precision(model, features(), fix="fixed.onnx"))
    assert whynan.precision(model, features(scale=30)).verdict == "failing"
    assert_healthy(whynan.precision("fixed.onnx", features(scale=30)))


def test_convolutions_get_the_opset_in_which_they_take_bfloat16():
    net = Net()
    x = net.op("Sub", net.op("Add", net.input("x", [6, 1, 4, 4]), 200.0, name="offset"), 200.0)
    for _ in range(6):
        x = net.op("Conv", x, np.full((1, 1, 1, 1), 1.5))
    images = features().reshape(6, 1, 4, 4)
    report = whynan.precision(net.save(x), images, dtype="bf16", fix="fixed.onnx")
    finding = assert_finding(report, "rounding/too-few-digits", node="offset")
    assert finding["facts"]["nodes_in_float32"] == 2
    onnx.checker.check_model("fixed.onnx", full_check=True)


def test_only_the_sample_that_fails_is_named():
    net = Net()
    model = net.save(net.op("Log", net.op("Exp", net.input("x", [1, 16]), name="exp")))
    x = features()
    x[4, 3] = 12
    assert_finding(whynan.precision(model, x), "overflow/too-large", node="exp", sample=4)


def test_positions_lose_their_digits_in_bfloat16_alone():
    net = Net()
    steps = net.op("Cast", net.input("p", [8, 1], TensorProto.INT64), to=1, name="cast")
    model = net.save(net.layers(net.op("Sin", net.op("Mul", steps, 2.0 ** -np.arange(16.0)))))
    positions = np.arange(1001, 1009)[:, None]
    assert_healthy(whynan.precision(model, positions))
    report = whynan.precision(model, positions, dtype="bf16", fix="fixed.onnx")
    assert assert_finding(report, "rounding/too-few-digits", node="cast")["fixes"][0]["verified"]
    assert TensorProto.BFLOAT16 in {
        it.data_type for it in onnx.load("fixed.onnx").graph.initializer
    }


def selected_mask(net, x):
    return net.op("Softmax", net.op("Where", np.arange(16) < 9, x, -3e38))


def fused_norm(net, x):
    return net.op("LayerNormalization", net.op("Mul", x, 2e4), np.ones(16), epsilon=1e-12)


def idle_epsilon(net, x):
    return rms_norm(net, x, gain=1.0, epsilon=1e-12)


def overflow_that_saturates(net, x):
    powers = net.op("Exp", net.op("Mul", net.op("Sign", net.op("Add", x, 5.0)), 30.0))
    return net.op("Add", x, net.op("Reciprocal", net.op("Add", powers, 1.0)))


def noise(net, x):
    return net.op("Add", x, net.op("RandomNormalLike", x))


def shape_arithmetic(net, x):
    sizes = net.op("Cast", net.op("Shape", x), to=TensorProto.FLOAT)
    sizes = net.op("Div", net.op("Mul", sizes, 65536.0), 65536.0)
    return net.op("Reshape", x, net.op("Cast", sizes, to=TensorProto.INT64))


def resizing(net, x):
    sizes = net.op("Mul", net.op("Shape", x), [1, 2])
    return net.op("Slice", net.op("Resize", x, "", "", sizes), [0], [32], [1], [2])


def sequence(net, x):
    return net.op("ConcatFromSequence", net.op("SplitToSequence", x, axis=1), axis=1)


def fused_op(net, x):
    return net.op("Gelu", x, domain="com.microsoft")


@pytest.mark.parametrize(
    "middle",
    [
        selected_mask,
        fused_norm,
        idle_epsilon,
        overflow_that_saturates,
        noise,
        shape_arithmetic,
        resizing,
        sequence,
        fused_op,
    ],
)
def test_a_sound_model_is_healthy_and_can_be_converted(middle):
    report = whynan.precision(saved(middle), features(), fix="half.onnx")
    assert_healthy(report)
    assert "The tightest layers in float16" in str(report)
    assert run_whole("half.onnx", {"x": features()})[0].shape == (6, 16)


@pytest.mark.parametrize(("offset", "verdict"), [(0.0, "healthy"), (500.0, "failing")])
def test_near_ties_may_change_places_but_lost_scores_may_not(offset, verdict):
    net = Net()
    boxes = net.layers(net.input("x", ["candidates", 16]))
    scores = net.op("Add", net.op("ReduceSum", boxes, [1], keepdims=0), offset, name="scores")
    model = net.save(net.op("Gather", boxes, net.op("TopK", scores, [200], results=2)[1]))
    report = whynan.precision(model, features(rows=2000), fix="fixed.onnx")
    assert report.verdict == verdict, str(report)
    assert "reorders near ties" in str(report)
    assert os.path.exists("fixed.onnx")


def test_labels_of_text_are_compared_too():
    net = Net()
    scores = net.op("Add", net.input("x", ["batch", 16]), 3e4, name="offset")
    labels = np.array(list("abcdefghijklmnop"), object)
    label = net.op("Gather", labels, net.op("ArgMax", scores, axis=1))
    report = whynan.precision(net.save((label, TensorProto.STRING)), features())
    assert_finding(report, "rounding/too-few-digits", node="offset")


def test_a_dead_layer_is_a_warning():
    model = saved(lambda net, x: net.op("Relu", net.op("Sub", x, 5.0), name="dead"))
    report = whynan.precision(model, features())
    assert assert_finding(report, "weights/dead-layer", node="dead")["role"] == "warning"


def test_a_nan_in_float32_is_not_blamed_on_the_type():
    model = saved(lambda net, x: net.op("Sqrt", x, name="root"))
    report = whynan.precision(model, features(), fix="fixed.onnx")
    assert_finding(report, "domain/negative-argument", node="root")
    assert os.listdir() == [model]


def test_random_inputs_are_declared():
    report = whynan.precision(saved(rms_norm))
    assert_finding(report, "overflow/too-large", node="square")
    assert "random, from seed 0" in str(report)


def test_an_earlier_output_leaves_the_fault_out():
    model = saved(rms_norm)
    assert_healthy(whynan.precision(model, features(), outputs="Tanh11", fix="front.onnx"))
    assert [it.name for it in onnx.load("front.onnx").graph.output] == ["Tanh11"]
    with pytest.raises(ValueError, match="did you mean 'square'"):
        whynan.precision(model, outputs="sqare")


def in_branch(net, x):
    taken, other = Net("then/"), Net("else/")
    branches = {
        "then_branch": taken.graph(rms_norm(taken, x)),
        "else_branch": other.graph(other.op("Neg", x)),
    }
    return net.op("If", net.op("Less", net.op("ReduceMax", x, keepdims=0), 2.0), **branches)


def in_loop(net, x):
    body = Net("body/")
    body.input("turn", [], TensorProto.INT64)
    goes_on = body.op("Identity", body.input("go", [], TensorProto.BOOL))
    state = body.op("Tanh", rms_norm(body, body.input("state", None)))
    graph = body.graph((goes_on, TensorProto.BOOL), state, body.op("Neg", state))
    last, rows = net.op("Loop", 3, "", x, body=graph, results=2)
    return net.op("Sub", last, net.op("ReduceMean", rows, [0], keepdims=0))


def in_scan(net, x):
    body = Net("body/")
    total = body.op("Add", body.input("total", None), rms_norm(body, body.input("row", None)))
    graph = body.graph(total, body.op("Tanh", total))
    options = {"num_scan_inputs": 1, "scan_input_directions": [1], "results": 2}
    return net.op("Scan", np.zeros(16), x, body=graph, **options)[1]


@pytest.mark.parametrize(
    ("middle", "node"),
    [(in_branch, "then/square"), (in_loop, "body/square"), (in_scan, "body/square")],
)
def test_a_fault_inside_a_body_is_named_and_repaired(middle, node):
    from whynan._precision.onnx.graph import load
    from whynan._precision.walk import PlainWalk

    model, feeds = saved(middle), {"x": features()}
    (expected,) = run_whole(model, feeds)
    (stepped,) = PlainWalk(load(model)).outputs(feeds).values()
    assert error_of(stepped, expected) < 1e-5
    report = whynan.precision(model, feeds, fix="fixed.onnx")
    assert assert_finding(report, "overflow/too-large", node=node)["fixes"][0]["verified"]
    assert error_of(run_whole("fixed.onnx", feeds)[0], expected) < 0.02


def test_a_branch_that_rounding_turns_is_a_failure():
    def middle(net, x):
        one, other = Net("then/"), Net("else/")
        total = net.op("ReduceSum", net.op("Mul", net.op("Abs", x), 1e4), keepdims=0, name="sum")
        is_small = net.op("Less", net.op("Div", total, 1e4), 1e3)
        then, otherwise = one.graph(one.op("Relu", x)), other.graph(other.op("Neg", x))
        return net.op("If", is_small, then_branch=then, else_branch=otherwise)

    assert_finding(whynan.precision(saved(middle), features()), "overflow/too-large", node="sum")


def test_external_data_is_read_and_written():
    os.mkdir("in")
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 512}
    net = Net()
    x = net.op("MatMul", net.input("x", ["batch", 16]), net.rng.normal(size=(16, 64)))
    model = net.save(rms_norm(net, x, gain=100.0), path="in/model.onnx", **options)
    report = whynan.precision(model, features(), fix="fixed.onnx")
    assert_finding(report, "overflow/too-large", node="square")
    assert sorted(os.listdir()) == ["fixed.onnx", "fixed.onnx.data", "in"]
    (result,), (expected,) = (run_whole(it, {"x": features()}) for it in ("fixed.onnx", model))
    assert error_of(result, expected) < 0.02
    assert_healthy(whynan.precision(model, features(), runtime="onnxruntime"))

    os.truncate("in/weights.bin", 100)
    with pytest.raises(ValueError, match=r"beyond the end of 'in/weights\.bin'"):
        whynan.precision(model)
    os.unlink("in/weights.bin")
    with pytest.raises(ValueError, match=r"'in/weights\.bin', which is missing"):
        whynan.precision(model)


def exported(module, x, **options):
    torch.onnx.export(module, (x,), "model.onnx", input_names=["x"], dynamo=False, **options)
    return "model.onnx"


def unmeasured_network():
    nn = torch.nn
    layers = []
    for _ in range(7):
        layers += [nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(8)]
        nn.init.normal_(layers[-3].weight, std=1.0)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("seeded")
def test_statistics_that_were_never_updated_are_measured_again():
    network, x = unmeasured_network().eval(), torch.randn(8, 8, 6, 6)
    assert not network.half()(x.half()).isfinite().all()
    model = exported(network.float(), x[:2])  # Four batches, and one tensor for all the zeros.
    report = whynan.precision(model, x, fix="fixed.onnx")
    finding = assert_finding(report, "norm/stale-statistics", op="BatchNormalization")
    assert finding["fixes"][0]["verified"]
    assert "changes its outputs" in " ".join(str(report).split())
    (result,) = run_whole("fixed.onnx", {"x": x[:2].numpy()})
    assert error_of(result, network.train()(x)[:2].detach().numpy()) < 0.02
    assert_healthy(whynan.precision("fixed.onnx", torch.randn(2, 8, 6, 6)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layer", "rule"),
    [
        (torch.nn.BatchNorm1d(16), "norm/training-mode"),
        (torch.nn.Dropout(), "config/training-mode"),
    ],
)
def test_a_model_exported_in_training_mode(layer, rule):
    network, x = torch.nn.Sequential(torch.nn.Linear(16, 16), layer), torch.randn(6, 16)
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    report = whynan.precision(exported(network, x, **options), x)
    assert [it["rule"] for it in report.findings] == [rule]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("seeded")
@pytest.mark.parametrize("upcasts", [False, True])
def test_a_half_model_keeps_its_own_float32_nodes(upcasts):
    class Norm(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x) * 1000
            y = y.float() if upcasts else y
            return (y * y.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    network, x = Norm(16, 16).half(), torch.randn(6, 16).half()
    assert bool(network(x).any()) == upcasts
    report = whynan.precision(exported(network, x), x, fix="fixed.onnx")
    if upcasts:
        assert_healthy(report)
    else:
        assert assert_finding(report, "overflow/too-large", op="Pow")["fixes"][0]["verified"]


def test_functions_and_nodes_without_names_in_any_order():
    body = Net("f/")
    result = rms_norm(body, "in")
    constants = [helper.make_node("Constant", [], [it.name], value=it) for it in body.weights]
    opsets = [helper.make_opsetid("", 18)]
    norm = helper.make_function("local", "Norm", ["in"], [result], constants + body.nodes, opsets)
    model = onnx.load(saved(lambda net, x: net.op("Norm", x, domain="local")))
    model.functions.append(norm)
    model.graph.node.reverse()
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, "model.onnx")
    assert_finding(whynan.precision("model.onnx", features()), "overflow/too-large", op="Pow")


def test_memory_does_not_grow_with_depth():
    net = Net()
    x = net.input("x", ["batch", 16])
    for _ in range(60):
        x = net.op("Tanh", x)
    model, batch = net.save(x), features(rows=16384)
    whynan.precision(model, batch[:1])
    tracemalloc.start()
    assert_healthy(whynan.precision(model, batch))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.nbytes < peak < 10 * batch.nbytes


def test_a_file_that_is_cut_short_or_damaged_is_refused():
    net = Net()
    with open(net.save(rms_norm(net, net.input("x", ["batch", 16]))), "rb") as file:
        content = file.read()
    for size in range(0, len(content), 7):
        with open("cut.onnx", "wb") as file:
            file.write(content[:size])
        with pytest.raises(ValueError, match=r"'cut\.onnx'"):
            whynan.precision("cut.onnx")
    for name in (b"net", b"square"):
        with open("odd.onnx", "wb") as file:
            file.write(content.replace(name, b"\xee" + name[1:]))
        with pytest.raises(ValueError, match="not UTF-8"):
            whynan.precision("odd.onnx")
    net.nodes[0].input[0] = "nowhere"
    with pytest.raises(ValueError, match="reads 'nowhere', which nothing makes"):
        whynan.precision(net.save("square"))
    net.nodes[0].input[0] = "square"
    with pytest.raises(ValueError, match="depends on itself"):
        whynan.precision(net.save("square"))


def test_a_fix_replaces_nothing():
    model = saved(rms_norm)
    with pytest.raises(ValueError, match=r"the copy to 'model\.onnx': model\.onnx exists"):
        whynan.precision(model, fix=model)
    with pytest.raises(ValueError, match=r"cannot write the copy to 'no/fixed\.onnx'"):
        whynan.precision(model, fix="no/fixed.onnx")


def test_the_command_writes_its_reports():
    np.save("x.npy", features())
    command = ["precision", saved(rms_norm), "--input", "x.npy", "--json", "-", "--html", "p.html"]
    done = subprocess.run([sys.executable, "-m", "whynan", *command], capture_output=True)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["findings"][0]["where"][0]["node"] == "square"
    with open("p.html") as page:
        assert '<div class="breaks"><span>square</span>' in page.read()
