"""Reads the weights in a `.keras` archive, where they lie. Nothing in it is loaded or run."""

from __future__ import annotations

import io
import json
import struct
import zipfile
import zlib
from functools import partial
from typing import IO, Any

from whynan import _core
from whynan._check.hdf5 import scan_weights
from whynan._check.storage import open_file

_LARGEST_CONFIG = 1 << 25
_LOCAL_HEADER = struct.Struct("<26xHH")


def scan(scanning: _core.Scanning) -> None:
    _core.scan_checkpoint(scanning, partial(_scan_archive, scanning))


def _scan_archive(scanning: _core.Scanning, weights: _core.CheckpointScan) -> None:
    with open_file(scanning) as raw:
        _scan_members(raw, weights)


def _scan_members(raw: IO[bytes], weights: _core.CheckpointScan) -> None:
    if not zipfile.is_zipfile(raw):
        raise EOFError("the directory at the end of the zip archive is missing")
    try:
        with zipfile.ZipFile(raw) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} in it does not match its checksum")
            members = [each for each in archive.infolist() if each.filename.endswith(".weights.h5")]
            if not members:
                raise RuntimeError("it holds no model.weights.h5")
            for member in members:
                is_stored = member.compress_type == zipfile.ZIP_STORED
                with _StoredMember(raw, member) if is_stored else archive.open(member) as source:
                    scan_weights(weights, source, _layer_classes(archive), len(members) > 1)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(str(error)) from error


def _layer_classes(archive: zipfile.ZipFile) -> dict[str, str]:
    """The class of each layer by its name, in the model's order."""
    classes: dict[str, str] = {}

    def note(entry: dict[str, Any]) -> dict[str, Any]:
        config = entry.get("config")
        if isinstance(config, dict) and "name" in config and "class_name" in entry:
            classes.setdefault(str(config["name"]), str(entry["class_name"]))
        return entry

    for member in archive.infolist():
        if member.filename == "config.json" and member.file_size <= _LARGEST_CONFIG:
            json.loads(archive.read(member), object_hook=note)
    return classes


class _StoredMember(io.RawIOBase):
    """Before Python 3.12, zipfile reads a member again from its start to seek back in it."""

    def __init__(self, raw: IO[bytes], member: zipfile.ZipInfo) -> None:
        raw.seek(member.header_offset)
        lengths = _LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size))
        self._raw = raw
        self._start = raw.tell() + sum(lengths)
        self._size = member.file_size
        self._at = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        self._raw.seek(self._start + self._at)
        data = self._raw.read(max(min(len(view), self._size - self._at), 0))
        view[: len(data)] = data
        self._at += len(data)
        return len(data)
