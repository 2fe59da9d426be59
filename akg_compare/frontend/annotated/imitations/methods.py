"""Each library's methods that test, fill, clip, look up and convert elements."""

import functools
import math
import sys
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated import nulls
from akg_compare.frontend.annotated.imitations.shared import (
    How,
    as_nullable,
    exactly,
    has_times,
    kind_of,
    polars_scalar,
    raising,
)
from akg_compare.frontend.annotated.steps import as_set
from akg_compare.frontend.annotated.times import is_time
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    carrying,
    decline,
    meaning_of,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of, rank_of, typed
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import DTypeLike, Operand, Traced, call, plain


def copy(_: How, x: Traced) -> Traced:
    return x


def on_data(how: How, x: Traced, *rest: Operand, **named: Operand) -> Traced:
    """NumPy's method, which works on the data alone and keeps the mask."""
    if any(valid_of(each) is not None for each in (*rest, *named.values())):
        decline("for a second masked operand")
    return carrying(call(trace(), f".{how.op}", (values_of(x), *rest), named), valid_of(x))


def is_null(how: How, x: Traced) -> Traced:
    return nulls.validity(x) if "not" in how.op else ~nulls.validity(x)


def is_missing(how: How, x: Traced) -> Traced:
    """Where a library has no nulls, NaN and NaT stand for them."""
    return ~np.isnan(x) if "not" in how.op else np.isnan(x)


def as_scalar(value: Operand, like: Traced) -> Traced:
    """Return a number in a column's dtype. One that it cannot hold would change that dtype."""
    is_number = not (isinstance(value, str) or meaning_of(value) or rank_of(values_of(value)))
    if not is_number or kind_of(value) not in {"f": "if"}.get(kind_of(like), kind_of(like)):
        decline("but for a number of the column's kind")
    return exactly(nulls.filled(value), dtype_of(values_of(like)))


def replaced(x: Traced, mask: Traced, value: Operand) -> Traced:
    own, valid = np.where(mask, as_scalar(value, x), values_of(x)), valid_of(x)
    if valid_of(value) is not None:
        return AnnotatedArray(own, np.where(mask, valid_of(value), nulls.validity(x)))
    return carrying(own, None if valid is None else valid | mask)


def fill_nulls(_: How, x: Traced, value: Operand) -> Traced:
    filled = replaced(x, ~nulls.validity(x), value)
    return filled if valid_of(value) is not None else values_of(filled)


def fill_missing(_: How, x: Traced, value: Operand) -> Traced:
    return replaced(x, np.isnan(x), value)


def nullable_fillna(how: How, x: Traced, value: Operand) -> Traced:
    return fill_nulls(how, x, as_nullable(value))


def polars_fill_null(how: How, x: Traced, value: Operand) -> Traced:
    return fill_nulls(how, x, polars_scalar(value, x))


def masked_filled(_: How, x: Traced, fill_value: Operand) -> Traced:
    is_number = not (isinstance(fill_value, AnnotatedArray) or rank_of(fill_value))
    if not is_number or kind_of(fill_value) == "f" != kind_of(x):
        decline("but for a number of the array's kind")
    return np.where(nulls.validity(x), values_of(x), typed(fill_value, dtype_of(values_of(x))))


def _clipped(x: Traced, low: Traced | None, high: Traced | None) -> Traced:
    own = values_of(x)
    result = own if high is None else np.where(own > high, high, own)
    return carrying(result if low is None else np.where(own < low, low, result), valid_of(x))


def pandas_clip(_: How, x: Traced, lower: Operand = None, upper: Operand = None) -> Traced:
    """A bound that is NaN is none, and bounds in the wrong order are swapped."""
    low, high = (None if n is None else as_scalar(n, x) for n in (lower, upper))
    if low is not None and high is not None:
        low, high = np.where(low > high, high, low), np.where(low > high, low, high)
    return _clipped(x, low, high)


def nullable_clip(how: How, x: Traced, lower: Operand = None, upper: Operand = None) -> Traced:
    """A NaN that is not NA is within no bound, and so becomes the last one."""
    if kind_of(x) == "f":
        bounds = [as_scalar(each, x) for each in (lower, upper) if each is not None]
        last = functools.reduce(np.fmax, bounds) if bounds else math.nan
        x = carrying(np.where(np.isnan(values_of(x)), last, values_of(x)), valid_of(x))
    return pandas_clip(how, x, lower, upper)


def polars_clip(_: How, x: Traced, lower: Operand = None, upper: Operand = None) -> Traced:
    return _clipped(
        x, *(n if n is None else as_scalar(polars_scalar(n, x), x) for n in (lower, upper))
    )


def _representable(numbers: list[object], dtype: str) -> Traced:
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


def _is_member(x: Traced, values: Traced) -> Traced:
    values = as_set(values)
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


def pandas_isin(_: How, x: Traced, values: Any) -> Traced:
    """Numbers are compared exactly, NaN is found among NaN, and NA among NA."""
    has_na = False
    if type(values) in (list, tuple, set, frozenset) and not is_time(x):
        values = plain([*values])
        numbers = [each for each in values if each is not sys.modules["pandas"].NA]
        has_na, values = len(numbers) < len(values), _representable(numbers, dtype_of(values_of(x)))
    found = _is_member(x, values)
    return found if valid_of(x) is None else np.where(x._valid, found, has_na)


def nullable_isin(how: How, x: Traced, values: Operand) -> Traced:
    """The set first becomes one NumPy array."""
    if type(values) in (list, tuple):
        _representable([n for n in plain(values) if type(n) is int], dtype_of(values_of(x)))
        values = np.asarray(plain(values)).tolist()
    return pandas_isin(how, x, values)


def polars_isin(_: How, x: Traced, other: Any) -> Traced:
    if type(other) in (list, tuple, set, frozenset) and not is_time(x):
        other = _representable(
            [n for n in plain([*other]) if n is not None], dtype_of(values_of(x))
        )
    return carrying(_is_member(x, nulls.dropped(other)), valid_of(x))


def xarray_isin(_: How, x: Traced, test_elements: Operand) -> Traced:
    return np.isin(x, test_elements) if valid_of(test_elements) is None else decline()


def pandas_astype(how: How, x: Traced, dtype: DTypeLike) -> Traced:
    own, valid = values_of(x), valid_of(x)
    is_numpys = isinstance(how.model.dtype, np.dtype)
    if is_time(x) or how.meaning or (valid is not None and is_numpys and how.dtype[0] != "f"):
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
