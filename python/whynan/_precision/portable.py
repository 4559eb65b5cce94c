"""A model as a whole, in the form in which a runtime or a converter takes it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

from whynan import _core
from whynan._precision.forms import is_tensorflow
from whynan._precision.libraries import silenced


class Portable(ABC):
    path: str
    format: str
    is_onnx: bool
    inputs: list[str]
    outputs: list[str]
    # In the order that `TargetSurvey` asks for. A target marks those that it lacks.
    nodes: list[_core.TargetNode]
    remarks: Sequence[tuple[str, str]] = ()

    @abstractmethod
    def as_file(self) -> AbstractContextManager[str]:
        """An ONNX file or a frozen graph that ends at `outputs`."""


def open_portable(path: str, outputs: Sequence[str], fed_names: Sequence[str]) -> Portable:
    if is_tensorflow(path):
        from whynan._precision.tensorflow.model import open_model
        from whynan._precision.tensorflow.portable import PortableGraph

        with silenced():
            return PortableGraph(path, open_model(path, outputs, fed_names))
    from whynan._precision.targets.onnx_model import PortableOnnx

    return PortableOnnx(path, outputs)
