"""The steps that several libraries' columns take alike.

A rule gets its operands with no labels, and the dtype that the library itself gives the result.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated import nulls, ticks, times
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    carrying,
    decline,
    meaning_of,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, rank_of, typed
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import array, call, is_python, operate, plain
from akg_compare.interop.columns.column import Time
from akg_compare.ir.ops import Fault

DIVIDING = ("divide", "floor_divide", "remainder", "fmod")
_MAY_OVERFLOW = ("add", "subtract", "multiply", "negative", "abs")


class How(NamedTuple):
    """The step, as in "sum"; and the dtype, the unit and the value that models of it gave."""

    op: str
    dtype: str
    meaning: Any
    model: Any


Rule = Callable[..., Any]


def kind_of(x: Any) -> str:
    """Return NumPy's letter for a dtype, with "i" for unsigned integers too."""
    if isinstance(meaning := meaning_of(x), Time):
        return meaning.dtype.kind
    return dtypes.to_numpy(dtype_of(values_of(x))).kind.replace("u", "i")


def only(kinds: str, rule: Rule) -> Rule:
    """Return a rule for first operands of these kinds."""

    @functools.wraps(rule)
    def limited(how: How, x: Any, *rest: Any, **named: Any) -> Any:
        return rule(how, x, *rest, **named) if kind_of(x) in kinds else decline("for this dtype")

    return limited


def all_valid(*operands: Any) -> Any:
    masks = [valid for each in operands if (valid := valid_of(each)) is not None]
    return functools.reduce(operator.and_, masks) if masks else None


def narrowed(valid: Any, mask: Any) -> Any:
    return mask if valid is None else valid & mask


def raising(result: Any, has_failed: Any, valid: Any = None) -> Any:
    return failing(result, narrowed(valid, has_failed), Fault.SCALAR_OVERFLOW)


def exactly(x: Any, dtype: str) -> Any:
    """Convert an operand, and raise if that changes a number."""
    own = values_of(x)
    result = typed(own, dtype)
    if dtype_of(own) == dtype or (is_python(own) and dtype_of(own) == "int64" != dtype):
        return result
    is_same = (cast(result, dtype_of(own)) == own) & (result == own)
    return raising(result, ~is_same & (own == own), valid_of(x))


def has_times(*operands: Any) -> bool:
    return any(isinstance(meaning_of(each), Time) for each in operands)


def is_fine(x: Any) -> bool:
    """Say whether a scalar counts nanoseconds, which Arrow and Polars drop."""
    if has_times(x) and x.dtype == "M8":
        decline("beside NaT")
    return has_times(x) and not x.ndim and x.dtype.str.endswith("[ns]")


def overflows(op: str, result: Any, *operands: Any) -> Any:
    """Integers that wrapped round are far from the same step in floats."""
    rough = operate(op, *(cast(each, "float64") for each in operands))
    return abs(rough - cast(result, "float64")) > 2.0 ** (8 * dtypes.itemsize(dtype_of(result)) - 1)


def as_numpy_does(how: How, *operands: Any) -> Any:
    """NumPy's step on the values. A null gives a null."""
    if has_times(*operands):
        return getattr(np, how.op)(*operands)
    return carrying(getattr(np, how.op)(*map(values_of, operands)), all_valid(*operands))


def arithmetic(how: How, *operands: Any) -> Any:
    """The step in the dtype of its result."""
    if has_times(*operands):
        return of_times(how, *operands)
    values, valid = [_operand(each, how.dtype) for each in operands], all_valid(*operands)
    if valid is not None and how.op in DIVIDING and how.dtype in dtypes.INTEGERS:
        values[1] = np.where(valid, values[1], typed(1, how.dtype))
    return carrying(operate(how.op, *values), valid)


def _operand(x: Any, dtype: str) -> Any:
    """A scalar integer must fit, as a Python one must."""
    is_checked = dtype in dtypes.INTEGERS and not rank_of(values_of(x))
    return exactly(x, dtype) if is_checked else typed(values_of(x), dtype)


def of_times(how: How, *operands: Any) -> Any:
    """Sums and differences, which raise where NumPy's wrap round, and quotients of durations."""
    is_sum = how.op in ("add", "subtract")
    if not all(map(has_times, operands)) or how.op not in (*_MAY_OVERFLOW, "divide"):
        decline("for times")
    result = getattr(np, how.op)(*operands)
    if is_sum:
        unit = meaning_of(result)
        own = [times.ticks_in(nulls.known(nulls.filled(each)), unit) for each in operands]
        has_wrapped = overflows(how.op, total := operate(how.op, *own), *own) | ticks.is_nat(total)
        has_wrapped &= ~(ticks.is_nat(own[0]) | ticks.is_nat(own[1]))
        result = AnnotatedArray(
            raising(result._values, has_wrapped, result._valid), result._valid, unit
        )
    if is_sum and how.meaning and np.can_cast(result.dtype, how.meaning.dtype, "safe"):
        return result.astype(how.meaning.dtype)
    return result


