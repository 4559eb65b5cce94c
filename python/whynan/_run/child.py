"""Runs a command so that neither it nor whoever started whynan can tell the difference."""

from __future__ import annotations

import os
import resource
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

# The signals that a user or a job scheduler sends to end a training, or to ask for a checkpoint.
_FORWARDED = frozenset(
    {
        signal.SIGHUP,
        signal.SIGINT,
        signal.SIGQUIT,
        signal.SIGABRT,
        signal.SIGUSR1,
        signal.SIGUSR2,
        signal.SIGALRM,
        signal.SIGTERM,
        signal.SIGWINCH,
    }
)
_AWAITED = _FORWARDED | {signal.SIGCHLD}
# Python ignores these for itself, and the child would inherit that.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SI_KERNEL = 0x80


@contextmanager
def signals_held() -> Iterator[set[int]]:
    """Keep signals from ending whynan before it has reported. Gives the mask that it had before."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        yield {int(number) for number in before}
    finally:
        # Those still pending were meant for a child that has ended.
        while signal.sigpending() & _AWAITED:
            signal.sigwait(_AWAITED)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def spawn(command: Sequence[str], environment: Mapping[str, str], mask: set[int]) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, the status would be lost.
    return os.posix_spawnp(
        command[0], list(command), environment, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON
    )


def wait_for(child: int) -> int:
    """Forward signals until the child ends. Gives its status, or minus the signal that killed it.

    Call it inside `signals_held`.
    """
    while True:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        received = signal.sigwaitinfo(_AWAITED)
        if received.si_signo in _FORWARDED and not _child_has_it_too(received, child):
            os.kill(child, received.si_signo)


def _child_has_it_too(received: signal.struct_siginfo, child: int) -> bool:
    if received.si_code != _SI_KERNEL:
        return received.si_pid == child
    # A terminal signals its whole foreground group, but tells only the leader of a hang-up.
    if received.si_signo == signal.SIGHUP:
        return os.getsid(0) != os.getpid()
    return received.si_signo != signal.SIGALRM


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
