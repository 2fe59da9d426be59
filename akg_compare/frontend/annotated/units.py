"""Quantities of pint and astropy. Their numbers are read as they are, if their units agree."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from akg_compare.errors import TraceError, UnitError
from akg_compare.frontend.annotated.value import (
    COMPARING,
    JOINING,
    MOVING,
    Step,
    carrying,
    decline,
    leaves,
    meaning_of,
    values_of,
)
from akg_compare.frontend.spellings.common import dtype_of
from akg_compare.frontend.table import words
from akg_compare.frontend.values import Traced, is_python, plain
from akg_compare.interop.columns import reading
from akg_compare.interop.columns.column import Column, Unit

# The operands of these must agree, and the result has their unit.
_KEEPING = (
    MOVING
    | JOINING
    | words("""add subtract maximum minimum fmax fmin clip where select remainder fmod negative
    positive abs fabs floor ceil trunc rint round astype real imag conj nan_to_num append
    pad sum mean max min std nansum nanmean nanmax nanmin nanstd cumsum norm vector_norm""")
)
_TESTING = COMPARING | words(
    """isclose allclose array_equal isin searchsorted digitize histogram _set_item"""
)
_MADE: dict[str, Callable[..., Any]] = {
    "multiply": operator.mul,
    "divide": operator.truediv,
    "square": lambda unit: unit**2,
    **dict.fromkeys(("var", "nanvar"), lambda unit, *_: unit**2),
    "sqrt": lambda unit: unit**0.5,
    "reciprocal": lambda unit: unit**-1,
}
_MEETING = COMPARING | words("add subtract maximum minimum clip where")
_KEEPING |= {"average", "nancumsum", "gradient", "fix", "insert", "delete", "tril", "triu"}


def require_alike(step: str, units: Iterable[Unit]) -> None:
    first, *others = dict.fromkeys(units)
    for other in others:
        with contextlib.suppress(ValueError):
            if first.own == other.own:
                continue
        raise UnitError(
            f"{first.text or 'no unit'} and {other.text or 'no unit'} meet in {step}, which would "
            f"read only their numbers; convert one first, as in x.to({first.text!r})"
        )


def check_operands(step: str, operands: Iterable[Any]) -> None:
    """Where it is not known which operands meet, refuse two units of one dimension."""
    found = (each.meaning for each in operands if isinstance(each, Column))
    for pair in itertools.combinations([each for each in found if isinstance(each, Unit)], 2):
        one, other = (each.own for each in pair)
        if (getattr(one, "is_equivalent", None) or one.is_compatible_with)(other):
            require_alike(step, pair)


def _converted(step: Step) -> Any:
    """Return `x.to(unit)`, where that is a product."""
    x, wanted = step.given[:2]
    # Pint refuses to multiply a unit such as degrees Celsius.
    with contextlib.suppress(TypeError):
        zero, one = (reading.read((n * x._meaning.own).to(wanted), "unit") for n in (0.0, 1.0))
        if not zero.at(()):
            return carrying(x._values * one.at(()), None, one.meaning)
    raise TraceError(f"{x._meaning.text} to {wanted} is no product; convert it before the call")


def require_quantities(step: str, operands: list[Any]) -> None:
    """A plain number has no unit, and so meets only a quantity that has none, or is zero."""
    units = [meaning_of(each) for each in operands if _is_quantity(each)]
    if units:
        require_alike(step, units)
    for each in operands if units and units[0].own != units[0].own ** 0 else ():
        if not (each is None or _is_quantity(each) or (is_python(each) and plain(each) == 0)):
            raise UnitError(
                f"{units[0].text} and a plain number meet in {step}; give the number a unit, or "
                "take the quantity's .magnitude or .value"
            )


def _is_quantity(value: Any) -> bool:
    return isinstance(meaning_of(value), Unit) and bool(value._label)


def as_the_library_reads(step: Step) -> Step:
    """Check the units of a step on quantities. What an `ac` function gave has none."""
    step = step.each(lambda each: each if _is_quantity(each) else values_of(each))
    if step.op in _MEETING:
        is_keyword = ("min", "max", "a_min", "a_max").__contains__
        met = (n for key, n in step.operands.items() if isinstance(key, int) or is_keyword(key))
        require_quantities(step.op, [*met][step.op == "where" :])
    elif step.op not in _MADE and any(map(_is_quantity, step.given[1:])):
        decline()
    elif step.operands.keys() & {"initial", "where", "weights", "prepend", "append", "dtype"}:
        decline("with these keywords")
    is_pinned = step.op in (*_MEETING, "power")
    return step.each(lambda n: plain(n) if is_pinned and _is_given_number(n) else n)


def _is_given_number(value: Any) -> bool:
    return isinstance(value, Traced) and not meaning_of(value) and is_python(value)


def apply(step: Step) -> Any:
    if step.op == "to":
        return _converted(step)
    # A condition counts only as zero or not.
    met = step.given[step.op in ("where", "select") :]
    units = [each for each in map(meaning_of, leaves(met)) if each]
    if not units:
        return step.each(values_of).run()
    if step.op in _KEEPING | _TESTING:
        require_alike(step.op, units)
    result = step.each(values_of).run()
    if type(result) is not Traced or dtype_of(result) == "bool":
        return result
    return carrying(result, None, units[0] if step.op in _KEEPING else _made(step, units[0]))


def _made(step: Step, some: Unit) -> Unit | None:
    own = [getattr(meaning_of(each), "own", None) for each in step.given]
    # Pint has no product of units such as degrees Celsius, and two libraries have none at all.
    with contextlib.suppress(KeyError, TypeError, ValueError):
        given = (some.own**0 if each is None else each for each in own)
        is_power = step.op == "power" and own[1] is None
        unit = own[0] ** plain(step.given[1]) if is_power else _MADE[step.op](*given)
        return Unit(str(unit), unit)
    return None
