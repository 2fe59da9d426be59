"""The values that survive a cast, as bounds, so that one kernel serves every target."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes

TARGETS = (*dtypes.FLOATS, *dtypes.INTEGERS)


class Limits(NamedTuple):
    """Values from `low` to `high` do not overflow, and sizes up to `tiny` become 0."""

    low: np.generic
    high: np.generic
    tiny: np.generic


def working_dtype(dtype: str) -> str:
    """Return the dtype in which a kernel looks at these values, or at their parts."""
    if dtypes.is_inexact(dtype):
        return "float64" if dtypes.part_of(dtype) == "float64" else "float32"
    return "uint8" if dtype == "bool" else dtype


@functools.cache
def limits_of(dtype: str, target: str | None) -> Limits:
    """Return the limits of `target`, as scalars of a working dtype. None holds everything.

    >>> [float(each) for each in limits_of("float32", "float16")]
    [-65519.99609375, 65519.99609375, 2.9802322387695312e-08]
    """
    below: float
    above: float
    if target in dtypes.INTEGERS:
        # The cast drops the fraction.
        lowest, highest = dtypes.integer_range(target)
        below, above, tiny = 1 - lowest, highest + 1, _under(1, dtype)
    else:
        below = above = _first_to_overflow(target or "float64", dtype)
        # A tie goes to the even number, which is 0.
        tiny = float(_finfo(target).smallest_subnormal) / 2 if target else 0
    kind = np.dtype(dtype).type
    if dtype in dtypes.FLOATS:
        return Limits(-kind(_under(below, dtype)), kind(_under(above, dtype)), kind(tiny))
    lowest, highest = dtypes.integer_range(dtype)
    return Limits(kind(max(1 - below, lowest)), kind(min(above - 1, highest)), kind(0))


def _first_to_overflow(target: str, dtype: str) -> float:
    """Return the size from which values of `dtype` round to more than `target` holds."""
    limits = _finfo(target)
    largest = int(float(limits.max))
    step = 2 ** (largest.bit_length() - 1 - limits.nmant)
    tie = largest + step // 2
    if largest // step % 2:
        return tie
    # float8_e4m3fn ends on an even number, so the tie still rounds down to it.
    return (
        tie + 1
        if dtype in dtypes.INTEGERS
        else np.nextafter(np.dtype(dtype).type(tie), math.inf).item()
    )


def _under(bound: float, dtype: str) -> float:
    """Return the largest finite value of a float dtype that is below a positive bound."""
    if dtype not in dtypes.FLOATS:
        return 0
    kind = np.dtype(dtype).type
    nearest = kind(min(bound, float(np.finfo(kind).max)))
    # Python compares a float with an integer exactly.
    return float(nearest if float(nearest) < bound else np.nextafter(nearest, kind(0)))


def _finfo(dtype: str) -> Any:
    if dtype in ("float16", "float32", "float64"):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtypes.to_numpy(dtype))
