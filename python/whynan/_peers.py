"""Lets the ranks of one job on this machine end together, through files in the results folder.

A launcher ends all ranks when the first one exits, so none may exit while another still looks for
the cause. And a rank that waits in a collective for one that has stopped would wait for ever.
"""

from __future__ import annotations

import hashlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable

_BUSY, _STOPPED = ".busy", ".stopped"
_POLL_SECONDS = 0.05
_LOOKOUT_SECONDS = 1.0
# For the script's own clean-up, before SIGTERM and again before SIGKILL.
_GRACE_SECONDS = 15.0


class Peers:
    def __init__(self, folder: str, since: float) -> None:
        """Marks from before `since`, a time of day, are those of an earlier job."""
        job = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT') or os.getppid()}"
        self._folder = Path(folder) / f"job-{hashlib.sha256(job.encode()).hexdigest()[:16]}"
        self._since = since
        self._is_leaving = threading.Event()
        with suppress(OSError):  # The folder is gone when this process has outlived the run.
            self._folder.mkdir(exist_ok=True)
        threading.Thread(target=self._look_out, name="whynan", daemon=True).start()

    @contextmanager
    def diagnosing(self) -> Iterator[None]:
        self._mark(_BUSY)
        try:
            yield
        finally:
            with suppress(OSError):
                self._own(_BUSY).unlink()

    def announce_stop(self) -> None:
        self._is_leaving.set()
        self._mark(_STOPPED)

    def await_diagnoses(self, *, to_begin: float, to_end: float) -> None:
        """Wait so many seconds for another rank's diagnosis to begin, and for all to end."""
        self._wait(lambda: self._is_any_busy() or bool(self._marked(_STOPPED)), to_begin)
        self._wait(lambda: not self._is_any_busy(), to_end)

    def leave(self) -> None:
        self._is_leaving.set()

    def _look_out(self) -> None:
        while not self._marked(_STOPPED) or self._is_any_busy() or self._own(_BUSY).exists():
            if self._is_leaving.wait(_LOOKOUT_SECONDS):
                return
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._is_leaving.wait(_GRACE_SECONDS):
                return
            os.kill(os.getpid(), number)

    def _is_any_busy(self) -> bool:
        return any(os.path.exists(f"/proc/{pid}") for pid in self._marked(_BUSY))

    def _marked(self, suffix: str) -> list[str]:
        """The ids of the other processes that have left this mark."""
        try:
            marks = [path for path in self._folder.iterdir() if path.suffix == suffix]
        except OSError:
            return []
        return [mark.stem for mark in marks if mark != self._own(suffix) and self._is_new(mark)]

    def _is_new(self, mark: Path) -> bool:
        try:
            return mark.stat().st_mtime >= self._since
        except OSError:
            return False

    def _own(self, suffix: str) -> Path:
        return self._folder / f"{os.getpid()}{suffix}"

    def _mark(self, suffix: str) -> None:
        with suppress(OSError):
            self._own(suffix).touch()

    @staticmethod
    def _wait(is_over: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_over() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
