"""Runs a command so that neither it nor whoever started whynan can tell the difference."""

from __future__ import annotations

import os
import resource
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Callable

HELD = frozenset(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
# Python ignores these for itself, and the child would inherit that.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


@contextmanager
def signals_held() -> Iterator[set[int]]:
    """Keep signals from ending whynan before it has reported. Gives the mask that it had before."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, the status would be lost.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, HELD)
    try:
        yield {int(number) for number in before}
    finally:
        # Those still pending were meant for a child that has ended.
        while signal.sigtimedwait(HELD, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def spawn(command: Sequence[str], environment: Mapping[str, str], mask: set[int]) -> int:
    return os.posix_spawnp(
        command[0], list(command), environment, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON
    )


def stop_with(number: int, is_still_wanted: Callable[[], bool]) -> None:
    """Returns when this process has been continued. Call it inside `signals_held`."""
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)  # It waits while it is blocked, and a SIGCONT cancels it.
    if is_still_wanted():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def die_of(number: int) -> None:
    """End as the child did: a shell loop stops for a process that SIGINT killed, not for 130."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the child's core dump.
    if number != signal.SIGKILL and number in signal.valid_signals():
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
