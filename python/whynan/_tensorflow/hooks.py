"""Puts whynan's code around TensorFlow's, such that a fault in it cannot end the training."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

from whynan._patches import Function, Patches
from whynan._tensorflow import private


class Hooks:
    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self.is_on = True
        self._on_fault = on_fault
        self._patches = Patches()
        self.on_undo = self._patches.on_undo
        # Steps may run in several threads, as in asynchronous training with one session.
        self.lock = threading.RLock()

    @property
    def is_listening(self) -> bool:
        return self.is_on and not private.thread.is_aside

    def wrap(self, owner: Any, name: str, wrapper_for: Callable[[Function], Function]) -> None:
        """On the class that defines `name`, which may be a base of `owner`."""
        bases = getattr(owner, "__mro__", [owner])
        owner = next(base for base in bases if name in vars(base))
        signature = inspect.signature(vars(owner)[name])
        self._patches.wrap(owner, name, wrapper_for)
        wrapper = vars(owner)[name]
        wrapper.autograph_info__ = None  # Or AutoGraph would rewrite it.
        wrapper.__signature__ = signature  # Keras asks `getfullargspec`, which unwraps nothing.

    def before(self, owner: Any, name: str, listener: Function) -> None:
        def wrapper_for(original: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                self.tell(listener, *args, **kwargs)
                return original(*args, **kwargs)

            return wrapper

        self.wrap(owner, name, wrapper_for)

    def after(self, owner: Any, name: str, listener: Function) -> None:
        """The listener gets the result, and then the arguments."""

        def wrapper_for(original: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                self.tell(listener, result, *args, **kwargs)
                return result

            return wrapper

        self.wrap(owner, name, wrapper_for)

    def tell(self, listener: Function, /, *args: Any, **kwargs: Any) -> Any:
        """None if the watch is off, or has just failed."""
        if not self.is_listening:
            return None
        try:
            return listener(*args, **kwargs)
        except Exception as fault:
            self._on_fault(fault)
            return None

    @contextmanager
    def muted(self) -> Iterator[None]:
        was_aside, private.thread.is_aside = private.thread.is_aside, True
        try:
            yield
        finally:
            private.thread.is_aside = was_aside

    def remove(self) -> None:
        self.is_on = False
        self._patches.undo()
