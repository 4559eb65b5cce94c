"""Joins the watch to the core and to its host, and keeps the report."""

from __future__ import annotations

import json
import warnings
from contextlib import nullcontext, suppress

import tensorflow as tf

from whynan import _bad_batch, _core
from whynan._adapter import Host
from whynan._announcements import announce_fault, announce_warning, describe_fault
from whynan._boot.facts import describe_error, encodable
from whynan._capsule.staging import investigate
from whynan._core import Damage, Harm
from whynan._failures import Skips
from whynan._tensorflow import marking, private
from whynan._tensorflow.hooks import Hooks
from whynan._tensorflow.keras_hooks import KerasHooks
from whynan._tensorflow.recorder import Recorder
from whynan._tensorflow.sessions import Sessions
from whynan._tensorflow.state import save_state
from whynan._tensorflow.subject import Subject
from whynan._tensorflow.watch import Incident, Watch

# For the records behind a batch, when the training ends anyway and when it is to go on.
_SECONDS_TO_SEARCH = 60.0
_SECONDS_TO_SEARCH_IN_PASSING = 5.0
_CUT_OFF = "the process ended during the diagnosis, as it does when memory runs out"


class _Concluded(BaseException):
    """A cause was found after the script had ended, so there is nothing left to stop."""


class TensorFlowAdapter:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._options = host.options
        self._skips = Skips() if self._options.on_nan == "skip" else None
        self._findings = _core.Report()
        self._has_stopped = False
        self._has_ended = False
        self._fault = ""
        self._hooks = hooks = Hooks(self._on_fault)
        self._watch = watch = Watch(self._investigate, self._on_good_step, self._warn)
        watch.keeps_calm_state = bool(self._options.state_path)
        try:
            marking.install(hooks)
            self._recorder = Recorder(hooks, watch)
            Sessions(hooks, watch)
            KerasHooks(hooks, watch, self._recorder)
        except Exception:
            hooks.remove()
            raise

    def finish(self, error: BaseException | None) -> _core.Report:
        self._hooks.remove()
        self._has_ended = True
        if not self._has_stopped and not self._fault:
            try:
                self._watch.explain(error)
                self._recorder.close()
            except _Concluded:
                pass
            except Exception as fault:
                self._on_fault(fault)
        return self._report()

    def _investigate(self, incident: Incident) -> None:
        with self._hooks.lock, private.aside(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found, harm = self._diagnose(incident)
            if found is not None and found.verdict != "failing":
                self._add(found)
                return
            found = found or _core.Report()
            step = incident.step
            if self._skips is None or incident.error is not None or self._has_ended:
                self._findings = _core.merge_parts([self._findings, found])
            elif self._skips.add(found, step.number or 0, _damage_of(harm)):
                step.is_dropped = bool(step.trained)
                self._publish()
                return
            self._has_stopped, self._hooks.is_on = True, False
            self._publish()
            self._put_back(incident, found)
        if self._has_ended:
            raise _Concluded
        self._host.stop(self._report())

    def _diagnose(self, incident: Incident) -> tuple[_core.Report | None, Harm]:
        """No report for a bad step that there is no time to trace."""
        skips, history = self._skips, self._watch.history
        if skips is not None and incident.is_certain and not skips.budget.has_time:
            return None, Harm.LOSS
        seconds = _SECONDS_TO_SEARCH if skips is None else _SECONDS_TO_SEARCH_IN_PASSING
        subject = Subject(incident, self._watch, seconds)

        def without_repeat(why: str) -> _core.Report:
            return _core.investigate(lambda _: _core.Trace(gaps=[why]), subject.sighting, history)

        if incident.is_certain:
            self._host.publish(_core.merge_parts([without_repeat(_CUT_OFF), self._report()]))
        try:
            with nullcontext() if skips is None else skips.budget.tracing():
                found = _core.Report()
                if subject.look_closer():
                    found = investigate(
                        subject.run, subject.sighting, history, "tensorflow", subject.attempt
                    )
        except (MemoryError, tf.errors.ResourceExhaustedError):
            found = without_repeat("memory is too short to repeat the step")
        except Exception as fault:
            if not incident.is_certain:
                raise
            found = without_repeat(f"whynan had a fault of its own: {describe_fault(fault)}")
        if found.verdict == "failing":
            _core.add_optimizer_count(found, subject.sighting.step, subject.optimizer_count)
            _bad_batch.keep(subject.batch_as_given)
        return found, subject.sighting.harm

    def _put_back(self, incident: Incident, found: _core.Report) -> None:
        """A graph has made its update by the time that anything can be seen."""
        step, path = incident.step, self._options.state_path
        with suppress(RuntimeError):  # The session is closed.
            step.store.write(step.variables)
        if not path:
            return
        rules = [finding["rule"] for finding in json.loads(found.to_json())["findings"]]
        has_diverged = any(rule.startswith("divergence/") for rule in rules)
        good = self._watch.before_blow_up(step) if has_diverged else step
        try:
            done = save_state(path, good, self._watch.model)
        except Exception as fault:
            done = f"not saved: {describe_error(fault)}"
        self._findings.remark("state", encodable(done))

    def _on_good_step(self) -> None:
        if self._skips is not None:
            self._skips.count_good_step()

    def _add(self, found: _core.Report) -> None:
        self._findings = _core.merge_parts([self._findings, found])
        self._publish()

    def _warn(self, warning: _core.Report) -> None:
        announce_warning(warning)
        self._add(warning)

    def _on_fault(self, fault: Exception) -> None:
        if self._has_stopped:
            raise fault  # The host's own way of stopping the script.
        self._hooks.is_on = False
        self._fault = announce_fault(fault)
        with suppress(Exception):
            self._publish()

    def _publish(self) -> None:
        self._host.publish(self._report())

    def _report(self) -> _core.Report:
        watch, parts = self._watch, [self._findings]
        if self._skips is not None:
            parts.append(self._skips.report(has_ended=self._has_ended))
        report = _core.merge_parts(parts)
        report.steps = watch.steps_checked
        report.evaluation_batches = watch.evaluation_batches
        if watch.has_unseen_steps:
            why = "they ran eagerly in another thread than the first"
            report.skip("some training steps", why, unchecked=True)
        if self._fault:
            report.skip(
                f"the training from step {watch.steps_done} on", self._fault, unchecked=True
            )
        return report


def _damage_of(harm: Harm) -> Damage:
    """The variables of a step are kept as it found them, so no damage lasts."""
    return Damage.EVALUATION if harm is Harm.EVALUATION else Damage.STEP
