"""Where the launcher's own words go: the terminal, and the files that its options name."""

from __future__ import annotations

from contextlib import suppress

from whynan import _core
from whynan._refusal import RefusedError


def write_text(descriptor: int, text: str) -> None:
    """A closed stream, or a reader that has left, must not change the exit status."""
    with suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
        stream.write(text.encode())


def require_writable(kind: _core.OutputKind, path: str) -> None:
    """Asked before the training starts, so that hours of it do not end in a lost result."""
    try:
        _core.require_writable(kind, path)
    except OSError as error:
        raise RefusedError(str(error)) from error
