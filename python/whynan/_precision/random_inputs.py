"""Seeded inputs for a model that was given none, made to look like what each input's name says."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from whynan._precision.graph import Array
from whynan._precision.slots import Feed, Slot
from whynan._refusal import RefusedError

_BATCH = 2
_LENGTH = 16
_PICTURE_SIDE = 224
_SOUND_LENGTH = 16000
_IDS_OF_UNKNOWN_TABLE = 100


def random_feed(slots: Sequence[Slot], seed: int) -> Feed:
    generator = np.random.default_rng(seed)
    named: dict[str, int] = {}
    shapes = {slot.name: _shape(slot, named) for slot in slots}
    length = next((shape[1] for shape in shapes.values() if len(shape) > 1), 1)
    return {
        slot.name: np.asarray(_values(slot, shapes[slot.name], length, generator), slot.dtype)
        for slot in slots
    }


def _is_called(slot: Slot, pattern: str) -> bool:
    return re.search(pattern, slot.name, re.IGNORECASE) is not None


def _is_picture(slot: Slot) -> bool:
    if len(slot.shape or ()) != 4:
        return False
    return slot.channel_axis is not None or _is_called(slot, "image|img|pixel")


def _shape(slot: Slot, named: dict[str, int]) -> tuple[int, ...]:
    if slot.shape is None or slot.dtype.kind in "OSUc":
        what = "shape" if slot.shape is None else "values"
        raise RefusedError(f"cannot guess the {what} of the input {slot}", "give it with --input")
    sizes = []
    for axis, label in enumerate(slot.shape):
        size = slot.size(axis)
        if size is None:
            size = _dynamic_size(slot, axis)
            if isinstance(label, str) and label:
                # Exporters name the axis of a decoder's mask "past_length + length".
                terms = [term.strip() for term in label.split("+")]
                size = sum(int(t) if t.isdecimal() else named.setdefault(t, size) for t in terms)
        sizes.append(size)
    return tuple(sizes)


def _dynamic_size(slot: Slot, axis: int) -> int:
    if axis == 0:
        return _BATCH
    if _is_picture(slot):
        return 3 if axis == (slot.channel_axis or 1) else _PICTURE_SIDE
    return _SOUND_LENGTH if _is_called(slot, "audio|wav|input_values") else _LENGTH


def _values(
    slot: Slot, shape: tuple[int, ...], length: int, generator: np.random.Generator
) -> Array:
    if _is_called(slot, "mask") and shape:
        return _mask(shape, marks_padding=_is_called(slot, "pad"))
    if slot.dtype.kind == "b":
        return generator.random(shape) < 0.5 if np.prod(shape) > 1 else np.zeros(shape)
    if slot.dtype.kind not in "iu":
        if not shape:  # A rate, a scale or a temperature: 1 leaves things as they are.
            return np.ones(shape)
        return generator.random(shape) if _is_picture(slot) else generator.standard_normal(shape)
    if _is_called(slot, "type_ids|segment"):
        return np.zeros(shape)
    if _is_called(slot, "position|pos_ids") and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).copy()
    if _is_called(slot, "len(gth)?s?(_|$)") and len(shape) <= 1:
        return np.full(shape, length)
    ids = slot.limit or (256 if _is_picture(slot) else _IDS_OF_UNKNOWN_TABLE)
    return generator.integers(0, min(ids, np.iinfo(slot.dtype).max + 1), shape)


def _mask(shape: tuple[int, ...], marks_padding: bool) -> Array:
    """The last row ends in padding, as a constant that masks does its harm only there."""
    kept = np.ones(shape, np.bool_)
    rows = kept[-1:] if len(shape) > 1 else kept
    rows[..., shape[-1] - shape[-1] // 4 :] = False
    return ~kept if marks_padding else kept
