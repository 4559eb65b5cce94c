"""Imports the runtimes with their telemetry off, or says how to install them."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from whynan._refusal import RefusedError

_PACKAGES = {"PIL": "pillow", "onnx": "onnx onnxruntime"}

# Importing this part of OpenVINO sends an event. The rest of the package does without it.
_OPENVINO_CONVERTER = "openvino.tools.ovc"


def load(name: str) -> Any:
    """The module `name`. Every import of a runtime goes through here."""
    if sys.modules.get(name) is not None:
        return sys.modules[name]
    library = name.partition(".")[0]
    try:
        with _prepared(library):
            return importlib.import_module(name)
    except ImportError as error:
        install = f"pip install {_PACKAGES.get(library, library)}"
        if isinstance(error, ModuleNotFoundError) and error.name in (library, name):
            raise RefusedError(f"this needs {library}, which is not installed", install) from error
        raise RefusedError(f"{library} cannot be imported: {error}", install) from error


@contextmanager
def _prepared(library: str) -> Iterator[None]:
    if library == "onnxruntime":
        # Read when the library starts, which is before `disable_telemetry_events` can be called.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if library == "openvino":
        with _hidden(_OPENVINO_CONVERTER):
            yield
    elif library in ("tensorflow", "keras"):
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        with silenced():
            yield
    else:
        yield


@contextmanager
def _hidden(module: str) -> Iterator[None]:
    if module in sys.modules:
        yield
        return
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[module]


@contextmanager
def silenced() -> Iterator[None]:
    """Drops what native code prints, which would bury the report or break `--json -`."""
    _flush()
    saved = {}
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            with suppress(OSError):
                saved[descriptor] = os.dup(descriptor)
                os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        _flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
