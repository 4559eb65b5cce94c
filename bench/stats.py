"""Time whynan's statistics and its finite scan beside NumPy and PyTorch, on one thread."""

from __future__ import annotations

import timeit
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

import whynan
from whynan import _core

SIZES = (65_536, 16_777_216)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SMALL_TENSORS = 200


def microseconds(work: Callable[[], object]) -> float:
    """The best of several rounds of about 20 ms, which leaves out other load on the machine."""
    calls = max(1, int(0.02 / timeit.timeit(work, number=1)))
    return min(timeit.repeat(work, number=calls, repeat=5)) / calls * 1e6


def numpy_stats(array: npt.NDArray[np.float32]) -> tuple[object, ...]:
    """The least that NumPy must do for the fields of `Stats` when all is finite."""
    smallest = np.abs(array).min(where=array != 0, initial=np.inf)
    zeros = array.size - np.count_nonzero(array)
    return array.min(), array.max(), array.mean(dtype=np.float64), zeros, smallest


def torch_stats(tensor: torch.Tensor) -> tuple[object, ...]:
    zero = tensor == 0
    smallest = tensor.abs().masked_fill_(zero, torch.inf).min()
    return tensor.aminmax(), tensor.mean(), zero.count_nonzero(), smallest


def print_row(label: str, *works: Callable[[], object] | None) -> None:
    cells = ("-" if work is None else f"{microseconds(work):,.1f}" for work in works)
    print(f"{label:<22}" + "".join(f"{cell:>15}" for cell in cells), flush=True)


def print_heading(title: str, *columns: str) -> None:
    print(f"\n{title:<22}" + "".join(f"{column:>15}" for column in columns))


def time_stats(label: str, tensor: torch.Tensor) -> None:
    in_numpy = tensor.dtype != torch.bfloat16
    print_row(
        label,
        lambda: whynan.stats(tensor),
        (lambda: numpy_stats(tensor.numpy())) if in_numpy else None,
        lambda: torch_stats(tensor),
    )


def time_scan(label: str, tensor: torch.Tensor) -> None:
    in_numpy = tensor.dtype != torch.bfloat16
    print_row(
        label,
        lambda: _core.peak(to_dlpack(tensor)),
        (lambda: np.isfinite(tensor.numpy()).all()) if in_numpy else None,
        lambda: tensor.isfinite().all(),
        tensor.sum,
    )


def time_overhead() -> None:
    tensors = [torch.randn(4, 4) for _ in range(SMALL_TENSORS)]
    capsules = [to_dlpack(tensor) for tensor in tensors]
    works: dict[str, Callable[[], object]] = {
        "peaks of capsules": lambda: _core.peaks(capsules),
        "to_dlpack and peaks": lambda: _core.peaks([to_dlpack(tensor) for tensor in tensors]),
        "whynan.stats": lambda: [whynan.stats(tensor) for tensor in tensors],
        "torch isfinite": lambda: [bool(tensor.isfinite().all()) for tensor in tensors],
    }
    print_heading("per 4 x 4 tensor", "µs")
    for label, work in works.items():
        print(f"{label:<22}{microseconds(work) / SMALL_TENSORS:>15.2f}")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tensors = {
        f"{str(dtype).removeprefix('torch.')} x {size:,}": torch.randn(size).to(dtype)
        for dtype in DTYPES
        for size in SIZES
    }
    print_heading("statistics, µs", "whynan", "NumPy", "torch")
    for label, tensor in tensors.items():
        time_stats(label, tensor)
    print_heading("finite scan, µs", "whynan", "NumPy isfinite", "torch isfinite", "torch sum")
    for label, tensor in tensors.items():
        time_scan(label, tensor)
    time_overhead()


if __name__ == "__main__":
    main()
