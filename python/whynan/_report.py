"""The public forms of a result: `Report`, and the error that carries one."""

from __future__ import annotations

import json
from typing import Any

from whynan import _core


class Report:
    """What whynan found. `str()` gives the text that the terminal shows."""

    __module__ = "whynan"

    def __init__(self, report: _core.Report) -> None:
        # Plain strings, so that a report can be pickled and copied.
        self._verdict = report.verdict
        self._json = report.to_json()
        self._text = report.to_terminal().rstrip("\n")
        self._html = report.to_html_fragment()

    @property
    def verdict(self) -> str:
        """`"healthy"`, `"failing"`, or `"incomplete"` when something could not be checked."""
        return self._verdict

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The findings as the JSON has them, the most likely root cause first."""
        findings: list[dict[str, Any]] = json.loads(self._json)["findings"]
        return findings

    def to_json(self) -> str:
        """The text that `--json` writes."""
        return self._json

    def __str__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        return self._html

    def __repr__(self) -> str:
        rules = "".join(f" {finding['rule']}" for finding in self.findings)
        return f"<whynan.Report {self.verdict}{rules}>"


class NumericError(ArithmeticError):
    """Training under `watch()` failed numerically. `report` names the cause."""

    __module__ = "whynan"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
        self.batch: Any = None  # The tensors of the bad batch, if they are known.
