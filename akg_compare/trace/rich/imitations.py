"""The values of the steps that other libraries' columns take. `libraries` says which has which.

A rule gets its operands with no labels, and the dtype that the library itself gives the result.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.interop.columns.column import Time
from akg_compare.ir.ops import Fault
from akg_compare.trace.rich import nulls, ticks, times
from akg_compare.trace.rich.steps import as_rich
from akg_compare.trace.rich.value import Rich, carrying, decline, meaning_of, valid_of, values_of
from akg_compare.trace.spellings.common import cast, dtype_of, failing, rank_of, spread, typed
from akg_compare.trace.tracing import trace
from akg_compare.trace.values import Traced, array, call, is_python, operate, plain

_DIVIDING = ("divide", "floor_divide", "remainder", "fmod")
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


def _valid(*operands: Any) -> Any:
    masks = [valid for each in operands if (valid := valid_of(each)) is not None]
    return functools.reduce(operator.and_, masks) if masks else None


def _narrowed(valid: Any, mask: Any) -> Any:
    return mask if valid is None else valid & mask


def _raising(result: Any, has_failed: Any, valid: Any = None) -> Any:
    return failing(result, _narrowed(valid, has_failed), Fault.SCALAR_OVERFLOW)


def _exactly(x: Any, dtype: str) -> Any:
    """Convert an operand, and raise if that changes a number."""
    own = values_of(x)
    result = typed(own, dtype)
    if dtype_of(own) == dtype or (is_python(own) and dtype_of(own) == "int64" != dtype):
        return result
    is_same = (cast(result, dtype_of(own)) == own) & (result == own)
    return _raising(result, ~is_same & (own == own), valid_of(x))


def _has_times(*operands: Any) -> bool:
    return any(isinstance(meaning_of(each), Time) for each in operands)


def _is_fine(x: Any) -> bool:
    """Say whether a scalar counts nanoseconds, which Arrow and Polars drop."""
    if _has_times(x) and x.dtype == "M8":
        decline("beside NaT")
    return _has_times(x) and not x.ndim and x.dtype.str.endswith("[ns]")


def _overflows(op: str, result: Any, *operands: Any) -> Any:
    """Integers that wrapped round are far from the same step in floats."""
    rough = operate(op, *(cast(each, "float64") for each in operands))
    return abs(rough - cast(result, "float64")) > 2.0 ** (8 * dtypes.itemsize(dtype_of(result)) - 1)


# Steps that several libraries share.


def as_numpy_does(how: How, *operands: Any) -> Any:
    """NumPy's step on the values. A null gives a null."""
    if _has_times(*operands):
        return getattr(np, how.op)(*operands)
    return carrying(getattr(np, how.op)(*map(values_of, operands)), _valid(*operands))


def arithmetic(how: How, *operands: Any) -> Any:
    """The step in the dtype of its result."""
    if _has_times(*operands):
        return _of_times(how, *operands)
    values, valid = [_operand(each, how.dtype) for each in operands], _valid(*operands)
    if valid is not None and how.op in _DIVIDING and how.dtype in dtypes.INTEGERS:
        values[1] = np.where(valid, values[1], typed(1, how.dtype))
    return carrying(operate(how.op, *values), valid)


def _operand(x: Any, dtype: str) -> Any:
    """A scalar integer must fit, as a Python one must."""
    is_checked = dtype in dtypes.INTEGERS and not rank_of(values_of(x))
    return _exactly(x, dtype) if is_checked else typed(values_of(x), dtype)


def _of_times(how: How, *operands: Any) -> Any:
    """Sums and differences, which raise where NumPy's wrap round, and quotients of durations."""
    is_sum = how.op in ("add", "subtract")
    if not all(map(_has_times, operands)) or how.op not in (*_MAY_OVERFLOW, "divide"):
        decline("for times")
    result = getattr(np, how.op)(*operands)
    if is_sum:
        unit = meaning_of(result)
        own = [times.ticks_in(nulls.known(nulls.filled(each)), unit) for each in operands]
        has_wrapped = _overflows(how.op, total := operate(how.op, *own), *own) | ticks.is_nat(total)
        has_wrapped &= ~(ticks.is_nat(own[0]) | ticks.is_nat(own[1]))
        result = Rich(_raising(result._values, has_wrapped, result._valid), result._valid, unit)
    if is_sum and how.meaning and np.can_cast(result.dtype, how.meaning.dtype, "safe"):
        return result.astype(how.meaning.dtype)
    return result


