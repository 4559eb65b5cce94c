"""Hands the facts that a process noted about itself to the core."""

from __future__ import annotations

import linecache
import os
from contextlib import suppress
from typing import Any

from whynan import _core
from whynan._boot.facts import encodable


def process_from(facts: dict[str, Any], report: _core.Report) -> _core.Process:
    """A Python too old to run whynan's start-up code notes only `python` and `load_error`."""
    process = _core.Process()
    process.report = report
    process.python = encodable(facts["python"])
    process.load_error = facts.get("load_error", "")
    process.started = facts.get("started", 0.0)
    process.ended = facts.get("ended", 0.0)
    process.rank = facts.get("rank")
    process.frameworks = facts.get("frameworks", [])
    process.exited_in_order = facts.get("exited_in_order", False)
    exception = facts.get("exception")
    if exception is not None:
        file, line, begin, end = exception["place"]
        source = encodable(linecache.getline(file, line).rstrip("\n"))
        shown = encodable(shortened(file))
        process.set_exception(
            exception["type"], exception["message"], shown, line, source, begin, end
        )
    return process


def shortened(path: str) -> str:
    with suppress(OSError):  # The working folder may be gone.
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    return path
