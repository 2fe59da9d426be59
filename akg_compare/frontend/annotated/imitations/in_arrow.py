"""The steps of Arrow, and of pandas' nullable dtypes."""

import functools
import math
import sys
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated.imitations.in_pandas import members, pandas_clip, pandas_isin
from akg_compare.frontend.annotated.imitations.shared import (
    How,
    Rule,
    all_valid,
    arithmetic,
    as_numpy_does,
    as_scalar,
    count_valid,
    exactly,
    extreme_of,
    fill_nulls,
    has_some,
    has_times,
    is_fine,
    kind_of,
    narrowed,
    of_times,
    or_nan,
    overflows,
    raising,
    total_of,
    without_nan,
)
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    carrying,
    decline,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of, failing
from akg_compare.frontend.values import array, operate, plain
from akg_compare.ir.ops import Fault


def as_nullable(value: Any) -> Any:
    """Since version 3, pandas makes NA of each NaN that a step gives, unless told not to."""
    is_na = (sys.modules["pandas"].array([0.0], "Float64") / 0).isna()[0]
    is_number = type(value) is float and not math.isnan(value)
    if is_number or isinstance(value, str) or not is_na or kind_of(value) != "f":
        return value
    return without_nan(value if isinstance(value, AnnotatedArray) else array(value))


def nan_as_null(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def changed(how: How, *operands: Any, **options: Any) -> Any:
        return as_nullable(rule(how, *operands, **options))

    return changed


def nullable_isin(how: How, x: Any, values: Any) -> Any:
    """The set first becomes one NumPy array."""
    if type(values) in (list, tuple):
        members([n for n in plain(values) if type(n) is int], dtype_of(values_of(x)))
        values = np.asarray(plain(values)).tolist()
    return pandas_isin(how, x, values)


def nullable_fillna(how: How, x: Any, value: Any) -> Any:
    return fill_nulls(how, x, as_nullable(value))


def nullable_clip(how: How, x: Any, lower: Any = None, upper: Any = None) -> Any:
    """A NaN that is not NA is within no bound, and so becomes the last one."""
    if kind_of(x) == "f":
        bounds = [as_scalar(each, x) for each in (lower, upper) if each is not None]
        last = functools.reduce(np.fmax, bounds) if bounds else math.nan
        x = carrying(np.where(np.isnan(values_of(x)), last, values_of(x)), valid_of(x))
    return pandas_clip(how, x, lower, upper)


def skipping_nulls(how: How, x: Any, *, ddof: Any = 1) -> Any:
    """A total of too few elements is null, but their `sum` is 0."""
    if how.op == "count":
        return count_valid(x)
    if how.op in ("max", "min"):
        return extreme_of(how.op, x)
    if how.op in ("std", "var"):
        return AnnotatedArray(total_of(how, x, ddof=ddof), count_valid(x) > ddof)
    return AnnotatedArray(total_of(how, x), has_some(x)) if how.op == "mean" else total_of(how, x)


def _in_arrow(*operands: Any) -> list[Any]:
    """Python's numbers are 64 bits wide, and a conversion that changes a number raises."""
    found = [dtype_of(values_of(each)) for each in operands]
    floats = [each for each in found if each in dtypes.FLOATS]
    dtype = dtypes.promote(*floats or found)
    dtype = dtype if floats or dtype not in dtypes.FLOATS else "int64"

    def converted(x: Any) -> Any:
        own = array(values_of(x))
        if kind_of(x) != "i" or dtype_of(own) == dtype:
            return cast(own, dtype)
        if not floats:
            return exactly(carrying(own, valid_of(x)), dtype)
        most = 2 ** (np.finfo(dtype).nmant + 1)
        return raising(cast(own, dtype), (own > most) | (own < -most), valid_of(x))

    return [*map(converted, operands)]


def arrow_compare(how: How, *operands: Any) -> Any:
    if has_times(*operands):
        is_taken = all(has_times(each) and each.dtype != "M8" for each in operands)
        return as_numpy_does(how, *operands) if is_taken else decline()
    if len({kind_of(each) == "b" for each in operands}) > 1:
        decline()
    return carrying(operate(how.op, *_in_arrow(*operands)), all_valid(*operands))


def arrow_arithmetic(how: How, *operands: Any) -> Any:
    """Arrow's checked kernels, which raise where integers would wrap round."""
    if has_times(*operands):
        is_taken = how.op != "divide" and not any(map(is_fine, operands))
        return of_times(how, *operands) if is_taken else decline("for these times")
    if "b" in map(kind_of, operands):
        decline("for masks")
    values, valid = _in_arrow(*operands), all_valid(*operands)
    result = operate(how.op, *values)
    if kind_of(result) == "i":
        result = raising(result, overflows(how.op, result, *values), valid)
    return carrying(result, valid)


def arrow_divide(how: How, one: Any, other: Any) -> Any:
    """A zero divisor raises, also among floats."""
    if how.dtype not in dtypes.FLOATS:
        decline("for integers, where it drops the fraction")
    result = arrow_arithmetic(how, one, other)
    is_zero = narrowed(valid_of(result), array(values_of(other)) == 0)
    return carrying(failing(values_of(result), is_zero, Fault.DIVISION_BY_ZERO), valid_of(result))


def arrow_backed_divide(how: How, *operands: Any) -> Any:
    if has_times(*operands) or "b" in map(kind_of, operands):
        decline("for this dtype")
    if "f" in map(kind_of, operands):
        return carrying(operate("divide", *_in_arrow(*operands)), all_valid(*operands))
    return arithmetic(how, *operands)


def arrow_totals(how: How, x: Any, *, ddof: Any = 1) -> Any:
    """`max` and `min` skip NaN too, unless there is nothing else."""
    if how.op in ("max", "min") and kind_of(x) == "f":
        return AnnotatedArray(or_nan(extreme_of(how.op, without_nan(x))), has_some(x))
    return skipping_nulls(how, x, ddof=ddof)


def arrow_sum(how: How, x: Any) -> Any:
    return AnnotatedArray(
        total_of(how, carrying(cast(values_of(x), how.dtype), valid_of(x))), has_some(x)
    )
