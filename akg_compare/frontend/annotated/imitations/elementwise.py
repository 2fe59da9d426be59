"""Each library's comparisons and arithmetic.

Indexing and most of NumPy's functions read the data under the mask of a masked array, so its rules
leave there what `np.ma` does.
"""

import sys

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.annotated import nulls, ticks, times
from akg_compare.frontend.annotated.imitations.shared import (
    How,
    Rule,
    exactly,
    has_nanoseconds,
    has_times,
    kind_of,
    narrowed,
    polars_scalar,
    raising,
)
from akg_compare.frontend.annotated.steps import as_annotated
from akg_compare.frontend.annotated.times import is_time
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    all_valid,
    carrying,
    decline,
    meaning_of,
    valid_of,
    values_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, rank_of, typed
from akg_compare.frontend.values import Operand, Traced, array, is_python, operate, plain
from akg_compare.ir.ops import Fault

_DIVIDING = ("divide", "floor_divide", "remainder", "fmod")
_MAY_OVERFLOW = ("add", "subtract", "multiply", "negative", "abs")


def as_numpy_does(how: How, *operands: Operand) -> Traced:
    """NumPy's step on the values. A null gives a null."""
    if has_times(*operands):
        return getattr(np, how.op)(*operands)
    return carrying(getattr(np, how.op)(*map(values_of, operands)), all_valid(*operands))


def arithmetic(how: How, *operands: Operand) -> Traced:
    """The step in the dtype of its result."""
    if has_times(*operands):
        return of_times(how, *operands)
    values, valid = [_operand(each, how.dtype) for each in operands], all_valid(*operands)
    if valid is not None and how.op in _DIVIDING and how.dtype in dtypes.INTEGERS:
        values[1] = np.where(valid, values[1], typed(1, how.dtype))
    return carrying(operate(how.op, *values), valid)


def _operand(x: Traced, dtype: str) -> Traced:
    """A scalar integer must fit, as a Python one must."""
    is_checked = dtype in dtypes.INTEGERS and not rank_of(values_of(x))
    return exactly(x, dtype) if is_checked else typed(values_of(x), dtype)


def overflows(op: str, result: Traced, *operands: Operand) -> Traced:
    """Integers that wrapped round are far from the same step in floats."""
    rough = operate(op, *(cast(each, "float64") for each in operands))
    return abs(rough - cast(result, "float64")) > 2.0 ** (8 * dtypes.itemsize(dtype_of(result)) - 1)


def of_times(how: How, *operands: Operand) -> Traced:
    """Sums and differences, which raise where NumPy's wrap round, and quotients of durations."""
    if not all(map(is_time, operands)) or how.op not in (*_MAY_OVERFLOW, "divide"):
        decline("for times")
    result = getattr(np, how.op)(*operands)
    if how.op not in ("add", "subtract"):
        return result
    unit = meaning_of(result)
    own = [times.ticks_in(nulls.filled(each), unit) for each in operands]
    has_wrapped = overflows(how.op, total := operate(how.op, *own), *own) | ticks.is_nat(total)
    has_wrapped &= ~(ticks.is_nat(own[0]) | ticks.is_nat(own[1]))
    checked = raising(result._values, has_wrapped, result._valid)
    result = AnnotatedArray(checked, result._valid, unit)
    wanted = getattr(how.meaning, "dtype", unit.dtype)
    return result.astype(wanted) if np.can_cast(unit.dtype, wanted, "safe") else result


def of_time_scalars(how: How, one: Traced, other: Traced) -> Traced:
    """Python's and pandas' times, among themselves or beside NumPy's."""
    if not (is_time(one) and is_time(other)):
        decline()
    if how.op not in ("add", "subtract"):
        return as_numpy_does(how, one, other)
    # Python drops the hours of a duration beside a date, and counts on a zone's wall clock.
    is_civil = any(n.dtype == "M8[D]" or n._meaning.is_zoned for n in (one, other))
    return decline("on days or zones") if is_civil else of_times(how, one, other)


def power(how: How, x: Traced, exponent: Operand) -> Traced:
    if not is_python(exponent) or plain(exponent) != 2 or is_time(x):
        decline("but for the exponent 2")
    own = typed(values_of(x), how.dtype)
    return carrying(own * own, valid_of(x))


def numpy_power(_: How, x: Traced, exponent: Operand) -> Traced:
    is_taken = is_python(exponent) and not is_time(x) and kind_of(x) != "b"
    return x**exponent if is_taken else decline("but for a number as the exponent")


def logic(how: How, *operands: Operand) -> Traced:
    """Three-valued for masks, and bitwise for integers."""
    kinds = {*map(kind_of, operands)}
    if kinds == {"b"}:
        return getattr(np, how.op)(*operands)
    return arithmetic(how, *operands) if kinds == {"i"} else decline()


