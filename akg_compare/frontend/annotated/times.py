"""datetime64 and timedelta64, by NumPy's rules for units, differences and NaT."""

import datetime
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.frontend.annotated import ticks
from akg_compare.frontend.annotated.ticks import NOT_A_TIME, is_nat, unless_nat
from akg_compare.frontend.annotated.value import (
    COMPARING,
    JOINING,
    MOVING,
    AnnotatedArray,
    Step,
    is_untyped_and_empty,
    leaves,
    mapped,
    meaning_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of
from akg_compare.frontend.table import words
from akg_compare.frontend.values import Number, lift, operate, plain
from akg_compare.interop.columns import reading
from akg_compare.interop.columns.column import Time

_ANY_DURATION, _ANY_DATE = Time(np.dtype("m8")), Time(np.dtype("M8"))


def as_dtype(value: Any) -> Any:
    """Return what `astype` was given, if it is a dtype of times."""
    if isinstance(value, str):
        match = re.fullmatch(r"[<=]?(datetime64|timedelta64|[mM]8)(\[\w+\])?", value)
        return np.dtype(value) if match else None
    is_time = isinstance(value, np.dtype) and value.kind in "mM"
    return np.dtype(value) if is_time or value is np.datetime64 or value is np.timedelta64 else None


def as_time(value: Any, beside: Time, name: str = "the target") -> AnnotatedArray:
    """As in NumPy, an integer is a duration in the other operand's unit."""
    if isinstance(meaning := meaning_of(value), Time):
        # pandas has one NaT for both kinds.
        return (
            AnnotatedArray(value._values, None, Time(np.dtype(f"{beside.dtype.kind}8")))
            if meaning == _ANY_DATE
            else value
        )
    if isinstance(value, str) and beside.dtype.kind == "M":
        try:
            is_zoned = re.search(r"[T ].*(Z|[+-]\d\d(:?\d\d)?)$", value)
            own = datetime.datetime.fromisoformat(value) if is_zoned else np.datetime64(value)
        except ValueError:
            raise DTypeError(f"{value!r} is no date; write it as in '2024-01-31T12:00'") from None
        column = reading.read(own, "a date")
        return AnnotatedArray(np.int64(column.at(())), None, column.meaning)
    if isinstance(value, str) or meaning or dtype_of(value) not in ("bool", *dtypes.INTEGERS):
        kind = "a string" if isinstance(value, str) else getattr(meaning, "text", dtype_of(value))
        fix = "make that a np.datetime64 or a np.timedelta64"
        raise DTypeError(f"{name} is {beside} and meets {kind}; {fix}")
    return AnnotatedArray(cast(value, "int64"), None, _ANY_DURATION)


def _first_unit(values: Any) -> Time:
    meanings = [each for each in map(meaning_of, values) if isinstance(each, Time)]
    return next((each for each in meanings if each != _ANY_DATE), _ANY_DATE)


def _times(values: Any) -> list[AnnotatedArray]:
    beside = _first_unit(values)
    name = next((n._name for n in values if meaning_of(n) == beside), "an operand")
    return [as_time(each, beside, name) for each in values]


def common(values: Any, is_mixed: bool = False) -> Time:
    """Return the unit in which times meet. They are all dates or all durations, unless mixed."""
    meanings: list[Time] = [each._meaning for each in values]
    dates = [each for each in meanings if each.dtype.kind == "M"]
    named = " and ".join(dict.fromkeys(map(str, meanings)))
    if not is_mixed and 0 < len(dates) < len(meanings):
        cause = f"a date meets a number or a duration ({named})"
        raise DTypeError(f"{cause}; write it as np.datetime64(...), or subtract a date first")
    if len({each.is_zoned for each in dates if each != _ANY_DATE}) > 1:
        cause = f"a time with a zone meets one without ({named})"
        raise DTypeError(f"{cause}; give both a zone, as with tz_localize('UTC') or tzinfo=")
    try:
        dtype = functools.reduce(np.promote_types, (each.dtype for each in meanings))
    except (TypeError, OverflowError):
        raise DTypeError(f"{named} have no common unit; convert one with .astype") from None
    return Time(dtype, next((each.zone for each in dates if each.zone), None))


def ticks_in(value: Any, unit: Time) -> Any:
    own = value._meaning.dtype
    return ticks.converted(value._values, own, (_duration(unit) if own.kind == "m" else unit).dtype)


def aligned(*values: Any) -> tuple[Time, list[Any]]:
    """Return the common unit of times of one kind, and the ticks of each in it."""
    unit = common(times := _times(values))
    return unit, [ticks_in(each, unit) for each in times]


def _duration(unit: Time) -> Time:
    return Time(np.dtype(unit.dtype.str.replace("M8", "m8")))


def _compare(step: Step) -> Any:
    """A time past the finer unit's range, which NumPy would wrap, still compares rightly."""
    is_text = any(isinstance(each, str) for each in step.given)
    if is_text and step.name != "._apply" and step.op in ("equal", "not_equal"):
        raise DTypeError("NumPy finds no date equal to a string; write np.datetime64('2024-01-31')")
    one, other = times = _times(step.given[:2])
    unit, test = common(times), functools.partial(operate, step.op)
    pairs = (ticks.scaled(each._values, each._meaning.dtype, unit.dtype) for each in times)
    (left, is_left_beyond), (right, is_right_beyond) = pairs
    result = test(left, right)
    if (tolerance := step.operands.get("tolerance")) is not None:
        near = (one == other) | (abs(one - other) < tolerance)
        result = near if step.op == "equal" else ~near
    if is_right_beyond is not None:
        result = np.where(is_right_beyond, test(0, other._values), result)
    if is_left_beyond is not None:
        result = np.where(is_left_beyond, test(one._values, 0), result)
    either = is_nat(one._values) | is_nat(other._values)
    result = result | either if step.op == "not_equal" else result & ~either
    if step.option("equal_nan"):
        result = result ^ (is_nat(one._values) & is_nat(other._values))
    return result if step.options.get("dtype") is None else cast(result, step.options["dtype"])


def _array_equal(step: Step) -> Any:
    _, (left, right) = aligned(*step.given[:2])
    same = operate("array_equal", left, right)
    same = same if step.option("equal_nan", step.operands.get(2)) else same & ~is_nat(left).any()
    return same if step.name == "._apply" else Number(lift(same))


def _sum_of_two(step: Step) -> Any:
    times = _times(step.given[:2])
    kinds = "".join(each._meaning.dtype.kind for each in times)
    if (step.op, kinds) in (("add", "MM"), ("subtract", "mM")):
        step.refuse()
    unit = common(times, is_mixed=True)
    left, right = (ticks_in(each, unit) for each in times)
    result = unless_nat(operate(step.op, left, right), left, right)
    return AnnotatedArray(result, None, _duration(unit) if kinds == "MM" else unit)


def _product(step: Step) -> Any:
    """Return a duration times or over a number, or the quotient or the remainder of two."""
    left, right = step.given[:2]
    kinds = [getattr(getattr(meaning_of(n), "dtype", None), "kind", "") for n in (left, right)]
    op = "floor_divide" if step.options.get("rounding_mode") == "floor" else step.op
    if kinds == ["m", "m"] and op != "multiply":
        unit, (left, right) = aligned(left, right)
        if op == "divide":
            return unless_nat(left / right, left, right, nat=np.nan)
        if op == "floor_divide":
            return unless_nat(left // right, left, right, nat=0)
        return AnnotatedArray(
            np.where(right == 0, NOT_A_TIME, unless_nat(left % right, left, right)), None, unit
        )
    if op == "remainder" or kinds not in (["m", ""], ["", "m"] * (op == "multiply")):
        step.refuse()
    time, number = (left, right) if kinds[0] else (right, left)
    own, number = time._values, cast(number, "float64" if "float" in dtype_of(number) else "int64")
    if dtype_of(number) == "float64":
        exact = own * number if op == "multiply" else own / number
        result = np.where(np.isfinite(exact), cast(exact, "int64"), NOT_A_TIME)
    elif op == "multiply":
        result = own * number
    else:
        result = np.where(
            number == 0, NOT_A_TIME, operate("divide", own, number, rounding_mode="trunc")
        )
    return AnnotatedArray(unless_nat(result, own), None, time._meaning)


def _of_duration(step: Step) -> Any:
    """Negating the lowest integer gives itself, and so NaT stays."""
    if (unit := meaning_of(x := step.given[0])).dtype.kind != "m":
        step.refuse()
    return AnnotatedArray(step.on(x._values).run(), None, unit)


def _extreme(step: Step) -> Any:
    unit, (left, right) = aligned(*step.given[:2])
    best = operate("maximum" if "max" in step.op else "minimum", left, right)
    if step.op.startswith("f"):
        return AnnotatedArray(
            np.where(is_nat(left), right, np.where(is_nat(right), left, best)), None, unit
        )
    return AnnotatedArray(unless_nat(best, left, right), None, unit)


def _clip(step: Step) -> Any:
    x, *bounds = step.operands
    result = step.operands[x]
    for key in bounds:
        if step.operands[key] is not None:
            is_low = key in (1, "low", "a_min", "min", "lower")
            result = (np.maximum if is_low else np.minimum)(result, step.operands[key])
    return result.copy()


def _chosen(step: Step) -> Any:
    """Return `where`, `select` or a join, whose operands take one unit."""
    skipped = step.given[: step.op in ("where", "select")]
    rest = step.given[len(skipped) : None if skipped else 1]
    unit, own = aligned(*leaves(rest))
    found = iter(own)
    return AnnotatedArray(step.on(*skipped, *mapped(lambda _: next(found), rest)).run(), None, unit)


def _moved(step: Step) -> Any:
    x, *rest = step.given
    if any(map(meaning_of, leaves(rest))) or step.option("dtype") is not None:
        step.refuse()
    return AnnotatedArray(step.on(x._values).run(), None, x._meaning)


def _reduced(step: Step) -> Any:
    x, initial = step.given[0], step.option("initial")
    unit, (own, *start) = aligned(x, *[initial] * (initial is not None))
    named = {"initial": start[0]} if start else {}
    if step.op in ("sum", "mean") and unit.dtype.kind != "m":
        step.refuse()
    if step.op.startswith("nan"):
        keys = own - 1 if step.op == "nanmin" else own
        named = {key: each - (step.op == "nanmin") for key, each in named.items()}
        return AnnotatedArray(step.on(keys, **named).run() + (step.op == "nanmin"), None, unit)
    if step.op == "mean":
        summing = step._replace(name=step.name.replace("mean", "sum"), op="sum")
        count, rough = summing.on(np.ones_like(own)).run(), step.on(own).run()
        exact = (summing.run() / count)._values
        # The sum may wrap round where the mean does not.
        has_nat = summing.on(is_nat(own)).run() > 0
        return AnnotatedArray(
            np.where(has_nat | ~(abs(rough * count) > 2.0**62), exact, cast(rough, "int64")),
            None,
            unit,
        )
    if step.op == "sum":
        has_nat = step.on(is_nat(own), **dict.fromkeys(named)).run() > 0
        return AnnotatedArray(
            np.where(has_nat, NOT_A_TIME, step.on(own, **named).run()), None, unit
        )
    # NaT is the lowest integer, and one less wraps round to the highest.
    shift = int(step.op.endswith("max"))
    result = step.on(own - shift, **{key: each - shift for key, each in named.items()}).run()
    return result if step.op.startswith("arg") else AnnotatedArray(result + shift, None, unit)


def _times_if_empty(value: Any, beside: Time) -> Any:
    """An empty list comes as float64, but holds no number to be refused."""
    return (
        AnnotatedArray(cast(value, "int64"), None, beside) if is_untyped_and_empty(value) else value
    )


def _looked_up(step: Step) -> Any:
    """NaT is in no set, and sorts last."""
    unit = _first_unit(pair := step.given[:2])
    _, (one, other) = aligned(*(_times_if_empty(each, unit) for each in pair))
    if step.op != "isin":
        return step.on(one - 1, other - 1).run()
    found = step.on(one, other).run()
    return found | is_nat(one) if step.option("invert") else found & ~is_nat(one)


def _test(step: Step) -> Any:
    found = is_nat(step.given[0]._values)
    found = {"isfinite": ~found, "isinf": found & False}.get(step.op, found)
    return found if step.options.get("dtype") is None else cast(found, step.options["dtype"])


def _astype(step: Step) -> Any:
    x, wanted = step.given[0], step.options.get("to") or plain(step.given[1])
    if (dtype := as_dtype(wanted)) is None:
        return step.on(x._values).run()
    own = meaning_of(x)
    if own is None:
        x = np.where(np.isnan(x), NOT_A_TIME, cast(x, "int64")) if "float" in dtype_of(x) else x
        return AnnotatedArray(cast(x, "int64"), None, Time(dtype))
    if np.datetime_data(dtype)[0] == "generic" and dtype.kind == own.dtype.kind:
        return AnnotatedArray(x._values.copy(), None, own)
    is_same = step.op == "view" or dtype.kind != own.dtype.kind
    values = x._values if is_same else ticks.converted(x._values, own.dtype, dtype)
    values = values if step.op == "view" else values.copy()
    return AnnotatedArray(values, None, Time(dtype, own.zone if dtype.kind == "M" else None))


RULES: dict[str, Callable[[Step], Any]] = {
    **dict.fromkeys(COMPARING, _compare),
    **dict.fromkeys(MOVING, _moved),
    **dict.fromkeys((*JOINING, "where", "select"), _chosen),
    **dict.fromkeys(("add", "subtract"), _sum_of_two),
    **dict.fromkeys(("multiply", "divide", "floor_divide", "remainder"), _product),
    **dict.fromkeys(("negative", "abs", "positive"), _of_duration),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), _extreme),
    **dict.fromkeys(words("max min nanmax nanmin argmax argmin sum mean"), _reduced),
    **dict.fromkeys(("isin", "searchsorted", "digitize"), _looked_up),
    **dict.fromkeys(("isnat", "isnan", "isfinite", "isinf"), _test),
    **dict.fromkeys(("astype", "view"), _astype),
    "array_equal": _array_equal,
    "clip": _clip,
}
