"""Compare `whynan precision --fix` with onnxconverter-common's automatic mixed precision.

Each tool sees one batch. What it writes is then run on real float16 kernels, on that batch and on
one that it has not seen, and works if both are within 2% of the original in float32.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import half_kernels
import numpy as np
import onnx
from precision_models import MODELS, Arrays, Exported

import whynan
from whynan._precision.libraries import load

TOLERANCE = 0.02
COLUMNS = "{:<10}{:<22}{:>9}{:>8}{:>14}{:>9}{:>9}{:>7}"

# Writes the repaired model, and returns how many trial runs that took.
Tool = Callable[[Path, Arrays, Path], int]


def with_whynan(model: Path, inputs: Arrays, fixed: Path) -> int:
    report = whynan.precision(model, inputs, fix=fixed)
    return max((it.get("facts", {}).get("trials", 0) for it in report.findings), default=0)


def with_converter(model: Path, inputs: Arrays, fixed: Path) -> int:
    load("onnxruntime").set_default_logger_severity(4)
    convert = load("onnxconverter_common.auto_mixed_precision").auto_convert_mixed_precision

    def is_close(expected: Any, results: Any) -> bool:
        return half_kernels.Run(results).error(half_kernels.Run(expected)) <= TOLERANCE

    with contextlib.redirect_stdout(io.StringIO()) as printed, np.errstate(all="ignore"):
        result = convert(onnx.load(model), inputs, is_close, keep_io_types=True)
    onnx.save(result, fixed)
    return printed.getvalue().count("Running attempt")


TOOLS: dict[str, Tool] = {"whynan": with_whynan, "onnxconverter-common": with_converter}


def timed(tool: str, model: Path, inputs: Arrays, fixed: Path) -> tuple[float, int]:
    load("onnxruntime")
    start = time.perf_counter()
    try:
        trials = TOOLS[tool](model, inputs, fixed)
    except Exception as error:  # Not all of ONNX Runtime's errors can be pickled.
        raise RuntimeError(f"{type(error).__name__}: {error}") from None
    return time.perf_counter() - start, trials


def judged(exported: Exported, model: onnx.ModelProto, *, all_half: bool = False) -> list[str]:
    original, errors = onnx.load(exported.path), []
    for feeds in (exported.inputs, exported.unseen):
        run = half_kernels.run(model, feeds, all_half=all_half)
        errors.append(run.error(half_kernels.run(original, feeds)))
    shown = [f"{error:.2%}" if np.isfinite(error) else "NaN" for error in errors]
    works = "yes" if max(errors) <= TOLERANCE else "no"
    return [f"{run.wide_nodes} of {run.float_nodes}", *shown, works]


def row_of(name: str, exported: Exported, tool: str, limit: float) -> str:
    fixed = exported.path.with_suffix(f".{tool}.onnx")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        job = pool.apply_async(timed, (tool, exported.path, exported.inputs, fixed))
        try:
            seconds, trials = job.get(limit)
        except multiprocessing.TimeoutError:
            return f"{name:<10}{tool:<22}not done in {limit:.0f} s"
        except RuntimeError as error:
            return f"{name:<10}{tool:<22}fails: {' '.join(str(error).split())[:160]}"
    if not fixed.exists():
        return f"{name:<10}{tool:<22}wrote nothing"
    return COLUMNS.format(name, tool, f"{seconds:.1f}", trials, *judged(exported, onnx.load(fixed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--limit", type=float, default=600, help="seconds for one tool and model")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()}")
    print(
        COLUMNS.format("model", "tool", "seconds", "trials", "in fp32", "error", "unseen", "works")
    )
    for name in arguments.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            exported = MODELS[name](Path(folder))
            plain = judged(exported, onnx.load(exported.path), all_half=True)
            print(COLUMNS.format(name, "all in fp16", "", "", *plain), flush=True)
            for tool in TOOLS:
                print(row_of(name, exported, tool, arguments.limit), flush=True)


if __name__ == "__main__":
    main()
