"""Puts the watch between the script and torch, and takes it out again."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import partial, wraps
from threading import get_ident
from types import FrameType
from typing import Any, Callable

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils.data import get_worker_info

from whynan._torch import loading, private
from whynan._torch.calls import KINDS, OPAQUE, Kind, classify
from whynan._torch.sources import site_from
from whynan._torch.tracebacks import hide_own_frames
from whynan._torch.watch import Watch

Function = Callable[..., Any]

_is_compiling = torch.compiler.is_compiling
_NO_KEYWORDS: dict[str, Any] = {}


class _Mode(TorchFunctionMode):
    def __init__(self, interceptor: Interceptor) -> None:
        self._interceptor = interceptor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = _NO_KEYWORDS
        interceptor = self._interceptor
        if _is_compiling() or interceptor.depth:
            return func(*args, **kwargs)
        kind = KINDS.get(func) or classify(func)
        if kind.is_query:
            return func(*args, **kwargs)
        return interceptor.observe(kind, func, func, args, kwargs)


class Interceptor:
    """Only the outermost calls of the attaching thread are shown to the watch.

    Inside them the function mode is off: it would cost time, and some layers leave their fast
    path, and change their output's last bits, when they see one.
    """

    def __init__(self, watch: Watch, on_fault: Callable[[Exception], None]) -> None:
        # Above 0 inside an observed call, and for good once the watch has ended.
        self.depth = 0
        self._watch = watch
        self._on_fault = on_fault
        self._is_on = True
        self._thread = get_ident()
        self._mode = _Mode(self)
        self._undo: list[Callable[[], object]] = []
        self._update: tuple[Any, FrameType, bool] | None = None
        self._fetch: loading.Fetch | None = None

    def install(self) -> None:
        self._patch(torch.nn.Module, "__call__", self._call_module)
        self._patch(torch.autograd.Function, "apply", self._call_custom_function)
        self._patch(torch.jit.ScriptFunction, "__call__", self._call_opaque)
        self._patch(*private.FUNCTIONAL_CALL, self._call_opaque)
        self._patch(torch, "compile", self._compile)
        self._patch(torch.optim.Optimizer, "__init__", self._make_optimizer)
        self._patch(torch.optim.Optimizer, "zero_grad", self._call_unwatched)
        self._undo.append(register_optimizer_step_pre_hook(self._before_update).remove)
        self._undo.append(register_optimizer_step_post_hook(self._after_update).remove)
        self._patch(torch.amp.GradScaler, "scale", self._scale_loss)
        for name in ("unscale_", "update"):
            self._patch(torch.amp.GradScaler, name, self._call_unwatched)
        self._patch(torch.utils.data.DataLoader, "__iter__", self._call_unwatched)
        self._patch(private.LOADER_ITERATOR, "__next__", self._next_batch)
        for fetcher in private.FETCHERS:
            self._patch(fetcher, "fetch", self._fetch_batch)
        self._patch(private.WORKER_EXCEPTION, "__init__", self._wrap_worker_error)
        self._patch(private.WORKER_EXCEPTION, "reraise", self._raise_worker_error)
        self._patch(*private.PIN_MEMORY, self._pin_memory)
        private.push_function_mode(self._mode)

    def switch_off(self) -> None:
        """Let every call pass. Unlike `remove`, this is safe in the middle of one."""
        if self._is_on:
            self._is_on = False
            self.depth += 1 << 20

    def remove(self) -> None:
        self.switch_off()
        private.remove_function_mode(self._mode)
        while self._undo:
            self._undo.pop()()

    def observe(self, kind: Kind, subject: Any, function: Function, args: Any, kwargs: Any) -> Any:
        """Call `function`. `subject` is what a repeat is to call in its place."""
        if private.current_transform() is not None or private.is_jit_tracing():
            return function(*args, **kwargs)
        watch, entry = self._watch, None
        self.depth += 1
        try:
            site = site_from(sys._getframe(2))
            try:
                entry = watch.before_call(kind, subject, args, kwargs, site)
            except Exception as fault:
                self._on_fault(fault)
            try:
                result = site.call(function, args, kwargs) if site else function(*args, **kwargs)
            except Exception as error:
                hide_own_frames()
                if entry is not None:
                    self._tell(watch.call_failed, entry, error)
                raise
            if self._is_on:
                try:
                    watch.after_call(kind, entry, args, result)
                except Exception as fault:
                    self._on_fault(fault)
            return result
        finally:
            self.depth -= 1

    def _tell(self, method: Function, *args: Any) -> Any:
        """A fault in the watch must never reach the script."""
        try:
            return method(*args) if self._is_on else None
        except Exception as fault:
            self._on_fault(fault)
            return None

    def _is_outermost(self) -> bool:
        if get_ident() != self._thread:
            return False
        if self._update is not None:
            self._leave_failed_update()
        return not self.depth

    def _enter(self) -> bool:
        self.depth += 1
        count = private.function_mode_count()
        is_on_top = count > 0 and private.function_mode_at(count - 1) is self._mode
        if is_on_top:
            private.pop_function_mode()
        return is_on_top

    def _leave(self, was_on_top: bool) -> None:
        self.depth -= 1
        if was_on_top and self._undo:
            private.push_function_mode(self._mode)

    def _patch(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        stored = vars(owner)[name]
        if isinstance(stored, classmethod):
            replacement: Any = classmethod(wraps(stored.__func__)(wrap(stored.__func__)))
        else:
            replacement = wraps(stored)(wrap(stored))
        setattr(owner, name, replacement)

        def undo() -> None:
            # If someone has wrapped it in turn, it stays, and passes every call on.
            if vars(owner).get(name) is replacement:
                setattr(owner, name, stored)

        self._undo.append(undo)

    def _observe_opaque(self, subject: Any, function: Function, args: Any, kwargs: Any) -> Any:
        if not self._is_outermost():
            return function(*args, **kwargs)
        was_on_top = self._enter()
        self.depth -= 1
        try:
            return self.observe(OPAQUE, subject, function, args, kwargs)
        finally:
            self.depth += 1
            self._leave(was_on_top)

    def _call_module(self, original: Function) -> Function:
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _is_compiling() or (self.depth and self._update is None):
                return original(module, *args, **kwargs)
            return self._observe_opaque(module, partial(original, module), args, kwargs)

        return call

    def _call_custom_function(self, original: Function) -> Function:
        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _is_compiling() or self.depth:
                return original(cls, *args, **kwargs)
            function = partial(original, cls)
            return self._observe_opaque(function, function, args, kwargs)

        return apply

    def _call_opaque(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling() or self.depth:
                return original(*args, **kwargs)
            return self._observe_opaque(original, original, args, kwargs)

        return call

    def _call_unwatched(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling() or not self._is_outermost():
                return original(*args, **kwargs)
            was_on_top = self._enter()
            try:
                return original(*args, **kwargs)
            finally:
                self._leave(was_on_top)

        return call

    def _compile(self, original: Function) -> Function:
        def compile_(model: Any = None, **options: Any) -> Any:
            if model is None:
                return partial(compile_, **options)
            compiled = original(model, **options)
            if isinstance(compiled, torch.nn.Module):
                return compiled
            self._tell(
                self._watch.training.compiled.add, getattr(model, "__qualname__", "a function")
            )
            return wraps(compiled)(self._call_opaque(compiled))

        return compile_

    def _make_optimizer(self, original: Function) -> Function:
        def initialise(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            self._call_unwatched(original)(optimizer, *args, **kwargs)
            self._tell(self._watch.training.weights.add_optimizer, optimizer)

        return initialise

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if _is_compiling() or not self._is_on or get_ident() != self._thread:
            return None
        if self._update is not None:
            self._leave_failed_update()
        if self._update is not None or self._watch.training.is_investigating:
            return None
        is_outermost = not self.depth
        self._update = (optimizer, sys._getframe(1), self._enter())
        self._tell(self._watch.before_update, optimizer)
        if not is_outermost:
            return None
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched_closure(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched_closure(args[1]), *args[2:]), kwargs
        return None

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if _is_compiling() or self._update is None or self._update[0] is not optimizer:
            return
        was_on_top = self._update[2]
        self._update = None
        try:
            self._tell(self._watch.after_update, optimizer)
        finally:
            self._leave(was_on_top)

    def _leave_failed_update(self) -> None:
        """torch calls no hook when `step` raises an exception."""
        assert self._update is not None
        _, step_frame, was_on_top = self._update
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not step_frame:
            frame = frame.f_back
        if frame is None:
            self._update = None
            self._leave(was_on_top)

    def _watched_closure(self, closure: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            update = self._update
            if update is None:
                return closure(*args, **kwargs)
            self._tell(self._watch.before_closure)
            self._update = None
            self._leave(update[2])
            try:
                result = closure(*args, **kwargs)
            finally:
                self._update = (update[0], update[1], self._enter())
            self._tell(self._watch.after_closure)
            return result

        return call

    def _scale_loss(self, original: Function) -> Function:
        def scale(scaler: Any, /, outputs: Any) -> Any:
            scaled = original(scaler, outputs)
            if not _is_compiling() and scaled is not outputs and self._is_outermost():
                self._call_unwatched(self._tell)(self._watch.gradients.on_scaling, scaler, outputs)
            return scaled

        return scale

    def _next_batch(self, original: Function) -> Function:
        def next_batch(iterator: Any) -> Any:
            if not self._is_outermost():
                return original(iterator)
            was_on_top = self._enter()
            try:
                self._tell(self._watch.before_batch)
                self._fetch = None
                try:
                    batch = original(iterator)
                except StopIteration:
                    raise
                except Exception as error:
                    hide_own_frames()
                    if self._fetch is not None:
                        self._tell(self._watch.loading_failed, iterator, self._fetch, error)
                    raise
                self._tell(self._watch.after_batch, iterator, self._fetch, batch)
                return batch
            finally:
                self._leave(was_on_top)

        return next_batch

    def _fetch_batch(self, original: Function) -> Function:
        def fetch_batch(fetcher: Any, indices: Any) -> Any:
            # A dataset may draw from a loader of its own, which hands nothing to another process.
            worker_loop = sys._getframe(1).f_code.co_name == "_worker_loop"
            is_sent = worker_loop and get_worker_info() is not None
            if not self._is_on or get_ident() != self._thread:
                return original(fetcher, indices)
            was_on_top = self._enter()
            fetch = self._tell(loading.begin_fetch, fetcher, indices)
            try:
                batch = original(fetcher, indices)
                self._tell(loading.end_fetch, fetch, batch)
            finally:
                self._fetch = fetch
                self._leave(was_on_top)
            return loading.Parcel(batch, fetch) if is_sent and self._is_on else batch

        return fetch_batch

    def _wrap_worker_error(self, original: Function) -> Function:
        def initialise(wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
            original(wrapper, *args, **kwargs)
            if get_worker_info() is not None:
                wrapper.whynan_fetch = self._fetch

        return initialise

    def _raise_worker_error(self, original: Function) -> Function:
        def reraise(wrapper: Any) -> None:
            self._fetch = getattr(wrapper, "whynan_fetch", None)
            original(wrapper)

        return reraise

    def _pin_memory(self, original: Function) -> Function:
        def pin(data: Any, *args: Any, **kwargs: Any) -> Any:
            pinned = original(data, *args, **kwargs)
            with suppress(TypeError):
                loading.follow_copy(data, pinned)
            return pinned

        return pin
