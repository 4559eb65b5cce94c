"""The private folder of a run, which a cleaner may delete at any time, along with its parents."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

_OTHER_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")


def places_of(folder: str) -> list[str]:
    """Where the folder may be. All processes of a run try them in this order."""
    if not folder:
        return []
    return [folder, *(os.path.join(each, os.path.basename(folder)) for each in _OTHER_PARENTS)]


def restored(folder: str) -> str:
    """The folder, made again if it is gone, and elsewhere if its parent is gone too."""
    for place in places_of(folder):
        with suppress(OSError):
            os.mkdir(place, 0o700)
        with suppress(OSError):
            found = os.lstat(place)
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
                return place
    return folder
