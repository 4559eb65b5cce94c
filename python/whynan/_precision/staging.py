"""Where a repaired model waits until it is verified."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from whynan import _core
from whynan._refusal import RefusedError


class Staging:
    def __init__(self, draft: _core.Draft, sources: list[str] | None) -> None:
        self._draft = draft
        self._sources = sources

    def empty_path(self) -> str:
        """Under its final name, by which a model refers to the file of its weights."""
        for entry in os.scandir(os.path.dirname(self._draft.path)):
            os.unlink(entry)
        return self._draft.path

    def publish(self) -> None:
        self._draft.publish(self._sources)


def require_free(destination: str) -> None:
    try:
        for path in destination, f"{destination}.data":
            _core.require_writable(_core.OutputKind.COPY, path)
    except OSError as error:
        raise RefusedError(str(error), "give --fix another name") from error


@contextmanager
def staging_for(destination: str, sources: list[str] | None) -> Iterator[Staging | None]:
    """`sources` are the files that the model is made from, or None if some are not known."""
    if not destination:
        yield None
        return
    try:
        draft = _core.Draft(_core.OutputKind.COPY, destination)
    except OSError as error:
        raise RefusedError(str(error)) from error
    with draft:
        yield Staging(draft, sources)
