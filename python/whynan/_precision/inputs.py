"""Turns what the user gave as inputs into feeds that the model accepts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from whynan._precision.graph import Array, Graph
from whynan._precision.input_files import files_under, is_picture, read_arrays, read_picture
from whynan._precision.random_inputs import random_feed
from whynan._precision.slots import Feed, Slot, fitted, slots_of
from whynan._refusal import RefusedError

# Every activation grows with the batch, and a folder may be a whole data set.
_MOST_FILES = 64


@dataclass
class Inputs:
    # More than one if the model's batch size is fixed, or if the samples differ in shape.
    batches: list[Feed]
    remark: str
    # For each batch, the file of each row. Empty unless the rows come from several files.
    samples: list[list[str]] = field(default_factory=list)
    is_random: bool = False


def load_inputs(given: object, graph: Graph, seed: int = 0) -> Inputs:
    """`given` is None, a path, an array, a list of either, or a mapping from names to arrays."""
    return gather(slots_of(graph), given, seed)


def gather(slots: Sequence[Slot], given: object, seed: int = 0) -> Inputs:
    paths = paths_in(given)
    if paths is not None:
        return _from_files(slots, paths) if paths else _random(slots, seed)
    feed, unused = _matched(slots, _named(given), "`inputs`")
    return Inputs(_batches(slots, feed, "`inputs`"), _described([feed], unused))


def names_in(given: object) -> list[str]:
    """What the user calls the arrays, which tells a training graph's inputs from its labels."""
    paths = paths_in(given)
    if paths is None:
        return list(_named(given))
    files = [file for path in paths for file in files_under(path)][:_MOST_FILES]
    return sorted({name for file in files if not is_picture(file) for name in read_arrays(file)})


def paths_in(given: object) -> list[str] | None:
    """None if arrays were given."""
    if given is None:
        return []
    items: Sequence[Any] = given if isinstance(given, (list, tuple)) else [given]
    if all(isinstance(item, (str, os.PathLike)) for item in items):
        return [os.fsdecode(item) for item in items]
    return None


def _named(given: object) -> Feed:
    """Arrays without names get those that `numpy.savez` gives them."""
    if isinstance(given, Mapping):
        return {str(name): _as_array(value) for name, value in given.items()}
    if isinstance(given, (list, tuple)) and all(hasattr(item, "shape") for item in given):
        return {f"arr_{position}": _as_array(value) for position, value in enumerate(given)}
    return {"arr_0": _as_array(given)}


def _random(slots: Sequence[Slot], seed: int) -> Inputs:
    feed = random_feed(slots, seed)
    if not feed:
        return Inputs([feed], "none, as the model takes none")
    remark = (
        f"random, from seed {seed}: {_described([feed], [])}. "
        "Real data may behave otherwise: give some with --input"
    )
    return Inputs([feed], remark, is_random=True)


def _as_array(value: Any) -> Array:
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise RefusedError(f"an input cannot be made a NumPy array: {error}") from error


