"""Each library's reductions. They differ in what they skip, and in what nothing reduces to."""

import math

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated import nulls, ticks
from akg_compare.frontend.annotated.imitations.shared import How, kind_of, without_nan
from akg_compare.frontend.annotated.times import is_time
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    carrying,
    decline,
    meaning_of,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of, failing
from akg_compare.frontend.spellings.quantiles import has_none
from akg_compare.frontend.values import AxisLike, Operand, Traced, array, fresh, lift
from akg_compare.ir import quantiles
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node, select
from akg_compare.ir.ops import Fault


def _has_some(x: Traced, axis: AxisLike = None, keepdims: bool = False) -> Traced:
    if valid_of(x) is None and axis is None and not keepdims:
        return array(values_of(x).size > 0)
    return nulls.validity(x).any(axis, keepdims=keepdims)


def _identity(op: str, dtype: str) -> float:
    """Return the value that never wins a `max` or a `min`."""
    if dtype in dtypes.INTEGERS:
        return getattr(np.iinfo(dtype), "min" if "max" in op else "max")
    return "min" in op if dtype == "bool" else -math.inf if "max" in op else math.inf


def skipping_nulls(how: How, x: Traced, *, ddof: Operand = 1) -> Traced:
    """The reductions of a column with nulls take no axis."""
    return _reduced(how, x, ddof)


def _reduced(how: How, x: Traced, ddof: Operand, **over: object) -> Traced:
    """Reduce the elements that are not null. Too few of them give a null, but their `sum` is 0."""
    if how.op == "count":
        return nulls.validity(x).sum(**over)
    if how.op in ("max", "min"):
        start, where = _identity(how.op, dtype_of(own := values_of(x))), valid_of(x) is None
        best = getattr(np, how.op)(own, initial=start, where=where or nulls.validity(x), **over)
        return AnnotatedArray(best, _has_some(x, **over), meaning_of(x))
    if how.op in ("std", "var"):
        is_enough = nulls.validity(x).sum(**over) > ddof
        return AnnotatedArray(_total(how, x, ddof=ddof, **over), is_enough)
    return carrying(_total(how, x, **over), _has_some(x, **over) if how.op == "mean" else None)


def _total(how: How, x: Traced, **options: object) -> Traced:
    if kind_of(x) in "cmM":
        decline("for this dtype")
    return cast(getattr(np, how.op)(x, **options), how.dtype)


def skipping_nan(how: How, x: Traced, axis: AxisLike = None, *, ddof: Operand = 1) -> Traced:
    """In pandas and xarray, NaN and NaT are what is missing, and what nothing reduces to."""
    if how.op in ("sum", "mean"):
        return _total(how._replace(op=f"nan{how.op}"), x, axis=axis)
    if how.op in ("std", "var"):
        x = x if kind_of(x) in "fmM" else cast(x, "float64")
        return _total(how._replace(op=f"nan{how.op}"), x, axis=axis, ddof=ddof)
    has_nan = kind_of(x) in "fmM"
    if how.op == "count" or (how.op in ("max", "min") and (has_nan or axis is None)):
        found = _reduced(how, without_nan(x), ddof, axis=axis)
        if how.op == "count" or not has_nan:
            return found
        nan = ticks.NOT_A_TIME if is_time(x) else math.nan
        return carrying(np.where(found._valid, found._values, nan), None, found._meaning)
    return getattr(np, how.op)(without_nan(x), axis=axis)


def of_series(how: How, x: Traced, *, ddof: Operand = 1) -> Traced:
    return skipping_nan(how, x, ddof=ddof)


def median_of_series(how: How, x: Traced) -> Traced:
    return np.nanmedian(cast(x, how.dtype))


def of_frame(how: How, x: Traced, axis: AxisLike = 0, *, ddof: Operand = 1) -> Traced:
    return skipping_nan(how, x, axis, ddof=ddof) if axis in (0, 1) else decline("for this axis")


