"""The bookkeeping of `--on-nan skip`, for any framework. The core groups, and says when to stop."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from whynan import _core

_ALWAYS_TRACED = 32
_SHARE_OF_TIME = 0.1


class Skips(_core.SkipLog):
    def __init__(self) -> None:
        super().__init__()
        self._started = time.monotonic()
        self._traced = 0
        self._seconds_spent = 0.0

    @property
    def has_time_to_trace(self) -> bool:
        """If not, add the bad step with an empty report."""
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
