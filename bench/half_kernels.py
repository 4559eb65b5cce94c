"""Runs an ONNX graph on real float16 kernels, as a judge that shares no code with whynan.

ONNX Runtime's CPU provider cannot be that judge: it runs most float16 ops in float32. Here the
arithmetic is PyTorch's, in the type of each tensor. Other ops go to ONNX's NumPy evaluator.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor

Arrays = Mapping[str, NDArray[Any]]


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **it: Any) -> Tensor:
    strides, pads = it.get("strides", 1), it.get("pads", [0] * 4)[:2]
    return F.conv2d(x, weight, bias, strides, pads, it.get("dilations", 1), it.get("group", 1))


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, **it: Any) -> Tensor:
    return F.linear(x, weight if it.get("transB") else weight.T, bias)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, given: Tensor | None = None, **it: Any) -> Tensor:
        axes = it.get("axes") if given is None else given.tolist()
        return reduce(x, axes, keepdim=bool(it.get("keepdims", 1)))

    return run


def _pool(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, **it: pool(
        x, it["kernel_shape"], it.get("strides", 1), it.get("pads", [0] * 4)[:2]
    )


_PLAIN = "Add Sub Mul Div Pow Sqrt Exp Log Tanh Erf Relu Sigmoid Sin Cos MatMul Reciprocal"
_KERNELS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op.lower()) for op in _PLAIN.split()},
    "Conv": _conv,
    "Gemm": _gemm,
    "MaxPool": _pool(F.max_pool2d),
    "AveragePool": _pool(F.avg_pool2d),
    "GlobalAveragePool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceL2": _reduction(lambda x, axes, keepdim: torch.linalg.vector_norm(x, 2, axes, keepdim)),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LayerNormalization": lambda x, scale, bias=None, **it: F.layer_norm(
        x, scale.shape, scale, bias, it.get("epsilon", 1e-5)
    ),
    "BatchNormalization": lambda x, scale, bias, mean, variance, **it: F.batch_norm(
        x, mean, variance, scale, bias, eps=it.get("epsilon", 1e-5)
    ),
}


@dataclass
class Run:
    outputs: list[NDArray[Any]]
    float_nodes: int = 0  # Casts and constants do not count.
    wide_nodes: int = 0  # Those of them in float32.

    def error(self, reference: Run) -> float:
        """The largest difference over the largest reference value. Infinite for a NaN."""
        errors = [
            np.abs(result.astype(np.float64) - expected).max() / np.abs(expected).max()
            for result, expected in zip(self.outputs, reference.outputs)
        ]
        return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def run(model: onnx.ModelProto, feeds: Arrays, *, all_half: bool = False) -> Run:
    """In the model's own types, or with every float32 tensor in float16."""

    def stored(array: NDArray[Any]) -> NDArray[Any]:
        array = np.asarray(array)
        return array.astype(np.float16) if all_half and array.dtype == np.float32 else array

    graph, done = model.graph, Run([])
    opsets = {it.domain: it.version for it in model.opset_import}
    with np.errstate(all="ignore"):
        values = {it.name: stored(numpy_helper.to_array(it)) for it in graph.initializer}
        for it in graph.input:
            if it.name in feeds:
                dtype = helper.tensor_dtype_to_np_dtype(it.type.tensor_type.elem_type)
                values[it.name] = stored(feeds[it.name].astype(dtype))
        for node in graph.node:
            results = [stored(it) for it in _run_node(node, values, opsets)]
            values.update(zip(node.output, results))
            if results[0].dtype.kind == "f" and node.op_type not in ("Cast", "Constant"):
                done.float_nodes += 1
                done.wide_nodes += results[0].dtype != np.float16
    done.outputs = [values[it.name] for it in graph.output]
    return done


def _run_node(node: onnx.NodeProto, values: Arrays, opsets: dict[str, int]) -> list[Any]:
    inputs = {name: values[name] for name in node.input if name}
    if node.op_type not in _KERNELS or inputs[node.input[0]].dtype.kind != "f":
        given, made = (
            [onnx.ValueInfoProto(name=it) for it in names] for names in (inputs, node.output)
        )
        alone = helper.make_graph([node], "alone", given, made)
        return list(ReferenceEvaluator(alone, opsets=opsets).run(None, inputs))
    settings = {it.name: helper.get_attribute_value(it) for it in node.attribute}
    tensors = [torch.tensor(inputs[name]) for name in node.input if name]
    return [_KERNELS[node.op_type](*tensors, **settings).to(tensors[0].dtype).numpy()]
