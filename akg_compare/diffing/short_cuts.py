"""Cheaper kernels for large arrays that turn out to be equal, or at least finite."""

import cmath
import math
from collections.abc import Sequence
from typing import Any

from akg_compare import dtypes
from akg_compare.diffing import kernels
from akg_compare.diffing.operands import Operands
from akg_compare.ir.differences import FINITE_FIGURES, Figures, Sums

# Under this many elements, they would not repay their compiling.
LARGE = 1 << 15
_FEW_SAMPLES, _SOME_SAMPLES, _MOST_SAMPLES = 8, 32, 1024
_NO_PLACE = 0, 0, 0
_ALL_EQUAL = Figures[Any](0, 0, 0, 0, 0, _NO_PLACE, _NO_PLACE, _NO_PLACE, finite=(1, 0, 0))


def assumes_finite(size: int, types: Sequence[str]) -> bool:
    """Say whether arrays on the host that differ are first taken to be finite."""
    return size >= LARGE and any(map(dtypes.is_inexact, types))


def results_of(pair: Operands) -> tuple[Figures[Any], Sums[Any]] | None:
    """Return what the general kernel would, or None if only that can tell."""
    if not pair.are_arrays or (size := pair.actual.size) < LARGE:
        return None
    # Neither kernel can tell with a mask of -inf, or a layer that has turned to NaN.
    if not all(cmath.isfinite(n) for each in pair[:2] for n in _sample(each, _SOME_SAMPLES)):
        return None
    if _look_equal(pair.actual, pair.expected):
        unequal, squares = map(float, kernels.equal_figures.call(None, None, *pair[:2]))
        if not math.isfinite(squares):
            return None
        if not unequal:
            imaginary = 0.0 if any(each in dtypes.COMPLEX for each in pair.dtypes) else None
            return _ALL_EQUAL, Sums[Any](size, 0.0, 0.0, 0.0, squares, squares, squares, imaginary)
    if not assumes_finite(size, pair.dtypes) or math.isinf(pair.rtol):
        return None
    given = kernels.finite_figures.call(None, None, *pair[:4])
    results = [each.tolist() for each in given if each.dtype != "uint32"]
    sums = Sums(size, *results[len(FINITE_FIGURES) :])
    if not math.isfinite(sums.actual_squares + sums.expected_squares):
        return None
    return _ALL_EQUAL._replace(**dict(zip(FINITE_FIGURES, results, strict=False))), sums


def _look_equal(actual: Any, expected: Any) -> bool:
    counts = _FEW_SAMPLES, min(actual.size >> 10, _MOST_SAMPLES)
    return all(_sample(actual, count) == _sample(expected, count) for count in counts)


def _sample(array: Any, count: int) -> list[Any]:
    """A sample only chooses the kernel to try first. An odd step meets every column."""
    return list(array.flat[:: array.size // count | 1].tolist())
