"""Traces a `.keras` model for inference. Only layers of Keras itself are built."""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from whynan._precision.libraries import load
from whynan._precision.tensorflow.ops import canonical, tf
from whynan._precision.tensorflow.stored import Stored
from whynan._refusal import RefusedError

_EXPORT = "load the model with your own code, call `model.export(FOLDER)`, and check that folder"
# These hold code, or load another file that does. Not every version's safe mode stops them all.
_CARRIERS = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_READERS = ("StringLookup", "IntegerLookup", "TextVectorization")  # A vocabulary may be a path.
_OWN_MODULE = re.compile(r"builtins|keras|keras\.(?!(src\.)?(utils|saving|datasets|legacy))[\w.]+")


def read_keras(path: str) -> Stored:
    _refuse_code(path, _config(path))
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"
    keras = load("keras")
    if keras.backend.backend() != "tensorflow":
        raise RefusedError("Keras runs on another back end here", "set KERAS_BACKEND=tensorflow")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _traced(path, _loaded(keras, path))
    except RefusedError:
        raise
    except Exception as error:  # Keras raises whatever a layer's constructor does.
        reason = re.sub(r"\x1b\[\d+m", "", str(error)).strip().partition("\n")[0][:300]
        raise RefusedError(f"Keras cannot load '{path}': {reason}", _EXPORT) from error


def _config(path: str) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))
    except KeyError as error:
        raise RefusedError(
            f"'{path}' is a zip archive, but no .keras model",
            "export a PyTorch model with `torch.onnx.export`",
        ) from error
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise RefusedError(f"'{path}' is damaged: {error}") from error


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        if "class_name" in config:
            yield config
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from _objects(item)


def _refuse_code(path: str, config: Any) -> None:
    if isinstance(config, dict):  # The outermost model's loss and optimizer are never built.
        config = {**config, "compile_config": None}
    for entry in _objects(config):
        kind, module, settings = entry["class_name"], entry.get("module"), entry.get("config")
        if kind in _READERS:
            raise RefusedError(
                f"'{path}' holds a {kind} layer, whose table whynan does not load",
                "save the part of the model that takes ids",
            )
        is_foreign = module is not None and not _OWN_MODULE.fullmatch(str(module))
        # Keras joins the module and the name with a dot, so a dotted name leads elsewhere.
        is_dotted = "." in str(settings if kind == "function" else kind)
        if kind in _CARRIERS or is_foreign or is_dotted:
            name = settings.get("name") if isinstance(settings, dict) else settings
            raise RefusedError(
                f"'{path}' holds the {kind} '{name}', which needs code that is not Keras's own, "
                "and whynan runs no code from a model",
                _EXPORT,
            )


def _loaded(keras: Any, path: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        link = os.path.join(folder, "model.keras")  # Keras goes by the suffix.
        os.symlink(os.path.abspath(path), link)
        return keras.saving.load_model(link, compile=False, safe_mode=True)


def _traced(path: str, model: Any) -> Stored:
    if not getattr(model, "inputs", None):
        raise RefusedError(f"the model in '{path}' does not say what inputs it takes", _EXPORT)
    keras = load("keras")
    specs = [tf.TensorSpec(it.shape, it.dtype) for it in model.inputs]

    def infer(*inputs: Any) -> Any:
        is_sequential = isinstance(model, keras.Sequential)
        packed = inputs[0] if is_sequential else keras.tree.pack_sequence_as(model.input, inputs)
        return keras.tree.flatten(model(packed, training=False))

    graph = tf.function(infer, autograph=False).get_concrete_function(*specs).graph
    stored = Stored("Keras model", [path], graph.as_graph_def())
    stored.inputs = {it.name: canonical(made.name) for it, made in zip(model.inputs, graph.inputs)}
    stored.outputs = {f"output_{i}": canonical(it.name) for i, it in enumerate(graph.outputs)}
    variables = {id(it.value.handle): it for it in model.variables}
    for captured, placeholder in graph.captures:
        if (variable := variables.get(id(captured))) is not None:
            stored.weights[placeholder.op.name] = (variable.path, variable.value.numpy)
        elif captured.dtype != tf.resource:
            stored.weights[placeholder.op.name] = (placeholder.op.name, captured.numpy)
    return stored
