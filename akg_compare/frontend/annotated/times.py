"""datetime64 and timedelta64, by NumPy's rules for units, differences and NaT."""

import datetime
import functools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.frontend.annotated import ticks
from akg_compare.frontend.annotated.ticks import NOT_A_TIME, is_nat, unless_nat
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    TracedStep,
    is_untyped_and_empty,
    leaves,
    mapped,
    meaning_of,
)
from akg_compare.frontend.spellings.common import cast, dtype_of
from akg_compare.frontend.values import Operand, Traced, operate, plain
from akg_compare.interop.columns import reading
from akg_compare.interop.columns.column import Time

_ANY_DURATION, _ANY_DATE = Time(np.dtype("m8")), Time(np.dtype("M8"))


def timed(ticks: Operand, unit: Time) -> AnnotatedArray:
    return AnnotatedArray(ticks, None, unit)


def is_time(value: object) -> bool:
    return isinstance(meaning_of(value), Time)


def as_dtype(value: object) -> np.dtype[np.generic] | None:
    """Return what `astype` was given, if it is a dtype of times."""
    if isinstance(value, str):
        match = re.fullmatch(r"[<=]?(datetime64|timedelta64|[mM]8)(\[\w+\])?", value)
        return np.dtype(value) if match else None
    is_dtype = isinstance(value, np.dtype) and value.kind in "mM"
    return (
        np.dtype(value) if is_dtype or value is np.datetime64 or value is np.timedelta64 else None
    )


def as_time(value: Traced, beside: Time, name: str = "the target") -> AnnotatedArray:
    """As in NumPy, an integer is a duration in the other operand's unit."""
    if (meaning := meaning_of(value)) == _ANY_DATE:
        # pandas has one NaT for both kinds.
        return timed(value._values, Time(np.dtype(f"{beside.dtype.kind}8")))
    if is_time(value):
        return value
    if isinstance(value, str) and beside.dtype.kind == "M":
        try:
            is_zoned = re.search(r"[T ].*(Z|[+-]\d\d(:?\d\d)?)$", value)
            own = datetime.datetime.fromisoformat(value) if is_zoned else np.datetime64(value)
        except ValueError:
            raise DTypeError(f"{value!r} is no date; write it as in '2024-01-31T12:00'") from None
        column = reading.read(own, "a date")
        return timed(np.int64(column.at(())), column.meaning)
    if isinstance(value, str) or meaning or dtype_of(value) not in ("bool", *dtypes.INTEGERS):
        kind = "a string" if isinstance(value, str) else getattr(meaning, "text", dtype_of(value))
        fix = "make that a np.datetime64 or a np.timedelta64"
        raise DTypeError(f"{name} is {beside} and meets {kind}; {fix}")
    return timed(cast(value, "int64"), _ANY_DURATION)


def _first_unit(values: Iterable[Operand]) -> Time:
    meanings = [each for each in map(meaning_of, values) if isinstance(each, Time)]
    return next((each for each in meanings if each != _ANY_DATE), _ANY_DATE)


def _times(values: Sequence[Traced]) -> list[AnnotatedArray]:
    beside = _first_unit(values)
    name = next((n._name for n in values if meaning_of(n) == beside), "an operand")
    return [as_time(each, beside, name) for each in values]


def common(values: Iterable[AnnotatedArray], is_mixed: bool = False) -> Time:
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


def ticks_in(value: Traced, unit: Time) -> Traced:
    own = value._meaning.dtype
    return ticks.converted(value._values, own, (_duration(unit) if own.kind == "m" else unit).dtype)


def aligned(*values: Operand) -> tuple[Time, list[Traced]]:
    """Return the common unit of times of one kind, and the ticks of each in it."""
    unit = common(times := _times(values))
    return unit, [ticks_in(each, unit) for each in times]


def _duration(unit: Time) -> Time:
    return Time(np.dtype(unit.dtype.str.replace("M8", "m8")))


def compare(step: TracedStep) -> Traced:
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
    return _in_mask_dtype(step, result)


def _in_mask_dtype(step: TracedStep, mask: Traced) -> Traced:
    return mask if step.options.get("dtype") is None else cast(mask, step.options["dtype"])


def array_equal(step: TracedStep) -> Traced:
    _, (left, right) = aligned(*step.given[:2])
    same = operate("array_equal", left, right)
    return step.as_truth(same if step.option("equal_nan", at=2) else same & ~is_nat(left).any())


def sum_of_two(step: TracedStep) -> Traced:
    times = _times(step.given[:2])
    kinds = "".join(each._meaning.dtype.kind for each in times)
    if (step.op, kinds) in (("add", "MM"), ("subtract", "mM")):
        step.refuse()
    unit = common(times, is_mixed=True)
    left, right = (ticks_in(each, unit) for each in times)
    result = unless_nat(operate(step.op, left, right), left, right)
    return timed(result, _duration(unit) if kinds == "MM" else unit)


def product(step: TracedStep) -> Traced:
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
        return timed(np.where(right == 0, NOT_A_TIME, unless_nat(left % right, left, right)), unit)
    if op == "remainder" or kinds not in (["m", ""], ["", "m"] * (op == "multiply")):
        step.refuse()
    time, number = (left, right) if kinds[0] else (right, left)
    own, number = time._values, cast(number, "float64" if "float" in dtype_of(number) else "int64")
    result = own * number if op == "multiply" else own / number
    if dtype_of(number) == "float64":
        result = np.where(np.isfinite(result), cast(result, "int64"), NOT_A_TIME)
    elif op != "multiply":
        quotient = operate("divide", own, number, rounding_mode="trunc")
        result = np.where(number == 0, NOT_A_TIME, quotient)
    return timed(unless_nat(result, own), time._meaning)


