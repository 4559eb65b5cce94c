"""What a module looked like when it was called, so that the call can be repeated."""

from __future__ import annotations

import math
import pickle
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from whynan._torch import private, randomness, tensors

# Larger buffers are tables and masks, which a forward pass leaves alone.
_LARGEST_COPIED_BUFFER = 1 << 16
_SURVEY_INTERVAL = 256
_STATISTICS = ("running_mean", "running_var")
_WRAPPERS = re.compile(rf"(^|\.)({'|'.join(private.WRAPPED_MODULES)})\b")


def is_due(count: int, interval: int) -> bool:
    """Often at first, while a program is still being set up, and then now and again."""
    return count % interval == 0 or count & (count - 1) == 0


def is_stock(part: nn.Module) -> bool:
    return type(part).__module__.startswith("torch.nn.")


class Layout:
    """The parts of a module that the script calls directly. It does not keep the module alive."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.calls = 0
        self.other_generators: list[Any] = []
        self._spoiled: set[str] = set()
        self._parts: list[weakref.ref[nn.Module]] = []
        self.survey(module)
        # Statistics that were bad from the start are not a forward pass's doing.
        self.newly_spoiled_statistic()
        self._spoiled_from_start = frozenset(self._spoiled)

    def survey(self, module: nn.Module) -> None:
        named = list(module.named_modules())
        self._parts = [weakref.ref(part) for _, part in named]
        self.norms = [
            (without_wrappers(f"{path}.{name}"), private.own_tensors(part)[1], name)
            for path, part in unwrapped(module).named_modules()
            if isinstance(part, private.NormWithStatistics)
            for name in _STATISTICS
            if getattr(part, name, None) is not None
        ]
        self._buffer_tables = [
            table
            for _, part in named
            if (table := private.own_tensors(part)[1])
            and isinstance(table, dict)
            and not isinstance(part, private.NormWithStatistics)
        ]
        self.has_weights = next(module.parameters(), None) is not None
        self.is_stock = all(is_stock(part) for _, part in named)
        self.has_state = self.has_weights or not self.is_stock or bool(self.tables_of_buffers())
        self.is_compiled = any(private.uncompiled(part) is not None for _, part in named)

    def snapshot(self, module: nn.Module) -> Snapshot:
        self.calls += 1
        trial = None
        if is_due(self.calls, _SURVEY_INTERVAL):
            self.survey(module)
            if not self.is_stock:
                own = randomness.generators_in([part() for part in self._parts])
                trial = randomness.save([*randomness.other_global_generators(), *own])
        parts = [part for weak in self._parts if (part := weak()) is not None]
        others = self.other_generators
        snapshot = Snapshot(self, parts, trial or (randomness.save(others) if others else []))
        snapshot.is_trial = trial is not None
        if module.training:
            for table in self._buffer_tables:
                snapshot.buffers[id(table)] = {
                    name: copy_of_buffer(item) for name, item in table.items()
                }
        return snapshot

    def learn_generators(self, trial: randomness.Saved) -> None:
        """NumPy's state is slow to copy, so it is saved only for a module seen to use it."""
        for generator, state in trial:
            is_known = any(generator is known for known in self.other_generators)
            if not is_known and not _is_same_state(state, randomness.state_of(generator)):
                self.other_generators.append(generator)

    def tables_of_buffers(self) -> list[dict[str, Any]]:
        return [*self._buffer_tables, *(table for _, table, _ in self.norms)]

    def forget_spoiled_statistics(self) -> None:
        """Call it when they have been put back."""
        self._spoiled = set(self._spoiled_from_start)

    def newly_spoiled_statistic(self) -> str | None:
        known = [(path, table[name]) for path, table, name in self.norms]
        known = [
            (path, tensor) for path, tensor in known if tensor is not None and not is_lazy(tensor)
        ]
        found = tensors.peaks([tensor for _, tensor in known])
        if math.isfinite(sum(found)):
            self._spoiled.clear()  # The script may have restored them.
            return None
        bad = [path for (path, _), peak in zip(known, found) if not math.isfinite(peak)]
        fresh = [path for path in bad if path not in self._spoiled]
        self._spoiled.update(bad)
        return fresh[0] if fresh else None


class Snapshot:
    __slots__ = ("attributes", "buffers", "is_trial", "layout", "parts", "randomness")

    def __init__(self, layout: Layout, parts: list[nn.Module], saved: randomness.Saved) -> None:
        self.layout = layout
        self.parts = parts
        self.attributes = list(map(dict.copy, map(vars, parts)))
        self.buffers: dict[int, dict[str, Any]] = {}
        self.randomness = saved
        self.is_trial = False

    def weights(self) -> Iterator[torch.Tensor]:
        tables = (private.own_tensors(part)[0] for part in self.parts)
        return (each for table in tables for each in table.values() if _has_content(each))

    def other_state(self) -> list[torch.Tensor]:
        """The buffers and tensor attributes that the call read, as far as they are as they were."""
        found: list[Any] = []
        for part, attributes in zip(self.parts, self.attributes):
            table = private.own_tensors(part)[1]
            if not (isinstance(part, private.NormWithStatistics) and attributes.get("training")):
                found += [*self.buffers.get(id(table), table).values(), *attributes.values()]
        return [each for each in found if _has_content(each)]

    @contextmanager
    def applied(self, *, mend_statistics: bool) -> Iterator[None]:
        """Put the module back as it was, with copies of its small buffers for it to write to.

        Running statistics are not saved: training mode does not read them.
        """
        present = [part.__dict__.copy() for part in self.parts]
        try:
            for part, attributes in zip(self.parts, self.attributes):
                table = private.own_tensors(part)[1]
                if isinstance(table, dict):
                    saved = self.buffers.get(id(table), table)
                    table = {name: copy_of_buffer(item) for name, item in saved.items()}
                    if mend_statistics and attributes.get("training"):
                        _mend_statistics(table)
                copies = {name: _shallow_copy(name, item) for name, item in attributes.items()}
                _set_attributes(part, private.with_buffers(copies, table))
            yield
        finally:
            for part, attributes in zip(self.parts, present):
                _set_attributes(part, attributes)


def _has_content(item: object) -> bool:
    return isinstance(item, torch.Tensor) and not is_lazy(item)


def _set_attributes(part: nn.Module, attributes: dict[str, Any]) -> None:
    part.__dict__.clear()
    part.__dict__.update(attributes)


def _shallow_copy(name: str, attribute: Any) -> Any:
    """A repeat must not add to a list in which the module keeps its results."""
    is_own = type(attribute) in (list, dict) and name not in ("_parameters", "_modules")
    return attribute.copy() if is_own else attribute


def copy_of_buffer(buffer: Any) -> Any:
    is_plain = type(buffer) is torch.Tensor and not buffer.requires_grad
    return buffer.clone() if is_plain and buffer.numel() <= _LARGEST_COPIED_BUFFER else buffer


def _mend_statistics(table: dict[str, Any]) -> None:
    for name in _STATISTICS:
        if table.get(name) is not None:
            table[name] = table[name].nan_to_num(1, 1, 1)


def _is_same_state(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    return pickle.dumps(one) == pickle.dumps(other)


def without_wrappers(path: str) -> str:
    """The name that the user knows a module or a tensor by."""
    return _WRAPPERS.sub("", path).lstrip(".")


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module, without the wrappers that compile or distribute it."""
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrapped(module.module)
    inner = private.uncompiled(module)
    return module if inner is None or inner is module else unwrapped(inner)
