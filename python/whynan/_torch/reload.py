"""Fetches a batch again in this process, with the random state that its loader had."""

from __future__ import annotations

from contextlib import suppress
from types import CodeType
from typing import Any

import torch

from whynan import _core
from whynan._boot.facts import describe_error
from whynan._torch import loading, private, randomness, tensors, trees
from whynan._torch.batches import Batch
from whynan._torch.loading import Load
from whynan._torch.row_order import order_of_rows
from whynan._torch.statements import StatementTracer


class Reloader:
    def __init__(self, load: Load) -> None:
        assert load.fetch is not None
        self._load = load
        self._fetch = load.fetch
        if load.worker_setup is not None:
            initialise, workers = load.worker_setup
            with (
                randomness.left_as_found(),
                private.as_a_worker(load.dataset, workers),
                suppress(Exception),
            ):
                initialise(0)
        self._generators = loading.generators_of(load.dataset, load.collate)
        # By position in the fetch, the random state that each sample started from.
        self._starts: dict[int, randomness.Saved] = {}
        self._codes: dict[tuple[str, int], CodeType] = {}

    def find_order(self) -> None:
        load = self._load
        if not self._fetch.is_batched or len(self._fetch.indices) < 2:
            return
        with randomness.left_as_found(self._generators), suppress(Exception):
            self._set_randomness(_core.Experiment())
            samples = [self._read(position) for position in range(len(self._fetch.indices))]
            load.order = order_of_rows(load.collate, samples, load.collate(samples.copy()))

    def run(self, experiment: _core.Experiment) -> _core.Trace:
        load = self._load
        positions = [self._position_of(row) for row in experiment.rows]
        tracer = StatementTracer(load.dataset, experiment.sought)
        batch, error = None, ""
        with randomness.left_as_found(self._generators):
            self._set_randomness(experiment)
            try:
                samples = [
                    self._load_sample(tracer, position, experiment)
                    for position in positions or range(len(self._fetch.indices))
                ]
                batch = tracer.collate(
                    load.collate, samples if self._fetch.is_batched else samples[0]
                )
            except Exception as raised:
                error = describe_error(raised)
        self._codes.update(tracer.codes)
        found = list(trees.leaves(batch))
        fields = [(load.field_of(path, tuple(tensor.shape)), tensor) for path, tensor in found]
        trace = tracer.trace([(field.name, tensor) for field, tensor in fields])
        trace.error = error
        trace.batches = [Batch(load.size, load.samples(), load).describe()]
        if not experiment.rows and not error:
            trace.changed_rows = sorted(self._changed_rows(dict(found)))
        return trace

    def code_at(self, source: _core.Source) -> CodeType | None:
        """The function of a statement that an earlier reload ran."""
        return self._codes.get((source.file, source.line))

    def replacements(self, rows: list[int]) -> dict[int, torch.Tensor]:
        """By the id of each tensor of the batch, the same field of a new batch of these rows."""
        load, fetch = self._load, self._fetch
        with randomness.left_as_found(self._generators):
            self._set_randomness(_core.Experiment())
            samples = [self._read(position) for position in range(len(fetch.indices))]
            if rows:
                samples = [
                    self._other_sample()
                    if row == _core.OTHER_SAMPLE
                    else samples[self._position_of(row)]
                    for row in rows
                ]
            batch = dict(trees.leaves(load.collate(samples if fetch.is_batched else samples[0])))
        seen = ((path, weak()) for path, weak in load.leaves)
        return {
            id(tensor): batch[path].to(tensor.device) for path, tensor in seen if tensor is not None
        }

    def _other_sample(self) -> Any:
        index = self._fetch.indices[0]
        return self._read_index(index - 1 if index > 0 else index + 1)

    def _set_randomness(self, experiment: _core.Experiment) -> None:
        if experiment.seed is not None:
            for generator in self._generators:
                randomness.reseed(generator, experiment.seed)
        elif experiment.rows:
            randomness.restore(self._starts.get(self._position_of(experiment.rows[0]), []))
        else:
            for generator, state in zip(self._generators, self._fetch.random_states):
                try:
                    randomness.set_state(generator, loading.unpacked_state(state))
                except (TypeError, ValueError, RuntimeError):
                    break  # The worker had generators that this process has not.

    def _position_of(self, row: int) -> int:
        return row if self._load.order is None else self._load.order[row]

    def _load_sample(
        self, tracer: StatementTracer, position: int, experiment: _core.Experiment
    ) -> Any:
        if not experiment.rows and experiment.seed is None:
            self._starts[position] = randomness.save(self._generators)
        order = self._load.order
        if order is not None and position not in order:
            return self._read(position)  # The collate function drops it.
        row = position if order is None else order.index(position)
        return tracer.load(row, lambda: self._read(position))

    def _read(self, position: int) -> Any:
        return self._read_index(self._fetch.indices[position])

    def _read_index(self, index: Any) -> Any:
        dataset = self._load.dataset
        if self._fetch.is_batched and getattr(dataset, "__getitems__", None):
            return dataset.__getitems__([index])[0]
        return dataset[index]

    def _changed_rows(self, reloaded: dict[trees.Path, torch.Tensor]) -> set[int]:
        load = self._load
        changed: set[int] = set()
        for path, weak in load.leaves:
            seen, again = weak(), reloaded.get(path)
            if seen is None or (again is not None and tensors.are_alike(seen, again)):
                continue
            field = load.field_of(path, tuple(seen.shape))
            if field.row is not None:
                changed.add(field.row)
            elif again is None or field.axis is None or again.shape != seen.shape:
                changed.update(range(load.size))
            else:
                pairs = zip(seen.unbind(field.axis), again.unbind(field.axis))
                changed.update(
                    row for row, pair in enumerate(pairs) if not tensors.are_alike(*pair)
                )
        return changed
