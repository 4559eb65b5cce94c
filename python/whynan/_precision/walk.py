"""Runs a graph node by node, and holds each tensor no longer than it is needed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from whynan import _core
from whynan._precision.graph import Feeds, Graph, Node, NodeError, with_lifetimes
from whynan._precision.values import rounded, rounded_inputs

Held = TypeVar("Held")


class Walk(ABC, Generic[Held]):
    """`Held` is what is kept of each tensor: one array, or those of several runs side by side."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._held: dict[str, Held] = {}

    @abstractmethod
    def constant(self, name: str, reader: Node | None) -> Held: ...

    @abstractmethod
    def compute(self, node: Node, inputs: Sequence[Held | None]) -> Sequence[Held]: ...

    @abstractmethod
    def decide(self, held: Held) -> Any:
        """The value that a branch or a loop goes by."""

    def outputs(self, inputs: Mapping[str, Held]) -> dict[str, Held]:
        self._held = dict(inputs)
        for node in with_lifetimes(self.graph.nodes, set(self.graph.outputs)):
            self._step(node)
        return {name: self._read(name) for name in self.graph.outputs}

    def run(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        try:
            return self.graph.run(node, inputs)
        except NodeError as error:
            raise NodeError(f"the {node.op} `{node.name}` fails: {error}") from error

    def _read(self, name: str, reader: Node | None = None) -> Held:
        return self._held[name] if name in self._held else self.constant(name, reader)

    def _step(self, node: Node) -> None:
        inner = self.graph.unroll(node, lambda name: self.decide(self._read(name)))
        if inner is None:
            inputs = [self._read(name, node) if name else None for name in node.inputs]
            self._held.update(zip(node.outputs, self.compute(node, inputs)))
        else:
            outer = {*self._held, *node.outputs}
            for part in inner:
                self._step(part)
            for name in self._held.keys() - outer:
                del self._held[name]
        for name in node.releases:
            self._held.pop(name, None)


class PlainWalk(Walk[Any]):
    """One run, in float32 or with each node rounded to `dtype` unless it is in `wide`."""

    def __init__(
        self,
        graph: Graph,
        dtype: _core.DType | None = None,
        wide: frozenset[str] = frozenset(),
        replaced: Feeds | None = None,
    ) -> None:
        super().__init__(graph)
        self._dtype = dtype
        self._wide = wide
        self._replaced = replaced or {}

    def constant(self, name: str, reader: Node | None) -> Any:
        return self._replaced[name] if name in self._replaced else self.graph.constant(name)

    def compute(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        if self._dtype is None or node.is_exact or node.name in self._wide:
            return self.run(node, inputs)
        results = self.run(node, rounded_inputs(node, inputs, self._dtype))
        return [rounded(result, self._dtype) for result in results]

    def decide(self, held: Any) -> Any:
        return held
