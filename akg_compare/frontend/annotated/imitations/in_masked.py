"""The steps of NumPy's masked arrays.

Indexing and most of NumPy's functions read the data under the mask, so these rules leave there what
`np.ma` does.
"""

import math
import sys
from typing import Any

import numpy as np

from akg_compare.frontend.annotated import nulls
from akg_compare.frontend.annotated.imitations.shared import (
    DIVIDING,
    How,
    all_valid,
    as_numpy_does,
    count_valid,
    extreme_of,
    has_some,
    has_times,
    kind_of,
    narrowed,
    power,
    total_of,
)
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    carrying,
    decline,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, rank_of, spread, typed
from akg_compare.frontend.values import array, operate
from akg_compare.ir.ops import Fault


def _data(x: Any) -> Any:
    """A Python number is 64 bits wide."""
    return decline("for times") if has_times(x) else array(values_of(x))


def _is_tiny(one: Any, other: Any) -> Any:
    return cast(abs(one), "float64") * sys.float_info.min >= abs(other)


def _divided(op: str, one: Any, other: Any) -> Any:
    """An integer over zero is masked, and so must not raise."""
    if op != "divide" and "f" not in (kind_of(one), kind_of(other)):
        result = getattr(np, op)(one, other + (other == 0))
        return np.where(other == 0, typed(0, dtype_of(result)), result)
    return getattr(np, op)(one, other)


def masked_arithmetic(how: How, one: Any, other: Any) -> Any:
    result, valid = operate(how.op, _data(one), _data(other)), all_valid(one, other)
    if valid is None:
        return result
    return AnnotatedArray(np.where(valid, result, cast(_data(one), dtype_of(result))), valid)


def masked_divide(how: How, one: Any, other: Any) -> Any:
    a, b = _data(one), _data(other)
    result = _divided(how.op, a, b)
    valid = narrowed(all_valid(one, other), np.isfinite(result) & ~_is_tiny(a, b))
    result = np.where(valid, result, typed(0, dtype_of(result)))
    return AnnotatedArray(
        result + ~valid * a if np.can_cast(a.dtype, result.dtype) else result, valid
    )


def masked_power(how: How, x: Any, exponent: Any) -> Any:
    """A result that is not finite is masked, with the default fill value under it."""
    result = np.where(nulls.validity(x), values_of(power(how, x, exponent)), _data(x))
    if kind_of(result) != "f":
        return carrying(result, valid_of(x))
    is_finite = np.isfinite(result)
    return AnnotatedArray(np.where(is_finite, result, 1e20), narrowed(valid_of(x), is_finite))


def masked_compare(how: How, one: Any, other: Any) -> Any:
    result, valid = operate(how.op, _data(one), _data(other)), all_valid(one, other)
    if valid is not None and how.op in ("equal", "not_equal"):
        result = np.where(valid, result, operate(how.op, *map(nulls.validity, (one, other))))
    return carrying(result, valid)


def masked_ufunc(how: How, *operands: Any) -> Any:
    """What is outside a ufunc's domain is masked."""
    values, valid = [*map(values_of, operands)], all_valid(*operands)
    if how.op in DIVIDING:
        result, fill = _divided(how.op, *values), 1
        is_outside = _is_tiny(*map(_data, operands))
    elif how.op == "sqrt":
        result, fill, is_outside = np.sqrt(values[0]), 0, ~narrowed(valid, ~(values[0] < 0))
    else:
        return as_numpy_does(how, *operands)
    result = np.where(is_outside, typed(fill, dtype_of(result)), result)
    return AnnotatedArray(result, narrowed(valid, ~is_outside))


def masked_totals(how: How, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """A total of no elements is masked. So is a mean along an axis that is not finite."""
    over = {"axis": axis, "keepdims": keepdims}
    if how.op == "count":
        return count_valid(x, **over)
    if how.op in ("max", "min"):
        best = extreme_of(how.op, x, **over)
        is_empty = array(_data(x).size == 0)
        return AnnotatedArray(best._values, failing(best._valid, is_empty, Fault.EMPTY))
    total, valid = total_of(how, x, **over), has_some(x, **over)
    return AnnotatedArray(
        total, valid & np.isfinite(total) if how.op == "mean" and total.ndim else valid
    )


def masked_spread(
    how: How, x: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False
) -> Any:
    """One that is not finite is masked. Along an axis, `np.ma` shows the 0 under that mask."""
    over = {"axis": axis, "keepdims": keepdims}
    total = total_of(how, x, ddof=ddof, **over)
    if not total.ndim:
        return AnnotatedArray(total, np.isfinite(total))
    return AnnotatedArray(
        np.where(np.isfinite(np.mean(x, **over)), total, 0), count_valid(x, **over) > ddof
    )


def unmasked_std(how: How, x: Any, axis: Any = None, *, ddof: Any = 0) -> Any:
    """Even with no mask, the root of `np.ma` masks what is not finite."""
    total = total_of(how, x, axis=axis, ddof=ddof)
    return AnnotatedArray(
        np.where(np.isfinite(total), total, np.var(x, axis, ddof=ddof)), np.isfinite(total)
    )


def masked_place(how: How, x: Any, axis: Any = None) -> Any:
    own = _data(x)
    if kind_of(x) == "i":
        worst = getattr(np.iinfo(own.dtype), "min" if how.op == "argmax" else "max")
    else:
        worst = -math.inf if how.op == "argmax" else math.inf
    return getattr(np, how.op)(np.where(nulls.validity(x), own, worst), axis)


def masked_positions(_: How, x: Any) -> Any:
    return np.flatnonzero(nulls.filled(x))


def masked_filled(_: How, x: Any, fill_value: Any) -> Any:
    is_number = not (isinstance(fill_value, AnnotatedArray) or rank_of(fill_value))
    if not is_number or kind_of(fill_value) == "f" != kind_of(x):
        decline("but for a number of the array's kind")
    return np.where(nulls.validity(x), _data(x), typed(fill_value, dtype_of(_data(x))))


def masked_mask(how: How, x: Any) -> Any:
    return spread(np.False_, _data(x)) if valid_of(x) is None else ~nulls.validity(x)
