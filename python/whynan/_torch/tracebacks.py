"""Keeps whynan's frames out of the traceback that the script ends with."""

from __future__ import annotations

import os
import sys
from types import TracebackType
from typing import Any

from whynan._torch.sources import PROXY_NAME

_FOLDER = os.path.join(os.path.dirname(__file__), "")


def hide_own_frames() -> None:
    """Call it when an exception passes: some libraries mind a hook that is there at import."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def hook(kind: Any, error: BaseException, traceback: TracebackType | None) -> None:
        seen: set[int] = set()
        link: BaseException | None = error
        while link is not None and id(link) not in seen:
            seen.add(id(link))
            link.__traceback__ = _without_own_frames(link.__traceback__)
            link = link.__cause__ or link.__context__
        previous(kind, error, error.__traceback__)

    sys.excepthook = hook


def _without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if code.co_name == "handle_torch_function" and kept:
            kept.pop()  # A torch function shows itself to the mode, which calls it again.
        elif code.co_name != PROXY_NAME and not code.co_filename.startswith(_FOLDER):
            kept.append(traceback)
        traceback = traceback.tb_next
    cleaned = None
    for each in reversed(kept):
        cleaned = TracebackType(cleaned, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return cleaned
