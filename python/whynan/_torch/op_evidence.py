"""Looks closely at one op that failed: a bad element, the exact result, the ids out of range."""

from __future__ import annotations

import math
from typing import Any

import torch

from whynan import _core
from whynan._torch import tensors
from whynan._torch.trees import map_leaves

_LARGEST_REDONE = 1 << 26


def witness(output: torch.Tensor, operands: list[Any]) -> tuple[float, list[float]] | None:
    """One bad element of an element-wise op, and the operands that gave it."""
    if output.is_complex() or not tensors.is_readable(output):
        return None
    try:
        spread = [_spread_over(output, operand) for operand in operands]
    except RuntimeError:
        return None
    bad = ~torch.isfinite(output)
    from_finite, from_numbers = bad, bad
    for operand in spread:
        from_finite = from_finite & torch.isfinite(operand)
        from_numbers = from_numbers & ~torch.isnan(operand)
    for candidates in (
        from_finite & output.isnan(),
        from_finite,
        from_numbers & output.isnan(),
        bad,
    ):
        if candidates.any():
            place = torch.unravel_index(candidates.flatten().byte().argmax(), output.shape or (1,))
            picked = [float(torch.atleast_1d(each)[place].real) for each in (output, *spread)]
            return picked[0], picked[1:]
    return None


def _spread_over(output: torch.Tensor, operand: Any) -> torch.Tensor:
    if not isinstance(operand, torch.Tensor):
        operand = torch.tensor(operand, dtype=torch.float64)
    return operand.to(output.device).expand(output.shape)  # type: ignore[no-any-return]


def exact_peak(function: Any, args: Any, kwargs: Any, output: torch.Tensor) -> float | None:
    """The op's largest result in float64."""
    if output.dtype == torch.float64 or output.numel() > _LARGEST_REDONE:
        return None

    def widened(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(torch.float64, copy=True) if item.is_floating_point() else item.clone()
        return torch.float64 if getattr(item, "is_floating_point", False) is True else item

    args = map_leaves(widened, torch.Tensor, [widened(item) for item in args])
    try:
        result = function(*args, **{name: widened(item) for name, item in kwargs.items()})
    except (RuntimeError, TypeError, ValueError):
        return None
    first = result[0] if isinstance(result, (tuple, list)) else result
    peak = tensors.peak(first) if isinstance(first, torch.Tensor) else math.nan
    return None if math.isnan(peak) else peak


def violation(name: str, arguments: dict[str, Any]) -> tuple[torch.Tensor, _core.Violation] | None:
    """The argument that holds an id or a target out of range, if one does."""
    for tensor, low, high, allowed in _ranges(name, arguments):
        outside = ((tensor < low) | (tensor > high)) & torch.isfinite(tensor)
        if allowed is not None:
            outside &= tensor != allowed
        if outside.any():
            found = tensor[outside]
            # Between the values of a resampled mask, the farthest is the one that was stored.
            example = found[(found - 0.5).abs().argmax()] if found.is_floating_point() else found[0]
            return tensor, _core.Violation(
                low=float(low),
                high=float(high),
                example=float(example),
                count=int(outside.sum()),
                positions=tensors.positions_of(outside),
            )
    return None


def _ranges(name: str, arguments: dict[str, Any]) -> list[tuple[torch.Tensor, int, int, Any]]:
    first = next(iter(arguments.values()), None)
    if not isinstance(first, torch.Tensor) or first.dim() == 0:
        return []
    if name == "nll_loss":
        classes = first.shape[min(1, first.dim() - 1)]
        return [(arguments["target"], 0, classes - 1, arguments.get("ignore_index", -100))]
    if name.startswith("binary_cross_entropy") and "backward" not in name:
        return [(arguments["target"], 0, 1, None)]
    if name.startswith("embedding") and "weight" in arguments:
        return [(arguments["indices"], 0, len(arguments["weight"]) - 1, None)]
    if name == "one_hot":
        classes = arguments.get("num_classes", arguments.get("1", -1))
        return [(first, 0, classes - 1 if classes > 0 else int(first.max()), None)]
    if isinstance(arguments.get("index"), torch.Tensor) and "dim" in arguments:
        return [(arguments["index"], 0, first.shape[arguments["dim"]] - 1, None)]
    if name in ("index", "index_put"):
        return [
            (index, -size, size - 1, None)
            for index, size in zip(arguments["indices"], first.shape)
            if index is not None and index.dtype in (torch.int64, torch.int32)
        ]
    return []
