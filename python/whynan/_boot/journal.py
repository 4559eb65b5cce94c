"""Appends a process's records to the journal of its run. `protocol` has the format."""

from __future__ import annotations

import os

from .protocol import (
    END_OF_RECORD,
    FOLDER_VARIABLE,
    IMAGE,
    JOURNAL_NAME,
    JOURNAL_VARIABLE,
    image_of,
)


class JournalWriter:
    """It keeps no descriptor open, as the script would see that, and might close it."""

    def __init__(self) -> None:
        descriptor_path, _, secret = os.environ.get(JOURNAL_VARIABLE, "").partition(" ")
        path = os.path.join(os.environ.get(FOLDER_VARIABLE, ""), JOURNAL_NAME)
        self._paths = (path, descriptor_path) if secret else ()
        self._secret = secret.encode()

    def append(self, name: str, kind: str, text: bytes) -> None:
        """Does nothing outside a run, or once the run is over."""
        descriptor = self._open()
        if descriptor is None:
            return
        record = b"\n%s %s %s%s\n" % (name.encode(), kind.encode(), text, END_OF_RECORD)
        try:
            # One write, so that the records of several processes do not mix.
            if os.write(descriptor, record) < len(record):
                raise OSError("the temporary folder is full")
        finally:
            os.close(descriptor)

    def declare_watched(self) -> None:
        """Tell the launcher that this process, and its forks, are not missed by the watch."""
        try:
            self.append(str(os.getpid()), IMAGE, image_of("self").encode())
        except OSError:
            return

    def _open(self) -> int | None:
        # After the run, either path may come to mean somebody else's file.
        for path in filter(os.path.isfile, self._paths):
            try:
                descriptor = os.open(path, os.O_RDWR | os.O_APPEND)
            except OSError:
                continue
            if os.pread(descriptor, len(self._secret), 0) == self._secret:
                return descriptor
            os.close(descriptor)
        return None
