"""Reads the datasets of an HDF5 file in slices, for the rules for arrays or for weights."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

from whynan import _core
from whynan._check.keras_names import name_variables
from whynan._check.storage import open_file

_PIECE_BYTES = 1 << 22
_LARGEST_PIECE_BYTES = 1 << 27
# A dataset can state any shape, and reads as its fill value where nothing was written.
_MOST_UNWRITTEN_BYTES = 1 << 33
_BEST_COMPRESSION = 2000
_MOST_LISTED = 500


def scan(scanning: _core.Scanning) -> None:
    """Check every numeric dataset in the file. No other file is opened."""
    # HDF5's own driver reads a local file faster than Python's file object.
    with open_file(scanning) if scanning.url else contextlib.nullcontext(scanning.path) as source:
        _scan_source(scanning, source)


def _scan_source(scanning: _core.Scanning, source: Any) -> None:
    if _holds_weights(scanning, source):
        read = partial(scan_weights, source=source, layers={}, is_shard=_is_shard(scanning))
        _core.scan_checkpoint(scanning, read)
        return
    arrays = _core.ArrayScan(scanning)
    with _opened(source) as file:
        for name, dataset in _datasets(file, arrays.pass_over):
            _scan_dataset(arrays, name, dataset)


def scan_weights(
    weights: _core.CheckpointScan, source: Any, layers: dict[str, str], is_shard: bool
) -> None:
    """Hand over the tensors at a path or in a file object. `layers` gives classes by name."""
    with _opened(source) as file:
        datasets = dict(_datasets(file, weights.pass_over))
        for name, alias in name_variables(file, datasets, layers, is_shard):
            weights.describe(name, alias, datasets[name].shape or ())
            _scan_dataset(weights, name, datasets[name])


def _is_shard(scanning: _core.Scanning) -> bool:
    index, count = re.subn(r"_[0-9]{5}\.weights\.h5$", ".weights.json", scanning.path)
    return count > 0 and _core.is_there(os.fsencode(index))


def _holds_weights(scanning: _core.Scanning, source: Any) -> bool:
    try:
        with _opened(source) as file:
            first = itertools.islice(_datasets(file, lambda name, why: None), _MOST_LISTED)
            return _core.holds_weights(scanning, [(name, each.shape or ()) for name, each in first])
    except (ValueError, EOFError):
        # A damaged checkpoint still has its place in a series.
        with open_file(scanning) as raw:
            head = raw.read(1 << 16)
        return any(word in head for word in (b"keras_version", b"model_weights", b"vars\0"))


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(source, "r", locking=False) as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None) or "open for write" in str(error):
            raise  # The file itself may be sound.
        raise (EOFError if "truncated file" in str(error) else ValueError)(str(error)) from error


def _datasets(file: Any, pass_over: Callable[[str, str], None]) -> Iterator[tuple[str, Any]]:
    import h5py

    groups, seen = [("", file)], {file.id}
    while groups:
        prefix, group = groups.pop()
        for key in group:
            name = prefix + (key if isinstance(key, str) else key.decode("latin-1"))
            link = group.get(key, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                pass_over(name, "it is a link to another file; name that file too")
            # A soft link leads to something that is visited anyway, or out of the file.
            if not isinstance(link, h5py.HardLink):
                continue
            member = group[key]
            if isinstance(member, h5py.Dataset):
                yield name, member
            elif isinstance(member, h5py.Group) and member.id not in seen:
                seen.add(member.id)
                groups.append((name + "/", member))


def _scan_dataset(arrays: _core.ArrayVisitor, name: str, dataset: Any) -> None:
    import h5py
    import numpy as np

    if not dataset.size:
        return
    stored = dataset.id.get_storage_size()
    if dataset.is_virtual or dataset.external:
        arrays.pass_over(name, "its values are in other files")
    elif dataset.nbytes > _MOST_UNWRITTEN_BYTES + _BEST_COMPRESSION * stored:
        arrays.pass_over(name, "nearly all of it was never written")
    elif missing := [code for code in _filters(dataset) if not h5py.h5z.filter_avail(code)]:
        arrays.pass_over(name, f"h5py lacks its compression filter, number {missing[0]}")
    elif getattr(h5py.check_vlen_dtype(dataset.dtype), "kind", "O") in "fiuc":
        rows = (row for piece in _slices(dataset, row_bytes=1 << 16) for row in piece.flat)
        for index, row in enumerate(rows):
            _scan_values(arrays, name, row.shape, row.dtype, [row], sample=index)
    elif dataset.dtype == "V2" and dataset.attrs.get("dtype") == "bfloat16":  # As Keras stores it.
        wide = ((piece.view("<u2").astype("u4") << 16).view("f4") for piece in _slices(dataset))
        _scan_values(arrays, name, dataset.shape, np.dtype("f4"), wide)
    else:
        for path, dtype, shape in _fields(dataset.dtype):
            pieces = (_select(piece, path) for piece in _slices(dataset))
            _scan_values(arrays, ".".join((name, *path)), dataset.shape + shape, dtype, pieces)


def _scan_values(
    arrays: _core.ArrayVisitor,
    name: str,
    shape: tuple[int, ...],
    dtype: Any,
    pieces: Any,
    sample: int | None = None,
) -> None:
    import numpy as np

    if dtype.kind not in "fiubc":
        return
    parts = 2 if dtype.kind == "c" else 1
    width = dtype.itemsize // parts
    if width > 8:
        arrays.pass_over(name, "numbers of this type are not read")
        return
    native, part = f"={dtype.kind}{dtype.itemsize}", f"={dtype.kind.replace('c', 'f')}{width}"
    flat = (np.ascontiguousarray(piece, native).reshape(-1).view(part) for piece in pieces)
    arrays.scan(name, shape, flat, parts, sample)


def _filters(dataset: Any) -> list[int]:
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]


def _fields(dtype: Any) -> Iterator[tuple[tuple[str, ...], Any, tuple[int, ...]]]:
    """Yield the path, the type and the shape of each plain field of an element."""
    if dtype.base.names is None:
        yield (), dtype.base, dtype.shape
        return
    for name in dtype.base.names:
        for path, base, shape in _fields(dtype.base[name]):
            yield (name, *path), base, dtype.shape + shape


def _select(piece: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        piece = piece[name]
    return piece


def _slices(dataset: Any, row_bytes: int = 0) -> Iterator[Any]:
    """Yield the dataset in row-major order, cut along the first axis whose rows fit in a piece."""
    shape = dataset.shape
    if not shape:
        yield dataset[...]
        return
    sizes = [dataset.dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axis = min(sum(size > _LARGEST_PIECE_BYTES for size in sizes), len(shape) - 1)
    size = max(sizes[axis], row_bytes)
    step = max(_PIECE_BYTES // size, 1)
    if dataset.chunks:
        # A chunk that is cut is decompressed once for each of its pieces.
        whole = math.ceil(step / dataset.chunks[axis]) * dataset.chunks[axis]
        step = min(whole, max(_LARGEST_PIECE_BYTES // size, 1))
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield dataset[(*outer, slice(start, start + step))]
