"""Cheaper kernels: for a verdict alone, and for large arrays that are equal, or at least finite."""

import cmath
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.api.extension import Array, Column, Rule, Spec, dtype_name, read
from akg_compare.errors import ShapeError
from akg_compare.verify.tensors import kernels
from akg_compare.verify.tensors.differences import (
    BFLOAT16_FILL,
    FAILS,
    FINITE_FIGURES,
    SIZABLE_FROM,
    UNEQUAL,
    Figures,
    Sums,
    Totals,
    has_ceiling,
)
from akg_compare.verify.tensors.extras import NEAR_FILL
from akg_compare.verify.tensors.operands import Operands

# Smaller arrays are not worth compiling these kernels for.
LARGE = 1 << 15
_FEW_SAMPLES, _SOME_SAMPLES, _MOST_SAMPLES = 8, 32, 1024
_REAL_FLOATS = {*dtypes.FLOATS, *dtypes.FNUZ}
_NO_PLACE = 0, 0, 0
_ALL_EQUAL = Figures[Any](0, 0, 0, 0, 0, _NO_PLACE, _NO_PLACE, _NO_PLACE, (1, 0, 0), peak=0)


def assumes_finite(size: int, types: Sequence[str]) -> bool:
    """Say whether arrays that differ are first taken to be finite."""
    return size >= LARGE and any(map(dtypes.is_inexact, types))


def usual_kernel(
    specs: Sequence[object], options: dict[str, object], on_gpu: bool
) -> tuple[Rule, bool | None, tuple[Spec | float, ...]]:
    """Return the kernel that does most of a `diff` of such tensors, for `tune`."""
    match specs:
        case [Spec() as one, Spec() as other] if str(one.shape) == str(other.shape):
            inputs = one, other, 1e-5, 1e-8
        case _:
            raise ShapeError("diff takes two specs of one shape")
    size = math.prod(each for each in one.shape if isinstance(each, int))
    if assumes_finite(size, (one.dtype, other.dtype)):
        return kernels.finite_figures_on_gpu if on_gpu else kernels.finite_figures, None, inputs
    return kernels.figures, True if options.get("equal_nan") else None, inputs


def passes(pair: Operands) -> bool:
    """Say whether two plain tensors surely pass. Tiny ones that differ need a report."""
    given, expected = (pair.equal_nan or None, None, *pair[:4]), pair.expected
    # One element is usually enough to rule the cap out, and this kernel stops at a mismatch.
    last = expected.item(-1) if type(expected) is np.ndarray and expected.size else 0
    if not (pair.has_default_atol and pair.atol) or SIZABLE_FROM <= abs(last.real) < math.inf:
        return not read(kernels.any_mismatch.call(*given)[0])
    return read(kernels.verdict.call(*given)[0]) not in (FAILS, UNEQUAL)


def results_of(pair: Operands) -> Totals | None:
    """Return what the general kernel would, or None if only that can tell."""
    if not isinstance(pair.actual, np.ndarray) or pair.actual.size < LARGE or not pair.are_arrays:
        return None
    sample = [n for each in pair[:2] for n in _sample(each, _SOME_SAMPLES)]
    # Neither kernel can tell with a mask of -inf, or a layer that has turned to NaN.
    if not all(map(cmath.isfinite, sample)):
        return None
    if _can_fill(pair) and max(map(abs, sample)) >= -BFLOAT16_FILL:
        return _results(pair, True)
    return retried_for_fill(pair, functools.partial(_results, pair))


def may_be_finite(pair: Operands) -> bool:
    """Say whether a pair with a baseline or a mask is first taken to be finite, with no fills."""
    given = [each for each in (*pair[:2], pair.baseline) if each is not None]
    if any(isinstance(n, Column) or dtype_name(n, "it") not in dtypes.FLOATS for n in given):
        return False
    if math.prod(pair.actual.shape) < LARGE or math.isinf(pair.rtol):
        return False
    sample = _sample(pair.expected, _SOME_SAMPLES) if pair.are_arrays else ()
    return all(abs(each) < NEAR_FILL for each in sample)


def if_finite_and_unequal(pair: Operands, results: Sequence[Any], size: int) -> Totals | None:
    """As `if_finite`, after `may_be_finite`. With no error, it cannot name a pair that was kept."""
    types = (dtype_name(each, "it") for each in pair[:2])
    found = if_finite(results[has_ceiling(*types) :], size)
    is_right = found and found[0].relative[0] and pair.magnitude(found[0].peak) < NEAR_FILL
    return found if is_right else None


def _can_fill(pair: Operands) -> bool:
    return _REAL_FLOATS.issuperset(pair.dtypes)


def retried_for_fill(pair: Operands, run: Callable[[bool], Totals | None]) -> Totals | None:
    """Run without `has_fill`, and then with it if some pair is equal and some value is as large."""
    if not (found := run(False)) or found[0].unequal == math.prod(pair.actual.shape):
        return found
    is_large = pair.magnitude(found[0].peak) >= -BFLOAT16_FILL
    return run(True) if is_large and _can_fill(pair) else found


def _results(pair: Operands, has_fill: bool) -> Totals | None:
    size = pair.actual.size
    if _look_equal(pair.actual, pair.expected):
        unequal, squares, peak = map(
            read, kernels.equal_figures.call(has_fill or None, None, *pair[:2])
        )
        if not math.isfinite(squares):
            return None
        if not unequal:
            imaginary = 0.0 if any(each in dtypes.COMPLEX for each in pair.dtypes) else None
            sums = Sums(size, 0.0, 0.0, 0.0, squares, squares, squares, imaginary)
            return _ALL_EQUAL._replace(peak=peak), sums
    if not assumes_finite(size, pair.dtypes) or math.isinf(pair.rtol):
        return None
    given = kernels.finite_figures.call(has_fill or None, None, *pair[:4])
    return if_finite([each.tolist() for each in given if each.dtype != "uint32"], size)


def if_finite(results: Sequence[Any], size: int) -> Totals | None:
    """Return the results of `finite_figures` as the general kernel's, if they are right."""
    sums = Sums(size, *results[len(FINITE_FIGURES) :])
    if not math.isfinite(sums.actual_squares + sums.expected_squares):
        return None
    relative, mismatches, unequal, ulp, absolute, peak = results[: len(FINITE_FIGURES)]
    records = absolute, relative, _NO_PLACE, _ALL_EQUAL.finite
    return Figures(mismatches, 0, 0, unequal, ulp, *records, peak), sums


def _look_equal(actual: Array, expected: Array) -> bool:
    counts = _FEW_SAMPLES, min(actual.size >> 10, _MOST_SAMPLES)
    return all(_sample(actual, count) == _sample(expected, count) for count in counts)


def _sample(array: Array, count: int) -> list[Any]:
    """A sample only chooses the kernel to try first. An odd step meets every column."""
    return list(array.flat[:: array.size // count | 1].tolist())
