"""Unrolls `If`, `Loop` and `Scan`, so that the nodes of their bodies are rounded like any other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from whynan._core import OpClass
from whynan._precision.graph import Array, Node, NodeError
from whynan._precision.onnx.file import FLOAT, NARROW, attribute, onnx

CONTROL = ("If", "Loop", "Scan")

_MOST_TURNS = 20_000


class Unrolling:
    """What passes into and out of a body is a node too, with a function as its `native`."""

    def __init__(
        self, node: Node, read: Callable[[str], Any], nodes_of: Callable[[Any], Sequence[Node]]
    ) -> None:
        self._node = node
        self._proto = node.native
        self._read = read
        self._nodes_of = nodes_of

    def nodes(self) -> Iterator[Node]:
        unroll = {"If": self._branch, "Loop": self._loop, "Scan": self._scan}[self._node.op]
        try:
            yield from unroll()
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise self._error(f"does not fit its body or its inputs: {error}") from error

    def _branch(self) -> Iterator[Node]:
        is_true = self._read(self._proto.input[0]).item()
        body = attribute(self._proto, "then_branch" if is_true else "else_branch")
        yield from self._nodes_of(body)
        yield from self._copies(_names(body.output), self._node.outputs)

    def _loop(self) -> Iterator[Node]:
        body = attribute(self._proto, "body")
        limit, condition, *state = self._proto.input
        counter, goes_on, *arguments = _names(body.input)
        turns = self._read(limit).item() if limit else np.inf
        yield from self._copies(state, self._carried(len(state)))
        yield self._step(lambda _: np.array(True), [], goes_on)
        nodes = self._nodes_of(body)
        turn = 0
        while turn < turns and (not condition or self._read(condition).item()):
            if (turn if condition else turns) >= _MOST_TURNS:
                raise self._error(f"takes {_MOST_TURNS} turns or more, too many to follow")
            yield self._step(partial(_number, turn), [], counter)
            yield from self._turn(nodes, arguments, _names(body.output)[1:], turn)
            condition = condition and body.output[0].name
            turn += 1
        yield from self._results(body.output[1:], len(state), turn)

    def _scan(self) -> Iterator[Node]:
        body = attribute(self._proto, "body")
        states = len(self._proto.input) - attribute(self._proto, "num_scan_inputs")
        scanned, arguments = self._proto.input[states:], _names(body.input)
        axes = self._each("scan_input_axes", len(scanned))
        backwards = self._each("scan_input_directions", len(scanned))
        turns = self._read(scanned[0]).shape[axes[0]]
        yield from self._copies(self._proto.input[:states], self._carried(states))
        nodes = self._nodes_of(body)
        for turn in range(turns):
            for source, name, axis, back in zip(scanned, arguments[states:], axes, backwards):
                yield self._step(partial(_slice, -1 - turn if back else turn, axis), [source], name)
            yield from self._turn(nodes, arguments[:states], _names(body.output), turn)
        yield from self._results(body.output, states, turns)

    def _turn(
        self, nodes: Sequence[Node], arguments: Sequence[str], results: Sequence[str], turn: int
    ) -> Iterator[Node]:
        carried = self._carried(len(arguments))
        rows = [self._row(index, turn) for index in range(len(results) - len(carried))]
        yield from self._copies(carried, arguments)
        yield from nodes
        yield from self._copies(results, carried + rows)

    def _results(self, declared: Sequence[Any], states: int, turns: int) -> Iterator[Node]:
        yield from self._copies(self._carried(states), self._node.outputs[:states])
        stacked = self._node.outputs[states:]
        axes = self._each("scan_output_axes", len(stacked))
        backwards = self._each("scan_output_directions", len(stacked))
        for index, name in enumerate(stacked):
            rows = [self._row(index, turn) for turn in range(turns)]
            stack = partial(_stack, declared[states + index], axes[index])
            yield self._step(stack, rows[::-1] if backwards[index] else rows, name)

    def _carried(self, count: int) -> list[str]:
        return [f"{self._node.name} (state {index})" for index in range(count)]

    def _row(self, index: int, turn: int) -> str:
        return f"{self._node.name} (result {index} of turn {turn})"

    def _each(self, name: str, count: int) -> list[int]:
        return list(attribute(self._proto, name, [0] * count))

    def _copies(self, sources: Sequence[str], names: Sequence[str]) -> Iterator[Node]:
        if len(sources) != len(names):
            raise self._error(f"hands on {len(sources)} tensors where {len(names)} are expected")
        for source, name in zip(sources, names):
            yield self._step(lambda inputs: inputs[0], [source], name)

    def _step(self, work: Callable[[Sequence[Any]], Any], inputs: list[str], name: str) -> Node:
        return replace(
            self._node,
            op_class=OpClass.MOVE,
            inputs=tuple(inputs),
            outputs=(name,),
            releases=(),
            native=work,
        )

    def _error(self, problem: str) -> NodeError:
        return NodeError(f"the {self._node.op} `{self._node.name}` {problem}")


def _names(values: Sequence[Any]) -> list[str]:
    return [value.name for value in values]


def _number(turn: int, _: Sequence[Any]) -> Array:
    return np.array(turn, np.int64)


def _slice(index: int, axis: int, inputs: Sequence[Any]) -> Array:
    return np.asarray(np.take(inputs[0], index, axis))


def _stack(declared: Any, axis: int, rows: Sequence[Any]) -> Array:
    if rows:
        return np.stack(rows, axis)
    row = declared.type.tensor_type
    data_type = FLOAT if row.elem_type in (0, *NARROW) else row.elem_type
    shape = [0, *(dim.dim_value for dim in row.shape.dim)]
    return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(data_type))