def between(compare: Rule) -> Rule:
    def rule(how: How, x: Traced, lower: Operand, upper: Operand, closed: str = "both") -> Traced:
        low = "greater_equal" if closed in ("both", "left") else "greater"
        high = "less_equal" if closed in ("both", "right") else "less"
        return compare(how._replace(op=low), x, lower) & compare(how._replace(op=high), x, upper)

    return rule


def pandas_compare(how: How, one: Operand, other: Operand) -> Traced:
    return as_numpy_does(how, *(_parsed(*pair) for pair in ((one, other), (other, one))))


def _parsed(value: Operand, beside: Operand) -> Traced:
    """pandas reads more kinds of text as a date than NumPy does, and some in another way."""
    if not isinstance(value, str):
        return value
    if kind_of(beside) != "M":
        decline("beside text")
    time, zone = sys.modules["pandas"].Timestamp(value), meaning_of(beside).zone
    if value.strip().lower() in ("now", "today") or not value[:4].isdigit():
        decline("beside text that does not start with a year")
    return as_annotated(time.tz_localize(zone.own) if zone and time.tz is None else time)


def pandas_floor_divide(how: How, one: Operand, other: Operand) -> Traced:
    """A zero divisor makes the result float64, even one that lies under a null."""
    are_whole = "f" not in (kind_of(one), kind_of(other))
    if how.dtype in ("float16", "float32") or (are_whole and valid_of(other) is not None):
        decline("for float32 or an integer divisor with nulls, where the data decides the dtype")
    if not isinstance(other, Traced) and not np.all(other):
        decline("for the divisor 0")
    return arithmetic(how, one, other)


def _in_arrow(op: str, *operands: Operand) -> Traced:
    """Arrow's checked kernels, which raise where a conversion or an overflow changes an integer.

    Python's numbers are 64 bits wide.
    """
    found = [dtype_of(values_of(each)) for each in operands]
    floats = [each for each in found if each in dtypes.FLOATS]
    dtype = dtypes.promote(*floats or found)
    dtype = dtype if floats or dtype not in dtypes.FLOATS else "int64"

    def converted(x: Operand) -> Traced:
        own = array(values_of(x))
        if kind_of(x) != "i" or dtype_of(own) == dtype:
            return cast(own, dtype)
        if not floats:
            return exactly(carrying(own, valid_of(x)), dtype)
        most = 2 ** (np.finfo(dtype).nmant + 1)
        return raising(cast(own, dtype), (own > most) | (own < -most), valid_of(x))

    values, valid = [*map(converted, operands)], all_valid(*operands)
    if kind_of(result := operate(op, *values)) == "i":
        result = raising(result, overflows(op, result, *values), valid)
    return carrying(result, valid)


def arrow_compare(how: How, *operands: Traced) -> Traced:
    if has_times(*operands):
        is_taken = all(is_time(each) and each.dtype != "M8" for each in operands)
        return as_numpy_does(how, *operands) if is_taken else decline()
    is_mixed = len({kind_of(each) == "b" for each in operands}) > 1
    return decline() if is_mixed else _in_arrow(how.op, *operands)


def arrow_arithmetic(how: How, *operands: Traced) -> Traced:
    if has_times(*operands):
        is_taken = how.op != "divide" and not any(map(has_nanoseconds, operands))
        return of_times(how, *operands) if is_taken else decline("for these times")
    return decline("for masks") if "b" in map(kind_of, operands) else _in_arrow(how.op, *operands)


def arrow_divide(how: How, one: Operand, other: Operand) -> Traced:
    """A zero divisor raises, also among floats."""
    if how.dtype not in dtypes.FLOATS:
        decline("for integers, where it drops the fraction")
    result = arrow_arithmetic(how, one, other)
    is_zero = narrowed(valid_of(result), array(values_of(other)) == 0)
    return carrying(failing(values_of(result), is_zero, Fault.DIVISION_BY_ZERO), valid_of(result))


def arrow_backed_divide(how: How, *operands: Traced) -> Traced:
    are_whole = {*map(kind_of, operands)} == {"i"}
    return (arithmetic if are_whole else arrow_arithmetic)(how, *operands)


def polars_compare(how: How, one: Traced, other: Traced) -> Traced:
    """NaN equals NaN, and is above every number."""
    one, other = polars_scalar(one, other), polars_scalar(other, one)
    if has_times(one, other):
        are_times = is_time(one) and is_time(other)
        if not are_times or (one.dtype != other.dtype and one.ndim and other.ndim):
            decline("for times of two units")
    if "f" not in (kind_of(one), kind_of(other)):
        return as_numpy_does(how, one, other)
    a, b = map(values_of, (other, one) if "greater" in how.op else (one, other))
    if how.op in ("equal", "not_equal"):
        result = (a == array(b)) | (np.isnan(array(a)) & np.isnan(array(b)))
        result = result if how.op == "equal" else ~result
    elif how.op.endswith("equal"):
        result = (array(a) <= b) | np.isnan(array(b))
    else:
        result = ~((array(a) >= b) | np.isnan(array(a)))
    return carrying(result, all_valid(one, other))


