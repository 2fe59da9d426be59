"""The steps of Polars."""

from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated import nulls
from akg_compare.frontend.annotated.imitations.in_arrow import arrow_totals
from akg_compare.frontend.annotated.imitations.in_pandas import clipped, is_member, members
from akg_compare.frontend.annotated.imitations.shared import (
    DIVIDING,
    How,
    all_valid,
    arithmetic,
    as_numpy_does,
    as_scalar,
    fill_nulls,
    has_times,
    is_fine,
    kind_of,
    narrowed,
    of_times,
    total_of,
)
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    carrying,
    decline,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import dtype_of, rank_of, typed
from akg_compare.frontend.values import array, is_python, plain


def _beside(x: Any, column: Any) -> Any:
    """A scalar takes the dtype of a column of floats, and the unit of one of times."""
    if rank_of(values_of(x)) or not rank_of(values_of(column)):
        return x
    kinds = kind_of(column) + kind_of(x)
    if kinds in ("MM", "mm"):
        # A scalar is one of Python's, which count microseconds.
        x = x.astype(f"{kinds[0]}8[us]") if is_fine(x) else x
        return x if column.dtype == "M8[D]" else x.astype(column.dtype)
    if kinds in ("ff", "fi"):
        return carrying(typed(values_of(x), dtype_of(values_of(column))), valid_of(x))
    is_python_float = kinds == "if" and dtype_of(values_of(x)) == "float64"
    return x if kinds in ("ii", "bb") or is_python_float else decline("beside this scalar")


def polars_compare(how: How, one: Any, other: Any) -> Any:
    """NaN equals NaN, and is above every number."""
    one, other = _beside(one, other), _beside(other, one)
    if has_times(one, other):
        is_alike = all(map(has_times, (one, other))) and (
            one.dtype == other.dtype or not (one.ndim and other.ndim)
        )
        return as_numpy_does(how, one, other) if is_alike else decline("for times of two units")
    a, b = (values_of(each) for each in (one, other)[:: -1 if "greater" in how.op else 1])
    if "f" not in (kind_of(a), kind_of(b)):
        return as_numpy_does(how, one, other)
    if how.op in ("equal", "not_equal"):
        result = (a == array(b)) | (np.isnan(array(a)) & np.isnan(array(b)))
        result = result if how.op == "equal" else ~result
    elif how.op.endswith("equal"):
        result = (array(a) <= b) | np.isnan(array(b))
    else:
        result = ~((array(a) >= b) | np.isnan(array(a)))
    return carrying(result, all_valid(one, other))


def polars_arithmetic(how: How, *operands: Any) -> Any:
    """Dividing by a scalar multiplies by its inverse, and an integer over zero is null."""
    if has_times(*operands):
        units = {each.dtype.str[3:] for each in operands if has_times(each) and each.ndim}
        is_taken = how.op != "divide" and len(units) == 1 and not any(map(is_fine, operands))
        return of_times(how, *operands) if is_taken else decline("for times of two units")
    if "b" in map(kind_of, operands):
        decline("for masks")
    for each in operands:
        if not (rank_of(values_of(each)) or is_python(each) or dtype_of(each) == "float64"):
            decline("beside a NumPy scalar that is no float64")
    if how.op not in DIVIDING:
        return arithmetic(how, *operands)
    (a, b), valid = (typed(values_of(n), how.dtype) for n in operands), all_valid(*operands)
    if how.dtype in dtypes.INTEGERS:
        return arithmetic(how, a, AnnotatedArray(b, narrowed(valid, b != 0)))
    is_scalar = not b.ndim or (a.ndim and _is_one(b.shape[0]) and not _is_one(a.shape[0]))
    quotient = a * (1 / b) if is_scalar else a / b
    if how.op != "divide":
        quotient = np.floor(quotient) if how.op == "floor_divide" else a - b * np.floor(quotient)
    return carrying(quotient, valid)


def _is_one(size: Any) -> bool:
    return getattr(size, "_has_value", True) and bool(size == 1)


def polars_fill_null(how: How, x: Any, value: Any) -> Any:
    return fill_nulls(how, x, _beside(value, x))


def polars_clip(_: How, x: Any, lower_bound: Any = None, upper_bound: Any = None) -> Any:
    bounds = (n if n is None else as_scalar(_beside(n, x), x) for n in (lower_bound, upper_bound))
    return carrying(clipped(values_of(x), *bounds), valid_of(x))


def polars_isin(_: How, x: Any, other: Any) -> Any:
    if type(other) in (list, tuple, set, frozenset) and not has_times(x):
        other = members([n for n in plain([*other]) if n is not None], dtype_of(values_of(x)))
    other = other if valid_of(other) is None else nulls.known(other)[nulls.validity(other)]
    return carrying(is_member(x, other), valid_of(x))


def polars_totals(how: How, x: Any, ddof: Any = 1) -> Any:
    """Integers of 32 bits are added in 32 bits."""
    own = dtype_of(values_of(x))
    if how.op == "sum" and own in ("int32", "uint32", "uint64"):
        return total_of(how._replace(dtype=own), x)
    return arrow_totals(how._replace(dtype=own) if own == "float32" else how, x, ddof=ddof)
