"""Joins the watch to the core and to its host, and keeps the report."""

from __future__ import annotations

import sys
import traceback
import warnings
from contextlib import suppress

from whynan import _core
from whynan._adapter import Host
from whynan._boot.facts import describe_error
from whynan._capsule.staging import investigate
from whynan._torch import private
from whynan._torch.incident import Incident, sighting_of
from whynan._torch.intercept import Interceptor
from whynan._torch.intercept_loaders import LoaderInterceptor
from whynan._torch.intercept_updates import UpdateInterceptor
from whynan._torch.sources import forget_sites
from whynan._torch.subject import Subject
from whynan._torch.tracebacks import stop_hiding
from whynan._torch.training import Training
from whynan._torch.watch import Watch


class _Concluded(BaseException):
    """A cause was found after the script had ended, so there is nothing left to stop."""


class TorchAdapter:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._findings = _core.Report()
        self._has_stopped = False
        self._has_ended = False
        self._fault = ""
        self._training = Training(self._investigate, self._publish)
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
        self._interceptor.remove()
        self._has_ended = True
        if not self._has_stopped and not self._fault:
            try:
                self._watch.finish(error)
            except _Concluded:
                pass
            except Exception as fault:
                self._on_fault(fault)
        forget_sites()
        stop_hiding(error)
        return self._report()

    def _investigate(self, incident: Incident) -> None:
        training = self._training
        names = training.weights.names()
        optimizer = training.last_optimizer() or next(iter(training.weights.optimizers), None)
        sighting = sighting_of(incident, names, optimizer)
        sighting.gradients_never_cleared = sighting.step > 1 and not training.are_gradients_cleared
        with warnings.catch_warnings(), private.eagerly():
            warnings.simplefilter("ignore")
            found = investigate(
                Subject(incident, training, names).run, sighting, training.weights.history, "torch"
            )
        self._findings = _core.merge_parts([self._findings, found])
        if found.verdict != "failing":
            self._publish()
            return
        self._has_stopped = True
        self._interceptor.switch_off()
        if self._has_ended:
            raise _Concluded
        self._host.stop(self._report())

    def _on_fault(self, fault: Exception) -> None:
        if self._has_stopped:
            raise fault  # The host's own way of stopping the script.
        self._interceptor.switch_off()
        place = traceback.extract_tb(fault.__traceback__)[-1]
        self._fault = f"{describe_error(fault)} ({place.name}, line {place.lineno})"
        with suppress(Exception):
            print(
                f"whynan: stopped watching after a fault of its own: {self._fault}. "
                "Your code is not affected.",
                file=sys.stderr,
            )
            self._publish()

    def _publish(self) -> None:
        self._host.publish(self._report())

    def _report(self) -> _core.Report:
        training = self._training
        report = _core.merge_parts([self._findings])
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
        if self._fault:
            why = f"whynan had a fault of its own: {self._fault}"
            report.skip(f"the training from step {training.step} on", why, unchecked=True)
        return report
