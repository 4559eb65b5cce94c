"""`--on-nan skip`: takes a bad step out of the training, as if its batch had never come."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from whynan._core import Harm
from whynan._failures import Skips
from whynan._torch.incident import Incident
from whynan._torch.recording import Aim, Recording, record
from whynan._torch.rollback import Rollback
from whynan._torch.tape import Entry, Tape

# The random numbers themselves may be at fault, so they are not offered again and again.
_MOST_REPLAYS_OF_RANDOMNESS = 3


class Dropper:
    def __init__(self, rollback: Rollback) -> None:
        self.log = Skips()
        # A failure has been diagnosed, and the gradients may still hold it.
        self.has_failure = False
        # From a dropped update to the next backward pass, for the step's other optimizers.
        self.is_dropping = False
        self._rollback = rollback
        self._bad_calls: set[int] = set()
        self._drops_in_a_row = 0
        self._held_weights: dict[int, torch.Tensor] = {}
        self._dropped_step: int | None = None
        # By scheduler, the steps that were completed when it last ran.
        self._schedules: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def knows(self, subject: object) -> bool:
        """Whether it comes from a call of a model whose failure has been diagnosed."""
        return not self._bad_calls.isdisjoint(_model_calls_in(subject))

    def note_failure(self, incident: Incident) -> None:
        self._bad_calls.update(_model_calls_in(incident.subject))
        if incident.harm is Harm.NORM_STATISTICS:
            self._rollback.restore_buffers()  # The script may go on to its next batch at once.
        self.has_failure |= incident.harm in (Harm.LOSS, Harm.GRADIENT)

    def is_spoiled_by(self, tape: Tape, backward: Entry) -> bool:
        """Whether this pass belongs to a batch that has failed in some other way than its loss."""
        is_spoiled = bool(self._bad_calls) and self.knows(record(tape, Aim.GRADIENTS, [backward]))
        self.has_failure |= is_spoiled
        return is_spoiled

    def end_batch(self) -> None:
        self._bad_calls.clear()

    def before_backward(self) -> None:
        self.is_dropping = False
        self._held_weights = {}

    def after_good_backward(self) -> None:
        self.has_failure = False

    def after_update(self) -> None:
        if not self.is_dropping:
            self._drops_in_a_row = 0
            self.log.count_good_step()

    def drop(self, step: int, gradients: Sequence[torch.Tensor], backward_passes: int) -> None:
        if self.is_dropping:
            return
        self.is_dropping, self.has_failure = True, False
        self._dropped_step = step
        self._drops_in_a_row += 1
        self.log.count_dropped_step(step)
        with torch.no_grad():
            for gradient in gradients:
                gradient.zero_()
        self._rollback.restore_buffers()
        # Between several passes, the script may have drawn its next batch at random.
        if backward_passes <= 1 and self._drops_in_a_row <= _MOST_REPLAYS_OF_RANDOMNESS:
            self._rollback.restore_randomness()
        self._rollback.forget()

    def hold(self, weights: Sequence[torch.Tensor]) -> None:
        """An update by hand cannot be left out, and may decay the weights without a gradient."""
        self._held_weights = {id(weight): weight.detach().clone() for weight in weights}

    def after_write(self, weight: torch.Tensor) -> None:
        if id(weight) in self._held_weights:
            weight.data.copy_(self._held_weights[id(weight)])

    def holds_back(self, scheduler: Any, step: int) -> bool:
        """Ask once for each of its steps. Only one that follows every update misses a step."""
        last, self._schedules[scheduler] = self._schedules.get(scheduler), step
        return last == self._dropped_step == step - 1


def _model_calls_in(subject: object) -> list[int]:
    entries = subject.entries if isinstance(subject, Recording) else ()
    return [entry.serial for entry in entries if entry.model_call == entry.serial]
