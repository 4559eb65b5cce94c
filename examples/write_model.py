"""Writes model.onnx and batch.npz. The model squares its features, which float16 cannot hold.

python examples/write_model.py
whynan precision model.onnx --input batch.npz --fix mixed.onnx
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

random = np.random.default_rng(0)
LAYERS = 8
nodes = [
    helper.make_node("Mul", ["x", "x"], ["squares"], name="norm/square"),
    helper.make_node("ReduceMean", ["squares"], ["power"], name="norm/mean", axes=[1]),
    helper.make_node("Sqrt", ["power"], ["size"], name="norm/root"),
    helper.make_node("Div", ["x", "size"], ["h0"], name="norm/divide"),
]
weights = []
for n in range(LAYERS):
    weights.append(numpy_helper.from_array(random.standard_normal((16, 16), "f") / 4, f"w{n}"))
    nodes.append(helper.make_node("MatMul", [f"h{n}", f"w{n}"], [f"z{n}"], name=f"dense{n}"))
    nodes.append(helper.make_node("Tanh", [f"z{n}"], [f"h{n + 1}"], name=f"tanh{n}"))

given, result = (
    helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 16])
    for name in ("x", f"h{LAYERS}")
)
graph = helper.make_graph(nodes, "example", [given], [result], weights)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
onnx.save(model, "model.onnx")
np.savez("batch.npz", x=200 * random.standard_normal((8, 16), "f"))
