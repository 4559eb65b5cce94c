"""In the launcher: gives the capsule that a process staged its name and the run's whole report."""

from __future__ import annotations

import os
import secrets
import time

from whynan import _core
from whynan._boot.facts import encodable
from whynan._run.output import require_writable


def require_capsule_path(path: str) -> None:
    require_writable(_core.OutputKind.CAPSULE, _file_for(path))


def publish_capsule(report: _core.Report, path: str) -> None:
    """`path` is a file, a folder, or empty for the working folder."""
    staged, report.capsule = report.capsule, ""
    if not staged or report.verdict != "failing":
        return
    path = _file_for(path)
    try:
        capsule = _core.Capsule.read(staged)
        capsule.report = report
        capsule.write(path)
    except OSError as error:
        report.remark("capsule", encodable(f"not saved: {error}"))
    else:
        report.capsule = encodable(path)
        if not capsule.ops:
            report.remark("capsule", "it holds the report alone, as no failing op could be saved")


def _file_for(path: str) -> str:
    if path and not os.path.isdir(path):
        return path
    # Jobs on many machines may share the folder, and start in the same second.
    name = f"whynan-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.capsule"
    return os.path.join(path, name)