def of_duration(step: TracedStep) -> Traced:
    """Negating the lowest integer gives itself, and so NaT stays."""
    if (unit := meaning_of(x := step.given[0])).dtype.kind != "m":
        step.refuse()
    return timed(step.on(x._values).run(), unit)


def extreme(step: TracedStep) -> Traced:
    unit, (left, right) = aligned(*step.given[:2])
    best = operate("maximum" if "max" in step.op else "minimum", left, right)
    if step.op.startswith("f"):
        return timed(np.where(is_nat(left), right, np.where(is_nat(right), left, best)), unit)
    return timed(unless_nat(best, left, right), unit)


def clip(step: TracedStep) -> Traced:
    (_, result), *bounds = step.operands.items()
    for key, bound in bounds:
        is_low = key in (1, "low", "a_min", "min", "lower")
        result = result if bound is None else (np.maximum if is_low else np.minimum)(result, bound)
    return result.copy()


def chosen(step: TracedStep) -> Traced:
    """Return `where`, `select` or a join, whose operands take one unit."""
    skipped = step.given[: step.op in ("where", "select")]
    if any(map(is_time, leaves(skipped))):
        step.refuse()
    rest = step.given[len(skipped) : None if skipped else 1]
    unit, own = aligned(*leaves(rest))
    found = iter(own)
    return timed(step.on(*skipped, *mapped(lambda _: next(found), rest)).run(), unit)


def moved(step: TracedStep) -> Traced:
    x, *rest = step.given
    if any(map(meaning_of, leaves(rest))) or step.option("dtype") is not None:
        step.refuse()
    return timed(step.on(x._values).run(), x._meaning)


def reduced(step: TracedStep) -> Traced:
    x, initial = step.given[0], step.option("initial")
    unit, (own, *start) = aligned(x, *[initial] * (initial is not None))
    named = {"initial": start[0]} if start else {}
    if step.op in ("sum", "mean") and unit.dtype.kind != "m":
        step.refuse()
    if step.op == "mean":
        summing = step._replace(name=step.name.replace("mean", "sum"), op="sum")
        count, rough = summing.on(np.ones_like(own)).run(), step.on(own).run()
        exact = (summing.run() / count)._values
        # The sum may wrap round where the mean does not.
        has_nat = summing.on(is_nat(own)).run() > 0
        return timed(
            np.where(has_nat | ~(abs(rough * count) > 2.0**62), exact, cast(rough, "int64")), unit
        )
    if step.op == "sum":
        has_nat = step.on(is_nat(own), **dict.fromkeys(named)).run() > 0
        return timed(np.where(has_nat, NOT_A_TIME, step.on(own, **named).run()), unit)
    # NaT is the lowest integer. Subtracting 1 wraps it round to the highest, so that `max` finds
    # it and `nanmin` skips it.
    shift = int(step.op in ("max", "argmax", "nanmin"))
    result = step.on(own - shift, **{key: each - shift for key, each in named.items()}).run()
    return result if step.op.startswith("arg") else timed(result + shift, unit)


def ranked(step: TracedStep) -> Traced:
    """Return our own median or quantile. NumPy's functions each round times in their own way."""
    x, *rest = step.given
    if step.name != "._apply" or any(map(meaning_of, rest)):
        step.refuse()
    own = step._replace(options=step.options | {"are_times": True})
    return timed(own.on(x._values).run(), x._meaning)


def lookup(step: TracedStep) -> Traced:
    """NaT is in no set, and sorts last."""
    unit = _first_unit(pair := step.given[:2])
    # An empty list comes as float64, but holds no number to be refused.
    pair = [timed(cast(n, "int64"), unit) if is_untyped_and_empty(n) else n for n in pair]
    _, (one, other) = aligned(*pair)
    if step.op != "isin":
        return step.on(one - 1, other - 1).run()
    found = step.on(one, other).run()
    return found | is_nat(one) if step.option("invert") else found & ~is_nat(one)


def classify(step: TracedStep) -> Traced:
    found = is_nat(step.given[0]._values)
    return _in_mask_dtype(step, {"isfinite": ~found, "isinf": found & False}.get(step.op, found))


def astype(step: TracedStep) -> Traced:
    x, wanted = step.given[0], step.options.get("to") or plain(step.given[1])
    if (dtype := as_dtype(wanted)) is None:
        return step.on(x._values).run()
    own = meaning_of(x)
    if own is None:
        x = np.where(np.isnan(x), NOT_A_TIME, cast(x, "int64")) if "float" in dtype_of(x) else x
        return timed(cast(x, "int64"), Time(dtype))
    if np.datetime_data(dtype)[0] == "generic" and dtype.kind == own.dtype.kind:
        return timed(x._values.copy(), own)
    is_same = step.op == "view" or dtype.kind != own.dtype.kind
    values = x._values if is_same else ticks.converted(x._values, own.dtype, dtype)
    values = values if step.op == "view" else values.copy()
    return timed(values, Time(dtype, own.zone if dtype.kind == "M" else None))
