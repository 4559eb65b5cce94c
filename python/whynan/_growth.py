"""Asks the core about a blow-up only while the loss is far above where it began."""

from __future__ import annotations

from typing import Callable

from whynan import _core

_DIVERGING = 10  # Times the first loss.
_EAGER_LOOKS = 32
_LOOK_INTERVAL = 16


class GrowthWatch:
    def __init__(self, warn: Callable[[_core.Report], None]) -> None:
        self.is_diverging = False
        self._warn: Callable[[_core.Report], None] | None = warn
        self._bar = 0.0
        self._diverging_steps = 0

    def follow(self, loss: float, history: _core.History) -> None:
        """`loss` is a magnitude."""
        self.is_diverging = loss > self._bar
        if not self.is_diverging:
            self._diverging_steps = 0
        elif self._bar == 0:
            self._bar, self.is_diverging = _DIVERGING * loss, False
        elif self._warn is not None:
            self._diverging_steps += 1
            if self._diverging_steps <= _EAGER_LOOKS or self._diverging_steps % _LOOK_INTERVAL == 0:
                warning = _core.warn_of_growth(history)
                if warning is not None:
                    warn, self._warn = self._warn, None
                    warn(warning)
