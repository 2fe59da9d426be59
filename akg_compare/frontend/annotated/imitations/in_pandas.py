"""The steps of pandas and xarray, where NaN and NaT are what is missing."""

import math
import sys
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated import nulls
from akg_compare.frontend.annotated.imitations.shared import (
    How,
    all_valid,
    arithmetic,
    as_numpy_does,
    as_scalar,
    count_valid,
    extreme_of,
    has_some,
    has_times,
    kind_of,
    or_nan,
    raising,
    total_of,
    without_nan,
)
from akg_compare.frontend.annotated.steps import as_annotated
from akg_compare.frontend.annotated.value import carrying, decline, meaning_of, valid_of, values_of
from akg_compare.frontend.spellings.common import cast, dtype_of, failing
from akg_compare.frontend.values import Traced, array, plain
from akg_compare.ir.ops import Fault


def skipping_nan(how: How, x: Any, axis: Any = None, *, ddof: Any = None) -> Any:
    if how.op == "count":
        return count_valid(without_nan(x), axis=axis)
    if how.op in ("max", "min"):
        best = extreme_of(how.op, without_nan(x), axis=axis)
        if kind_of(x) in "fmM":
            return or_nan(best)
        return best if axis is None else getattr(np, how.op)(x, axis=axis)
    if how.op in ("std", "var"):
        x = x if kind_of(x) in "fmM" else cast(x, "float64")
        return total_of(how._replace(op=f"nan{how.op}"), x, axis=axis, ddof=ddof)
    return total_of(how._replace(op=f"nan{how.op}"), x, axis=axis)


def place_skipping_nan(how: How, x: Any) -> Any:
    return getattr(np, how.op)(without_nan(x))


def on_whole_column(how: How, x: Any, axis: Any = None) -> Any:
    return getattr(np, how.op)(x, axis)


def pandas_floor_divide(how: How, one: Any, other: Any) -> Any:
    """A zero divisor makes the result float64, even one that lies under a null."""
    are_whole = "f" not in (kind_of(one), kind_of(other))
    if how.dtype in ("float16", "float32") or (are_whole and valid_of(other) is not None):
        decline("for float32 or an integer divisor with nulls, where the data decides the dtype")
    if not isinstance(other, Traced) and not np.all(other):
        decline("for the divisor 0")
    return arithmetic(how, one, other)


def pandas_compare(how: How, one: Any, other: Any) -> Any:
    return as_numpy_does(how, *(_parsed(*pair) for pair in ((one, other), (other, one))))


def _parsed(value: Any, beside: Any) -> Any:
    """pandas reads more kinds of text as a date than NumPy does, and some in another way."""
    if not isinstance(value, str):
        return value
    if kind_of(beside) != "M":
        decline("beside text")
    time, zone = sys.modules["pandas"].Timestamp(value), meaning_of(beside).zone
    if value.strip().lower() in ("now", "today") or not value[:4].isdigit():
        decline("beside text that does not start with a year")
    return as_annotated(time.tz_localize(zone.own) if zone and time.tz is None else time)


def pandas_clip(_: How, x: Any, lower: Any = None, upper: Any = None) -> Any:
    """A bound that is NaN is none, and bounds in the wrong order are swapped."""
    own = values_of(x)
    low, high = (None if n is None else as_scalar(n, x) for n in (lower, upper))
    if low is not None and high is not None:
        low, high = np.where(low > high, high, low), np.where(low > high, low, high)
    return carrying(clipped(own, low, high), all_valid(x))


def clipped(own: Any, low: Any, high: Any) -> Any:
    result = own if high is None else np.where(own > high, high, own)
    return result if low is None else np.where(own < low, low, result)


def pandas_isin(_: How, x: Any, values: Any) -> Any:
    """Numbers are compared exactly, NaN is found among NaN, and NA among NA."""
    has_na = False
    if type(values) in (list, tuple, set, frozenset) and not has_times(x):
        values = plain([*values])
        numbers = [each for each in values if each is not sys.modules["pandas"].NA]
        has_na, values = len(numbers) < len(values), members(numbers, dtype_of(values_of(x)))
    found = is_member(x, values)
    return found if valid_of(x) is None else np.where(x._valid, found, has_na)


def members(numbers: list[Any], dtype: str) -> Any:
    """Return those of some Python numbers that a dtype holds."""
    if not all(isinstance(each, int | float | np.integer | np.floating) for each in numbers):
        decline("but for a set of numbers")
    given = [each.item() if isinstance(each, np.generic) else each for each in numbers]
    if dtype in dtypes.FLOATS:
        if any(type(n) is int and abs(n) > 2**53 for n in given):
            decline("for integers that floats would round")
        with np.errstate(over="ignore"):
            held = [n for n in given if n != n or np.array(n, dtype).item() == n]
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        held = [int(n) for n in given if low <= n <= high and n == int(n)]
    return np.array(held, dtype)


def is_member(x: Any, values: Any) -> Any:
    values = as_annotated(list(values)) if isinstance(values, set | frozenset) else values
    values = np.stack(values) if isinstance(values, list | tuple) and has_times(*values) else values
    values = values if isinstance(values, Traced) else array(values)
    own, kinds = nulls.known(x), kind_of(x) + kind_of(values)
    if valid_of(values) is not None or (kinds == "if" and dtypes.itemsize(dtype_of(own)) == 8):
        decline("for a set that has nulls, or floats beside 64-bit integers")
    if kinds == "ii" and dtype_of(values) == "uint64" != dtype_of(own):
        decline("for a set of uint64 beside other integers")
    if has_times(x, values):
        if not np.can_cast(values.dtype, own.dtype, "safe") or kinds[0] != kinds[1]:
            decline("for a set of another kind, or of finer times")
    elif kinds == "fi":
        narrow = cast(values, dtype_of(own))
        values = narrow[cast(narrow, dtype_of(values)) == values]
    found = np.isin(own, values)
    return found | (np.isnan(own) & np.isnan(values).any()) if kinds[0] in "fmM" else found


def pandas_astype(how: How, x: Any, dtype: Any) -> Any:
    own, valid = values_of(x), valid_of(x)
    is_numpys = isinstance(how.model.dtype, np.dtype)
    if has_times(x) or how.meaning or (valid is not None and is_numpys and how.dtype[0] != "f"):
        decline("for times, or for nulls in a dtype that has none")
    if not is_numpys:
        is_safe = np.can_cast(dtype_of(own), how.dtype, "safe") and kind_of(x) != "f"
        is_safe &= how.dtype[0] != "f" or not hasattr(how.model.dtype, "pyarrow_dtype")
        return carrying(cast(own, how.dtype), valid) if is_safe else decline("for this dtype")
    result = cast(own, how.dtype)
    if kind_of(x) == "f" and how.dtype in dtypes.INTEGERS:
        is_negative = own < 0 if how.dtype in dtypes.UNSIGNED else False
        return raising(result, ~np.isfinite(own) | is_negative)
    return result if valid is None else np.where(valid, result, math.nan)


def xarray_totals(how: How, x: Any) -> Any:
    """A `max` or a `min` of no elements raises, and one of times does not skip NaT."""
    if how.op not in ("max", "min"):
        return skipping_nan(how, x)
    best = getattr(np, how.op if has_times(x) else f"nan{how.op}")(x)
    return carrying(failing(values_of(best), ~has_some(x), Fault.EMPTY), None, meaning_of(best))


def xarray_isin(_: How, x: Any, test_elements: Any) -> Any:
    return np.isin(x, test_elements) if valid_of(test_elements) is None else decline()
