"""Shows the watch what optimizers and gradient scalers do."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import optimizer as optimizers

from whynan._torch.intercept import Interceptor
from whynan._torch.patches import Function


class UpdateInterceptor:
    """Hooks reach every optimizer, also one that a scheduler got hold of before the watch began."""

    def __init__(self, interceptor: Interceptor) -> None:
        self._interceptor = interceptor
        self._gate = interceptor.gate
        self._watch = interceptor.watch
        # Of the step that is running.
        self._optimizer: Any = None
        self._frame: FrameType | None = None
        self._was_on_top = False
        self._classes: set[type] = set()

    def install(self) -> None:
        patches, unwatched = self._interceptor.patches, self._interceptor.unwatched
        patches.wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        patches.wrap(torch.optim.Optimizer, "zero_grad", unwatched)
        patches.on_undo(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale_loss)
        patches.wrap(torch.amp.GradScaler, "unscale_", unwatched)
        patches.wrap(torch.amp.GradScaler, "update", unwatched)

    def _make_optimizer(self, original: Function) -> Function:
        interceptor = self._interceptor

        def initialise(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            interceptor.unwatched(original)(optimizer, *args, **kwargs)
            interceptor.tell(self._watch.training.weights.add_optimizer, optimizer)
            if type(optimizer) not in self._classes:
                interceptor.tell(self._hide_mode_in_step, type(optimizer))

        return initialise

    def _hide_mode_in_step(self, kind: type) -> None:
        """The profiler's marks around a step come outside the hooks, and are slow under a mode."""
        gate = self._gate

        def wrapper_for(original: Function) -> Function:
            def step(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return original(*args, **kwargs)
                was_on_top = gate.hide_mode()
                try:
                    return original(*args, **kwargs)
                finally:
                    gate.show_mode(was_on_top)

            return step

        self._classes.add(kind)
        if "step" in vars(kind):
            self._interceptor.patches.wrap(kind, "step", wrapper_for)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        interceptor = self._interceptor
        if is_dynamo_compiling() or not interceptor.is_on:
            return None
        if not self._gate.is_own_thread():
            self._watch.training.has_unseen_backward = True
            return None
        is_outermost = interceptor.is_outermost()
        if self._optimizer is not None or self._watch.training.is_investigating:
            return None
        if type(optimizer) not in self._classes:
            interceptor.tell(self._hide_mode_in_step, type(optimizer))
        self._begin(optimizer, sys._getframe(1))
        interceptor.tell(self._watch.before_update, optimizer)
        if is_outermost and callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched(kwargs["closure"])}
        if is_outermost and len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1]), *args[2:]), kwargs
        return None

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or self._optimizer is not optimizer:
            return
        try:
            self._interceptor.tell(self._watch.after_update, optimizer)
        finally:
            self._end()

    def _begin(self, optimizer: Any, frame: FrameType | None) -> None:
        self._optimizer, self._frame, self._was_on_top = optimizer, frame, self._gate.enter()
        self._interceptor.recover = self._end_if_it_raised

    def _end(self) -> None:
        self._optimizer = self._frame = self._interceptor.recover = None
        self._gate.leave(self._was_on_top)

    def _end_if_it_raised(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._frame:
            frame = frame.f_back
        if frame is None:
            self._end()

    def _watched(self, closure: Function) -> Function:
        tell, gate = self._interceptor.tell, self._gate

        def call(*args: Any, **kwargs: Any) -> Any:
            optimizer, frame, is_hidden = self._optimizer, self._frame, not self._was_on_top
            if optimizer is None:
                return closure(*args, **kwargs)
            tell(self._watch.before_closure)
            self._end()
            gate.show_mode(is_hidden)
            try:
                result = closure(*args, **kwargs)
            finally:
                if is_hidden:
                    gate.hide_mode()
                self._begin(optimizer, frame)
            tell(self._watch.after_closure)
            return result

        return call

    def _scale_loss(self, original: Function) -> Function:
        interceptor = self._interceptor

        def scale(scaler: Any, /, outputs: Any) -> Any:
            scaled = original(scaler, outputs)
            if not is_dynamo_compiling() and scaled is not outputs and interceptor.is_outermost():
                on_scaling = self._watch.gradients.on_scaling
                interceptor.unwatched(interceptor.tell)(on_scaling, scaler, outputs)
            return scaled

        return scale
