"""What only Keras can tell: epochs, the arrays that it fits, its losses and learning rates."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import suppress
from functools import wraps
from itertools import chain
from typing import Any

import tensorflow as tf

from whynan._boot.import_hook import ImportHook
from whynan._patches import Function
from whynan._tensorflow import notes
from whynan._tensorflow.hooks import Hooks
from whynan._tensorflow.marking import mark_in_graph
from whynan._tensorflow.program import marks_of
from whynan._tensorflow.recorder import Recorder
from whynan._tensorflow.sites import current_site
from whynan._tensorflow.watch import Watch

# Keras imports TensorFlow, so it may be half imported when the adapter attaches. This module of
# its own is not: it needs the back end, and all that is hooked here.
_MODELS = "keras.src.models.model"


class KerasHooks:
    def __init__(self, hooks: Hooks, watch: Watch, recorder: Recorder) -> None:
        self._hooks = hooks
        self._watch = watch
        self._recorder = recorder
        import_hook = ImportHook(_MODELS, lambda: hooks.tell(self._install))
        hooks.on_undo(import_hook.disarm)
        import_hook.arm()

    def _install(self) -> None:
        def keras(module: str) -> Any:
            return importlib.import_module(f"keras.src.{module}")

        if keras("backend").backend() != "tensorflow":
            return
        hooks, model = self._hooks, keras("models.model").Model
        hooks.wrap(model, "fit", self._fitting)
        hooks.wrap(model, "make_train_function", self._making_steps)
        hooks.after(model, "_compute_loss", _mark_loss)
        hooks.before(keras("ops.operation").Operation, "__init__", _note_where_made)
        hooks.before(
            keras("callbacks.callback_list").CallbackList, "on_epoch_begin", self._on_epoch
        )
        optimizer = keras("optimizers.optimizer").Optimizer
        hooks.before(optimizer, "_backend_update_step", self._on_update)
        hooks.after(optimizer, "apply", lambda *_, **__: self._after_update())

    def _fitting(self, fit: Function) -> Function:
        def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
            arrays = [*args[:2], kwargs.get("x"), kwargs.get("y")]
            self._hooks.tell(self._watch.begin_fit, model, arrays)
            try:
                return fit(model, *args, **kwargs)
            finally:
                self._watch.end_fit()

        return wrapper

    def _making_steps(self, make: Function) -> Function:
        def wrapper(model: Any, force: bool = False) -> Any:
            # One that was traced before the watch began has no notes.
            is_ours = getattr(model.train_function, "hooks", None) is self._hooks
            if not self._hooks.is_on or (is_ours and not force):
                return make(model, force)
            result = make(model, True)
            model.train_function = self._step_by_step(model, model.train_function)
            return result

        return wrapper

    def _step_by_step(self, model: Any, train: Function) -> Function:
        """With `steps_per_execution`, a loop inside the graph would hide all but the last step."""
        is_looped = model.steps_per_execution > 1

        @wraps(train)
        def wrapper(iterator: Any) -> Any:
            is_dataset = isinstance(iterator, (tf.data.Iterator, tf.distribute.DistributedIterator))
            if is_looped and is_dataset and self._hooks.is_on:
                batches = _batches_of(iterator)
                iterator = chain([next(batches)], batches)
            logs = train(iterator)
            # The metrics of a dropped step were put back with the other variables.
            return model.get_metrics_result() if self._watch.has_just_dropped else logs

        wrapper.hooks = self._hooks  # type: ignore[attr-defined]
        return wrapper

    def _on_epoch(self, _: Any, epoch: int, logs: Any = None) -> None:
        self._watch.epoch = epoch

    def _on_update(self, optimizer: Any, _: Any, __: Any, learning_rate: Any) -> None:
        if tf.executing_eagerly():
            self._recorder.on_update(optimizer, learning_rate)
        else:
            marks = marks_of(tf.compat.v1.get_default_graph())
            marks.optimizer, marks.rate = optimizer, learning_rate

    def _after_update(self) -> None:
        if tf.executing_eagerly():
            self._recorder.after_update()


def _batches_of(iterator: Any) -> Iterator[Any]:
    while (batch := iterator.get_next_as_optional()).has_value():
        yield batch.get_value()


def _mark_loss(loss: Any, *_: Any, **__: Any) -> None:
    if tf.is_symbolic_tensor(loss):
        mark_in_graph(loss)


def _note_where_made(operation: Any, *_: Any, **__: Any) -> None:
    site = current_site()
    if site is not None:
        with suppress(TypeError):  # A layer that defines equality has no hash.
            notes.made_at[operation] = site
