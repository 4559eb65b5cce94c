"""The error behind exit status 2."""

from __future__ import annotations


class RefusedError(Exception):
    """A job that whynan cannot do, for a reason that the user can put right."""

    def __init__(self, problem: str, hint: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.hint = hint