def of_time_scalars(how: How, one: Any, other: Any) -> Any:
    """Python's and pandas' times, among themselves or beside NumPy's."""
    operands = (one, other)
    if not all(map(has_times, operands)):
        decline()
    if how.op in ("add", "subtract"):
        # Python drops the hours of a duration beside a date, and counts on a zone's wall clock.
        is_civil = any(n.dtype == "M8[D]" or n._meaning.is_zoned for n in operands)
        return decline("on days or zones") if is_civil else of_times(how, one, other)
    return as_numpy_does(how, one, other)


def power(how: How, x: Any, exponent: Any) -> Any:
    if not is_python(exponent) or plain(exponent) != 2 or has_times(x):
        decline("but for the exponent 2")
    own = typed(values_of(x), how.dtype)
    return carrying(own * own, valid_of(x))


def numpy_power(_: How, x: Any, exponent: Any) -> Any:
    is_taken = is_python(exponent) and not has_times(x) and kind_of(x) != "b"
    return x**exponent if is_taken else decline("but for a number as the exponent")


def logic(how: How, *operands: Any) -> Any:
    """Three-valued for masks, and bitwise for integers."""
    kinds = {*map(kind_of, operands)}
    if kinds == {"b"}:
        return getattr(np, how.op)(*operands)
    return arithmetic(how, *operands) if kinds == {"i"} else decline()


def between(compare: Rule) -> Rule:
    def rule(how: How, x: Any, left: Any, right: Any, ends: Any = "both") -> Any:
        low = "greater_equal" if ends in ("both", "left") else "greater"
        high = "less_equal" if ends in ("both", "right") else "less"
        return compare(how._replace(op=low), x, left) & compare(how._replace(op=high), x, right)

    return rule


def copy(_: How, x: Any) -> Any:
    return x


def rounded(how: How, x: Any, decimals: Any = 0) -> Any:
    return carrying(np.round(values_of(x), decimals), valid_of(x))


def on_data(name: str) -> Rule:
    """Return the rule of a method that works on the data alone, and keeps the mask."""

    def rule(_: How, x: Any, *rest: Any, **named: Any) -> Any:
        if any(valid_of(each) is not None for each in (*rest, *named.values())):
            decline("for a second masked operand")
        return carrying(call(trace(), name, (values_of(x), *rest), named), valid_of(x))

    return rule


def is_null(how: How, x: Any) -> Any:
    valid = nulls.validity(x)
    return valid if "not" in how.op else ~valid


def is_missing(how: How, x: Any) -> Any:
    """Where a library has no nulls, NaN and NaT stand for them."""
    return ~np.isnan(x) if "not" in how.op else np.isnan(x)


def as_scalar(value: Any, like: Any) -> Any:
    """Return a number in a column's dtype. One that it cannot hold would change that dtype."""
    is_number = not (isinstance(value, str) or meaning_of(value) or rank_of(values_of(value)))
    if not is_number or kind_of(value) not in {"f": "if"}.get(kind_of(like), kind_of(like)):
        decline("but for a number of the column's kind")
    return exactly(nulls.filled(value), dtype_of(values_of(like)))


def replaced(x: Any, mask: Any, value: Any) -> Any:
    own, valid = np.where(mask, as_scalar(value, x), values_of(x)), valid_of(x)
    if valid_of(value) is not None:
        return AnnotatedArray(own, np.where(mask, value._valid, nulls.validity(x)))
    return carrying(own, None if valid is None else valid | mask)


def fill_nulls(_: How, x: Any, value: Any) -> Any:
    filled = replaced(x, ~nulls.validity(x), value)
    return filled if valid_of(value) is not None else values_of(filled)


def fill_missing(_: How, x: Any, value: Any) -> Any:
    return replaced(x, np.isnan(x), value)


def has_some(x: Any, axis: Any = None, keepdims: Any = False) -> Any:
    if valid_of(x) is None and axis is None and not keepdims:
        return array(values_of(x).size > 0)
    return nulls.validity(x).any(axis, keepdims=keepdims)


def count_valid(x: Any, **over: Any) -> Any:
    return nulls.validity(x).sum(**over)


def extreme_of(op: str, x: Any, **over: Any) -> Any:
    """Return a `max` or a `min` that is null, and no error, where there are no elements."""
    own = values_of(x)
    if (dtype := dtype_of(own)) in dtypes.INTEGERS:
        start: Any = getattr(np.iinfo(dtype), "min" if "max" in op else "max")
    else:
        start = "min" in op if dtype == "bool" else -math.inf if "max" in op else math.inf
    where = True if valid_of(x) is None else nulls.validity(x)
    best = getattr(np, op)(own, initial=start, where=where, **over)
    return AnnotatedArray(best, has_some(x, **over), meaning_of(x))


def total_of(how: How, x: Any, **options: Any) -> Any:
    """Return `sum`, `mean`, `std`, `var`, `any` or `all` of the elements that are not null."""
    if has_times(x) or kind_of(x) == "c":
        decline("for this dtype")
    return cast(getattr(np, how.op)(x, **options), how.dtype)


def without_nan(x: Any) -> Any:
    if kind_of(x) not in "fmM":
        return x
    return AnnotatedArray(
        values_of(x), narrowed(valid_of(x), ~np.isnan(nulls.known(x))), meaning_of(x)
    )


def or_nan(total: Any) -> Any:
    nan = ticks.NOT_A_TIME if has_times(total) else math.nan
    return carrying(np.where(total._valid, total._values, nan), None, total._meaning)
