"""Runs the ops that take variables as functions of their values."""

from __future__ import annotations

import re

import tensorflow as tf

from whynan._tensorflow import private
from whynan._tensorflow.private import Attributes, Tensor
from whynan._tensorflow.program import writes_variables


def written_inputs(op_type: str, attributes: Attributes) -> list[int]:
    arguments = private.input_definitions(op_type, attributes)
    resource = tf.resource.as_datatype_enum
    return [i for i, each in enumerate(arguments) if each.is_ref or each.type == resource]


def compute(
    op_type: str, tensors: list[Tensor], attributes: Attributes, outputs: int
) -> list[Tensor]:
    """The new value of each variable that it writes, and then its own results."""
    if op_type.startswith("AssignAdd"):
        return [tensors[0] + tensors[1]]
    if op_type.startswith("AssignSub"):
        return [tensors[0] - tensors[1]]
    if op_type == "ResourceGather":
        return [tf.gather(*tensors, batch_dims=attributes.get("batch_dims", 0))]
    if op_type == "ResourceGatherNd":
        return [tf.gather_nd(*tensors)]

    positions = written_inputs(op_type, attributes)
    if private.definition_of(op_type).input_arg[0].is_ref:
        op_type, outputs = f"Resource{op_type}", 0
        if re.match("ResourceScatter(?!Nd)", op_type):
            attributes = {"dtype": attributes["T"], "Tindices": attributes["Tindices"]}
    scratch = {position: tf.Variable(tensors[position], trainable=False) for position in positions}
    inputs = [scratch[i].handle if i in scratch else each for i, each in enumerate(tensors)]
    results = private.run_op(op_type, inputs, attributes, outputs)
    written = [each.read_value() for each in scratch.values()] if writes_variables(op_type) else []
    return written + results
