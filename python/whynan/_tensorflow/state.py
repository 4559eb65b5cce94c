"""Writes the variables as a bad step found them, for `--save-state`."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from whynan._tensorflow.step import Step

_KERAS_FORMATS = (".weights.h5", ".keras")


def save_state(path: str, step: Step, model: Any) -> str:
    """Says what it did."""
    arrays = _by_name(step)
    if not arrays or any(np.isnan(each).any() for each in arrays.values()):
        return "not saved: no good weights were seen"
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".whynan-{os.getpid()}-{name}")
    try:
        if model is not None and name.endswith(_KERAS_FORMATS):
            step.store.write(step.variables)
            (model.save if name.endswith(".keras") else model.save_weights)(draft)
            reader = "Keras"
        else:
            with open(draft, "wb") as file:
                np.savez(file, **arrays)
            reader = "`numpy.load`"
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.remove(draft)
    return f"{path} holds the variables from before step {step.number}, for {reader}"


def _by_name(step: Step) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for key, value in step.variables.items():
        if key in step.store and np.asarray(value).dtype.kind not in "OS":
            name = base = step.store.describe(key).name
            while name in arrays or name in ("file", "allow_pickle"):
                name = f"{base}_{len(arrays)}"
                base = name
            array = np.asarray(value)
            arrays[name] = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    return arrays
