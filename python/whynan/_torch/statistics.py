"""Checks the running statistics of normalisation layers after a forward pass in training mode."""

from __future__ import annotations

from whynan._core import Excuse, Harm
from whynan._torch import excuses
from whynan._torch.recording import Aim, record
from whynan._torch.tape import Entry
from whynan._torch.training import Training


class StatisticsCheck:
    def __init__(self, training: Training) -> None:
        self._training = training
        # On an accelerator, the check waits until the host has to wait for the device anyway.
        self.deferred: list[Entry] = []

    def after_call(self, entry: Entry) -> None:
        weights = self._training.weights
        # Under sharding the loss shows it, at a point where all ranks can share their weights.
        if weights.is_sharded:
            return
        if weights.can_wait and entry.grad_enabled and self._training.dropper is None:
            self.deferred.append(entry)
        else:
            self._check(entry)

    def _check(self, entry: Entry) -> None:
        statistic = entry.snapshot.layout.newly_spoiled_statistic()
        if statistic is not None:
            recording = record(self._training.tape, Aim.STATISTICS, [entry])
            incident = self._training.incident(Harm.NORM_STATISTICS, recording, entry.site)
            incident.tensor = statistic
            incident.excuse = Excuse.UNUSED if excuses.is_probe(recording) else None
            if self._training.only_reports and entry.grad_enabled:
                self._training.investigate_after_backward(incident)
            else:
                self._training.investigate(incident)

    def check_deferred(self) -> None:
        while self.deferred:
            self._check(self.deferred.pop(0))
