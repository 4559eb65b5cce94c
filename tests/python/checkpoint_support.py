"""What the tests of checkpoints share."""

from __future__ import annotations

import random

import numpy as np
import pytest

import whynan


def assert_healthy(*paths):
    __tracebackhide__ = True
    report = whynan.check(*paths)
    assert (report.verdict, report.findings) == ("healthy", []), str(report)
    return report


def cause_in(path, rule):
    __tracebackhide__ = True
    report = whynan.check(path)
    assert report.verdict == "failing", str(report)
    assert (report.findings[0]["rule"], report.findings[0]["role"]) == (rule, "cause"), str(report)
    return report.findings[0]


def spoilt_matrix(dtype="f4"):
    """Several pieces long, as the readers see it."""
    matrix = np.random.default_rng(0).normal(0.5, 1, (700, 400)).astype(dtype)
    matrix[410, 3], matrix[420, 5], matrix[421, :2], matrix[5, :7] = np.nan, np.inf, -np.inf, 0
    return matrix


def assert_numpy_statistics(finding, array):
    __tracebackhide__ = True
    with np.errstate(invalid="ignore"):
        array = np.asarray(array, "f8")
    finite = array[np.isfinite(array)]
    expected = {
        "shape": str(list(array.shape)),
        "values": array.size,
        "nan": np.isnan(array).sum(),
        "pos_inf": np.isposinf(array).sum(),
        "neg_inf": np.isneginf(array).sum(),
        "zeros": (array == 0).sum(),
        "min": finite.min(),
        "max": finite.max(),
        "mean": pytest.approx(finite.mean(), rel=1e-12),
    }
    assert {key: finding["facts"][key] for key in expected} == expected


def assert_every_cut_is_found(file, path=None, cuts=40):
    """And that no flipped byte crashes the reader."""
    __tracebackhide__ = True
    whole, dice = file.read_bytes(), random.Random(0)
    for size in [0, 1, 9, len(whole) - 1, *(dice.randrange(len(whole)) for _ in range(cuts))]:
        file.write_bytes(whole[:size])
        report = whynan.check(path or file)
        rules = [finding["rule"] for finding in report.findings]
        assert rules in (["file/truncated"], ["file/corrupt"]), f"at {size}: {report}"
        flipped = bytearray(whole)
        flipped[size] ^= 1 << dice.randrange(8)
        file.write_bytes(flipped)
        whynan.check(path or file)
    file.write_bytes(whole)
    assert_healthy(path or file)


def flip_within(file, values):
    """Change the last bit of the first of `values`, which leaves an ordinary number."""
    content = bytearray(file.read_bytes())
    content[content.index(np.asarray(values).tobytes())] ^= 1
    file.write_bytes(content)
