"""Where a repaired model waits until it is verified. Nothing that exists is ever replaced."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from whynan._refusal import RefusedError


class Staging:
    def __init__(self, destination: str, folder: str) -> None:
        self._destination = destination
        self._folder = folder

    def empty_path(self) -> str:
        """Under its final name, by which a model refers to the file of its weights."""
        for name in os.listdir(self._folder):
            os.unlink(os.path.join(self._folder, name))
        return os.path.join(self._folder, os.path.basename(self._destination))

    def publish(self) -> None:
        home = os.path.dirname(self._destination)
        names = sorted(os.listdir(self._folder), reverse=True)  # The weights before the model.
        for name in names:
            _require_absent(os.path.join(home, name))
        for name in names:
            os.rename(os.path.join(self._folder, name), os.path.join(home, name))


@contextmanager
def staging_for(destination: str) -> Iterator[Staging | None]:
    if not destination:
        yield None
        return
    for path in destination, f"{destination}.data":
        _require_absent(path)
    try:
        home = os.path.dirname(destination) or "."
        with tempfile.TemporaryDirectory(prefix=".whynan-", dir=home) as folder:
            yield Staging(destination, folder)
    except OSError as error:
        raise RefusedError(f"cannot write '{destination}': {error.strerror or error}") from error


def _require_absent(path: str) -> None:
    if os.path.lexists(path):
        raise RefusedError(f"cannot write '{path}': it exists", "give --fix another name")
