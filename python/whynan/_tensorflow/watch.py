"""Looks at the losses and the weights of each step, and keeps the course of the training."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from whynan import _core
from whynan._growth import GrowthWatch
from whynan._tensorflow import private, tensors
from whynan._tensorflow.step import Step
from whynan._tensorflow.variables import Key, Values

_CHECK_FAILED = " : Tensor had "


@dataclass
class Incident:
    step: Step
    has_bad_loss: bool = False
    spoiled: list[Key] = field(default_factory=list)  # The variables that it made non-finite.
    error: Exception | None = None
    loss_scale: float | None = None  # Set when it has fallen too low to be the reason for a skip.
    is_suspicion: bool = False  # A weight held NaN before the step, which may do no harm.

    @property
    def is_certain(self) -> bool:
        """Otherwise it counts only if a repeat finds a cause."""
        return bool(self.step.trained) and (self.has_bad_loss or bool(self.spoiled))


class Watch:
    def __init__(
        self,
        investigate: Callable[[Incident], None],
        on_good_step: Callable[[], None],
        warn: Callable[[_core.Report], None],
    ) -> None:
        """`investigate` stops the training, or else marks a step that is to be dropped."""
        self.history = _core.History()
        self.upset: Step | None = None
        self.keeps_calm_state = False
        self.epoch: int | None = None
        self.model: Any = None
        self.fitted_arrays: list[Any] = []
        self.evaluation_batches = 0
        self.has_unseen_steps = False
        self.has_just_dropped = False
        self._investigate = investigate
        self._on_good_step = on_good_step
        self._growth = GrowthWatch(warn)
        self._last_error: Incident | None = None
        self._rounds = 0
        self._updated: set[Key] = set()  # In this round: optimizers that take turns share a step.
        self._has_seen_a_step = False
        self._peaks: dict[Key, float] = {}
        self._sorted_out: set[Key] = set()  # The variables that `_statistics` were picked from.
        self._statistics: list[Key] = []
        self._may_be_a_new_model = False
        self._unapplied: Step | None = None

    @property
    def steps_done(self) -> int:
        return self._rounds + bool(self._updated)

    @property
    def steps_checked(self) -> int:
        return max(self.steps_done, self._has_seen_a_step)

    def begin_fit(self, model: Any, arrays: list[Any]) -> None:
        self._end_round()
        self.model, self.fitted_arrays, self._may_be_a_new_model = model, arrays, True

    def end_fit(self) -> None:
        self.model, self.fitted_arrays, self.epoch = None, [], None

    def note_error(self, step: Step, error: Exception) -> None:
        """TensorFlow's own checks mean a bad step. Any other error waits to end the script."""
        if isinstance(error, tf.errors.OutOfRangeError):
            return
        self._number(step)
        self._last_error = Incident(step, error=error)
        if _CHECK_FAILED in str(error):
            self._last_error = None
            self._investigate(Incident(step, error=error))

    def explain(self, ending: BaseException | None) -> None:
        """Keras and AutoGraph raise copies of TensorFlow's errors."""
        incident = self._last_error
        if incident is not None and isinstance(ending, tf.errors.OpError):
            reason = str(getattr(incident.error, "message", "")).strip().splitlines()[-1:]
            if "".join(reason) in str(ending):
                self._investigate(incident)

    def before_blow_up(self, step: Step) -> Step:
        """The step at which the loss left its usual level, if its variables were kept."""
        upset = self.upset
        is_kept = upset is not None and upset.number == self.history.upset_step
        return upset if upset is not None and is_kept and upset.variables else step

    def check_losses(self, step: Step) -> None:
        self._number(step)
        if not step.is_dropped and not all(map(math.isfinite, tensors.peaks(step.losses))):
            self._investigate(Incident(step, has_bad_loss=True))

    def check_weights(self, step: Step) -> bool:
        """Says whether any has changed."""
        has_changed = not step.is_dropped and self._check_weights(step)
        if step.is_dropped:
            step.store.write(step.variables)
        return has_changed and not step.is_dropped

    def finish(self, step: Step) -> None:
        self.check_losses(step)
        if not step.trained:
            self.evaluation_batches += 1
            return
        has_changed = self.check_weights(step)
        self.has_just_dropped = step.is_dropped
        if step.is_dropped:
            return
        assert step.number is not None
        self._last_error = None
        if step.losses:
            loss = tensors.peaks(step.losses[:1])[0]
            if self.history.add_reading(step.number, loss, 0):
                self.upset = step if self.keeps_calm_state else replace(step, variables={})
            self._growth.follow(loss, self.history)
        self._unapplied = None if step.is_applied else step
        if step.is_applied and (has_changed or not step.is_conditional):
            self._updated |= step.trained
            self.history.add_weighing(step.number + 1, rate_of(step), list(self._peaks.values()))
            self._on_good_step()

    def _number(self, step: Step) -> None:
        if step.number is not None:
            return
        if not self._updated.isdisjoint(step.trained):
            self._end_round()
        step.number, step.epoch = self._rounds if step.trained else self.steps_done, self.epoch
        step.fitted = self.fitted_arrays
        self._has_seen_a_step |= bool(step.trained)

    def _end_round(self) -> None:
        self._rounds, self._updated = self.steps_done, set()

    def _check_weights(self, step: Step) -> bool:
        if not step.trained <= self._peaks.keys():
            self._meet_weights(step)
        self._may_be_a_new_model = False
        if step.variables.keys() != self._sorted_out:
            self._sorted_out = set(step.variables)
            describe = step.store.describe
            self._statistics = [k for k in _known_in(step) if describe(k).is_statistic]
        after = step.store.read([*step.trained, *self._statistics])
        peaks = dict(zip(after, tensors.peaks(list(after.values()))))
        if not math.isfinite(sum(peaks.values())):
            self._check_for_new_harm(step, after, peaks)
        weights = {key: peak for key, peak in peaks.items() if key in self._peaks}
        has_changed = step.trained and any(
            self._peaks[key] != peak for key, peak in weights.items()
        )
        if not step.is_dropped:
            self._peaks.update(weights)
            if not has_changed:
                self._check_idle_step(step, _known_in(step))
        return bool(has_changed)

    def _meet_weights(self, step: Step) -> None:
        assert step.number is not None
        if self._may_be_a_new_model and step.trained.isdisjoint(self._peaks):
            self.history, self.upset, self._peaks = _core.History(), None, {}
        new = {
            k: v for k, v in step.variables.items() if k in step.trained and k not in self._peaks
        }
        peaks, is_first = tensors.peaks(list(new.values())), not self._peaks
        self._peaks.update(zip(new, peaks))
        names = [step.store.describe(key).name for key in new]
        self.history.weight_names = [*self.history.weight_names, *names]
        if is_first:
            self.history.add_weighing(step.number, None, peaks)
        if any(map(math.isnan, peaks)):
            self._investigate(Incident(step, is_suspicion=True))

    def _check_for_new_harm(self, step: Step, after: Values, peaks: dict[Key, float]) -> None:
        spoiled = [
            key
            for key in step.variables
            if not math.isfinite(peaks.get(key, 0))
            and tensors.count_bad(after[key]) > tensors.count_bad(step.variables[key])
        ]
        if spoiled and not step.is_dropped:
            culprit = step if step.program.marks or self._unapplied is None else self._unapplied
            self._investigate(Incident(culprit, spoiled=spoiled))
            step.is_dropped = culprit.is_dropped

    def _check_idle_step(self, step: Step, known: list[Key]) -> None:
        """It was skipped under a loss scale, or has only added its gradients to those before."""
        describe = step.store.describe
        for scale in step.store.read(key for key in known if describe(key).is_loss_scale).values():
            if float(scale) < 1:
                self._investigate(Incident(step, loss_scale=2 * float(scale)))
                return
        shapes = {tuple(step.variables[key].shape) for key in step.trained if key in step.variables}
        sums = step.store.read(
            key
            for key in known
            if describe(key).is_float and tuple(step.variables[key].shape) in shapes - {()}
        )
        self._check_for_new_harm(step, sums, dict(zip(sums, tensors.peaks(list(sums.values())))))


def _known_in(step: Step) -> list[Key]:
    return [key for key in step.variables if key in step.store]


def rate_of(step: Step) -> float | None:
    rate = step.rate
    if (handle := getattr(rate, "handle", None)) is not None:
        rate = step.variables.get(getattr(handle, "_id", None))  # It was read with the others.
    if private.is_eager(rate):
        rate = rate._numpy()
    elif rate is None or tf.is_tensor(rate):
        return None
    return float(np.asarray(rate).flat[0])
