"""The signs that a bad result is one that the program throws away, or only shows."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch

from whynan._handling import only_prints
from whynan._torch import tensors
from whynan._torch.incident import Incident
from whynan._torch.recording import Recording
from whynan._torch.sources import Site, source_of
from whynan._torch.tape import Entry, Made, Tape

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")
_LOSS = re.compile(r"loss|entropy|criterion", re.IGNORECASE)


def is_probe(subject: object) -> bool:
    """Whether a model was fed memory that nothing had filled, as it is to count its operations."""
    entries = subject.entries if isinstance(subject, Recording) else ()
    is_filled = any(entry.written is not None for entry in entries)
    return not is_filled and any(entry.kind.name in _ALLOCATIONS for entry in entries)


def is_unused(call: Entry, tape: Tape) -> bool:
    return _is_gone(call) and not _users_of(call, tape)


def was_left(loss: Made, tape: Tape) -> bool:
    """Whether the script has let go of it, and has at most tested it."""
    return _is_gone(loss.entry) and not any(user.model_call for user in _users_of(loss.entry, tape))


def has_sound_rows(outputs: Sequence[torch.Tensor]) -> bool:
    return all(tensors.stats_of(each).nan < each.numel() for each in outputs)


def is_loss(incident: Incident, model_call: int) -> bool:
    """Going by the names on the way from the model's output to this score."""
    assert isinstance(incident.subject, Recording)
    later = [entry for entry in incident.subject.entries if entry.serial > model_call]
    names = [(e.kind.name, type(e.function).__name__, _function_at(e.site)) for e in later]
    return any(_LOSS.search(name) for each in names for name in each)


def is_only_printed(site: Site | None) -> bool:
    return site is not None and only_prints(site.code.co_filename, source_of(site).line)


def _is_gone(call: Entry) -> bool:
    return all(weak() is None for weak in call.outputs)


def _users_of(call: Entry, tape: Tape) -> list[Entry]:
    return [
        entry
        for entry in (*tape.previous.entries, *tape.current.entries)
        if any(isinstance(each, Made) and each.entry is call for each in entry.inputs)
    ]


def _function_at(site: Site | None) -> str:
    return "" if site is None else site.code.co_name
