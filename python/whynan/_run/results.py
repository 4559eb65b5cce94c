"""Reads what the processes of a run left in their folder."""

from __future__ import annotations

import ast
from pathlib import Path

from whynan import _core
from whynan._boot.facts import describe_error
from whynan._boot.protocol import FACTS_SUFFIX, REPORT_SUFFIX
from whynan._process import process_from


def read_processes(folder: Path) -> list[_core.Process]:
    if not folder.is_dir():
        return [_lost("its temporary folder was deleted during the run")]
    suffixes = (FACTS_SUFFIX, REPORT_SUFFIX)
    names = {path.stem for path in folder.iterdir() if path.suffix in suffixes}
    return [
        _read(folder / (name + FACTS_SUFFIX), folder / (name + REPORT_SUFFIX))
        for name in sorted(names)
    ]


def _read(facts_path: Path, report_path: Path) -> _core.Process:
    try:
        report = _core.Report()
        if report_path.exists():
            report = _core.Report.from_json(report_path.read_text(encoding="utf-8"))
        facts = {"python": ""}
        if facts_path.exists():
            facts = ast.literal_eval(facts_path.read_text(encoding="utf-8"))
        return process_from(facts, report)
    except (OSError, SyntaxError, ValueError, TypeError, KeyError) as error:
        return _lost(f"its results cannot be read: {describe_error(error)}")


def _lost(why: str) -> _core.Process:
    process = _core.Process()
    process.report.skip("a process of the run", why, unchecked=True)
    return process