def _from_files(slots: Sequence[Slot], paths: list[str]) -> Inputs:
    files = [file for path in paths for file in files_under(path)]
    origin = ", ".join(paths) if len(paths) <= 3 else f"{paths[0]} and {len(paths) - 1} more"
    if _is_one_file_for_each_input(slots, files):
        arrays = {name: array for file in files for name, array in read_arrays(file).items()}
        feed, unused = _matched(slots, arrays, f"'{origin}'")
        return Inputs(
            _batches(slots, feed, f"'{origin}'"), f"{origin}: {_described([feed], unused)}"
        )

    if len(files) > _MOST_FILES:
        origin += f" (only {_MOST_FILES} of its {len(files)} files, evenly spread)"
        files = [files[index * len(files) // _MOST_FILES] for index in range(_MOST_FILES)]
    feeds, left_over = [], set()
    for file in files:
        feed, unused = _matched(slots, _read(slots, file), f"'{file}'")
        feeds.append(feed)
        left_over.update(unused)
    samples = [file for file, feed in zip(files, feeds) for _ in range(rows_in(feed))]
    feeds = _joined(slots, feeds)
    remark = f"{origin}: {_described(feeds, sorted(left_over))}"
    if any(is_picture(file) for file in files):
        is_scaled = _picture_slot(slots, files[0]).dtype.kind not in "iu"
        remark += f"; images are resized to fit, in {'0..1' if is_scaled else '0..255'}"
        remark += " and not normalised"
    batches = [batch for feed in feeds for batch in _batches(slots, feed, f"'{origin}'")]
    if len(files) == 1:
        return Inputs(batches, remark)
    names = iter(samples)
    return Inputs(batches, remark, [list(islice(names, rows_in(batch))) for batch in batches])


def _is_one_file_for_each_input(slots: Sequence[Slot], files: list[str]) -> bool:
    stems, suffixes = zip(*(os.path.splitext(os.path.basename(file)) for file in files))
    if set(suffixes) != {".npy"} or len(set(stems)) < len(stems):
        return False
    return any(_slot_called(slots, stem) for stem in stems)


def _read(slots: Sequence[Slot], file: str) -> Feed:
    if not is_picture(file):
        return read_arrays(file)
    slot = _picture_slot(slots, file)
    return {slot.name: read_picture(file, slot)}


def _picture_slot(slots: Sequence[Slot], file: str) -> Slot:
    if len(slots) != 1:
        raise RefusedError(
            f"'{file}' is an image, but the model takes {_listed(slots)}",
            "save an array for each with `numpy.savez(FILE, NAME=array, ...)`",
        )
    return slots[0]


def _slot_called(slots: Sequence[Slot], name: str) -> Slot | None:
    """TensorFlow's `x:0` and `x` are one name."""
    exact = [slot for slot in slots if slot.name == name]
    alike = [slot for slot in slots if slot.name.removesuffix(":0") == name.removesuffix(":0")]
    return next(iter(exact + alike), None)


def _matched(slots: Sequence[Slot], arrays: Feed, origin: str) -> tuple[Feed, list[str]]:
    """The feed, and the names of the arrays that the model has no use for."""
    pairs = {name: slot for name in arrays if (slot := _slot_called(slots, name))}
    is_unnamed = len(arrays) == 1 or list(arrays) == [f"arr_{i}" for i in range(len(arrays))]
    if not pairs and is_unnamed and len(arrays) == len(slots):
        pairs = dict(zip(arrays, slots))
    missing = [slot for slot in slots if slot not in pairs.values()]
    if missing or not pairs:
        held = ", ".join(f"'{name}'" for name in arrays) or "nothing"
        raise RefusedError(
            f"{origin} holds {held}, but the model needs {_listed(missing or slots)}",
            "name each array after its input: `numpy.savez(FILE, NAME=array, ...)`",
        )
    feed = {}
    for name, slot in pairs.items():
        source = f"'{name}' in {origin}" if len(arrays) > 1 else origin
        feed[slot.name] = fitted(arrays[name], slot, source)
    return feed, [name for name in arrays if name not in pairs]


def rows_in(feed: Feed) -> int:
    return next((len(array) for array in feed.values() if array.ndim), 1)


def _joined(slots: Sequence[Slot], feeds: list[Feed]) -> list[Feed]:
    """One feed, if all are batches that differ in nothing but their rows."""
    first = feeds[0]
    for feed in feeds:
        if feed.keys() != first.keys():
            return feeds
        for name, array in feed.items():
            if not array.ndim and array == first[name]:
                continue
            if array.shape[:1] != (rows_in(feed),) or array.shape[1:] != first[name].shape[1:]:
                return feeds
    # Axis 0 of a lone picture or of a sequence is no batch axis.
    if any(slot.channel_axis == 2 and len(slot.shape or ()) == 3 for slot in slots):
        return feeds
    return [
        {
            name: np.concatenate([feed[name] for feed in feeds]) if array.ndim else array
            for name, array in first.items()
        }
    ]


def _batches(slots: Sequence[Slot], feed: Feed, origin: str) -> list[Feed]:
    """Cuts a feed up where it holds several times the model's fixed batch size."""
    counts = {
        slot.name: len(feed[slot.name]) // size
        for slot in slots
        if slot.name in feed and (size := slot.size(0)) and len(feed[slot.name]) > size
    }
    if not counts:
        return [feed]
    name, count = next(iter(counts.items()))
    rows = len(feed[name])
    cut = {key for key, array in feed.items() if array.shape[:1] == (rows,)}
    fixed = {slot.name for slot in slots if slot.size(0)}
    cut -= fixed - counts.keys()
    if set(counts.values()) != {count}:
        sizes = ", ".join(f"'{key}' has {len(feed[key])}" for key in counts)
        raise RefusedError(f"the arrays in {origin} differ in their number of samples: {sizes}")
    parts = {key: np.split(feed[key], count) for key in cut | counts.keys()}
    return [
        {key: parts[key][index] if key in parts else array for key, array in feed.items()}
        for index in range(count)
    ]


def _listed(slots: Sequence[Slot]) -> str:
    return ", ".join(map(str, slots)) or "no input"


def _described(feeds: list[Feed], unused: list[str]) -> str:
    text = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds[0].items())
    if len(feeds) > 1:
        text += f", and {len(feeds) - 1} more"
    if unused:
        text += f"; the model has no use for {', '.join(unused)}"
    return text