def of_xarray(how: How, x: Traced, *, ddof: Operand = 0) -> Traced:
    """A `max` or a `min` of no elements raises, and one of times does not skip NaT."""
    if how.op not in ("max", "min"):
        return skipping_nan(how, x, ddof=ddof)
    best = getattr(np, how.op if is_time(x) else f"nan{how.op}")(x)
    return carrying(failing(values_of(best), ~_has_some(x), Fault.EMPTY), None, meaning_of(best))


def of_arrow(how: How, x: Traced, *, ddof: Operand = 1) -> Traced:
    """`max` and `min` skip NaN too, unless there is nothing else."""
    if how.op in ("max", "min") and kind_of(x) == "f":
        return AnnotatedArray(skipping_nan(how, x), _has_some(x))
    return _reduced(how, x, ddof)


def arrow_sum(how: How, x: Traced) -> Traced:
    wide = carrying(cast(values_of(x), how.dtype), valid_of(x))
    return AnnotatedArray(_total(how, wide), _has_some(x))


def of_polars(how: How, x: Traced, ddof: Operand = 1) -> Traced:
    """float32 is reduced, and integers of 32 bits are added, in their own dtype."""
    own = dtype_of(values_of(x))
    is_own = own == "float32" or (how.op == "sum" and own in ("int32", "uint32", "uint64"))
    return of_arrow(how._replace(dtype=own) if is_own else how, x, ddof=ddof)


def median_of_polars(how: How, x: Traced) -> Traced:
    """NaN is just the highest value, and the middle of two is found in float64."""

    def rule(lines: quantiles.Lines) -> Node:
        found = quantiles.middles(lines._replace(spreads_nan=False), 2)
        low, high = (convert(each, "float64") for each in found)
        return select(low.equals(high), low, (high - low) * 0.5 + low)

    own, valid = values_of(x), valid_of(x)
    if has_none("Polars' median", own):
        decline("of no elements")
    where = None if valid is None else lift(nulls.validity(x))
    found = fresh(quantiles.of_lines(rule, lift(own), where=where, if_empty=None))
    return AnnotatedArray(cast(found, "float32" if own.dtype == "f4" else how.dtype), _has_some(x))


def of_masked(
    how: How, x: Traced, axis: AxisLike = None, *, ddof: Operand = 0, keepdims: bool = False
) -> Traced:
    """A reduction of no elements is masked. So are some that are not finite."""
    over = {"axis": axis, "keepdims": keepdims}
    found = _reduced(how, x, ddof, **over)
    own, valid = values_of(found), valid_of(found)
    if how.op in ("max", "min"):
        valid = failing(valid, array(values_of(x).size == 0), Fault.EMPTY)
    elif how.op in ("std", "var") and own.ndim:
        # `np.ma` shows the 0 that lies under the mask of the mean.
        own = np.where(np.isfinite(np.mean(x, **over)), own, 0)
    elif how.op in ("std", "var"):
        valid = np.isfinite(own)
    elif how.op == "mean" and own.ndim:
        valid = valid & np.isfinite(own)
    elif how.op in ("sum", "any", "all"):
        valid = _has_some(x, **over)
    return carrying(own, valid)


def unmasked_std(how: How, x: Traced, axis: AxisLike = None, *, ddof: Operand = 0) -> Traced:
    """Even with no mask, the root of `np.ma` masks what is not finite."""
    is_finite = np.isfinite(total := _total(how, x, axis=axis, ddof=ddof))
    return AnnotatedArray(np.where(is_finite, total, np.var(x, axis, ddof=ddof)), is_finite)


def masked_arg_extreme(how: How, x: Traced, axis: AxisLike = None) -> Traced:
    worst = _identity(how.op, dtype_of(own := values_of(x)))
    return getattr(np, how.op)(np.where(nulls.validity(x), own, worst), axis)


def positions(_: How, x: Traced) -> Traced:
    return np.flatnonzero(nulls.filled(x))
