"""Keeps the script's signal handlers out of a diagnosis, and their exceptions out of whynan."""

from __future__ import annotations

import ctypes
import inspect
import signal
import threading
import time
from contextlib import ExitStack
from types import FrameType
from typing import Any

_LIBC = ctypes.CDLL(None)
_SIZE_OF_A_SIGACTION = 512  # More than any platform needs.
# These come again and again, and do not ask the script to end.
_ROUTINE = (signal.SIGCHLD, signal.SIGWINCH, signal.SIGPROF, signal.SIGVTALRM, signal.SIGCONT)
_SECONDS_OF_GRACE = 2.0


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def action_of(number: int) -> Any:
    """What the system does on this signal. A C library may have changed it behind Python's back."""
    action = ctypes.create_string_buffer(_SIZE_OF_A_SIGACTION)
    _LIBC.sigaction(number, None, action)
    return action


def set_handler(number: int, handler: Any, action: Any) -> None:
    signal.signal(number, handler)
    _LIBC.sigaction(number, action, None)


class HeldSignals:
    """A handler that ran amid an experiment might save a tried fix, and its exit would be lost."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._arrivals: dict[int, float] = {}

    def hold(self) -> None:
        for number in signal.valid_signals() if is_main_thread() else ():
            handler = signal.getsignal(number)
            if callable(handler):
                self._handlers[number] = handler
                set_handler(number, self._note, action_of(number))

    def is_urgent(self) -> bool:
        since = time.monotonic() - _SECONDS_OF_GRACE
        return any(at < since for number, at in [*self._arrivals.items()] if number not in _ROUTINE)

    def release(self) -> None:
        handlers, self._handlers = self._handlers, {}
        # If one step raises, the others are still taken. They are taken from the last to the first.
        with ExitStack() as steps:
            steps.callback(self._deliver, handlers)
            for number, handler in handlers.items():
                steps.callback(set_handler, number, handler, action_of(number))

    def _note(self, number: int, _: FrameType | None) -> None:
        self._arrivals.setdefault(number, time.monotonic())

    def _deliver(self, handlers: dict[int, Any]) -> None:
        if self._arrivals:
            number = next(iter(self._arrivals))
            del self._arrivals[number]
            try:
                handlers[number](number, inspect.currentframe())
            finally:
                self._deliver(handlers)


def is_from_signal_handler(error: BaseException) -> bool:
    """Such an exception, a timeout say, is the script's, whichever frame the signal interrupted.

    A handler is told by its last two arguments: a number, and the frame that it was called from.
    """
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        interrupted, traceback = traceback.tb_frame, traceback.tb_next
        found = inspect.getargvalues(traceback.tb_frame)
        given = [found.locals.get(name) for name in found.args]
        rest = found.locals.get(found.varargs or "")
        given += rest if isinstance(rest, tuple) else ()
        for number, frame in zip(given, given[1:]):
            if frame is interrupted and isinstance(number, int):
                return True
    return False
