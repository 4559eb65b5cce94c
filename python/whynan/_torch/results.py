"""Checks what a model gives when no backward pass is at hand: outputs, scores and logged losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from whynan._core import Harm
from whynan._torch import tensors
from whynan._torch.incident import Incident
from whynan._torch.recording import Aim, record
from whynan._torch.sources import Site
from whynan._torch.tape import Entry, Gradient, is_weight, outside_tensor
from whynan._torch.training import Training


class _Doubt(NamedTuple):
    """A bad result of `model_call`, which the script may yet deal with."""

    incident: Incident
    model_call: int
    is_output: bool = False  # Of the model itself, and not yet of a loss or a score.


class ResultCheck:
    """A result counts only if floating-point arithmetic leads to it from a model.

    So a score that is 0 / 0 for an absent class, which passes through an argmax, raises no alarm.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._doubt: _Doubt | None = None
        # Results of earlier calls have been vouched for by a finite loss.
        self._last_backward = 0
        # The model calls of this batch whose results the script has tested or cleaned.
        self._handled: set[int] = set()

    def on_read(self, result: torch.Tensor, site: Site | None) -> None:
        tape = self._training.tape
        made = tape.current.find(result)
        if made is None or made.entry.model_call <= self._last_backward:
            return
        if result.numel() != 1 and (self._doubt is None or not self._doubt.is_output):
            return
        model_call = made.entry.model_call
        if not tensors.is_bad(result):
            if self._doubt is not None and self._doubt.is_output:
                self._drop_doubt_about(model_call)
            return
        if result.numel() != 1:
            return
        if self._doubt is None or self._doubt.is_output:
            is_loss = result.requires_grad and tape.current.has_model_call
            harm = Harm.LOSS if is_loss else Harm.EVALUATION
            incident = self._training.incident_about(harm, [result], site)
            if not self._comes_from_model(incident.subject):
                return
            self._doubt = _Doubt(incident, model_call)
        if not result.requires_grad and not tape.has_graph:
            self.settle()

    def on_evaluation(self, entry: Entry, outputs: Sequence[torch.Tensor]) -> None:
        training = self._training
        training.progress.evaluation_batches += 1
        if training.progress.evaluation_batches == 1:
            training.announce()
        # An infinite score may be a mask.
        bad = [t for t, peak in zip(outputs, tensors.peaks(outputs)) if math.isnan(peak)]
        if bad and self._doubt is None:
            incident = training.incident_about(Harm.EVALUATION, bad, entry.site)
            self._doubt = _Doubt(incident, entry.model_call, is_output=True)

    def on_cleaning(self, model_call: int) -> None:
        self._handled.add(model_call)
        self._drop_doubt_about(model_call)

    def on_finite_loss(self, backward: Entry) -> None:
        self._last_backward = backward.serial
        if self._doubt is not None:
            for entry in record(self._training.tape, Aim.GRADIENTS, [backward]).entries:
                self._drop_doubt_about(entry.model_call)
            self.settle()

    def on_batch_end(self) -> None:
        """A sum of losses may be read only when the evaluation is over, and its batch long gone."""
        entries = self._training.tape.current.entries
        is_vouched_for = not entries or entries[-1].serial < self._last_backward
        for entry in () if is_vouched_for else entries:
            if entry.model_call > self._last_backward and entry.model_call not in self._handled:
                result = entry.outputs[0]() if len(entry.outputs) == 1 else None
                if result is not None and result.dim() == 0 and tensors.is_bad(result):
                    self.on_read(result, entry.site)
        self._handled.clear()
        self.settle()

    def settle(self) -> None:
        doubt, self._doubt = self._doubt, None
        if doubt is not None:
            self._training.investigate(doubt.incident)

    def _drop_doubt_about(self, model_call: int) -> None:
        if self._doubt is not None and self._doubt.model_call == model_call:
            self._doubt = None

    def _comes_from_model(self, recording: Any) -> bool:
        """A statistic of the weights alone, such as the spread of a single bias, does not."""
        entries = recording.entries
        if self._training.weights.has_models:
            return any(entry.snapshot and entry.snapshot.layout.has_weights for entry in entries)
        outside = [
            outside_tensor(each)
            for entry in entries
            for each in entry.inputs
            if not isinstance(each, Gradient)
        ]
        has_data = any(tensor is not None and not is_weight(tensor) for tensor in outside)
        return has_data or any(not entry.inputs for entry in entries)
