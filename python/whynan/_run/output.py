"""Where the launcher's own words go: the terminal, and the files that its options name."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from whynan import _core
from whynan._refusal import RefusedError

_HEAD_BYTES = 64


def write_text(descriptor: int, text: str) -> None:
    """A closed stream, or a reader that has left, must not change the exit status."""
    with suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
        stream.write(text.encode())


class OutputFile:
    """Checked before the training starts, so that hours of it do not end in a lost result."""

    def __init__(self, what: str, path: str, command: Sequence[str]) -> None:
        self._what = what
        self._shown = path
        self._is_stream = _is_stream(path)
        self._path = path if self._is_stream else os.path.realpath(path)
        self._partial = os.path.join(os.path.dirname(self._path), f".whynan-{os.getpid()}.part")
        if path.endswith(os.sep) or os.path.isdir(path):
            raise self._refusal("it is a folder")
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise self._refusal("it is read-only")
        if not self._is_stream:
            self._refuse_the_users_files(command)
            try:
                with open(self._partial, "xb"):
                    os.unlink(self._partial)
                with suppress(FileNotFoundError):
                    os.stat(self._path)  # Fails on a name that is too long, or a loop of links.
            except OSError as error:
                raise self._refusal(error.strerror or str(error)) from error

    def write(self, text: str) -> None:
        try:
            with open(self._path if self._is_stream else self._partial, "wb") as file:
                file.write(text.encode())
            if not self._is_stream:
                os.replace(self._partial, self._path)
        except OSError as error:
            with suppress(OSError):
                os.unlink(self._partial)
            raise self._refusal(error.strerror or str(error)) from error

    def refuse_all_but_a_report(self) -> None:
        if self._is_stream:
            return
        with suppress(OSError), open(self._path, "rb") as file:
            if not _core.is_replaceable(file.read(_HEAD_BYTES)):
                raise self._refusal("it exists, and is not a report of whynan's")

    def _refuse_the_users_files(self, command: Sequence[str]) -> None:
        if any(_is_same_file(self._path, word) for word in command):
            raise self._refusal("it would overwrite a file that the command names")
        # `--json train.py config.yaml` is a forgotten file name, and `-m train` names no file.
        if self._path.endswith(".py"):
            raise self._refusal("it would overwrite Python source")
        if _is_same_file(self._path, 1) or _is_same_file(self._path, 2):
            raise self._refusal("the script's own output goes there")

    def _refusal(self, reason: str) -> RefusedError:
        return RefusedError(f"cannot write {self._what} to '{self._shown}': {reason}")


class ReportFiles:
    """Those of `--json` and `--html`. An empty path asks for none."""

    def __init__(self, json_path: str, html_path: str, command: Sequence[str]) -> None:
        self._json = OutputFile("the report", json_path, command) if json_path else None
        self._html = OutputFile("the report", html_path, command) if html_path else None
        if self._html is not None:
            self._html.refuse_all_but_a_report()

    def write(self, report: _core.Report) -> None:
        if self._json is not None:
            self._json.write(report.to_json())
        if self._html is not None:
            self._html.write(report.to_html())


def require_state_path(path: str, command: Sequence[str]) -> None:
    OutputFile("the state", path, command)
    if _is_stream(path):
        raise RefusedError(f"cannot write the state to '{path}': it is no regular file")


def _is_stream(path: str) -> bool:
    """A pipe or a device is written in place: a rename would replace it with a file."""
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except OSError:
        return False


def _is_same_file(path: str, other: str | int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.stat(other))
    except OSError:
        return False
