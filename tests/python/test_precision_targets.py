"""`--target`: the real runtimes and the real converter are asked which ops they lack."""

from __future__ import annotations

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from whynan._precision.libraries import load
from whynan._precision.targets import check_target
from whynan._refusal import RefusedError

MISSING, FORM = "unsupported/missing-op", "unsupported/op-form"
OPENVINO = pytest.param("openvino", marks=pytest.mark.slow)


def node(op, inputs, name, **attributes):
    return helper.make_node(op, inputs.split(), [name], name, **attributes)


def save(folder, nodes, opset=17, **more):
    image = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 16, 4, 4])
    weight = numpy_helper.from_array(np.ones((16, 16, 1, 1), np.float32), "w")
    result = onnx.ValueInfoProto(name=nodes[-1].output[0])
    graph = helper.make_graph(nodes, "main", [image], [result], [weight])
    domains = {"": opset, "toolbox": 1, "com.microsoft": 1}
    opsets = [helper.make_opsetid(*it) for it in domains.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8, **more)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    return str(folder / "model.onnx")


def findings(path, target, *outputs):
    return json.loads(check_target(path, target, outputs).to_json())["findings"]


def lacks(path, target, *outputs):
    found = findings(path, target, *outputs)
    return [(it["rule"], [place.get("node") for place in it["where"]]) for it in found]


@pytest.mark.parametrize("target", ["onnxruntime", OPENVINO])
def test_every_missing_op_is_listed_and_the_proposed_cut_works(tmp_path, target):
    nodes = [
        node("Gelu", "x", "gelu", domain="com.microsoft"),
        node("Conv", "gelu w", "conv"),
        node("HardSwish", "conv", "swish"),  # It has no kernel, but is expanded.
        node("Decode", "swish", "left", domain="toolbox"),
        node("Decode", "swish", "right", domain="toolbox"),
        node("BatchedNMS", "left right", "boxes", domain="toolbox"),
    ]
    path = save(tmp_path, nodes)
    assert lacks(path, target) == [(MISSING, ["left", "right"]), (MISSING, ["boxes"])]
    suppression = findings(path, target)[1]
    assert "NonMaxSuppression" in suppression["fixes"][1]["text"]
    assert suppression["facts"]["cut_outputs"] == "swish"
    assert check_target(path, target, ["swish"]).verdict == "healthy"


@pytest.mark.parametrize("target", ["onnxruntime", OPENVINO])
def test_a_layer_behind_a_missing_op_is_not_accused(tmp_path, target):
    nodes = [node("Warp", "x", "warp", domain="toolbox"), node("Conv", "warp w", "conv")]
    assert lacks(save(tmp_path, nodes), target) == [(MISSING, ["warp"])]


@pytest.mark.parametrize("target", ["onnxruntime", OPENVINO])
def test_an_attribute_that_the_target_refuses(tmp_path, target):
    nodes = [
        node("Constant", "", "scales", value_floats=[1.0, 1.0, 2.0, 2.0]),
        helper.make_node("Resize", ["x", "", "scales"], ["fine"], "fine", mode="linear"),
        helper.make_node("Resize", ["fine", "", "scales"], ["odd"], "odd", mode="area"),
    ]
    path = save(tmp_path, nodes)
    assert lacks(path, target) == [(FORM, ["odd"])]
    reason = json.dumps(findings(path, target)[0]["notes"])
    assert "area" in reason
    assert "src/" not in reason


def test_a_type_without_a_kernel_spares_the_other_nodes_of_its_op(tmp_path):
    nodes = [
        node("Det", "x", "single"),
        node("Cast", "x", "wide", to=TensorProto.DOUBLE),
        node("Det", "wide", "double"),
    ]
    path = save(tmp_path, nodes)
    assert lacks(path, "onnxruntime") == [(FORM, ["double"])]
    assert "float64" in findings(path, "onnxruntime")[0]["message"]


