"""Plays a recording once, as an experiment asks, and leaves the program as it found it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from whynan import _core
from whynan._boot.facts import describe_error
from whynan._core import Phase, Provenance
from whynan._torch import private, randomness, tensors
from whynan._torch.batches import Batches, Membership
from whynan._torch.modules import unwrapped
from whynan._torch.recording import Aim, Recording, maker_of, phases_of
from whynan._torch.sources import source_of
from whynan._torch.tape import (
    FROZEN,
    Carried,
    Entry,
    Frozen,
    Gradient,
    Made,
    autocast_types,
    outside_tensor,
)
from whynan._torch.tracer import CannotRepeatError, Tracer
from whynan._torch.trees import map_leaves, tensors_in
from whynan._torch.weights import Weights, leaves_behind, parameters_of


@contextmanager
def neutral_modes(experiment: _core.Experiment, generators: list[Any]) -> Iterator[None]:
    """Set aside whatever modes the script is in, and put its random state back afterwards."""
    threads = torch.get_num_threads()
    with ExitStack() as stack:
        stack.enter_context(randomness.left_as_found(generators))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        for device in autocast_types():
            stack.enter_context(torch.autocast(device, enabled=False))
        if experiment.one_thread:
            torch.set_num_threads(1)
            stack.callback(torch.set_num_threads, threads)
        yield


def named(provenance: Provenance, name: str, value: _core.Value, _: torch.Tensor) -> None:
    if value.producer is None:
        value.provenance, value.name = provenance, name


class Replay:
    def __init__(
        self,
        recording: Recording,
        experiment: _core.Experiment,
        batches: Batches,
        weights: Weights,
        names: dict[int, str],
    ) -> None:
        self._recording = recording
        self._experiment = experiment
        self._rows = experiment.rows
        self._batches = batches
        self._weights = weights
        self._names = names
        self._tracer = Tracer(experiment, names)
        self._ledger = self._tracer.ledger
        self._results: dict[int, list[torch.Tensor]] = {}
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._from_batch: set[object] = set()  # Serials of entries, and keys of single tensors.
        self._gaps: list[str] = []
        self._phases = phases_of(recording)
        self._repeatable = recording.repeatable
        self._targets: list[torch.Tensor] = []
        self._optimized = {id(w) for each in weights.optimizers for w in parameters_of(each)}
        self._first_writes: dict[int, Entry] = {}
        # Results that a module handed on by a way that the tape cannot see.
        self._hidden: list[torch.Tensor] = []
        self._lookalikes: dict[int, torch.Tensor] = {}
        for entry in recording.entries:
            written = outside_tensor(entry.written)
            if written is not None:
                self._first_writes.setdefault(id(written), entry)
            self._hidden += [t for t in entry.inputs if isinstance(t, torch.Tensor) and t.grad_fn]

    def run(self) -> _core.Trace:
        entries = self._recording.entries
        error = ""
        if self._hidden:
            self._tracer.on_output = self._note_lookalike
        with self._as_found():
            try:
                for entry in entries:
                    self._play(entry)
                self._targets += [self._thaw(None, target) for target in self._recording.targets]
            except (Exception, SystemExit) as raised:
                error = describe_error(raised)
                self._gaps.append(f"the repeat ended early, with {error}")
            trace = self._tracer.trace(self._targets)
        trace.error, trace.gaps = error, self._gaps
        trace.batches = [batch.describe() for batch in self._batches.found]
        if self._experiment.record_ops:
            trace.landmarks = list(self._landmarks())
        return trace

    @contextmanager
    def _as_found(self, further: Sequence[Entry] = ()) -> Iterator[None]:
        entries = [*self._recording.entries, *further]
        generators = [generator for entry in entries for generator, _ in _randomness_of(entry)]
        with neutral_modes(self._experiment, generators), self._tracer.undoing_writes():
            yield

    def _call(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        return call(function, args, kwargs)

    def _play(self, entry: Entry) -> None:
        thaw = partial(self._thaw, entry)
        args = [map_leaves(thaw, FROZEN, item) for item in entry.args]
        kwargs = {name: map_leaves(thaw, FROZEN, item) for name, item in entry.kwargs.items()}
        is_last = entry is self._recording.entries[-1]
        self._tracer.site, self._tracer.phase = (
            entry.site,
            self._phases.get(entry.serial, Phase.LOSS),
        )
        may_fail = self._recording.aim is Aim.ERROR and is_last
        call = self._tracer.call_to_fail if may_fail else self._tracer.call
        function = entry.function
        with ExitStack() as stack:
            if entry.snapshot is not None:
                is_aim = self._recording.aim is Aim.STATISTICS and is_last
                stack.enter_context(entry.snapshot.applied(mend_statistics=is_aim))
                function = unwrapped(function)
                self._meet_state(entry.snapshot.parts)
            elif entry.kind.is_backward:
                stack.enter_context(self._collecting_gradients(tensors_in(args[0])))
            stack.enter_context(torch.set_grad_enabled(entry.grad_enabled))
            if not self._experiment.widen:
                for device, dtype in (entry.autocast or {}).items():
                    stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            randomness.restore(_randomness_of(entry))
            result = self._call(call, function, args, kwargs)
            if entry.snapshot is not None and is_aim:
                self._targets += [b for n, b in function.named_buffers() if "running_" in n]
        if result is None and entry.written is not None:
            result = args[0]
        outputs = self._results[entry.serial] = tensors_in(result)
        if not entry.model_call and not self._is_from_batch(entry.inputs[:1]):
            for index, output in enumerate(outputs):
                membership = self._batches.of_selection(entry, args, index, output)
                if membership is not None:
                    outputs[index] = self._as_field(output, membership)
                    self._from_batch.add(entry.serial)

    def _thaw(self, consumer: Entry | None, frozen: Frozen) -> torch.Tensor:
        key: object
        if isinstance(frozen, Made):
            key = (frozen.entry.serial, frozen.index)
            tensor, maker = self._output_of(frozen.entry, frozen.index), frozen.entry
        else:
            original = outside_tensor(frozen)
            if original is None:
                raise CannotRepeatError("a gradient that the step used is gone")
            key = id(original)
            if key not in self._stand_ins:
                self._stand_ins[key] = self._stand_in_for(frozen, original)
            tensor = self._stand_ins[key]
            maker = frozen.weak_entry() if isinstance(frozen, Carried) else None
        if consumer is None:
            return tensor
        is_data = not (maker and maker.model_call) and not self._is_weight(tensor)
        if key in self._from_batch or (maker and maker.serial in self._from_batch):
            self._from_batch.add(consumer.serial)
        elif is_data and consumer.model_call and tensor.grad_fn is None:
            tensor = self._as_other_data(frozen, key, tensor)
        return tensor

    def _is_from_batch(self, inputs: list[Frozen]) -> bool:
        return any(isinstance(i, Made) and i.entry.serial in self._from_batch for i in inputs)

    def _output_of(self, entry: Entry, index: int) -> torch.Tensor:
        outputs = self._results[entry.serial]
        if len(outputs) != len(entry.outputs):
            raise CannotRepeatError("a call gave other results than it had in the step")
        return outputs[index]

    def _as_other_data(self, frozen: Frozen, key: Any, tensor: torch.Tensor) -> torch.Tensor:
        membership = self._batches.of_other(tensor, key)
        if membership is None:
            return tensor
        tensor = self._as_field(tensor, membership)
        self._from_batch.add(key)
        if isinstance(frozen, Made):
            self._results[frozen.entry.serial][frozen.index] = tensor
        else:
            self._stand_ins[key] = tensor
        return tensor

    def _stand_in_for(self, frozen: Frozen, original: torch.Tensor) -> torch.Tensor:
        tensor = original
        write = self._first_writes.get(id(original))
        membership = self._batches.of_loaded(original)
        if write is not None:
            # A weight or a gradient was not copied before the write, but it was finite.
            earlier = original.detach().nan_to_num() if write.original is None else write.original
            tensor = earlier.clone().requires_grad_(original.requires_grad and original.is_leaf)
        elif (
            isinstance(frozen, Carried)
            and (maker := maker_of(frozen))
            and maker.serial in self._results
        ):
            repeated = self._output_of(maker, frozen.index)
            # An experiment may change it. Whether it can be made again is told by the plain repeat.
            key = (maker.serial, frozen.index)
            are_both_bad = tensors.is_bad(repeated) and tensors.is_bad(original)
            is_same = are_both_bad or tensors.are_alike(repeated, original)
            if self._repeatable.setdefault(key, is_same):
                return repeated
        elif id(original) in self._lookalikes:
            return self._lookalikes[id(original)]
        if tensor.grad_fn is not None:
            tensor = tensor.detach().requires_grad_()
        if membership is not None:
            self._from_batch.add(id(original))
            return self._as_field(tensor, membership, original)
        provenance = self._provenance_of(frozen, original)
        if provenance is Provenance.OPAQUE:
            self._gaps.append("a part of the step ran in code that could not be recorded")
        self._ledger.describe(tensor, partial(named, provenance, self._names.get(id(original), "")))
        return tensor

    def _provenance_of(self, frozen: Frozen, original: torch.Tensor) -> Provenance:
        if isinstance(frozen, Gradient):
            return Provenance.GRADIENT
        if isinstance(frozen, Carried) and frozen.model_call:
            return Provenance.CARRIED
        if original.grad_fn is not None:
            return Provenance.OPAQUE
        return Provenance.PARAMETER if self._is_weight(original) else Provenance.DATA

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._optimized:
            return True
        return tensor.requires_grad and tensor.is_leaf and not self._optimized

    def _note_lookalike(self, output: torch.Tensor) -> None:
        for hidden in self._hidden:
            if tensors.are_alike(output, hidden):
                self._lookalikes[id(hidden)] = output

    def _as_field(
        self, tensor: torch.Tensor, membership: Membership, loaded: torch.Tensor | None = None
    ) -> torch.Tensor:
        batch, field = membership
        rows = self._rows if self._experiment.batch == batch else []
        if rows and field.axis is not None:
            index = torch.tensor(rows, device=tensor.device)
            chosen = tensor.detach().index_select(field.axis, index)
            tensor = chosen.requires_grad_(tensor.requires_grad)
        elif rows and field.row is not None and loaded is not None and rows[field.row] != field.row:
            tensor = self._batches.sibling(loaded, rows[field.row]).detach().clone()

        def describe(value: _core.Value, content: torch.Tensor) -> None:
            value.name = field.name or value.name
            value.batch, value.row, value.batch_axis = batch, field.row, field.axis
            if field.axis is not None:
                value.row_peaks = tensors.row_peaks(content, field.axis)

        self._ledger.describe(tensor, describe)
        return tensor

    def _meet_state(self, parts: list[torch.nn.Module]) -> None:
        for part in parts:
            prefix = self._names.get(id(part), "")
            parameters, buffers = private.own_tensors(part)
            tables = (Provenance.PARAMETER, parameters), (Provenance.BUFFER, buffers)
            for provenance, table in (*tables, (Provenance.BUFFER, vars(part))):
                for name, tensor in table.items():
                    if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
                        path = f"{prefix}.{name}".lstrip(".")
                        self._ledger.describe(tensor, partial(named, provenance, path))

    @contextmanager
    def _collecting_gradients(self, losses: list[torch.Tensor]) -> Iterator[None]:
        found = {id(leaf): leaf for leaf in [*self._weights.alive(), *leaves_behind(losses)]}
        leaves = list(found.values())
        gradients = [leaf.grad for leaf in leaves]
        scale = self._experiment.gradient_scale
        for loss in losses if scale != 1 else ():
            loss.register_hook(lambda gradient: gradient * scale)
        try:
            for leaf in leaves:
                leaf.grad = None
            yield
            self._targets += [w.grad for w in leaves if w.grad is not None and self._is_weight(w)]
        finally:
            for leaf, gradient in zip(leaves, gradients):
                leaf.grad = gradient

    def _landmarks(self) -> Iterator[_core.Landmark]:
        for entry in self._recording.entries:
            for weak, repeated in zip(entry.outputs, self._results.get(entry.serial, ())):
                seen = weak()
                if seen is not None and tensors.is_bad(seen):
                    yield _core.Landmark(
                        source=source_of(entry.site),
                        module=self._names.get(id(entry.function), ""),
                        seen=tensors.stats_of(seen),
                        repeated=tensors.stats_of(repeated),
                    )


def _randomness_of(entry: Entry) -> randomness.Saved:
    return [*(entry.randomness or ()), *(entry.snapshot.randomness if entry.snapshot else ())]
