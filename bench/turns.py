"""Lets a training loop take turns with others: see `watch.py`."""

from __future__ import annotations

import sys
import time


class Turns:
    def __init__(self) -> None:
        self._start = 0.0

    def begin(self) -> bool:
        """Wait for a turn. False if there are no more."""
        is_wanted = bool(sys.stdin.readline())
        self._start = time.perf_counter()
        return is_wanted

    def end(self, steps: int, loss: float) -> None:
        print((time.perf_counter() - self._start) / steps, loss.hex(), flush=True)