def of_time_scalars(how: How, one: Any, other: Any) -> Any:
    """Python's and pandas' times, among themselves or beside NumPy's."""
    operands = (one, other)
    if not all(map(_has_times, operands)):
        decline()
    if how.op in ("add", "subtract"):
        # Python drops the hours of a duration beside a date, and counts on a zone's wall clock.
        is_civil = any(n.dtype == "M8[D]" or n._meaning.is_zoned for n in operands)
        return decline("on days or zones") if is_civil else _of_times(how, one, other)
    return as_numpy_does(how, one, other)


def power(how: How, x: Any, exponent: Any) -> Any:
    if not is_python(exponent) or plain(exponent) != 2 or _has_times(x):
        decline("but for the exponent 2")
    own = typed(values_of(x), how.dtype)
    return carrying(own * own, valid_of(x))


def numpy_power(_: How, x: Any, exponent: Any) -> Any:
    is_taken = is_python(exponent) and not _has_times(x) and kind_of(x) != "b"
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


def _scalar(value: Any, like: Any) -> Any:
    """Return a number in a column's dtype. One that it cannot hold would change that dtype."""
    is_number = not (isinstance(value, str) or meaning_of(value) or rank_of(values_of(value)))
    if not is_number or kind_of(value) not in {"f": "if"}.get(kind_of(like), kind_of(like)):
        decline("but for a number of the column's kind")
    return _exactly(nulls.filled(value), dtype_of(values_of(like)))


def replaced(x: Any, mask: Any, value: Any) -> Any:
    own, valid = np.where(mask, _scalar(value, x), values_of(x)), valid_of(x)
    if valid_of(value) is not None:
        return Rich(own, np.where(mask, value._valid, nulls.validity(x)))
    return carrying(own, None if valid is None else valid | mask)


def fill_nulls(_: How, x: Any, value: Any) -> Any:
    filled = replaced(x, ~nulls.validity(x), value)
    return filled if valid_of(value) is not None else values_of(filled)


def fill_missing(_: How, x: Any, value: Any) -> Any:
    return replaced(x, np.isnan(x), value)


def _has_some(x: Any, axis: Any = None, keepdims: Any = False) -> Any:
    if valid_of(x) is None and axis is None and not keepdims:
        return array(values_of(x).size > 0)
    return nulls.validity(x).any(axis, keepdims=keepdims)


def _count(x: Any, **over: Any) -> Any:
    return nulls.validity(x).sum(**over)


def _extreme(op: str, x: Any, **over: Any) -> Any:
    """Return a `max` or a `min` that is null, and no error, where there are no elements."""
    own = values_of(x)
    if (dtype := dtype_of(own)) in dtypes.INTEGERS:
        start: Any = getattr(np.iinfo(dtype), "min" if "max" in op else "max")
    else:
        start = "min" in op if dtype == "bool" else -math.inf if "max" in op else math.inf
    where = True if valid_of(x) is None else nulls.validity(x)
    best = getattr(np, op)(own, initial=start, where=where, **over)
    return Rich(best, _has_some(x, **over), meaning_of(x))


def _total(how: How, x: Any, **options: Any) -> Any:
    """Return `sum`, `mean`, `std`, `var`, `any` or `all` of the elements that are not null."""
    if _has_times(x) or kind_of(x) == "c":
        decline("for this dtype")
    return cast(getattr(np, how.op)(x, **options), how.dtype)


def _without_nan(x: Any) -> Any:
    if kind_of(x) not in "fmM":
        return x
    return Rich(values_of(x), _narrowed(valid_of(x), ~np.isnan(nulls.known(x))), meaning_of(x))


def _or_nan(total: Any) -> Any:
    nan = ticks.NOT_A_TIME if _has_times(total) else math.nan
    return carrying(np.where(total._valid, total._values, nan), None, total._meaning)


# pandas and xarray, where NaN and NaT are what is missing.


