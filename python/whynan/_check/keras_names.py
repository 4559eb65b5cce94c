"""Keras stores a variable by class and position, as `layers/dense_1/vars/0`. This names it."""

from __future__ import annotations

import re
from typing import Any

_NORMALISATIONS = {
    "layernormalization": ("gamma", "beta"),
    "groupnormalization": ("gamma", "beta"),
    "normalization": ("mean", "variance", "count"),
}


def name_variables(
    file: Any, datasets: dict[str, Any], layers: dict[str, str], is_shard: bool
) -> list[tuple[str, str]]:
    """Return the path and the name of each dataset, in the order of the layers as far as known."""
    model = file["model_weights"] if "model_weights" in _hard_links(file) else file
    stated = [*layers, *map(_text, model.attrs.get("layer_names", ()))]
    order = {layer: index for index, layer in enumerate(stated)}

    def position(named: tuple[str, str]) -> tuple[int, list[Any]]:
        path, name = named
        known = [order[part] for part in (name or path).split("/") if part in order]
        parts = re.split(r"([0-9]+)", path)
        return max(known, default=len(order)), [
            int(part) if index % 2 else part for index, part in enumerate(parts)
        ]

    return sorted(
        ((path, _name(path, datasets, layers, is_shard)) for path in datasets), key=position
    )


def _hard_links(group: Any) -> list[str]:
    import h5py

    return [key for key in group if isinstance(group.get(key, getlink=True), h5py.HardLink)]


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _name(path: str, datasets: dict[str, Any], layers: dict[str, str], is_shard: bool) -> str:
    found = re.fullmatch(r"(.+)/vars/([0-9]+)", path)
    if not found or re.search(r"(^|/)(optimizer|metrics)", path):
        return ""
    place, index = found[1], int(found[2])
    variables: list[Any] = []
    while (variable := datasets.get(f"{place}/vars/{len(variables)}")) is not None:
        variables.append(variable)
    names = _layer_names(datasets[path].parent.parent) or [place]
    stored_class = place.rpartition("/")[2] if "layers/" in place else names[-1]
    kind = re.sub(r"[^a-z]", "", layers.get(names[-1], stored_class).lower())
    # A layer's variables may go on in the next shard, so their number says nothing.
    may_be_cut = is_shard and "norm" in kind and len(variables) < 4
    roles = () if may_be_cut else _roles(kind, variables)
    return "/".join((*names, roles[index] if index < len(roles) else f"vars/{index}"))


def _layer_names(group: Any) -> list[str]:
    """The user's names of a layer and of those around it, without the model's own."""
    names: list[str] = []
    while group.name != "/":
        if "vars" in _hard_links(group) and "name" in group["vars"].attrs:
            names.insert(0, _text(group["vars"].attrs["name"]))
        group = group.parent
    return names


def _roles(kind: str, variables: list[Any]) -> tuple[str, ...]:
    ranks = [len(variable.shape or ()) for variable in variables]
    are_alike = set(ranks) == {1} and len({variable.shape for variable in variables}) == 1
    # A subclassed model stores its layers by attribute, so that only a name hints at the class.
    is_hinted = len(ranks) == 4 and ("norm" in kind or "bn" in kind)
    if are_alike and len(ranks) >= 2 and ("batchnorm" in kind or is_hinted):
        affine = ("gamma", "beta")[: len(ranks) - 2]
        if len(ranks) == 3 and variables[0][:4096].astype("f8").mean() < 0.5:
            affine = ("beta",)  # A scale starts at 1, and a shift at 0.
        return (*affine, "moving_mean", "moving_variance")
    if kind in _NORMALISATIONS and len(_NORMALISATIONS[kind]) == len(ranks):
        return _NORMALISATIONS[kind]
    if kind == "embedding":
        return ("embeddings",)
    if kind.endswith("cell") and ranks[:2] == [2, 2]:
        return ("kernel", "recurrent_kernel", "bias")
    if re.search(r"dense|^(depthwise)?conv", kind) and ranks and ranks[0] > 1:
        return ("kernel", "bias")
    return ()
