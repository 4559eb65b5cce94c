"""Replaces functions of a framework for a while."""

from __future__ import annotations

from functools import wraps
from typing import Any, Callable

Function = Callable[..., Any]


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, wrapper_for: Callable[[Function], Function]) -> None:
        stored = vars(owner)[name]
        if isinstance(stored, classmethod):
            replacement: Any = classmethod(wraps(stored.__func__)(wrapper_for(stored.__func__)))
        else:
            replacement = wraps(stored)(wrapper_for(stored))
        setattr(owner, name, replacement)

        def undo() -> None:
            # If someone has wrapped it in turn, it stays, and passes every call on.
            if vars(owner).get(name) is replacement:
                setattr(owner, name, stored)

        self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
