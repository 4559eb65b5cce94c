"""Exceptions, which matter only if the script ends with one, and weights that went bad unseen."""

from __future__ import annotations

from typing import NamedTuple

from whynan._boot.facts import describe_error
from whynan._core import Excuse, Harm
from whynan._torch import tensors
from whynan._torch.incident import Incident
from whynan._torch.loading import Load
from whynan._torch.recording import Aim, Recording, record, record_ending
from whynan._torch.sources import current_site
from whynan._torch.tape import Entry
from whynan._torch.training import Training


class _Failure(NamedTuple):
    error_id: int  # The exception itself would keep its frames, and their tensors, alive.
    serial: int | None
    incident: Incident


class EndingCheck:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._failure: _Failure | None = None

    def call_failed(self, entry: Entry, error: Exception) -> None:
        if not tensors.is_out_of_memory(error):
            aim = Aim.GRADIENTS if entry.kind.is_backward else Aim.ERROR
            recording = record(self._training.tape, aim, [entry])
            incident = self._training.incident(Harm.ERROR, recording, entry.site)
            incident.error = describe_error(error)
            self._failure = _Failure(id(error), entry.serial, incident)

    def loading_failed(self, load: Load, error: Exception) -> None:
        if load.is_reloadable:
            incident = self._training.incident(Harm.LOADING, load, current_site())
            incident.error = describe_error(error)
            self._failure = _Failure(id(error), None, incident)

    def forget(self) -> None:
        """The script has gone on."""
        self._failure = None

    def finish(self, error: BaseException | None) -> None:
        training, failure = self._training, self._failure
        has_failed = error is not None and not isinstance(error, KeyboardInterrupt)
        if failure is not None and failure.error_id in _ids_in_chain(error):
            training.investigate(failure.incident)
        elif failure is not None and self._is_last(failure):
            failure.incident.excuse = None if has_failed else Excuse.CAUGHT
            training.investigate(failure.incident)
        elif error is not None and has_failed:
            incident = training.incident(Harm.ERROR, record_ending(training.tape), None)
            incident.error = describe_error(error)
            training.investigate(incident)
        spoiled = training.weights.spoiled_unseen()
        if spoiled is not None:
            incident = training.incident(Harm.WEIGHTS, None, None)
            incident.tensor = spoiled
            training.investigate(incident)

    def finish_without_device(self, error: BaseException | None) -> None:
        """The error comes some calls after the one that is at fault."""
        training = self._training
        calls = [*training.tape.current.entries]
        if self._failure is not None and isinstance(self._failure.incident.subject, Recording):
            calls += self._failure.incident.subject.entries
        forward = [each for each in calls if not each.kind.is_backward and each.written is None]
        incident = training.incident(Harm.ERROR, record(training.tape, Aim.ERROR, forward), None)
        incident.error = "a device-side assert" if error is None else describe_error(error)
        training.investigate(incident)

    def _is_last(self, failure: _Failure) -> bool:
        """A script may catch the exception, print it and end."""
        if failure.serial is None or failure.incident.step != self._training.step:
            return False
        latest = self._training.tape.current.entries[-1:]
        return all(entry.serial < failure.serial for entry in latest)


def _ids_in_chain(error: BaseException | None) -> set[int]:
    ids: set[int] = set()
    while error is not None and id(error) not in ids:
        ids.add(id(error))
        error = error.__cause__ or error.__context__
    return ids