def polars_arithmetic(how: How, *operands: Traced) -> Traced:
    """Dividing by a scalar multiplies by its inverse, and an integer over zero is null."""
    if has_times(*operands):
        units = {each.dtype.str[3:] for each in operands if is_time(each) and each.ndim}
        is_taken = (
            how.op != "divide" and len(units) == 1 and not any(map(has_nanoseconds, operands))
        )
        return of_times(how, *operands) if is_taken else decline("for times of two units")
    if "b" in map(kind_of, operands):
        decline("for masks")
    for each in operands:
        if not (rank_of(values_of(each)) or is_python(each) or dtype_of(each) == "float64"):
            decline("beside a NumPy scalar that is no float64")
    if how.op not in _DIVIDING:
        return arithmetic(how, *operands)
    (a, b), valid = (typed(values_of(n), how.dtype) for n in operands), all_valid(*operands)
    if how.dtype in dtypes.INTEGERS:
        return arithmetic(how, a, AnnotatedArray(b, narrowed(valid, b != 0)))
    is_scalar = not b.ndim or (a.ndim and _is_one(b.shape[0]) and not _is_one(a.shape[0]))
    quotient = a * (1 / b) if is_scalar else a / b
    if how.op != "divide":
        quotient = np.floor(quotient) if how.op == "floor_divide" else a - b * np.floor(quotient)
    return carrying(quotient, valid)


def _is_one(size: object) -> bool:
    return getattr(size, "_has_value", True) and bool(size == 1)


def _data(x: Traced) -> Traced:
    """A Python number is 64 bits wide."""
    return decline("for times") if is_time(x) else array(values_of(x))


def _is_tiny(one: Operand, other: Operand) -> Traced:
    return cast(abs(one), "float64") * sys.float_info.min >= abs(other)


def _divided(op: str, one: Operand, other: Operand) -> Traced:
    """An integer over zero is masked, and so must not raise."""
    if op != "divide" and "f" not in (kind_of(one), kind_of(other)):
        result = getattr(np, op)(one, other + (other == 0))
        return np.where(other == 0, typed(0, dtype_of(result)), result)
    return getattr(np, op)(one, other)


def masked_binary(how: How, one: Operand, other: Operand) -> Traced:
    """Under the mask lies the first operand, or for `==` and `!=` the masks' own comparison."""
    result, valid = operate(how.op, _data(one), _data(other)), all_valid(one, other)
    if valid is not None and how.op in ("equal", "not_equal"):
        result = np.where(valid, result, operate(how.op, *map(nulls.validity, (one, other))))
    elif valid is not None and how.op in _MAY_OVERFLOW:
        result = np.where(valid, result, cast(_data(one), dtype_of(result)))
    return carrying(result, valid)


def masked_divide(how: How, one: Operand, other: Operand) -> Traced:
    a, b = _data(one), _data(other)
    result = _divided(how.op, a, b)
    valid = narrowed(all_valid(one, other), np.isfinite(result) & ~_is_tiny(a, b))
    result = np.where(valid, result, typed(0, dtype_of(result)))
    result = result + ~valid * a if np.can_cast(a.dtype, result.dtype) else result
    return AnnotatedArray(result, valid)


def masked_power(how: How, x: Traced, exponent: Operand) -> Traced:
    """A result that is not finite is masked, with the default fill value under it."""
    result = np.where(nulls.validity(x), values_of(power(how, x, exponent)), _data(x))
    if kind_of(result) != "f":
        return carrying(result, valid_of(x))
    is_finite = np.isfinite(result)
    return AnnotatedArray(np.where(is_finite, result, 1e20), narrowed(valid_of(x), is_finite))


def masked_ufunc(how: How, *operands: Operand) -> Traced:
    """What is outside a ufunc's domain is masked."""
    values, valid = [*map(values_of, operands)], all_valid(*operands)
    if how.op in _DIVIDING:
        result, fill = _divided(how.op, *values), 1
        is_outside = _is_tiny(*map(_data, operands))
    elif how.op == "sqrt":
        result, fill, is_outside = np.sqrt(values[0]), 0, ~narrowed(valid, ~(values[0] < 0))
    else:
        return as_numpy_does(how, *operands)
    result = np.where(is_outside, typed(fill, dtype_of(result)), result)
    return AnnotatedArray(result, narrowed(valid, ~is_outside))
