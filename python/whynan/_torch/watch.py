"""Follows a training run call by call: keeps the tape, and runs each check in its turn."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from whynan._core import Excuse, Harm
from whynan._torch import excuses, private, randomness, tensors
from whynan._torch.calls import Kind, writes_by_keyword
from whynan._torch.dropping import Dropper
from whynan._torch.endings import EndingCheck
from whynan._torch.gradients import GradientCheck
from whynan._torch.incident import Incident, Update
from whynan._torch.loading import Fetch, Load, Loads, innermost
from whynan._torch.recording import Aim, record
from whynan._torch.results import ResultCheck
from whynan._torch.rollback import Rollback
from whynan._torch.sources import Site, current_site
from whynan._torch.tape import Entry, Gradient, is_weight, outside_tensor
from whynan._torch.training import Training
from whynan._torch.trees import tensors_in
from whynan._torch.weights import parameters_of, rate_of

_MOST_BACKWARD_PASSES_IN_A_SEGMENT = 16
_SIZE_OF_AN_EVALUATION = 512  # On the tape; a segment then holds 16.
_SECONDS_BETWEEN_ANNOUNCEMENTS = 1.0
# An update that makes a weight bad in a wide type does so at once, or after a blow-up.
_UPDATES_AWAITED = 16
_BY_HAND = 0  # In place of an optimizer's id.


class Watch:
    def __init__(self, training: Training) -> None:
        self.training = training
        self.gradients = GradientCheck(training)
        self._results = ResultCheck(training)
        self._tape, self._weights = training.tape, training.weights
        self.endings = EndingCheck(training)
        self._holdings = training.holdings
        self._changes_seen = 0
        self._passes_in_segment = 0
        self._passes_since_update = 0
        self._is_updating_by_hand = False
        self._closure_calls = 0
        self._updater = _BY_HAND  # Of the update that is running, or was the last to.
        self._next_announcement = 0.0
        self._unchecked_statistics: list[Entry] = []
        # By optimizer, the ids of the tensors in its state that were bad before its first update.
        self._bad_state: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()

    def before_call(
        self, kind: Kind, function: Any, args: Any, kwargs: Any, site: Site | None
    ) -> Entry | None:
        if not kind.is_recorded:
            if kind.is_read:
                self._results.on_read(args[0], site)
            return None
        if self._tape.is_full:
            self._make_room()
        if kind.is_opaque:
            self._results.before_training_call(site)
            is_shed = self._holdings.may_be_too_much and self._is_cut_before(function, site)
            entry = self._begin(kind, function, args, kwargs, site)
            if is_shed:  # Only now, so that the call still knows which of its inputs are caches.
                self._tape.forget_previous()
            return self._before_opaque_call(entry)
        if kind.writes or (kwargs and writes_by_keyword(kwargs)):
            return self._before_write(kind, function, args, kwargs, site)
        entry = self._begin(kind, function, args, kwargs, site)
        if kind.is_backward or (kind.differentiates and not kwargs.get("create_graph")):
            self._before_backward(entry, tensors_in(args[0]))
        elif kind.cleans and args and isinstance(args[0], torch.Tensor):
            if kind.is_test and args[0].requires_grad:
                self._results.on_read(args[0], site)
            elif not entry.grad_enabled:
                self._results.on_cleaning(entry.model_call)
        return entry

    def after_call(self, kind: Kind, entry: Entry | None, args: Any, result: Any) -> None:
        if entry is None:
            if kind.gets_gradient and result is not None:
                self._tape.note_gradient(result)
        elif entry.written is not None:
            self._after_write(entry, args[0] if result is None else result)
        elif kind.is_backward:
            self.gradients.check_gradients(entry)
            self._count_backward()
        elif kind.is_opaque:
            self._after_opaque_call(entry, self._tape.add(entry, result))
        elif not args or result is not args[0]:
            self._tape.add(entry, result)
            if kind.differentiates and not entry.kwargs.get("create_graph"):
                self.gradients.check_returned(entry, args[1], result)
                self._count_backward()

    def call_failed(self, entry: Entry, error: Exception) -> None:
        self.endings.call_failed(entry, error)

    def before_batch(self) -> None:
        if self._passes_in_segment or self._tape.current.has_model_call:
            self._cut()
        if self._holdings.may_be_too_much:
            self._holdings.shed_previous()

    def after_batch(self, iterator: Any, fetch: Fetch | None, batch: Any) -> None:
        dataset, collate, workers, given = private.loader_state(iterator)
        load = Load(dataset, collate, fetch, given - 1 if workers <= 1 else None)
        if workers:
            load.worker_setup = private.worker_setup(iterator)
        self.training.loads.add(load, batch)
        if self.training.rollback is not None and not self._passes_since_update:
            self._begin_step(is_loaded=True)
            if self.training.dropper is not None:
                self.training.dropper.end_step()
        if given == 1:
            self.training.progress.begin_pass(id(innermost(dataset)))

    def loading_failed(self, iterator: Any, fetch: Fetch, error: Exception) -> None:
        dataset, collate, _, given = private.loader_state(iterator)
        if given == 0:
            self.training.progress.begin_pass(id(innermost(dataset)))
        self.endings.loading_failed(Load(dataset, collate, fetch, None), error)

    def before_update(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> bool:
        """Whether to drop the update."""
        self._closure_calls = 0
        if self.training.last_optimizer() is not optimizer:
            self._meet(optimizer)
        self._updater = id(optimizer)
        dropper = self.training.dropper
        if dropper is not None:
            if self.training.progress.has_run_in_round(id(optimizer)):
                dropper.end_step()
            dropper.before_update(self.training.step, self._weights.updaters())
        return not has_closure and self.after_closure()

    def before_closure(self) -> None:
        self._closure_calls += 1
        if self._closure_calls > 1:
            self.training.is_amid_update = True
            self._cut()
            self._weights.weigh(self.training.step, rate_of(self.training.last_optimizer()))

    def after_closure(self) -> bool:
        """The last moment before the weights change. Returns whether to drop the update."""
        training = self.training
        self._look_into_what_is_open()
        if training.dropper is None:
            self.gradients.settle(is_common=True)
            untraced, training.aftermath.untraced = training.aftermath.untraced, None
            if untraced is not None and self.gradients.are_bad():
                untraced.spoils_the_model = True
                training.investigate(untraced)
        elif self._drop_if_bad(training.dropper):
            return True
        if training.last_good is not None and self._may_copy_state():
            training.last_good.before_update(training.step)
        if not training.only_reports:
            self._copy_weights()
        return False

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        training = self.training
        training.has_hidden_code |= not training.progress.backward_passes
        training.is_amid_update = False
        step, rate = training.step, rate_of(optimizer)
        if step >= _UPDATES_AWAITED and self._weights.can_wait and not training.growth.is_wild:
            self.gradients.put_off(partial(self._weigh_late, step, rate))
        elif (spoiled := self._weights.weigh(step + 1, rate)) is not None:
            training.investigate(self._spoiled_by_update(optimizer, spoiled))
        self._count_update(id(optimizer))

    def after_compiled_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self.training.last_optimizer() is not optimizer:
            self._meet(optimizer)
        self.after_update(optimizer)

    def after_dropped_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._count_update(id(optimizer))

    def on_scaler_update(self) -> bool:
        """Whether the scaler has left out a step for a bad batch, and not for an overflow."""
        training, dropper = self.training, self.training.dropper
        # The other ranks cannot tell the two apart, and all must keep the same scale.
        if dropper is None or not training.aftermath.has_failure or training.ranks.rank is not None:
            return False
        dropper.drop(training.step, self.gradients.all(), self._passes_since_update)
        self._count_update(id(training.last_optimizer() or self._weights.updaters()[0]))
        return True

    def finish(self, error: BaseException | None) -> None:
        """Look into whatever is still open when the script ends."""
        self._check_postponed_statistics()
        self._results.on_batch_end()
        self._results.end_evaluation()
        self.gradients.finish(has_failed=error is not None)
        self.endings.finish(error)

    def let_go(self) -> None:
        """Drop every weak reference to a tensor, for `swap_tensors` refuses one that has any."""
        self._cut()
        self._cut()
        self.training.upset = None
        self.training.loads = Loads()
        self.training.update_copies.forget()
        self._weights.let_go()

    def release(self) -> None:
        """Hold nothing of the script's any longer.

        The collector cannot see through the tape. If it kept the script's globals to the end, no
        file that the script left open would be flushed.
        """
        self._unchecked_statistics = []
        self.endings.forget()
        self.gradients, self._results = GradientCheck(self.training), ResultCheck(self.training)
        self.training.release()

    def _drop_if_bad(self, dropper: Dropper) -> bool:
        if self._weights.is_sharded:
            is_bad = self.gradients.settle_with_all_ranks()
        else:
            self.gradients.settle()
            is_bad = self.training.aftermath.has_failure and self.gradients.are_bad()
        if is_bad or dropper.is_dropping:
            dropper.drop(self.training.step, self.gradients.all(), self._passes_since_update)
        return dropper.is_dropping

    def _copy_weights(self) -> None:
        """A stop undoes a bad update, and a skip the first half of a step whose second fails."""
        training, updater = self.training, self._updater
        optimizer = None if updater == _BY_HAND else training.last_optimizer()
        is_first_half = (
            training.dropper is not None
            and optimizer is not None
            and not training.progress.would_end_round(updater, self._weights.optimizers)
        )
        weights = self._weights.alive() if optimizer is None else parameters_of(optimizer)
        trained = [weight for weight in weights if weight.requires_grad]
        training.update_copies.before_update(
            training.step, updater, trained, optimizer if is_first_half else None
        )

    def _may_copy_state(self) -> bool:
        training = self.training
        is_unsound = training.growth.is_wild or training.aftermath.has_failure
        return not (is_unsound or training.is_amid_update or self._weights.is_sharded)

    def _look_into_what_is_open(self) -> None:
        """Call it before the weights change."""
        if self.training.postponed:
            self.training.investigate()
        self._results.end_evaluation()

    def _weigh_late(self, step: int, rate: float | None) -> None:
        spoiled = self._weights.weigh(step + 1, rate)
        if spoiled is not None:
            incident = self.training.incident(Harm.WEIGHTS, None, None)
            incident.tensor, incident.step, incident.is_step_known = spoiled, step, True
            self.training.investigate(incident)

    def _begin(self, kind: Kind, function: Any, args: Any, kwargs: Any, site: Site | None) -> Entry:
        entry = self._tape.begin(kind, function, args, kwargs, site)
        if kind.is_random:
            entry.randomness = randomness.save_torch() + (entry.randomness or [])
            if self.training.dropper is not None and not kind.is_opaque:
                self.training.dropper.draws.note(entry)
        return entry

    def _cut(self) -> None:
        if self._unchecked_statistics:
            self._check_postponed_statistics()
        if self.training.postponed:
            self.training.investigate()
        self._results.on_batch_end()
        self._tape.cut()
        self._tape.most_bytes = self._holdings.allowance
        self._passes_in_segment = 0
        self.endings.forget()
        self.training.aftermath.end_batch()

    def _make_room(self) -> None:
        tape = self._tape
        if tape.is_too_long:
            self._cut()
        elif self._holdings.shed_previous() and not (tape.has_graph or tape.current.has_model_call):
            self._cut()
            tape.forget_previous()
        else:
            tape.most_bytes, tape.is_full = tape.current.bytes + self._holdings.allowance, False

    def _is_cut_before(self, module: Any, site: Site | None) -> bool:
        """A model that is called again has a new batch, unless a graph ties the calls together."""
        if not (self._holdings.shed_previous() and isinstance(module, torch.nn.Module)):
            return False
        entries = self._tape.current.entries
        is_again = entries and self._weights.layout_of(module, site).last_call >= entries[0].serial
        if not is_again or (self._tape.has_graph and module.training):
            return False
        self._cut()
        return True

    def _before_opaque_call(self, entry: Entry) -> Entry:
        module = entry.function
        if isinstance(module, torch.nn.Module):
            layout = self._weights.layout_of(module, entry.site)
            entry.snapshot = layout.snapshot(module)
            layout.first_call, layout.last_call = layout.first_call or entry.serial, entry.serial
            if entry.snapshot.bytes:
                self._tape.current.bytes += entry.snapshot.bytes
            self._tape.current.size += layout.size // 4
            if layout.has_weights:
                entry.model_call = entry.serial
                self._tape.current.has_model_call = True
            if layout.is_large:
                self._holdings.hold_weakly(entry)
            if not entry.grad_enabled:
                self._holdings.loosen_cache(entry)
            if self.training.rollback is not None and module.training:
                self._prepare_rollback(self.training.rollback, entry)
        return entry

    def _prepare_rollback(self, rollback: Rollback, entry: Entry) -> None:
        if not (entry.grad_enabled or self._tape.has_graph or self._is_amid_step):
            rollback.forget_module(entry.snapshot.layout)  # It only gathers statistics.
        rollback.before_call(
            entry, self._tape.current.originals, is_sharded=self._weights.is_sharded
        )
        if self.training.dropper is not None:
            self.training.dropper.draws.note(entry)

    @property
    def _is_amid_step(self) -> bool:
        """Whether a backward pass waits for an update that is sure to come."""
        has_updates = self._weights.optimizers or self.training.progress.has_updated
        is_waiting = self._passes_since_update > 0 and bool(has_updates)
        return is_waiting or self.training.progress.is_amid_round

    def _begin_step(self, *, is_loaded: bool) -> None:
        if self.training.rollback is not None:
            self.training.rollback.forget()
        if self.training.dropper is not None:
            self.training.dropper.draws.begin_step(is_loaded=is_loaded)

    def _after_opaque_call(self, entry: Entry, outputs: Sequence[torch.Tensor]) -> None:
        if entry.snapshot is None:
            return
        training, module, layout = self.training, entry.function, entry.snapshot.layout
        if entry.snapshot.is_trial:
            layout.learn_generators(entry.snapshot.randomness)
            layout.learn_what_changes(entry.snapshot)
            if layout.is_compiled:
                training.compiled.add(type(private.uncompiled(module) or module).__name__)
        # Under sharding the loss shows it, at a point where all ranks can share their weights.
        if layout.norms and module.training and not self._weights.is_sharded:
            if self._weights.can_wait and entry.grad_enabled and training.dropper is None:
                self._unchecked_statistics.append(entry)
            else:
                self._check_statistics(entry)
        if layout.has_weights and not (entry.grad_enabled and module.training):
            # With no loader, nothing else may end a segment for a long time.
            self._tape.current.size += _SIZE_OF_AN_EVALUATION
            self._results.on_evaluation(entry, outputs)

    def _check_statistics(self, entry: Entry) -> None:
        statistic = entry.snapshot.layout.newly_spoiled_statistic()
        if statistic is not None:
            recording = record(self._tape, Aim.STATISTICS, [entry])
            incident = self.training.incident(Harm.NORM_STATISTICS, recording, entry.site)
            incident.tensor = statistic
            incident.excuse = Excuse.UNUSED if excuses.is_probe(recording) else None
            if self.training.only_reports and entry.grad_enabled:
                self.training.investigate_after_backward(incident)
            else:
                self.training.investigate(incident)

    def _check_postponed_statistics(self) -> None:
        while self._unchecked_statistics:
            self._check_statistics(self._unchecked_statistics.pop(0))

    def _before_backward(self, entry: Entry, losses: list[torch.Tensor]) -> None:
        training = self.training
        if training.dropper is not None:
            training.dropper.draws.before_backward(self._tape, entry)
            if not training.progress.is_amid_round:
                training.dropper.end_step()
        if self._unchecked_statistics:
            self.gradients.put_off(self._check_postponed_statistics)
        if self._is_updating_by_hand:
            self._is_updating_by_hand = False
            self._weights.weigh(training.step, None)
        if self._weights.is_survey_due():
            if training.aftermath.has_failure and training.only_reports:
                self._weights.set_aside_spoiled()
            self._weights.survey(losses, training.step)
        if training.only_reports and self._changes_seen != self._weights.changes:
            self._changes_seen = self._weights.changes
            self._start_afresh()
        self.gradients.check_loss(entry, losses)
        self._results.on_backward(entry)
        is_first_of_step = self._passes_since_update == 0 and training.progress.has_updated
        if is_first_of_step and not training.are_gradients_cleared:
            training.are_gradients_cleared = self.gradients.are_clear()

    def _start_afresh(self) -> None:
        """A model was restored or replaced. Its optimizer may still hold the earlier failure."""
        if self.training.aftermath.has_failure:
            self.training.aftermath.close()
            self._bad_state.clear()
            self.training.last_optimizer = lambda: None

    def _count_backward(self) -> None:
        training = self.training
        training.progress.count_backward()
        self._passes_in_segment += 1
        self._passes_since_update += 1
        self._tape.has_graph = False
        if training.dropper is not None and not self._weights.optimizers:
            self._drop_ahead_of_the_script(training.dropper)
        # A signal may end the process at any time.
        if time.monotonic() > self._next_announcement:
            self._next_announcement = time.monotonic() + _SECONDS_BETWEEN_ANNOUNCEMENTS
            training.announce()
        if (
            training.rollback is not None
            and not self._is_amid_step
            and not self.gradients.has_open_failure
        ):
            self._begin_step(is_loaded=False)
        is_heavy = self._holdings.may_be_too_much
        if self._passes_in_segment >= _MOST_BACKWARD_PASSES_IN_A_SEGMENT or (
            is_heavy and self._tape.current.bytes > self._holdings.allowance // 2
        ):
            self._cut()
        if is_heavy:
            self._holdings.shed_previous()

    def _drop_ahead_of_the_script(self, dropper: Dropper) -> None:
        """An update by hand reads the gradients, into its momentum say, before it is noticed."""
        if self.training.ranks.rank is not None:
            return  # The script has yet to exchange them.
        if self._drop_if_bad(dropper):
            dropper.hold(self._weights.alive())
        elif not self.training.progress.has_updated:
            dropper.after_update()  # No write may ever show it.

    def _meet(self, optimizer: torch.optim.Optimizer) -> None:
        self.training.last_optimizer = ref(optimizer)
        if optimizer not in self._bad_state:
            state = [tensor for each in optimizer.state.values() for tensor in tensors_in(each)]
            self._bad_state[optimizer] = {id(tensor) for tensor in state if tensors.is_bad(tensor)}
            self._weights.add_optimizer(optimizer)
            self._weights.survey([], self.training.step)

    def _count_update(self, updater: int) -> None:
        self.training.progress.count_update(
            updater, self._weights.optimizers if updater != _BY_HAND else ()
        )
        self._passes_since_update = 0
        self._cut()
        if self.training.rollback is not None and not self.training.progress.is_amid_round:
            self._begin_step(is_loaded=False)
        if self.training.dropper is not None:
            self.training.dropper.after_update(is_amid_step=self.training.progress.is_amid_round)

    def _spoiled_by_update(self, optimizer: Any, weight: torch.Tensor) -> Incident:
        gradient = weight.grad
        if gradient is not None and tensors.is_bad(gradient) and self._tape.current.find(gradient):
            # The script computed this gradient, or changed it after the backward pass.
            incident = self.training.incident_about(Harm.GRADIENT, [gradient], current_site())
        else:
            update = Update(optimizer, self._bad_state[optimizer])
            incident = self.training.incident(Harm.WEIGHTS, update, current_site())
        incident.tensor = weight
        return incident

    def _before_write(
        self, kind: Kind, function: Any, args: Any, kwargs: Any, site: Site | None
    ) -> Entry | None:
        """None for a write that a repeat could not undo, and so must take as done."""
        out = kwargs.get("out")
        written = tensors_in(out if out is not None else args[0] if args else kwargs.get("tensor"))
        if not written:
            return None
        owner = self._tape.owner_of(written[0])
        outside, original = outside_tensor(owner), None
        if outside is not None:
            if is_weight(outside):
                if kind.adds_hook:
                    return None
                self._look_into_what_is_open()
                if not self.training.progress.backward_passes:
                    return None
                self._notice_update_by_hand(outside)
            elif not isinstance(owner, Gradient):
                is_batch = self.training.loads.is_in_latest(outside)
                original = self._tape.original_of(outside, is_batch=is_batch)
                if original is None:
                    return None
            if len(written) > 1:
                return None
        entry = self._begin(kind, function, args, kwargs, site)
        entry.written, entry.original = owner, original
        # To store a model's output in a larger tensor cleans nothing.
        source = self._tape.current.find(args[-1]) if kind.name == "__setitem__" else None
        if kind.cleans and not entry.grad_enabled and not (source and source.entry.model_call):
            self._results.on_cleaning(entry.model_call)
        return entry

    def _notice_update_by_hand(self, weight: torch.Tensor) -> None:
        """Call it before a write to a weight."""
        is_trained = self._passes_since_update and (
            weight.grad is not None or self._weights.is_tracked(weight)
        )
        if is_trained and not self._weights.awaits_optimizer(weight):
            self._updater = _BY_HAND
            if self.after_closure() and self.training.dropper is not None:
                self.training.dropper.hold(self._weights.alive())
            self._is_updating_by_hand = True
            self._count_update(_BY_HAND)
        elif not self._weights.is_sharded:
            self.gradients.settle()

    def _after_write(self, entry: Entry, result: Any) -> None:
        weight = entry.written
        if not (isinstance(weight, torch.Tensor) and is_weight(weight)):
            self._tape.add(entry, result)
            return
        if self.training.dropper is not None:
            self.training.dropper.after_write(weight)
        if self._weights.is_newly_bad(weight):
            recording = record(self._tape, Aim.TENSORS, [entry], [weight])
            incident = self.training.incident(Harm.WEIGHTS, recording, entry.site)
            incident.tensor = weight
            # Unless a backward pass waits for its update, this is the end of the last step.
            incident.step -= not self._passes_since_update
            self.training.investigate(incident)
