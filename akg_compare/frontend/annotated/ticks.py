"""Times as int64 ticks, and from one unit to another."""

import functools
import operator
from fractions import Fraction

import numpy as np

from akg_compare.errors import DTypeError
from akg_compare.frontend.spellings.common import failing
from akg_compare.frontend.values import Traced
from akg_compare.ir.ops import Fault

DType = np.dtype[np.generic]
NOT_A_TIME, _MOST = -(2**63), 2**63 - 1
_SECONDS: dict[str, Fraction | int] = {"W": 604800, "D": 86400, "h": 3600, "m": 60, "s": 1}
_SECONDS |= {
    unit: Fraction(1, 1000**n) for n, unit in enumerate(["ms", "us", "ns", "ps", "fs", "as"], 1)
}
_MONTHS = {"Y": 12, "M": 1}
# The calendar repeats after 400 years. Years are counted from March, which puts leap days last.
_ERA_MONTHS, _ERA_DAYS = 4800, 146097
_EPOCH_MONTH, _EPOCH_DAY = 1970 * 12 - 2, 719468


def is_nat(ticks: Traced) -> Traced:
    return ticks == NOT_A_TIME


def unless_nat(result: Traced, *sources: Traced, nat: float = NOT_A_TIME) -> Traced:
    """Return `nat` where any of these ticks are NaT."""
    return np.where(functools.reduce(operator.or_, map(is_nat, sources)), nat, result)


def scaled(ticks: Traced, source: DType, target: DType) -> tuple[Traced, Traced | None]:
    """Return ticks in another unit, rounded down; and where they overflow it, or None if nowhere.

    What NaT gives is not specified.
    """
    (unit, count), (new, new_count) = np.datetime_data(source), np.datetime_data(target)
    if "generic" in (unit, new) or (unit, count) == (new, new_count):
        return ticks, None
    if (unit in _MONTHS) == (new in _MONTHS):
        lengths = _MONTHS if unit in _MONTHS else _SECONDS
        return _times(ticks, Fraction(lengths[unit] * count) / (lengths[new] * new_count))
    if source.kind == "m":
        raise DTypeError(
            f"{source} cannot become {target}, since months differ in length; use days"
        )
    days, months = np.dtype("M8[D]"), np.dtype("M8[M]")
    if unit in _MONTHS:
        return scaled(_days_of(scaled(ticks, source, months)[0]), days, target)
    return scaled(_months_of(scaled(ticks, source, days)[0]), months, target)


def converted(ticks: Traced, source: DType, target: DType) -> Traced:
    """Return ticks in another unit. NaT stays, and a time that does not fit raises."""
    result, is_beyond = scaled(ticks, source, target)
    if result is ticks:
        return ticks
    result = result if is_beyond is None else failing(result, is_beyond, Fault.SCALAR_OVERFLOW)
    return unless_nat(result, ticks)


def _times(ticks: Traced, factor: Fraction) -> tuple[Traced, Traced | None]:
    if factor.numerator > _MOST:
        return ticks * 0, ticks != 0
    is_beyond = None
    if factor.numerator > 1:
        is_beyond, ticks = abs(ticks) > _MOST // factor.numerator, ticks * factor.numerator
    return ticks // min(factor.denominator, _MOST) if factor.denominator > 1 else ticks, is_beyond


def _days_before(year: Traced) -> Traced:
    return year * 365 + year // 4 - year // 100


def _days_of(months: Traced) -> Traced:
    era, month = divmod(months + _EPOCH_MONTH, _ERA_MONTHS)
    year, month = divmod(month, 12)
    return era * _ERA_DAYS + _days_before(year) + (153 * month + 2) // 5 - _EPOCH_DAY


def _months_of(days: Traced) -> Traced:
    era, day = divmod(days + _EPOCH_DAY, _ERA_DAYS)
    year = (day - day // 1460 + day // 36524 - day // (_ERA_DAYS - 1)) // 365
    month = (5 * (day - _days_before(year)) + 2) // 153
    return era * _ERA_MONTHS + year * 12 + month - _EPOCH_MONTH
