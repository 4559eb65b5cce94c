"""Writes the variables as a bad step found them, for `--save-state`."""

from __future__ import annotations

from typing import Any

import numpy as np

from whynan import _core
from whynan._tensorflow.step import Step

_KERAS_FORMATS = (".weights.h5", ".keras")


def save_state(path: str, step: Step, model: Any) -> str:
    """Says what it did."""
    arrays = _by_name(step)
    if not arrays or any(np.isnan(each).any() for each in arrays.values()):
        return "not saved: no good weights were seen"
    try:
        with _core.Draft(_core.OutputKind.STATE, path) as draft:
            reader = _write(draft.path, arrays, step, model)
            draft.publish()
    except OSError as error:
        return f"not saved: {error}"
    return f"{path} holds the variables from before step {step.number}, for {reader}"


def _write(path: str, arrays: dict[str, Any], step: Step, model: Any) -> str:
    """Says what reads the file."""
    if model is not None and path.endswith(_KERAS_FORMATS):
        step.store.write(step.variables)
        (model.save if path.endswith(".keras") else model.save_weights)(path)
        return "Keras"
    with open(path, "wb") as file:
        np.savez(file, **arrays)
    return "`numpy.load`"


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