def test_ops_in_branches_and_functions_are_found(tmp_path):
    def branch(inner):
        return helper.make_graph([inner], "branch", [], [onnx.ValueInfoProto(name=inner.name)])

    body = [node("Inner", "a", "b", domain="toolbox")]
    opsets = [helper.make_opsetid("toolbox", 1)]
    function = helper.make_function("toolbox", "Outer", ["a"], ["b"], body, opsets)
    nodes = [
        node("Constant", "", "yes", value=numpy_helper.from_array(np.array(True))),
        node(
            "If",
            "yes",
            "choice",
            then_branch=branch(node("Warp", "x", "warp", domain="toolbox")),
            else_branch=branch(node("Relu", "x", "relu")),
        ),
        node("Outer", "choice", "y", domain="toolbox"),
    ]
    found = findings(save(tmp_path, nodes, functions=[function]), "onnxruntime")
    assert [it["where"][0]["op"] for it in found] == ["Warp", "Inner"]


def test_an_opset_from_the_future_blames_no_op(tmp_path):
    (finding,) = findings(save(tmp_path, [node("Relu", "x", "y")], opset=99), "onnxruntime")
    assert finding["rule"] == "unsupported/model-rejected"
    assert "Opset 99" in json.dumps(finding["notes"])


def frozen(folder, compute):
    tf = load("tensorflow")
    traced = tf.function(compute, autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec([1, 4, 4, 4], name="x")).graph
    (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return str(folder / "model.pb")


@pytest.mark.parametrize("target", ["tflite", OPENVINO])
def test_a_tensorflow_graph(tmp_path, target):
    tf = load("tensorflow")

    def compute(x):
        x = tf.nn.conv2d(x, tf.ones([1, 1, 4, 4]), 1, "SAME", name="conv")
        x = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.linalg.cholesky(x, "root"), lambda: x)
        return tf.linalg.det(x, "first") + tf.linalg.det(x * 2, "second")

    path = frozen(tmp_path, compute)
    assert lacks(path, target) == [(MISSING, ["cond/cond/root"]), (MISSING, ["first", "second"])]
    assert check_target(path, target, ["conv"]).verdict == "healthy"


def test_tflite_has_some_forms_of_an_op(tmp_path):
    tf = load("tensorflow")

    def compute(x):
        x = tf.nn.max_pool(x, 2, 1, "SAME", name="plane")
        x = tf.nn.max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID", name="channels")
        return tf.tanh(tf.cast(tf.tanh(x), tf.float64), name="double")

    assert lacks(frozen(tmp_path, compute), "tflite") == [(FORM, ["channels"]), (FORM, ["double"])]


def test_the_converter_never_sees_python(tmp_path):
    tf = load("tensorflow")
    calls = []

    def compute(x):
        side = tf.numpy_function(calls.append, [1.0], tf.float32, stateful=False, name="python")
        return tf.linalg.det(x * tf.ensure_shape(side, []), "det")

    assert lacks(frozen(tmp_path, compute), "tflite") == [(MISSING, ["python"]), (MISSING, ["det"])]
    assert not calls


def test_a_target_that_takes_another_format_says_so(tmp_path):
    with pytest.raises(RefusedError, match="takes only TensorFlow"):
        check_target(save(tmp_path, [node("Relu", "x", "y")]), "tflite")
    with pytest.raises(RefusedError, match="takes only ONNX"):
        check_target(frozen(tmp_path, lambda x: x + 1), "onnxruntime")


@pytest.mark.slow
def test_openvino_is_asked_without_its_telemetry(tmp_path):
    path = save(tmp_path, [node("Relu", "x", "y")])
    script = (
        "import sys; from whynan._precision.targets import check_target;"
        f"print(check_target({path!r}, 'openvino').verdict);"
        "print([name for name in sys.modules if 'telemetry' in name])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["healthy", "[]"], done.stderr