def skipping_nan(how: How, x: Any, axis: Any = None, *, ddof: Any = None) -> Any:
    if how.op == "count":
        return _count(_without_nan(x), axis=axis)
    if how.op in ("max", "min"):
        best = _extreme(how.op, _without_nan(x), axis=axis)
        if kind_of(x) in "fmM":
            return _or_nan(best)
        return best if axis is None else getattr(np, how.op)(x, axis=axis)
    if how.op in ("std", "var"):
        x = x if kind_of(x) in "fmM" else cast(x, "float64")
        return _total(how._replace(op=f"nan{how.op}"), x, axis=axis, ddof=ddof)
    return _total(how._replace(op=f"nan{how.op}"), x, axis=axis)


def place_skipping_nan(how: How, x: Any) -> Any:
    return getattr(np, how.op)(_without_nan(x))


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
    return as_rich(time.tz_localize(zone.own) if zone and time.tz is None else time)


def pandas_clip(_: How, x: Any, lower: Any = None, upper: Any = None) -> Any:
    """A bound that is NaN is none, and bounds in the wrong order are swapped."""
    own = values_of(x)
    low, high = (None if n is None else _scalar(n, x) for n in (lower, upper))
    if low is not None and high is not None:
        low, high = np.where(low > high, high, low), np.where(low > high, low, high)
    return carrying(_clipped(own, low, high), _valid(x))


def _clipped(own: Any, low: Any, high: Any) -> Any:
    result = own if high is None else np.where(own > high, high, own)
    return result if low is None else np.where(own < low, low, result)


def pandas_isin(_: How, x: Any, values: Any) -> Any:
    """Numbers are compared exactly, NaN is found among NaN, and NA among NA."""
    has_na = False
    if type(values) in (list, tuple, set, frozenset) and not _has_times(x):
        values = plain([*values])
        numbers = [each for each in values if each is not sys.modules["pandas"].NA]
        has_na, values = len(numbers) < len(values), _members(numbers, dtype_of(values_of(x)))
    found = _is_member(x, values)
    return found if valid_of(x) is None else np.where(x._valid, found, has_na)


def _members(numbers: list[Any], dtype: str) -> Any:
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


def _is_member(x: Any, values: Any) -> Any:
    values = as_rich(list(values)) if isinstance(values, set | frozenset) else values
    values = (
        np.stack(values) if isinstance(values, list | tuple) and _has_times(*values) else values
    )
    values = values if isinstance(values, Traced) else array(values)
    own, kinds = nulls.known(x), kind_of(x) + kind_of(values)
    if valid_of(values) is not None or (kinds == "if" and dtypes.itemsize(dtype_of(own)) == 8):
        decline("for a set that has nulls, or floats beside 64-bit integers")
    if kinds == "ii" and dtype_of(values) == "uint64" != dtype_of(own):
        decline("for a set of uint64 beside other integers")
    if _has_times(x, values):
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
    if _has_times(x) or how.meaning or (valid is not None and is_numpys and how.dtype[0] != "f"):
        decline("for times, or for nulls in a dtype that has none")
    if not is_numpys:
        is_safe = np.can_cast(dtype_of(own), how.dtype, "safe") and kind_of(x) != "f"
        is_safe &= how.dtype[0] != "f" or not hasattr(how.model.dtype, "pyarrow_dtype")
        return carrying(cast(own, how.dtype), valid) if is_safe else decline("for this dtype")
    result = cast(own, how.dtype)
    if kind_of(x) == "f" and how.dtype in dtypes.INTEGERS:
        is_negative = own < 0 if how.dtype in dtypes.UNSIGNED else False
        return _raising(result, ~np.isfinite(own) | is_negative)
    return result if valid is None else np.where(valid, result, math.nan)


def xarray_totals(how: How, x: Any) -> Any:
    """A `max` or a `min` of no elements raises, and one of times does not skip NaT."""
    if how.op not in ("max", "min"):
        return skipping_nan(how, x)
    best = getattr(np, how.op if _has_times(x) else f"nan{how.op}")(x)
    return carrying(failing(values_of(best), ~_has_some(x), Fault.EMPTY), None, meaning_of(best))


def xarray_isin(_: How, x: Any, test_elements: Any) -> Any:
    return np.isin(x, test_elements) if valid_of(test_elements) is None else decline()


