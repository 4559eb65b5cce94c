"""The models that hold NaN in a job that goes on. They cost one look a step, and hide no other."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence

import torch

from whynan._torch import tensors


class _Ruin:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.weights = {id(weight): weakref.ref(weight) for weight in weights}
        self._witness: weakref.ref[torch.Tensor] | None = None

    def is_spoiled(self) -> bool:
        witness = None if self._witness is None else self._witness()
        if witness is None or not _holds_nan(witness):
            alive = (weight for weak in self.weights.values() if (weight := weak()) is not None)
            witness = next(filter(_holds_nan, alive), None)
            self._witness = None if witness is None else weakref.ref(witness)
        return witness is not None

    def has(self, weight: torch.Tensor) -> bool:
        weak = self.weights.get(id(weight))
        return weak is not None and weak() is weight


class Ruins:
    def __init__(self) -> None:
        self._ruins: list[_Ruin] = []

    def add_if_spoiled(self, weights: Sequence[torch.Tensor]) -> bool:
        ruin = _Ruin(self.without(w for w in weights if not torch.nn.parameter.is_lazy(w)))
        is_spoiled = ruin.is_spoiled()
        if is_spoiled:
            self._ruins.append(ruin)
        return is_spoiled

    def drop_restored(self) -> bool:
        """Returns whether any was restored, or is gone."""
        count = len(self._ruins)
        if count:
            self._ruins = [ruin for ruin in self._ruins if ruin.is_spoiled()]
        return len(self._ruins) < count

    def without(self, weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        if not self._ruins:
            return list(weights)
        return [each for each in weights if not any(ruin.has(each) for ruin in self._ruins)]


def _holds_nan(weight: torch.Tensor) -> bool:
    """A model that the script has left may still hold the gradients of its last step."""
    gradient = weight.grad
    return math.isnan(tensors.peak(weight)) or (gradient is not None and tensors.is_bad(gradient))
