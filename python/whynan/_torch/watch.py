"""Follows a training run, and notices its first bad step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable
from weakref import WeakKeyDictionary, ref

import torch

from whynan._boot.facts import describe_error
from whynan._core import Harm
from whynan._torch import private, tensors
from whynan._torch.calls import Kind
from whynan._torch.incident import Incident, Update
from whynan._torch.loading import Fetch, Load, Loads
from whynan._torch.modules import is_due
from whynan._torch.progress import Progress
from whynan._torch.recording import Aim, Recording, record, record_ending
from whynan._torch.sources import Site, current_site
from whynan._torch.tape import Entry, Gradient, Tape, outside_tensor
from whynan._torch.trees import tensors_in
from whynan._torch.weights import Weights, parameters_of, rate_of

# A scaler that still overflows at this scale has probably met more than an overflow.
_SUSPICIOUS_SCALE = 1024
# So many bad gradients in a row are not being dealt with, even if no update follows them.
_LONGEST_STREAK = 8
_MOST_BACKWARD_PASSES_IN_A_SEGMENT = 16
_BY_HAND = 0


@dataclass
class _Doubt:
    """A bad result of `model_call`, which the script may yet deal with."""

    incident: Incident
    model_call: int
    is_output: bool = False  # Of the model itself, and not yet of a loss or a score.


class Watch:
    def __init__(self, investigate: Callable[[Incident], None], announce: Callable[[], None]):
        """`investigate` ends the training if it finds a cause. `announce` publishes the counts."""
        self.tape = Tape()
        self.weights = Weights()
        self.loads = Loads()
        self.progress = Progress()
        self.is_investigating = False
        self.compiled: set[str] = set()
        self.has_unseen_backward = False
        # The step at which the loss or the gradients last left their usual level.
        self.upset: Recording | None = None
        self.optimizer: Callable[[], Any] = lambda: None
        self.are_gradients_cleared = False

        self._investigate = investigate
        self._announce = announce
        self._doubt: _Doubt | None = None
        self._bad_gradient: Incident | None = None
        self._failure: tuple[int, int, Incident] | None = None
        self._scaling: tuple[float, list[torch.Tensor]] | None = None
        self._loss = 0.0
        self._streak = 0
        self._suspicious_overflows = 0
        self._has_tolerated = False
        self._passes_in_segment = 0
        self._passes_since_update = 0
        self._has_model_call = False
        self._is_updating_by_hand = False
        self._closure_calls = 0
        self._last_backward = 0
        # By optimizer, the ids of the tensors in its state that were bad before its first update.
        self._bad_state: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()

    @property
    def step(self) -> int:
        return self.progress.step(has_optimizer=bool(self.weights.optimizers))

    def note_compiled(self, name: str) -> None:
        self.compiled.add(name)

    def note_scaling(self, scaler: Any, losses: Any) -> None:
        self._scaling = (float(scaler.get_scale()), tensors_in(losses))

    def before_call(
        self, kind: Kind, function: Any, args: Any, kwargs: Any, site: Site
    ) -> Entry | None:
        tape = self.tape
        if not kind.is_recorded:
            if kind.is_read:
                self._check_read(args[0], site)
            return None
        if tape.is_full:
            self._cut()
        if kind.writes or (kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)):
            return self._before_write(kind, function, args, kwargs, site)
        if kind.is_test and args[0].requires_grad:
            self._check_read(args[0], site)
        entry = tape.begin(kind, function, args, kwargs, site)
        if kind.is_opaque and isinstance(function, torch.nn.Module):
            layout = self.weights.layout_of(function, site)
            entry.snapshot = layout.snapshot(function)
            tape.current.size += len(entry.snapshot.parts) // 4
            if layout.has_weights:
                entry.model_call = entry.serial
                self._has_model_call = True
        elif kind.is_backward:
            self._before_backward(entry, tensors_in(args[0]))
        elif kind.cleans and not entry.grad_enabled:
            self._drop_doubt_about(entry.model_call)
        return entry

    def after_call(self, kind: Kind, entry: Entry | None, args: Any, result: Any) -> None:
        if entry is None:
            if kind.gets_gradient and result is not None:
                self.tape.note_gradient(result)
        elif entry.written is not None:
            self._after_write(entry, args[0] if result is None else result)
        elif kind.is_backward:
            self._after_backward(entry)
        elif kind.is_opaque:
            self._after_opaque_call(entry, self.tape.add(entry, result))
        elif not args or result is not args[0]:
            self.tape.add(entry, result)
            if kind.name == "grad" and not entry.kwargs.get("create_graph"):
                self._count_backward()

    def call_failed(self, entry: Entry, error: Exception) -> None:
        if isinstance(error, (torch.cuda.OutOfMemoryError, MemoryError)):
            return
        aim = Aim.GRADIENTS if entry.kind.is_backward else Aim.ERROR
        incident = self._incident(Harm.ERROR, record(self.tape, aim, [entry]), entry.site)
        incident.error = describe_error(error)
        self._failure = (id(error), entry.serial, incident)

    def before_batch(self) -> None:
        if self._has_model_call or self._passes_in_segment:
            self._cut()

    def after_batch(self, iterator: Any, fetch: Fetch | None, batch: Any) -> None:
        dataset, collate, workers, given = private.loader_state(iterator)
        self.loads.add(Load(dataset, collate, fetch, given - 1 if workers <= 1 else None), batch)
        self.progress.count_batch(id(dataset), is_first=given == 1)

    def loading_failed(self, iterator: Any, fetch: Fetch, error: Exception) -> None:
        dataset, collate, _, given = private.loader_state(iterator)
        self.progress.count_batch(id(dataset), is_first=given == 0)
        load = Load(dataset, collate, fetch, None)
        if load.is_reloadable:
            incident = self._incident(Harm.LOADING, load, current_site())
            incident.error = describe_error(error)
            self._failure = (id(error), -1, incident)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.weights.add_optimizer(optimizer)
        self._closure_calls = 0
        self._settle_doubt()
        self._settle_gradient()
        self.optimizer = ref(optimizer)
        if optimizer not in self._bad_state:
            state = [tensor for each in optimizer.state.values() for tensor in tensors_in(each)]
            self._bad_state[optimizer] = {id(tensor) for tensor in state if tensors.is_bad(tensor)}

    def before_closure(self) -> None:
        self._closure_calls += 1
        if self._closure_calls > 1:
            self._cut()
            self.weights.weigh(self.step, rate_of(self.optimizer()))

    def after_closure(self) -> None:
        self._settle_doubt()
        self._settle_gradient()

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        step = self.step
        if not self.progress.backward_passes:
            self.has_unseen_backward = True
            self.weights.survey([], step)
        spoiled = self.weights.weigh(step + 1, rate_of(optimizer))
        if spoiled is not None:
            self._fire(
                self._spoiled_by_update(Update(optimizer, self._bad_state[optimizer]), spoiled)
            )
        self._count_update(id(optimizer))

    def finish(self, error: BaseException | None) -> None:
        """Look into whatever is still open when the script ends."""
        self._check_results()
        self._settle_doubt()
        if self._bad_gradient is not None and error is not None:
            self._fire(self._bad_gradient)
        self._settle_gradient()
        if self._failure is not None:
            error_id, serial, incident = self._failure
            entries = self.tape.current.entries
            # A script may catch the exception and end at once.
            is_last = incident.step == self.step and all(e.serial < serial for e in entries[-1:])
            if error_id in map(id, _chain_of(error)) or (is_last and serial > 0):
                self._fire(incident)
                return
        if error is not None and not isinstance(error, KeyboardInterrupt):
            incident = self._incident(Harm.ERROR, record_ending(self.tape), None)
            incident.error = describe_error(error)
            self._fire(incident)

    def _incident(self, harm: Harm, subject: Any, site: Site) -> Incident:
        epoch = self.progress.epoch(is_training=harm is not Harm.EVALUATION)
        return Incident(harm, subject, site, self.step, epoch)

    def _fire(self, incident: Incident) -> None:
        self.is_investigating = True
        try:
            self._investigate(incident)
        finally:
            self.is_investigating = False

    def _cut(self) -> None:
        self._check_results()
        self._settle_doubt()
        self.tape.cut()
        self._has_model_call = False
        self._passes_in_segment = 0
        if self._failure is not None and self._failure[2].step < self.step:
            self._failure = None

    def _count_update(self, updater: int) -> None:
        self.progress.count_update(updater, set(map(id, self.weights.optimizers)) or {_BY_HAND})
        self._passes_since_update = self._streak = 0
        self._cut()

    def _count_backward(self) -> None:
        self.progress.count_backward()
        self._passes_in_segment += 1
        self._passes_since_update += 1
        self.tape.has_graph = False
        if self.progress.backward_passes == 1:
            self._announce()

    # Losses and results.

    def _before_backward(self, entry: Entry, losses: list[torch.Tensor]) -> None:
        if self._is_updating_by_hand:
            self._is_updating_by_hand = False
            self.weights.weigh(self.step, None)
        self.weights.survey(losses, self.step)
        if self._scaling is not None:
            losses = self._scaling[1]
        # A tensor with a gradient of its own is no loss, and may hold a mask.
        losses = [loss for loss in losses if loss.numel() == 1]
        self._loss = sum(tensors.peaks(losses))
        if not math.isfinite(self._loss):
            self._doubt = None
            self._fire(self._bad_result(Harm.LOSS, losses, entry.site))
        if self._doubt is not None:
            for earlier in record(self.tape, Aim.GRADIENTS, [entry]).entries:
                self._drop_doubt_about(earlier.model_call)
            self._settle_doubt()
        if self._passes_since_update == 0 and self.progress.has_updated:
            self.are_gradients_cleared = self.are_gradients_cleared or self._are_gradients_clear()

    def _bad_result(self, harm: Harm, results: list[torch.Tensor], site: Site) -> Incident:
        targets = map(self.tape.freeze_tensor, results)
        return self._incident(harm, record(self.tape, Aim.TENSORS, [], targets), site)

    def _check_read(self, result: Any, site: Site) -> None:
        made = self.tape.current.find(result)
        if made is None or not made.entry.model_call or result.numel() != 1:
            return
        if not tensors.is_bad(result):
            if not result.requires_grad and self._doubt is not None and self._doubt.is_output:
                self._drop_doubt_about(made.entry.model_call)
        elif not self._passes_in_segment or made.entry.serial > self._last_backward:
            is_loss = result.requires_grad and self._has_model_call
            incident = self._bad_result(Harm.LOSS if is_loss else Harm.EVALUATION, [result], site)
            if self._doubt is None or self._doubt.is_output:
                self._doubt = _Doubt(incident, made.entry.model_call)
            if not result.requires_grad and not self.tape.has_graph:
                self._settle_doubt()

    def _check_results(self) -> None:
        """A sum of losses may be read only when the evaluation is over, and its batch long gone."""
        if self._passes_in_segment or not self._has_model_call:
            return
        for entry in self.tape.current.entries:
            result = entry.outputs[0]() if entry.model_call and len(entry.outputs) == 1 else None
            if result is not None and entry.written is not None:
                self._check_read(result, entry.site)

    def _after_opaque_call(self, entry: Entry, outputs: list[torch.Tensor]) -> None:
        if entry.snapshot is None:
            return
        module, layout = entry.function, entry.snapshot.layout
        if entry.snapshot.is_trial:
            layout.learn_generators(entry.snapshot.randomness)
            if layout.is_compiled:
                self.note_compiled(type(private.uncompiled(module) or module).__name__)
        statistic = layout.newly_spoiled_statistic() if module.training else None
        if statistic is not None:
            recording = record(self.tape, Aim.STATISTICS, [entry])
            incident = self._incident(Harm.NORM_STATISTICS, recording, entry.site)
            incident.tensor = statistic
            self._fire(incident)
        if layout.has_weights and not (entry.grad_enabled and module.training):
            self._check_outputs(entry, outputs)

    def _check_outputs(self, entry: Entry, outputs: list[torch.Tensor]) -> None:
        self.progress.evaluation_batches += 1
        if self.progress.evaluation_batches == 1:
            self._announce()
        # An infinite score may be a mask.
        bad = [t for t, peak in zip(outputs, tensors.peaks(outputs)) if math.isnan(peak)]
        if bad and self._doubt is None:
            incident = self._bad_result(Harm.EVALUATION, bad, entry.site)
            self._doubt = _Doubt(incident, entry.model_call, is_output=True)

    def _drop_doubt_about(self, model_call: int) -> None:
        if self._doubt is not None and self._doubt.model_call == model_call:
            self._doubt = None

    def _settle_doubt(self) -> None:
        doubt, self._doubt = self._doubt, None
        if doubt is not None:
            self._fire(doubt.incident)

    # Gradients.

    def _after_backward(self, entry: Entry) -> None:
        scaling, self._scaling = self._scaling, None
        scale = scaling[0] if scaling is not None and scaling[0] > 0 else 1.0
        self._last_backward = entry.serial
        trained = [weight for weight in self.weights.alive() if weight.grad is not None]
        found = tensors.peaks([weight.grad for weight in trained])  # type: ignore[misc]
        step = self.step
        if math.isfinite(sum(found)):
            self._settle_gradient()
            self._streak = 0
            if self.weights.history.add_reading(step, self._loss, max(found, default=0) / scale):
                self.upset = record(self.tape, Aim.TENSORS, [], entry.inputs[:1])
        else:
            self.weights.history.add_reading(step, self._loss, 0)
            bad = next(weight for weight, peak in zip(trained, found) if not math.isfinite(peak))
            self._on_bad_gradient(entry, bad, None if scaling is None else scale)
        self._count_backward()
        if self._passes_in_segment >= _MOST_BACKWARD_PASSES_IN_A_SEGMENT:
            self._cut()

    def _on_bad_gradient(self, entry: Entry, weight: torch.Tensor, scale: float | None) -> None:
        if scale is not None:
            self._suspicious_overflows += scale <= _SUSPICIOUS_SCALE
            if scale > _SUSPICIOUS_SCALE or not is_due(self._suspicious_overflows, 1 << 20):
                return
        incident = self._incident(
            Harm.GRADIENT, record(self.tape, Aim.GRADIENTS, [entry]), entry.site
        )
        incident.tensor, incident.loss_scale = weight, scale
        if scale is not None:
            self._fire(incident)
            return
        self._bad_gradient = self._bad_gradient or incident
        self._streak += 1
        if self._streak >= _LONGEST_STREAK:
            incident, self._bad_gradient = self._bad_gradient, None
            self._fire(incident)

    def _settle_gradient(self) -> None:
        """The script has had its chance to drop or mend a bad gradient."""
        incident, self._bad_gradient = self._bad_gradient, None
        if incident is None:
            return
        optimizers = list(self.weights.optimizers)
        weights = [w for each in optimizers for w in parameters_of(each)] or self.weights.alive()
        incident.tolerated = not any(w.grad is not None and tensors.is_bad(w.grad) for w in weights)
        if not (incident.tolerated and self._has_tolerated):
            self._has_tolerated |= incident.tolerated
            self._fire(incident)

    def _are_gradients_clear(self) -> bool:
        gradients = [weight.grad for weight in self.weights.alive()[:4]]
        return any(gradient is None or tensors.peak(gradient) == 0 for gradient in gradients)

    # Writes in place, updates among them.

    def _before_write(
        self, kind: Kind, function: Any, args: Any, kwargs: Any, site: Site
    ) -> Entry | None:
        out = kwargs.get("out")
        written = tensors_in(out if out is not None else args[0] if args else kwargs.get("tensor"))
        if not written:
            return None
        owner = self.tape.owner_of(written[0])
        outside = outside_tensor(owner)
        original = None
        if outside is not None and outside.requires_grad and outside.is_leaf:
            if kind.name == "register_hook" or not self._is_update_by_hand():
                return None
        elif outside is not None and not isinstance(owner, Gradient):
            original = self.tape.original_of(outside, is_batch=self.loads.is_in_latest(outside))
            if original is None:
                return None
        if len(written) > 1 and outside is not None:
            return None
        entry = self.tape.begin(kind, function, args, kwargs, site)
        entry.written, entry.original = owner, original
        return entry

    def _is_update_by_hand(self) -> bool:
        """Call it before a write to a weight."""
        if self._passes_since_update and not self.weights.optimizers:
            self._settle_doubt()
            self._settle_gradient()
            self._is_updating_by_hand = True
            self._count_update(_BY_HAND)
        return self._is_updating_by_hand

    def _after_write(self, entry: Entry, result: Any) -> None:
        weight = entry.written
        if not (isinstance(weight, torch.Tensor) and weight.requires_grad and weight.is_leaf):
            self.tape.add(entry, result)
        elif self.weights.is_newly_bad(weight):
            recording = record(self.tape, Aim.TENSORS, [entry], [weight])
            incident = self._incident(Harm.WEIGHTS, recording, entry.site)
            incident.tensor, incident.step = weight, self.step - 1
            self._fire(incident)

    def _spoiled_by_update(self, update: Update, weight: torch.Tensor) -> Incident:
        gradient = weight.grad
        if gradient is not None and tensors.is_bad(gradient) and self.tape.current.find(gradient):
            # The backward pass left it finite, and the script has changed it since.
            incident = self._bad_result(Harm.GRADIENT, [gradient], current_site())
        else:
            incident = self._incident(Harm.WEIGHTS, update, current_site())
        incident.tensor = weight
        return incident


def _chain_of(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not any(error is known for known in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
