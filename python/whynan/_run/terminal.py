"""Job control for a script that makes a process group of its own, as `timeout` does.

In a shell's job that call changes nothing, as the script leads the job's group already. Under
whynan it takes the script out of the group that has the terminal, so the terminal has to follow.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def pass_terminal(owner: int, heir: int) -> bool:
    """Whether group `owner` had the terminal, and group `heir` has it now."""
    with suppress(OSError), _terminal() as terminal:
        if os.tcgetpgrp(terminal) == owner:
            os.tcsetpgrp(terminal, heir)
            return True
    return False


@contextmanager
def _terminal() -> Iterator[int]:
    descriptor = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
