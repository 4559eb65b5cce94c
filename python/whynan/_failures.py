"""The bookkeeping of a job that goes on after a failure, for any framework. The core groups."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from whynan import _core
from whynan._announcements import announce_findings

_ALWAYS_TRACED = 32
_SHARE_OF_TIME = 0.1
# A failure of a streak is traced when its number is a power of this.
_STREAK_BASE = 2


class TracingBudget:
    """Diagnoses after the first few get a share of the run's time."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._traced = 0
        self._seconds_spent = 0.0

    @property
    def has_time(self) -> bool:
        allowed = _SHARE_OF_TIME * (time.monotonic() - self._started)
        return self._traced < _ALWAYS_TRACED or self._seconds_spent < allowed

    @contextmanager
    def tracing(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._traced += 1
            self._seconds_spent += time.monotonic() - began


class Skips(_core.SkipLog):
    """For `--on-nan skip`. Add a bad step that there is no time to trace with an empty report."""

    def __init__(self) -> None:
        super().__init__()
        self.budget = TracingBudget()


class Causes:
    """For `--on-nan report`: decides which failures get a diagnosis, and prints each new cause."""

    def __init__(self) -> None:
        self.budget = TracingBudget()
        self._log = _core.CauseLog()
        self._streak = 0
        self._next_traced = 1
        self._spoilings = 0

    def is_worth_tracing(self, *, spoils_the_model: bool = False) -> bool:
        """Ask once for each failure. Those that follow each other mostly share a cause.

        Ask again if one that was not traced is about to spoil the model.
        """
        if spoils_the_model:
            self._spoilings += 1
            return self.budget.has_time or self._spoilings & (self._spoilings - 1) == 0
        self._streak += 1
        if self._streak < self._next_traced:
            return False
        self._next_traced = self._streak * _STREAK_BASE
        return self.budget.has_time

    def end_streak(self) -> None:
        """A step was good, or the model was restored or replaced."""
        self._streak, self._next_traced = 0, 1

    def add(
        self, found: _core.Report, step: int, damage: _core.Damage | None, *, is_quiet: bool = False
    ) -> None:
        """`damage` is None for an exception, which ends the script in every mode."""
        if self._log.add(found, step, damage) and damage is not None and not is_quiet:
            announce_findings(found, "found a bad step, and lets the job go on untouched")

    def report(self) -> _core.Report:
        return self._log.report()
