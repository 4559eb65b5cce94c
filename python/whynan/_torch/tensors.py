"""Measures torch tensors, whatever their device, layout or class."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from whynan import _core
from whynan._stats import stats
from whynan._torch import private

Positions = list[list[int]]

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_POSITIONS = 4096
HALVES = (torch.float16, torch.bfloat16)


def peaks(tensors: Sequence[torch.Tensor]) -> list[float]:
    """The largest magnitude of each: NaN or inf if it holds one."""
    try:
        found = _core.peaks_of_tensors(tensors, _PLAIN, private.to_dlpack)
    except (BufferError, RuntimeError, TypeError):
        found = None  # Sparse, complex or quantised.
    return _peaks_by_torch(tensors) if found is None else found


def peak(tensor: torch.Tensor) -> float:
    return peaks((tensor,))[0]


def is_bad(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and not math.isfinite(peak(tensor))


def is_on_accelerator(tensor: torch.Tensor) -> bool:
    """Whether reading it makes the host wait."""
    return not tensor.is_cpu


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_torchs or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError))


def _peaks_by_torch(tensors: Sequence[torch.Tensor]) -> list[float]:
    """Reduces on each device, and waits for it once."""
    found = [0.0] * len(tensors)
    groups: dict[torch.device, dict[int, torch.Tensor]] = {}
    for position, tensor in enumerate(tensors):
        values = _real_values(tensor)
        if values is not None and values.numel() > 0:
            groups.setdefault(values.device, {})[position] = values
    for group in groups.values():
        largest = torch.stack(private.largest_magnitudes(list(group.values())))
        for position, magnitude in zip(group, largest.tolist()):
            found[position] = magnitude
    return found


def _real_values(tensor: torch.Tensor) -> torch.Tensor | None:
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_nested:
        tensor = tensor.values()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.is_quantized or not is_readable(tensor):
        return None
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.is_floating_point() and tensor.element_size() > 1 else tensor.float()


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether it is dense, and its elements are there: not meta, fake, wrapped or freed."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    try:
        return tensor.numel() == 0 or tensor.untyped_storage().data_ptr() != 0
    except (RuntimeError, NotImplementedError):
        return False


def stats_of(tensor: torch.Tensor) -> _core.Stats:
    if is_readable(tensor):
        return stats(tensor)
    values = _real_values(tensor)
    return _core.Stats() if values is None else stats(values)


def has_bad(summary: _core.Stats) -> bool:
    return summary.first_bad >= 0


def dtype_of(dtype: object) -> _core.DType:
    """For a torch or NumPy type. One that the core does not know counts as float32."""
    return _core.DType.__members__.get(str(dtype).removeprefix("torch."), _core.DType.float32)


def value_of(tensor: torch.Tensor) -> _core.Value:
    value = _core.Value(dtype=dtype_of(tensor.dtype), stats=stats_of(tensor))
    if not tensor.is_nested:
        value.shape = list(tensor.shape)
    if has_bad(value.stats) and is_readable(tensor) and tensor.element_size() > 1:
        value.bad_positions = positions_of(~torch.isfinite(tensor))
    return value


def value_of_number(number: float) -> _core.Value:
    return _core.Value(
        provenance=_core.Provenance.CONSTANT, dtype=_core.DType.float64, stats=stats(float(number))
    )


def positions_of(marked: torch.Tensor) -> Positions:
    positions = []
    for axis, size in enumerate(marked.shape):
        along = marked.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten()
        positions.append(along.tolist() if len(along) <= _MOST_POSITIONS else [])
    return positions


def row_peaks(tensor: torch.Tensor, axis: int) -> list[float]:
    if not tensor.is_floating_point() or tensor.numel() == 0 or not is_readable(tensor):
        return []
    rows = tensor.detach().movedim(axis, 0).reshape(tensor.shape[axis], -1)
    largest: list[float] = rows.nan_to_num(0, 0, 0).abs().amax(1).tolist()
    return largest


def are_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Equal but for the last digits, with NaN equal to NaN."""
    if one.shape != other.shape or one.dtype != other.dtype or one.device != other.device:
        return False
    if not (is_readable(one) and is_readable(other)):
        return False
    return torch.allclose(one.detach(), other.detach(), rtol=1e-5, atol=0, equal_nan=True)