# pandas' nullable dtypes, and Arrow.


def as_nullable(value: Any) -> Any:
    """Since version 3, pandas makes NA of each NaN that a step gives, unless told not to."""
    is_na = (sys.modules["pandas"].array([0.0], "Float64") / 0).isna()[0]
    is_number = type(value) is float and not math.isnan(value)
    if is_number or isinstance(value, str) or not is_na or kind_of(value) != "f":
        return value
    return _without_nan(value if isinstance(value, Rich) else array(value))


def nan_as_null(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def changed(how: How, *operands: Any, **options: Any) -> Any:
        return as_nullable(rule(how, *operands, **options))

    return changed


def nullable_isin(how: How, x: Any, values: Any) -> Any:
    """The set first becomes one NumPy array."""
    if type(values) in (list, tuple):
        _members([n for n in plain(values) if type(n) is int], dtype_of(values_of(x)))
        values = np.asarray(plain(values)).tolist()
    return pandas_isin(how, x, values)


def nullable_fillna(how: How, x: Any, value: Any) -> Any:
    return fill_nulls(how, x, as_nullable(value))


def nullable_clip(how: How, x: Any, lower: Any = None, upper: Any = None) -> Any:
    """A NaN that is not NA is within no bound, and so becomes the last one."""
    if kind_of(x) == "f":
        bounds = [_scalar(each, x) for each in (lower, upper) if each is not None]
        last = functools.reduce(np.fmax, bounds) if bounds else math.nan
        x = carrying(np.where(np.isnan(values_of(x)), last, values_of(x)), valid_of(x))
    return pandas_clip(how, x, lower, upper)


def skipping_nulls(how: How, x: Any, *, ddof: Any = 1) -> Any:
    """A total of too few elements is null, but their `sum` is 0."""
    if how.op == "count":
        return _count(x)
    if how.op in ("max", "min"):
        return _extreme(how.op, x)
    if how.op in ("std", "var"):
        return Rich(_total(how, x, ddof=ddof), _count(x) > ddof)
    return Rich(_total(how, x), _has_some(x)) if how.op == "mean" else _total(how, x)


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
            return _exactly(carrying(own, valid_of(x)), dtype)
        most = 2 ** (np.finfo(dtype).nmant + 1)
        return _raising(cast(own, dtype), (own > most) | (own < -most), valid_of(x))

    return [*map(converted, operands)]


def arrow_compare(how: How, *operands: Any) -> Any:
    if _has_times(*operands):
        is_taken = all(_has_times(each) and each.dtype != "M8" for each in operands)
        return as_numpy_does(how, *operands) if is_taken else decline()
    if len({kind_of(each) == "b" for each in operands}) > 1:
        decline()
    return carrying(operate(how.op, *_in_arrow(*operands)), _valid(*operands))


def arrow_arithmetic(how: How, *operands: Any) -> Any:
    """Arrow's checked kernels, which raise where integers would wrap round."""
    if _has_times(*operands):
        is_taken = how.op != "divide" and not any(map(_is_fine, operands))
        return _of_times(how, *operands) if is_taken else decline("for these times")
    if "b" in map(kind_of, operands):
        decline("for masks")
    values, valid = _in_arrow(*operands), _valid(*operands)
    result = operate(how.op, *values)
    if kind_of(result) == "i":
        result = _raising(result, _overflows(how.op, result, *values), valid)
    return carrying(result, valid)


def arrow_divide(how: How, one: Any, other: Any) -> Any:
    """A zero divisor raises, also among floats."""
    if how.dtype not in dtypes.FLOATS:
        decline("for integers, where it drops the fraction")
    result = arrow_arithmetic(how, one, other)
    is_zero = _narrowed(valid_of(result), array(values_of(other)) == 0)
    return carrying(failing(values_of(result), is_zero, Fault.DIVISION_BY_ZERO), valid_of(result))


def arrow_backed_divide(how: How, *operands: Any) -> Any:
    if _has_times(*operands) or "b" in map(kind_of, operands):
        decline("for this dtype")
    if "f" in map(kind_of, operands):
        return carrying(operate("divide", *_in_arrow(*operands)), _valid(*operands))
    return arithmetic(how, *operands)


def arrow_totals(how: How, x: Any, *, ddof: Any = 1) -> Any:
    """`max` and `min` skip NaN too, unless there is nothing else."""
    if how.op in ("max", "min") and kind_of(x) == "f":
        return Rich(_or_nan(_extreme(how.op, _without_nan(x))), _has_some(x))
    return skipping_nulls(how, x, ddof=ddof)


def arrow_sum(how: How, x: Any) -> Any:
    return Rich(_total(how, carrying(cast(values_of(x), how.dtype), valid_of(x))), _has_some(x))


# Polars.


def _beside(x: Any, column: Any) -> Any:
    """A scalar takes the dtype of a column of floats, and the unit of one of times."""
    if rank_of(values_of(x)) or not rank_of(values_of(column)):
        return x
    kinds = kind_of(column) + kind_of(x)
    if kinds in ("MM", "mm"):
        # A scalar is one of Python's, which count microseconds.
        x = x.astype(f"{kinds[0]}8[us]") if _is_fine(x) else x
        return x if column.dtype == "M8[D]" else x.astype(column.dtype)
    if kinds in ("ff", "fi"):
        return carrying(typed(values_of(x), dtype_of(values_of(column))), valid_of(x))
    is_python_float = kinds == "if" and dtype_of(values_of(x)) == "float64"
    return x if kinds in ("ii", "bb") or is_python_float else decline("beside this scalar")


def polars_compare(how: How, one: Any, other: Any) -> Any:
    """NaN equals NaN, and is above every number."""
    one, other = _beside(one, other), _beside(other, one)
    if _has_times(one, other):
        is_alike = all(map(_has_times, (one, other))) and (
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
    return carrying(result, _valid(one, other))


def polars_arithmetic(how: How, *operands: Any) -> Any:
    """Dividing by a scalar multiplies by its inverse, and an integer over zero is null."""
    if _has_times(*operands):
        units = {each.dtype.str[3:] for each in operands if _has_times(each) and each.ndim}
        is_taken = how.op != "divide" and len(units) == 1 and not any(map(_is_fine, operands))
        return _of_times(how, *operands) if is_taken else decline("for times of two units")
    if "b" in map(kind_of, operands):
        decline("for masks")
    for each in operands:
        if not (rank_of(values_of(each)) or is_python(each) or dtype_of(each) == "float64"):
            decline("beside a NumPy scalar that is no float64")
    if how.op not in _DIVIDING:
        return arithmetic(how, *operands)
    (a, b), valid = (typed(values_of(n), how.dtype) for n in operands), _valid(*operands)
    if how.dtype in dtypes.INTEGERS:
        return arithmetic(how, a, Rich(b, _narrowed(valid, b != 0)))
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
    bounds = (n if n is None else _scalar(_beside(n, x), x) for n in (lower_bound, upper_bound))
    return carrying(_clipped(values_of(x), *bounds), valid_of(x))


def polars_isin(_: How, x: Any, other: Any) -> Any:
    if type(other) in (list, tuple, set, frozenset) and not _has_times(x):
        other = _members([n for n in plain([*other]) if n is not None], dtype_of(values_of(x)))
    other = other if valid_of(other) is None else nulls.known(other)[nulls.validity(other)]
    return carrying(_is_member(x, other), valid_of(x))


def polars_totals(how: How, x: Any, ddof: Any = 1) -> Any:
    """Integers of 32 bits are added in 32 bits."""
    own = dtype_of(values_of(x))
    if how.op == "sum" and own in ("int32", "uint32", "uint64"):
        return _total(how._replace(dtype=own), x)
    return arrow_totals(how._replace(dtype=own) if own == "float32" else how, x, ddof=ddof)


# NumPy's masked arrays. Indexing and most of NumPy's functions read the data under the mask, so
# these rules leave there what `np.ma` does.


def _data(x: Any) -> Any:
    """A Python number is 64 bits wide."""
    return decline("for times") if _has_times(x) else array(values_of(x))


def _is_tiny(one: Any, other: Any) -> Any:
    return cast(abs(one), "float64") * sys.float_info.min >= abs(other)


def _divided(op: str, one: Any, other: Any) -> Any:
    """An integer over zero is masked, and so must not raise."""
    if op != "divide" and "f" not in (kind_of(one), kind_of(other)):
        result = getattr(np, op)(one, other + (other == 0))
        return np.where(other == 0, typed(0, dtype_of(result)), result)
    return getattr(np, op)(one, other)


def masked_arithmetic(how: How, one: Any, other: Any) -> Any:
    result, valid = operate(how.op, _data(one), _data(other)), _valid(one, other)
    if valid is None:
        return result
    return Rich(np.where(valid, result, cast(_data(one), dtype_of(result))), valid)


def masked_divide(how: How, one: Any, other: Any) -> Any:
    a, b = _data(one), _data(other)
    result = _divided(how.op, a, b)
    valid = _narrowed(_valid(one, other), np.isfinite(result) & ~_is_tiny(a, b))
    result = np.where(valid, result, typed(0, dtype_of(result)))
    return Rich(result + ~valid * a if np.can_cast(a.dtype, result.dtype) else result, valid)


def masked_power(how: How, x: Any, exponent: Any) -> Any:
    """A result that is not finite is masked, with the default fill value under it."""
    result = np.where(nulls.validity(x), values_of(power(how, x, exponent)), _data(x))
    if kind_of(result) != "f":
        return carrying(result, valid_of(x))
    is_finite = np.isfinite(result)
    return Rich(np.where(is_finite, result, 1e20), _narrowed(valid_of(x), is_finite))


def masked_compare(how: How, one: Any, other: Any) -> Any:
    result, valid = operate(how.op, _data(one), _data(other)), _valid(one, other)
    if valid is not None and how.op in ("equal", "not_equal"):
        result = np.where(valid, result, operate(how.op, *map(nulls.validity, (one, other))))
    return carrying(result, valid)


def masked_ufunc(how: How, *operands: Any) -> Any:
    """What is outside a ufunc's domain is masked."""
    values, valid = [*map(values_of, operands)], _valid(*operands)
    if how.op in _DIVIDING:
        result, fill = _divided(how.op, *values), 1
        is_outside = _is_tiny(*map(_data, operands))
    elif how.op == "sqrt":
        result, fill, is_outside = np.sqrt(values[0]), 0, ~_narrowed(valid, ~(values[0] < 0))
    else:
        return as_numpy_does(how, *operands)
    result = np.where(is_outside, typed(fill, dtype_of(result)), result)
    return Rich(result, _narrowed(valid, ~is_outside))


def masked_totals(how: How, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """A total of no elements is masked. So is a mean along an axis that is not finite."""
    over = {"axis": axis, "keepdims": keepdims}
    if how.op == "count":
        return _count(x, **over)
    if how.op in ("max", "min"):
        best = _extreme(how.op, x, **over)
        is_empty = array(_data(x).size == 0)
        return Rich(best._values, failing(best._valid, is_empty, Fault.EMPTY))
    total, valid = _total(how, x, **over), _has_some(x, **over)
    return Rich(total, valid & np.isfinite(total) if how.op == "mean" and total.ndim else valid)


def masked_spread(
    how: How, x: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False
) -> Any:
    """One that is not finite is masked. Along an axis, `np.ma` shows the 0 under that mask."""
    over = {"axis": axis, "keepdims": keepdims}
    total = _total(how, x, ddof=ddof, **over)
    if not total.ndim:
        return Rich(total, np.isfinite(total))
    return Rich(np.where(np.isfinite(np.mean(x, **over)), total, 0), _count(x, **over) > ddof)


def unmasked_std(how: How, x: Any, axis: Any = None, *, ddof: Any = 0) -> Any:
    """Even with no mask, the root of `np.ma` masks what is not finite."""
    total = _total(how, x, axis=axis, ddof=ddof)
    return Rich(np.where(np.isfinite(total), total, np.var(x, axis, ddof=ddof)), np.isfinite(total))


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
    is_number = not (isinstance(fill_value, Rich) or rank_of(fill_value))
    if not is_number or kind_of(fill_value) == "f" != kind_of(x):
        decline("but for a number of the array's kind")
    return np.where(nulls.validity(x), _data(x), typed(fill_value, dtype_of(_data(x))))


def masked_mask(how: How, x: Any) -> Any:
    return spread(np.False_, _data(x)) if valid_of(x) is None else ~nulls.validity(x)
