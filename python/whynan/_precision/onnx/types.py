"""Works out the element type of each tensor, as the file has it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from whynan._precision.onnx.file import (
    FLOAT,
    FLOATS,
    NARROW,
    attribute,
    graphs_in,
    is_external,
    onnx,
    tensors_in,
)
from whynan._precision.onnx.ops import TYPE_ATTRIBUTES

# Shapes and axes are smaller. Inference does not need the values of anything larger.
_SMALL = 64


def has_narrow_types(model: Any) -> bool:
    named = [tensor.data_type for tensor in tensors_in(model.graph)]
    named += [it.type.tensor_type.elem_type for it in model.graph.input]
    for graph in graphs_in(model.graph):
        named += [attribute(node, TYPE_ATTRIBUTES.get(node.op_type, "")) for node in graph.node]
    return any(data_type in NARROW for data_type in named)


def types_in(model: Any, seen: Mapping[str, int]) -> dict[str, int]:
    """`seen` is what runs have shown, with all 16-bit floats as float32. 0 is no tensor."""
    try:
        inferred = onnx.shape_inference.infer_shapes(_skeleton(model))
    except Exception:  # The library has no error class of its own.
        inferred = model
    types = {}
    for graph in (*graphs_in(model.graph), *graphs_in(inferred.graph)):
        for value in (*graph.value_info, *graph.input, *graph.output):
            if value.type.tensor_type.elem_type or value.type.HasField("sequence_type"):
                types[value.name] = value.type.tensor_type.elem_type
        types.update({tensor.name: tensor.data_type for tensor in graph.initializer})
    # Inference ends at an op from outside the standard.
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        first = next((types[name] for name in node.input if types.get(name) in FLOATS), FLOAT)
        for name in node.output:
            if name and name not in types:
                types[name] = first if seen.get(name, FLOAT) == FLOAT else seen[name]
    return types


def type_error(model: Any) -> str:
    """Why the standard does not allow the model. Empty if it does."""
    try:
        onnx.shape_inference.infer_shapes(_skeleton(model), check_type=True, strict_mode=True)
    except Exception as error:
        return str(error).strip().splitlines()[0]
    return ""


def _skeleton(model: Any) -> Any:
    """The model with inputs in place of its weights, as inference copies what it is given."""
    skeleton = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    for field in ("node", "input", "output", "value_info"):
        getattr(skeleton.graph, field).extend(getattr(model.graph, field))
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) <= _SMALL and not is_external(tensor):
            skeleton.graph.initializer.append(tensor)
        else:
            declared = onnx.helper.make_tensor_value_info(
                tensor.name, tensor.data_type, tensor.dims
            )
            skeleton.graph.input.append(declared)
    return skeleton
