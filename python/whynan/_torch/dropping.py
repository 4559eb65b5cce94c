"""`--on-nan skip`: takes a bad step out of the training, as if its batch had never come."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from whynan._failures import Skips
from whynan._torch.aftermath import Aftermath
from whynan._torch.rollback import Rollback

# The random numbers themselves may be at fault, so they are not offered again and again.
_MOST_REPLAYS_OF_RANDOMNESS = 3


class Dropper:
    def __init__(self, rollback: Rollback, aftermath: Aftermath) -> None:
        self.log = Skips()
        # From a dropped update to the next backward pass, for the step's other optimizers.
        self.is_dropping = False
        self._rollback = rollback
        self._aftermath = aftermath
        self._drops_in_a_row = 0
        self._held_weights: dict[int, torch.Tensor] = {}
        self._dropped_step: int | None = None
        # By scheduler, the steps that were completed when it last ran.
        self._schedules: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def undo_forward(self) -> None:
        """For spoiled statistics, as the script may go on to its next batch without an update."""
        self._rollback.restore_buffers()

    def before_backward(self) -> None:
        self.is_dropping = False
        self._held_weights = {}

    def after_update(self) -> None:
        if not self.is_dropping:
            self._drops_in_a_row = 0
            self.log.count_good_step()

    def drop(self, step: int, gradients: Sequence[torch.Tensor], backward_passes: int) -> None:
        if self.is_dropping:
            return
        self.is_dropping = True
        self._aftermath.close()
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
