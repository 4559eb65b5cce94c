"""What is known about a training run so far, shared by the checks that follow it."""

from __future__ import annotations

from typing import Any, Callable

import torch

from whynan._core import Harm, Report
from whynan._growth import GrowthWatch
from whynan._options import Options
from whynan._torch import private, tensors
from whynan._torch.aftermath import Aftermath
from whynan._torch.draws import Draws
from whynan._torch.dropping import Dropper
from whynan._torch.holdings import Holdings
from whynan._torch.incident import Incident
from whynan._torch.last_good import LastGood
from whynan._torch.loading import Load, Loads
from whynan._torch.modules import Layout
from whynan._torch.progress import Progress
from whynan._torch.ranks import Ranks
from whynan._torch.recording import Aim, Recording, record
from whynan._torch.rollback import Rollback
from whynan._torch.sources import Site
from whynan._torch.tape import Tape
from whynan._torch.update_copies import UpdateCopies
from whynan._torch.weights import Weights


class Training:
    def __init__(
        self,
        options: Options,
        investigate: Callable[[Incident], None],
        announce: Callable[[], None],
        warn: Callable[[Report], None],
    ) -> None:
        """`investigate` may end the training. `announce` publishes the counts."""
        self.tape = Tape()
        self.ranks = Ranks(options.folder)
        self.holdings = Holdings(self.tape, lambda: self.upset.entries if self.upset else [])
        self.weights = Weights(self.ranks.notice, self._on_lost_module)
        self.growth = GrowthWatch(warn)
        self.only_reports = options.on_nan == "report"
        self.goes_on = options.on_nan != "stop"
        self.aftermath = Aftermath(self.weights)
        self.rollback: Rollback | None = None
        self.dropper: Dropper | None = None
        self.last_good: LastGood | None = None
        self.update_copies = UpdateCopies()
        if not self.only_reports or options.state_path:
            self.rollback = Rollback()
            if options.on_nan == "skip":
                self.dropper = Dropper(self.rollback, self.update_copies, self.aftermath)
            if options.state_path:
                self.last_good = LastGood(options.state_path, self.weights, self.rollback)
        self.is_device_lost = False
        # An optimizer that calls its closure again has already moved the weights.
        self.is_amid_update = False
        self.loads = Loads()
        self.progress = Progress()
        self.announce = announce
        self.is_investigating = False
        self.compiled: set[str] = set()
        self.has_unseen_backward = False
        # A compiled function or a function transform ran, and may have trained.
        self.has_hidden_code = False
        self.are_gradients_cleared = False
        # The step at which the loss or the gradients last left their usual level.
        self.upset: Recording | None = None
        self.last_optimizer: Callable[[], Any] = lambda: None
        # A diagnosis waits for the backward pass, which frees the memory of the step's graph.
        self.postponed: list[Incident] = []
        self._investigate = investigate

    @property
    def step(self) -> int:
        """The steps completed. Without any sign of an update, each backward pass is one."""
        progress = self.progress
        has_updates = progress.has_updated or self.weights.optimizers
        return progress.rounds if has_updates else progress.backward_passes

    def incident(self, harm: Harm, subject: Any, site: Site | None) -> Incident:
        epoch = self.progress.epoch(is_training=harm is not Harm.EVALUATION)
        incident = Incident(harm, subject, site, self.step, epoch)
        if isinstance(subject, Recording):
            incident.held = [*(entry.function for entry in subject.entries), *self.loads.datasets()]
        elif isinstance(subject, Load):
            incident.held = [subject.dataset]
        return incident

    def incident_about(self, harm: Harm, bad: list[torch.Tensor], site: Site | None) -> Incident:
        targets = map(self.tape.freeze_tensor, bad)
        return self.incident(harm, record(self.tape, Aim.TENSORS, [], targets), site)

    def release(self) -> None:
        self.tape.cut()
        self.tape.forget_previous()
        self.loads, self.upset, self.postponed = Loads(), None, []
        self.aftermath.close()
        self.weights.forget_models()
        self.holdings.release()
        self.update_copies.forget()
        if self.dropper is not None:
            self.dropper.draws = Draws()
        if self.rollback is not None:
            self.rollback.forget()

    def investigate(self, *incidents: Incident) -> None:
        """After those that were postponed."""
        waiting, self.postponed = self.postponed, []
        self.is_investigating = True
        try:
            for incident in (*waiting, *incidents):
                self._investigate(incident)
        finally:
            self.is_investigating = False

    def investigate_after_backward(self, incident: Incident) -> None:
        """A hook on a weight may update it during the backward pass, so then it cannot wait.

        Nor can a stop, if the pass would spoil gradients that are there, or those of other ranks.
        """
        weights = self.weights.alive()
        is_undoable = self.ranks.rank is None and all(each.grad is None for each in weights)
        if (self.goes_on or is_undoable) and not any(map(private.has_gradient_hook, weights)):
            incident.had_no_gradients = is_undoable
            self.postponed.append(incident)
        else:
            self.investigate(incident)

    def put_back(self, incident: Incident) -> None:
        """The models as they were before the bad step, for a script that saves them as it stops."""
        assert self.rollback is not None
        self.rollback.restore()
        for each in self.weights.alive() if incident.had_no_gradients else ():
            each.grad = None
        is_undone = self.update_copies.undo(incident.step)
        weight = incident.tensor if incident.harm is Harm.WEIGHTS else None
        if not is_undone or (isinstance(weight, torch.Tensor) and tensors.is_bad(weight)):
            self.rollback.not_put_back.add("the step's update, of whose weights there was no copy")

    def _on_lost_module(self, layout: Layout) -> None:
        """It may come in the middle of anything. No repeat is possible without that module."""
        if not layout.is_held_weakly:
            return
        entries = self.tape.current.entries
        if entries and layout.last_call >= entries[0].serial:
            self.tape.cut()
        self.tape.forget_previous()
        self.upset = None
        if self.rollback is not None:
            self.rollback.forget_module(layout)
