"""`whynan.watch()`: `whynan run` for one block of code."""

from __future__ import annotations

import sys
import warnings
from types import TracebackType

from whynan import _bad_batch, _core
from whynan._boot.facts import facts_of_this_process
from whynan._boot.protocol import ALIAS
from whynan._process import process_from
from whynan._report import NumericError, Report
from whynan._watcher import Watcher


class Watch:
    """What `watch()` returns."""

    def __init__(self) -> None:
        self._watcher: Watcher | None = None
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        """What the block showed. It is there once the block has ended, however it ended."""
        if self._report is None:
            raise RuntimeError("the report is ready only after the `with whynan.watch()` block")
        return self._report

    def __enter__(self) -> Watch:
        if self._watcher is not None:
            raise RuntimeError("this watch is already open: call whynan.watch() for each block")
        # Under `whynan run`, the run's own watcher has to open first to be the outer one.
        boot = sys.modules.get(f"{ALIAS}.startup")
        if boot is not None:
            boot.watched_process.open_watcher()
        self._report = None
        self._watcher = Watcher(stop_error=lambda report: _error_for(Report(report)))
        self._watcher.open()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is None:
            return
        seen = watcher.close(error)
        facts = facts_of_this_process(error, exited_in_order=True)
        concluded = _core.conclude_block(process_from(facts, seen))
        report = self._report = Report(concluded)
        # Under `whynan run --on-nan skip`, the block may have survived its failures.
        if concluded.exit_status == 1 and not isinstance(error, NumericError):
            raise _error_for(report) from error
        if any(finding["rule"] == "error/no-step-seen" for finding in report.findings):
            warnings.warn(str(report), RuntimeWarning, stacklevel=2)


def _error_for(report: Report) -> NumericError:
    error = NumericError(report)
    error.batch = _bad_batch.take()
    return error


def watch() -> Watch:
    """Watch the training inside a `with` block, and name the cause of the first bad step.

        with whynan.watch() as watched:
            train(model)
        print(watched.report)

    A numeric failure raises `NumericError`, which carries the report. Any other exception passes
    through. A block in which no step was seen gives a `RuntimeWarning`.
    """
    return Watch()
