"""Joins the watch to the core and to its host, and keeps the report."""

from __future__ import annotations

import json
from contextlib import nullcontext, suppress

from whynan import _bad_batch, _core
from whynan._adapter import Host
from whynan._announcements import announce_fault, announce_warning
from whynan._boot.facts import describe_error, encodable
from whynan._core import Damage, Harm
from whynan._torch.diagnosis import Diagnosis
from whynan._torch.failing_batch import batch_of
from whynan._torch.incident import Incident
from whynan._torch.intercept import Interceptor
from whynan._torch.intercept_loaders import LoaderInterceptor
from whynan._torch.intercept_updates import UpdateInterceptor
from whynan._torch.lost_device import has_lost_device, is_device_assert
from whynan._torch.ranks import any_rank
from whynan._torch.sharding import device_of
from whynan._torch.sources import forget_sites
from whynan._torch.tracebacks import stop_hiding
from whynan._torch.training import Training
from whynan._torch.watch import Watch

_SECONDS_FOR_A_PEER_TO_FAIL = 1.0


class _Concluded(BaseException):
    """A cause was found after the script had ended, so there is nothing left to stop."""


class TorchAdapter:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._findings = _core.Report()
        self._has_stopped = False
        self._has_ended = False
        self._fault = ""
        self._training = Training(host.options, self._investigate, self._publish, self._warn)
        self._watch = Watch(self._training)
        self._interceptor = Interceptor(self._watch, self._on_fault)
        try:
            self._interceptor.install()
            UpdateInterceptor(self._interceptor).install()
            LoaderInterceptor(self._interceptor).install()
        except Exception:
            self._interceptor.remove()
            raise

    def finish(self, error: BaseException | None) -> _core.Report:
        training = self._training
        self._interceptor.remove()
        self._has_ended = True
        if not self._has_stopped and not self._fault:
            try:
                training.is_device_lost = training.is_device_lost or has_lost_device(error)
                if training.is_device_lost:
                    self._watch.finish_without_device(error)
                else:
                    self._watch.finish(error)
            except _Concluded:
                pass
            except Exception as fault:
                self._on_fault(fault)
            if error is not None and not self._has_stopped:
                # A rank that fails takes its connections down, and the others fail of that.
                training.ranks.await_others(_SECONDS_FOR_A_PEER_TO_FAIL)
        training.ranks.leave()
        forget_sites()
        stop_hiding(error)
        return self._report()

    def _investigate(self, incident: Incident) -> None:
        training, dropper = self._training, self._training.dropper
        damage = self._damage_of(incident)
        is_skippable = damage in (Damage.STEP, Damage.EVALUATION) and not incident.is_common
        if dropper is not None and is_skippable and dropper.knows(incident.subject):
            dropper.note_failure(incident)
            return
        with training.ranks.diagnosing():
            diagnosis = Diagnosis(incident, training)
            found = self._diagnose(incident, diagnosis)
            if found is not None and found.verdict != "failing":
                self._add(found)
                return
            found = found or _core.Report()
            if dropper is None or damage is None:
                self._findings = _core.merge_parts([self._findings, found])
            elif self._all_go_on(dropper.log.add(found, incident.step, damage), diagnosis):
                dropper.note_failure(incident)
                self._publish()
                return
            self._has_stopped = True
            self._interceptor.switch_off()
            self._publish()
            self._save_state(incident, found, has_met_all_ranks=diagnosis.has_met_all_ranks)
            self._publish()
        training.ranks.stop(expects_a_cause=diagnosis.was_received)
        _bad_batch.keep(batch_of(incident.subject, training.loads))
        if self._has_ended:
            raise _Concluded
        self._host.stop(self._report())

    def _diagnose(self, incident: Incident, diagnosis: Diagnosis) -> _core.Report | None:
        """None for a bad step that there is no time to trace."""
        dropper = self._training.dropper
        if incident.is_certain:
            can_do_without = self._damage_of(incident) is Damage.STEP and not incident.is_common
            if dropper is not None and can_do_without and not dropper.log.budget.has_time:
                return None
            self._host.publish(_core.merge_parts([diagnosis.without_repeat(), self._report()]))
        with nullcontext() if dropper is None else dropper.log.budget.tracing():
            return diagnosis.run()

    def _damage_of(self, incident: Incident) -> Damage | None:
        """None for what is no step to skip: an exception has ended the script already."""
        if incident.harm in (Harm.ERROR, Harm.LOADING) or incident.tolerated:
            return None
        if incident.harm is Harm.WEIGHTS or self._training.is_amid_update:
            return Damage.LASTING
        return Damage.EVALUATION if incident.harm is Harm.EVALUATION else Damage.STEP

    def _all_go_on(self, goes_on: bool, diagnosis: Diagnosis) -> bool:
        """Ranks that share their weights stop together, so that they can save them."""
        if not diagnosis.has_met_all_ranks:
            return goes_on
        return not any_rank(not goes_on, device_of(self._training.weights.alive()[0]))

    def _save_state(
        self, incident: Incident, found: _core.Report, *, has_met_all_ranks: bool
    ) -> None:
        training, last_good = self._training, self._training.last_good
        if last_good is None:
            return
        has_diverged = any(rule.startswith("divergence/") for rule in _rules_of(found))
        is_changed = self._damage_of(incident) is Damage.LASTING or training.is_device_lost
        are_good = not (has_diverged or is_changed)
        try:
            if not training.weights.is_sharded:
                done = last_good.save(incident.step, are_weights_good=are_good)
            elif has_met_all_ranks:
                done = last_good.save_sharded(incident.step, are_weights_good=are_good)
            else:
                done = "not saved: the weights are sharded, and not all ranks saw the failure"
        except Exception as fault:
            done = f"not saved: {describe_error(fault)}"
            if has_met_all_ranks:
                training.ranks.seconds_allowed = 0  # The others may be waiting for this one.
        if done:
            self._findings.remark("state", encodable(done))

    def _add(self, found: _core.Report) -> None:
        self._findings = _core.merge_parts([self._findings, found])
        self._publish()

    def _warn(self, warning: _core.Report) -> None:
        if not self._training.ranks.rank:  # All ranks have the same weights.
            announce_warning(warning)
        self._add(warning)

    def _on_fault(self, fault: Exception) -> None:
        if self._has_stopped:
            raise fault  # The host's own way of stopping the script.
        self._interceptor.switch_off()
        if is_device_assert(fault) and not self._has_ended:
            self._training.is_device_lost = True  # The script meets it too, at its next call.
            return
        self._fault = announce_fault(fault)
        with suppress(Exception):
            self._publish()

    def _publish(self) -> None:
        self._host.publish(self._report())

    def _report(self) -> _core.Report:
        training = self._training
        parts = [self._findings]
        if training.dropper is not None:
            parts.append(training.dropper.log.report(has_ended=self._has_ended))
        report = _core.merge_parts(parts)
        report.steps = training.progress.steps_checked
        report.evaluation_batches = training.progress.evaluation_batches
        for name in sorted(training.compiled):
            why = "it is compiled, so only its results were checked; a repeat runs it uncompiled"
            report.skip(f"the inside of `{name}`", why, unchecked=False)
        may_have_trained = training.has_hidden_code and bool(training.weights.optimizers)
        if training.has_unseen_backward or (
            may_have_trained and not training.progress.backward_passes
        ):
            why = "they ran inside a module, a compiled function or another thread"
            report.skip("the losses and backward passes", why, unchecked=True)
        self._interceptor.other_threads.add_to(report)
        if self._fault:
            report.skip(f"the training from step {training.step} on", self._fault, unchecked=True)
        return report


def _rules_of(report: _core.Report) -> list[str]:
    return [finding["rule"] for finding in json.loads(report.to_json())["findings"]]
