"""Reads a frozen graph, a `.meta` file or a SavedModel.

TensorFlow's own loaders run the restore and init ops that the file holds, so they are not used.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from glob import escape, glob
from typing import Any

from whynan._precision.forms import SAVED_MODEL, TEXT_GRAPH, meta_file_of
from whynan._precision.graph import Array
from whynan._precision.libraries import load
from whynan._precision.tensorflow.ops import canonical, tf
from whynan._refusal import RefusedError

_OP_NAME = re.compile(r"[\w>.]+", re.ASCII)
_NODE_NAME = re.compile(r"[^\s:^]+")


@dataclass
class Stored:
    form: str
    files: list[str]
    graph_def: Any
    checkpoint: str = ""  # The prefix of its files.
    # From the name that the user knows to a tensor. Empty if the file does not say.
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    # For a placeholder that stands for a weight: the weight's name and value.
    weights: dict[str, tuple[str, Callable[[], Array]]] = field(default_factory=dict)
    # The nodes in the collections of a training graph, such as "update_ops".
    collections: dict[str, list[str]] = field(default_factory=dict)
    remarks: list[tuple[str, str]] = field(default_factory=list)


def read_stored(path: str) -> Stored:
    path = _main_file(path)
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise RefusedError(f"cannot read '{path}': {error.strerror or error}") from error
    if content.startswith(SAVED_MODEL):
        messages = load("tensorflow.core.protobuf.saved_model_pb2")
        model = _parsed(messages.SavedModel(), content)
        if model is not None and model.meta_graphs:
            return _saved_model(path, model.meta_graphs)
    else:
        graph_def = _parsed(tf.compat.v1.GraphDef(), content)
        if graph_def is not None and _is_sound(graph_def):
            return Stored("TensorFlow graph", [path], graph_def)
        meta = _parsed(tf.compat.v1.MetaGraphDef(), content)
        if meta is not None and _is_sound(meta.graph_def):
            return _meta_graph(path, meta)
    raise RefusedError(f"'{path}' is damaged, cut short, or no model of ONNX or TensorFlow")


def _main_file(path: str) -> str:
    if not os.path.isdir(path):
        return meta_file_of(path) or path
    for pattern in ("saved_model.pb", "*.meta"):
        found = sorted(glob(os.path.join(escape(path), pattern)))
        if len(found) == 1:
            return found[0]
        if found:
            raise RefusedError(f"'{path}' holds {len(found)} graphs", f"name one: {found[-1]}")
    raise RefusedError(f"the folder '{path}' holds no saved_model.pb and no .meta file")


def _parsed(message: Any, content: bytes) -> Any:
    text_format = load("google.protobuf.text_format")
    damage = (load("google.protobuf.message").DecodeError, text_format.ParseError, UnicodeError)
    try:
        if TEXT_GRAPH.match(content[:4096]):
            return text_format.Parse(content.decode(), message)
        message.ParseFromString(content)
    except damage:
        return None
    return message


def _is_sound(graph_def: Any) -> bool:
    """The wire format has no types, so one kind of message may well parse as another."""
    return bool(graph_def.node) and all(
        _NODE_NAME.fullmatch(node.name) and _OP_NAME.fullmatch(node.op) for node in graph_def.node
    )


def _checkpoint_files(prefix: str) -> list[str]:
    files = glob(escape(prefix) + ".index") + glob(escape(prefix) + ".data-*")
    return files + ([prefix] if os.path.isfile(prefix) else [])


def _meta_graph(path: str, meta: Any) -> Stored:
    prefix = os.path.splitext(path)[0]
    stored = Stored("TensorFlow checkpoint", [path, *_checkpoint_files(prefix)], meta.graph_def)
    stored.checkpoint = prefix
    stored.collections = {
        name: [tensor.partition(":")[0] for tensor in collection.node_list.value]
        for name, collection in meta.collection_def.items()
    }
    return stored


def _saved_model(path: str, graphs: Any) -> Stored:
    meta = next((it for it in graphs if "serve" in it.meta_info_def.tags), graphs[0])
    prefix = os.path.join(os.path.dirname(path), "variables", "variables")
    stored = Stored("SavedModel", [path, *_checkpoint_files(prefix)], meta.graph_def, prefix)
    names = sorted(name for name in meta.signature_def if not name.startswith("__"))
    if not names:
        if meta.HasField("object_graph_def"):
            raise RefusedError(
                f"the SavedModel '{path}' has no signature",
                "save it with `model.export(PATH)`, or pass `signatures=` to `tf.saved_model.save`",
            )
        return stored
    name = "serving_default" if "serving_default" in names else names[0]
    if set(names) - {name, "serve"}:  # Keras exports one function under both names.
        stored.remarks.append(("signature", f"{name}, of {', '.join(names)}"))
    signature = meta.signature_def[name]
    stored.inputs = {key: canonical(it.name) for key, it in sorted(signature.inputs.items())}
    stored.outputs = {key: canonical(it.name) for key, it in sorted(signature.outputs.items())}
    if "" in (*stored.inputs.values(), *stored.outputs.values()):
        raise RefusedError(f"the signature '{name}' of '{path}' has sparse or ragged tensors")
    return stored
