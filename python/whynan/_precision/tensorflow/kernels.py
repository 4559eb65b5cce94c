"""Runs one op on TensorFlow's own kernel, with half types widened to float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from whynan._precision.graph import Array, NodeError
from whynan._precision.tensorflow.ops import FLOAT, NARROW, Op, tf


def widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def reason_of(error: BaseException) -> str:
    lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines()]
    said = [
        line
        for line in lines
        if line and not line.startswith(("[[", "Graph ex", "Detected at", "<stack"))
    ]
    return said[-1][:300] if said else type(error).__name__


class Kernels:
    """Inputs are fed, so one function serves all nodes of one type with the same attributes."""

    def __init__(self) -> None:
        self._functions: dict[object, Any] = {}

    def run(self, op: Op, inputs: Sequence[Any]) -> list[Any]:
        node = tf.compat.v1.NodeDef(name="op", op=op.type, attr=op.attr)
        for value in node.attr.values():
            if value.type in NARROW:
                value.type = FLOAT
        try:
            with tf.device("CPU"):
                tensors = [tf.convert_to_tensor(value) for value in inputs]
                types = tuple(tensor.dtype for tensor in tensors)
                key = (node.SerializeToString(deterministic=True), types)
                if key not in self._functions:
                    self._functions[key] = _function(node, types, len(op.types))
                results = self._functions[key](*tensors)
        except (tf.errors.OpError, ValueError, TypeError) as error:
            raise NodeError(reason_of(error)) from error
        return [it if it.dtype == tf.variant else np.asarray(it.numpy()) for it in results]


def _function(node: Any, types: Sequence[Any], outputs: int) -> Any:
    graph_def = tf.compat.v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    for position, dtype in enumerate(types):
        placeholder = graph_def.node.add(name=f"input{position}", op="Placeholder")
        placeholder.attr["dtype"].type = dtype.as_datatype_enum
        node.input.append(placeholder.name)
    graph_def.node.append(node)
    fetches = [f"op:{index}" for index in range(outputs)]

    def call(*inputs: Any) -> Any:
        return tf.graph_util.import_graph_def(graph_def, dict(zip(node.input, inputs)), fetches)

    return tf.compat.v1.wrap_function(call, [tf.TensorSpec(None, dtype) for dtype in types])
