"""Carries out the core's experiments on one incident."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.utils.data import default_collate

from whynan import _core
from whynan._core import Action
from whynan._torch.batches import Batches
from whynan._torch.incident import Incident, Update, is_distributed
from whynan._torch.loading import Load
from whynan._torch.recording import Recording
from whynan._torch.reload import Reloader
from whynan._torch.replay import Replay
from whynan._torch.training import Training
from whynan._torch.update import repeat_update


class Subject:
    def __init__(self, incident: Incident, training: Training, names: dict[int, str]) -> None:
        self._incident = incident
        self._training = training
        self._names = names
        self._batches: dict[int, Batches] = {}
        self._last_batches: Batches | None = None
        self._reloaders: dict[Load, Reloader] = {}

    def run(self, experiment: _core.Experiment) -> _core.Trace:
        incident, subject = self._incident, self._incident.subject
        if experiment.action is Action.RELOAD:
            return self._reload(experiment)
        if experiment.action is Action.REVISIT:
            upset = self._training.upset
            return _core.Trace() if upset is None else self._replay(upset, experiment)
        if isinstance(subject, Update) and isinstance(incident.tensor, torch.Tensor):
            name = self._names.get(id(incident.tensor), "")
            return repeat_update(subject, incident.tensor, name, incident.site, experiment)
        if not isinstance(subject, Recording):
            return _core.Trace(gaps=["the step that did it was not seen"])
        with _as_they_were(incident.weights):
            return self._replay(subject, experiment)

    def _replay(self, recording: Recording, experiment: _core.Experiment) -> _core.Trace:
        training = self._training
        if id(recording) not in self._batches:
            is_first_step = self._incident.step == 0
            self._batches[id(recording)] = Batches(
                recording, training.loads, self._find_order, is_first_step=is_first_step
            )
        batches = self._last_batches = self._batches[id(recording)]
        trace = Replay(recording, experiment, batches, training.weights, self._names).run()
        if is_distributed():
            trace.gaps = [*trace.gaps, "other processes take part in the step"]
        if training.compiled:
            trace.gaps = [*trace.gaps, "compiled code was repeated uncompiled"]
        return trace

    def _reload(self, experiment: _core.Experiment) -> _core.Trace:
        load = self._incident.subject
        if not isinstance(load, Load):
            assert self._last_batches is not None
            found = self._last_batches.found[experiment.batch or 0].load
            assert found is not None
            load = found
        return self._reloader_of(load).run(experiment)

    def _reloader_of(self, load: Load) -> Reloader:
        if load not in self._reloaders:
            self._reloaders[load] = Reloader(load)
        return self._reloaders[load]

    def _find_order(self, load: Load) -> None:
        if (
            load.is_reloadable
            and load.collate is not default_collate
            and load not in self._reloaders
        ):
            self._reloader_of(load).find_order()


@contextmanager
def _as_they_were(weights: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[None]:
    present = [weight.data for weight, _ in weights]
    try:
        for weight, earlier in weights:
            weight.data = earlier
        yield
    finally:
        for (weight, _), data in zip(weights, present):
            weight.data = data
