"""Small ONNX models for the tests of `whynan precision`. A node has the name of its result."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Net:
    def __init__(self, prefix=""):
        self.rng = np.random.default_rng(0)
        self.nodes, self.inputs, self.weights = [], [], []
        self.prefix = prefix

    def input(self, name, shape, dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = name or f"{self.prefix}c{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(array, name))
        return name

    def op(self, kind, *inputs, name=None, results=1, **attributes):
        name = name or f"{self.prefix}{kind}{len(self.nodes)}"
        names = [it if isinstance(it, str) else self.constant(it) for it in inputs]
        outputs = [name, *(f"{name}.{index}" for index in range(1, results))]
        self.nodes.append(helper.make_node(kind, names, outputs, name, **attributes))
        return name if results == 1 else outputs

    def dense(self, x, width=16, name=None):
        weight = self.rng.normal(0, width**-0.5, (width, width))
        return self.op("MatMul", x, weight, name=name)

    def layers(self, x, count=4):
        for _ in range(count):
            x = self.op("Tanh", self.op("Add", self.dense(x), self.rng.normal(0, 0.1, 16)))
        return x

    def graph(self, *outputs):
        """An output is a name, which is of floats, or a name and a type."""
        typed = [(it, TensorProto.FLOAT) if isinstance(it, str) else it for it in outputs]
        declared = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in typed]
        return helper.make_graph(self.nodes, "net", self.inputs, declared, self.weights)

    def save(self, *outputs, path="model.onnx", opset=18, **options):
        opsets = [helper.make_opsetid("", opset)]
        opsets += [helper.make_opsetid(it, 1) for it in {node.domain for node in self.nodes} if it]
        model = helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=9)
        onnx.save(model, path, **options)
        return path


def features(seed=1, rows=6, scale=1.0):
    return (np.random.default_rng(seed).normal(size=(rows, 16)) * scale).astype(np.float32)


def around(middle):
    """A sound network with `middle` in it."""
    net = Net()
    x = net.layers(net.input("x", ["batch", 16]))
    return net, net.layers(middle(net, x))


def rms_norm(net, x, gain=2000.0, epsilon=1e-6):
    x = net.op("Mul", x, gain)
    square = net.op("ReduceMean", net.op("Pow", x, 2.0, name=net.prefix + "square"), [-1])
    return net.op("Div", x, net.op("Sqrt", net.op("Add", square, epsilon)))


def run_whole(path, feeds, names=None):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(names, feeds)


def all_tensors(path, feeds):
    model = onnx.load(path)
    names = [name for node in model.graph.node for name in node.output]
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return dict(zip(names, run_whole(model.SerializeToString(), feeds)))
