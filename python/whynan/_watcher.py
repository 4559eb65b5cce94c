"""Attaches the adapter when the user's program imports torch, and keeps what it reports."""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress
from typing import Callable, NoReturn

from whynan import _core
from whynan._adapter import Adapter
from whynan._boot.facts import describe_error
from whynan._boot.import_hook import ImportHook

# Only the last one has an adapter attached, so nothing is ever hooked twice.
_open: list[Watcher] = []


class Watcher:
    """The `Host` of a watched process, or of a `watch()` block.

    Opening one inside another detaches the outer one for as long as the inner one is open. The
    inner one then acts as it would alone, and its report becomes a part of the outer one's.
    """

    def __init__(
        self,
        stop_error: Callable[[_core.Report], BaseException],
        on_publish: Callable[[_core.Report], None] | None = None,
    ) -> None:
        self._stop_error = stop_error
        self._on_publish = on_publish
        self._hook = ImportHook("torch", self._attach)
        self._adapter: Adapter | None = None
        self._finished_parts = _core.Report()
        self._current_part = _core.Report()
        self._has_complained = False

    @property
    def report(self) -> _core.Report:
        return _core.merge_parts([self._finished_parts, self._current_part])

    def open(self) -> None:
        if _open:
            _open[-1]._detach(None)
        _open.append(self)
        self._hook.arm()

    def close(self, error: BaseException | None) -> _core.Report:
        """`error` is what ended the user's code, if anything."""
        try:
            self._detach(error)
        finally:
            position = _open.index(self)
            del _open[position]
            if position > 0:
                _open[position - 1]._add_part(self.report)
            if _open and position == len(_open):
                _open[-1]._hook.arm()
        return self.report

    def publish(self, report: _core.Report) -> None:
        self._current_part = report
        self._announce()

    def stop(self, report: _core.Report) -> NoReturn:
        self.publish(report)
        raise self._stop_error(self.report)

    def _announce(self) -> None:
        if self._on_publish is not None:
            self._on_publish(self.report)

    def _add_part(self, part: _core.Report) -> None:
        self._finished_parts = _core.merge_parts([self._finished_parts, part])
        self._announce()

    def _attach(self) -> None:
        try:
            self._adapter = importlib.import_module("whynan._torch").attach(self)
        except Exception as fault:
            self._record_fault("the training", "whynan could not attach to torch", fault)

    def _detach(self, error: BaseException | None) -> None:
        self._hook.disarm()
        adapter, self._adapter = self._adapter, None
        if adapter is None:
            return
        try:
            self._current_part = adapter.finish(error)
        except Exception as fault:
            self._record_fault("the end of the training", "whynan could not finish", fault)
        part, self._current_part = self._current_part, _core.Report()
        self._add_part(part)

    def _record_fault(self, what: str, failure: str, fault: Exception) -> None:
        why = f"{failure}: {describe_error(fault)}"
        if not self._has_complained and sys.stderr is not None:
            self._has_complained = True
            with suppress(OSError, ValueError):
                print(f"{why}. Your code is not affected.", file=sys.stderr)
        part = _core.Report()
        part.skip(what, why, unchecked=True)
        self._add_part(part)
