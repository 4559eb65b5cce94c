"""Checks each backward pass: its loss before it runs, and its gradients afterwards."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch

from whynan._core import Harm
from whynan._torch import tensors
from whynan._torch.incident import Incident
from whynan._torch.recording import Aim, record
from whynan._torch.tape import Entry
from whynan._torch.training import Training
from whynan._torch.trees import tensors_in
from whynan._torch.weights import parameters_of

# A scaler that still overflows below this scale has probably met more than an overflow.
_SUSPICIOUS_SCALE = 1
_MOST_BYTES_KEPT = 256 << 20
# So many bad gradients in a row are not being dealt with, even if no update follows them.
_LONGEST_STREAK = 8


class GradientCheck:
    """A repeat runs the user's code again, which may leave marks that whynan cannot undo.

    So a gradient that the script or its scaler deals with is looked into only when the script ends.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._loss = 0.0
        self._scaling: tuple[float, list[torch.Tensor]] | None = None
        self._suspicious_overflows = 0
        # The script may yet drop or mend a bad gradient, so it is held until the next update.
        self._suspect: Incident | None = None
        self._streak = 0
        self._results: list[weakref.ref[torch.Tensor]] = []  # Of `autograd.grad`, if it was that.
        self._tolerated: Incident | None = None
        self._overflow: Incident | None = None  # Under a scaler, unless a good step has followed.
        self._overflows = 0

    def on_scaling(self, scaler: Any, losses: Any) -> None:
        self._scaling = (float(scaler.get_scale()), tensors_in(losses))

    def check_loss(self, backward: Entry, losses: list[torch.Tensor]) -> None:
        if self._scaling is not None:
            losses = self._scaling[1]
        # A tensor that comes with a gradient of its own is no loss, and may hold a mask.
        if len(losses) != 1 or losses[0].numel() != 1:
            losses = [loss for loss in losses if loss.numel() == 1]
        self._loss = sum(tensors.peaks(losses))
        if not math.isfinite(self._loss):
            # An update that makes new weights, in place of writing to them, goes unseen.
            self.settle(is_unhandled=bool(self._results))
            training = self._training
            training.investigate(training.incident_about(Harm.LOSS, losses, backward.site))

    def check_gradients(self, backward: Entry) -> None:
        training, history = self._training, self._training.weights.history
        scaling, self._scaling = self._scaling, None
        scale = None if scaling is None else scaling[0]
        weights = training.weights.alive()
        found = tensors.peaks([gradient for w in weights if (gradient := w.grad) is not None])
        if math.isfinite(sum(found)):
            self._overflow, self._overflows = None, 0
            if self._suspect is not None:
                self.settle()
            if history.add_reading(training.step, self._loss, max(found, default=0) / (scale or 1)):
                training.upset = record(training.tape, Aim.TENSORS, [], backward.inputs[:1])
            return
        history.add_reading(training.step, self._loss, 0)
        recording = record(training.tape, Aim.GRADIENTS, [backward])
        incident = training.incident(Harm.GRADIENT, recording, backward.site)
        incident.tensor = next(w for w in weights if w.grad is not None and tensors.is_bad(w.grad))
        incident.loss_scale = scale
        if scale is None:
            self._hold(incident)
        elif self._is_worth_a_look(scale):
            self._overflow = None
            training.investigate(incident)
        else:
            self._overflow, self._overflows = incident, self._overflows + 1

    def check_returned(self, call: Entry, inputs: Any, returned: Any) -> None:
        """For `autograd.grad`, which leaves no gradient on a weight."""
        training, self._scaling = self._training, None
        weights = set(map(id, training.weights.alive()))
        pairs = [
            (weight, gradient)
            for weight, gradient in zip(tensors_in(inputs), returned)
            if gradient is not None and id(weight) in weights
        ]
        bad = [pair for pair in pairs if tensors.is_bad(pair[1])]
        if pairs:
            training.weights.history.add_reading(training.step, self._loss, 0)
        if bad:
            incident = training.incident_about(Harm.GRADIENT, [bad[0][1]], call.site)
            incident.tensor = bad[0][0]
            self._results = [weakref.ref(gradient) for _, gradient in bad]
            self._hold(incident)

    def settle(self, *, is_unhandled: bool = False) -> None:
        """The script has had its chance. What it dealt with earns one warning."""
        incident, self._suspect, self._streak = self._suspect, None, 0
        if incident is None:
            return
        if is_unhandled or any(map(tensors.is_bad, self._gradients())):
            self._training.investigate(incident)
        elif self._tolerated is None:
            incident.tolerated = True
            weights = self._training.weights.alive()
            if (
                sum(weight.numel() * weight.element_size() for weight in weights)
                <= _MOST_BYTES_KEPT
            ):
                incident.weights = [(weight, weight.detach().clone()) for weight in weights]
            self._tolerated = incident

    def finish(self, *, has_failed: bool) -> None:
        self.settle(is_unhandled=has_failed)
        # One skipped step is the scaler's business, even if it is the last.
        if self._overflow is not None and self._overflows > 1:
            self._training.investigate(self._overflow)
        if self._tolerated is not None:
            self._training.investigate(self._tolerated)

    def are_clear(self) -> bool:
        gradients = [weight.grad for weight in self._training.weights.alive()[:4]]
        return any(gradient is None or tensors.peak(gradient) == 0 for gradient in gradients)

    def _gradients(self) -> list[torch.Tensor]:
        weights = self._training.weights
        updated = [weight for each in weights.optimizers for weight in parameters_of(each)]
        gradients = [weight.grad for weight in updated or weights.alive()]
        return [g for g in [*gradients, *(weak() for weak in self._results)] if g is not None]

    def _hold(self, incident: Incident) -> None:
        self._suspect = self._suspect or incident
        self._streak += 1
        if self._streak >= _LONGEST_STREAK:
            self.settle(is_unhandled=True)

    def _is_worth_a_look(self, scale: float) -> bool:
        """A repeat is costly, so the overflows that get one grow ever further apart."""
        if scale >= _SUSPICIOUS_SCALE:
            return False
        self._suspicious_overflows += 1
        return self._suspicious_overflows & (self._suspicious_overflows - 1) == 0
