"""In the launcher: gives the capsule that a process staged its name and the run's whole report."""

from __future__ import annotations

import os
import secrets
import tempfile
import time

from whynan import _core
from whynan._boot.facts import encodable
from whynan._refusal import RefusedError

_HEAD_BYTES = 256


def require_capsule_path(path: str) -> None:
    """Asked before the training starts. Only an earlier capsule is ever replaced."""
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    try:
        if os.path.lexists(path) and not os.path.isdir(path) and not _is_capsule(path):
            raise RefusedError(f"cannot save the capsule to '{path}': it exists, and is no capsule")
        tempfile.TemporaryFile(dir=folder or ".").close()
    except OSError as error:
        raise RefusedError(f"cannot save the capsule to '{path}': {error.strerror}") from error


def publish_capsule(report: _core.Report, path: str) -> None:
    """`path` is a file, a folder, or empty for the working folder."""
    staged, report.capsule = report.capsule, ""
    if not staged or report.verdict != "failing":
        return
    if not path or os.path.isdir(path):
        # Jobs on many machines may share the folder, and start in the same second.
        name = f"whynan-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.capsule"
        path = os.path.join(path, name)
    try:
        require_capsule_path(path)
        capsule = _core.Capsule.read(staged)
        capsule.report = report
        capsule.write(path)
    except RefusedError as refused:
        report.remark("capsule", encodable(refused.problem))
    except OSError as error:
        report.remark("capsule", encodable(f"cannot save it to '{path}': {error}"))
    else:
        report.capsule = encodable(path)
        if not capsule.ops:
            report.remark("capsule", "it holds the report alone, as no failing op could be saved")


def _is_capsule(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return _core.is_capsule(file.read(_HEAD_BYTES))
