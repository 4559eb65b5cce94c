"""`whynan check --scheduler`: has the workers of a Dask cluster run the core's tasks."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

from whynan._boot.facts import describe_error, encodable
from whynan._check.worker import run_task
from whynan._refusal import RefusedError

# Takes the position of a task, its answer, and why there is none.
Receive = Callable[[int, bytes, str], None]
RunTasks = Callable[[list[bytes], Receive], None]

_CONNECT_SECONDS = 15
# Long enough for a cluster to start a worker, or to replace its last one.
_SECONDS_WITHOUT_WORKERS = 120
_POLL_SECONDS = 0.05


@contextmanager
def connected(address: str, paths: list[bytes]) -> Iterator[RunTasks]:
    try:
        from distributed import Client
    except ImportError as error:
        raise RefusedError("--scheduler needs Dask", "python -m pip install distributed") from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RefusedError(f"cannot reach a Dask scheduler at '{address}': {error}") from error
    with client:
        yield lambda tasks, receive: _run_tasks(client, tasks, paths, receive)


def _run_tasks(client: Any, tasks: list[bytes], paths: list[bytes], receive: Receive) -> None:
    from distributed import as_completed

    # The scheduler gives the tasks of a worker that died to another.
    futures = client.map(run_task, tasks, folder=os.getcwd(), paths=paths, pure=False)
    waiting = {future.key: position for position, future in enumerate(futures)}
    finished = as_completed(futures, loop=client.loop)
    last_sign_of_life = time.monotonic()
    while waiting:
        for future in finished.next_batch(block=False):
            receive(waiting.pop(future.key), *_outcome_of(future))
            last_sign_of_life = time.monotonic()
        time.sleep(_POLL_SECONDS)
        if time.monotonic() - last_sign_of_life > _SECONDS_WITHOUT_WORKERS:
            if not _has_workers(client):
                break
            last_sign_of_life = time.monotonic()
    for position in waiting.values():
        receive(position, b"", "the cluster has no workers")


def _outcome_of(future: Any) -> tuple[bytes, str]:
    from concurrent.futures import CancelledError

    try:
        return future.result(timeout=_SECONDS_WITHOUT_WORKERS), ""
    except (Exception, CancelledError) as error:
        return b"", encodable(f"the cluster could not scan it: {describe_error(error)}")


def _has_workers(client: Any) -> bool:
    try:
        return bool(client.nthreads())
    except Exception:  # The scheduler is gone too.
        return False
