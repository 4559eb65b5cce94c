"""One row of the benchmark: a ratio with its spread, beside its target."""

from __future__ import annotations

import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, as the two were measured side by side."""
    return [one / other for one, other in zip(above, below)]


def print_row(
    label: str,
    values: Sequence[float],
    *,
    unit: str = "x",
    at_most: float | None = None,
    at_least: float | None = None,
    note: str = "",
) -> None:
    middle = statistics.median(values)
    # With many rounds the extremes show only the machine's noise, so the quartiles stand for them.
    low, *_, high = statistics.quantiles(values) if len(values) > 10 else sorted([*values] * 2)
    target = ""
    if at_most is not None:
        target = f"at most {at_most:g}: {'met' if middle <= at_most else 'MISSED'}"
    if at_least is not None:
        target = f"at least {at_least:g}: {'met' if middle >= at_least else 'MISSED'}"
    figure = f"{middle:.4g}{unit} ({low:.4g} to {high:.4g})"
    print(f"{label:<52}{figure:<30}{target:<22}{note}".rstrip(), flush=True)


@contextmanager
def pinned(count: int) -> Iterator[None]:
    """Keep this process, and those that it starts, to the same few cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[-count:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
