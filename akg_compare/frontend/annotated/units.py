"""Quantities of pint and astropy. Their numbers are read as they are, if their units agree."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable

from akg_compare.errors import TraceError, UnitError
from akg_compare.frontend.annotated.value import (
    COMPARING,
    TracedStep,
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

# The unit of a result, from those of its operands. Any other operation gives plain numbers.
_DERIVED: dict[str, Callable[..., object]] = {
    "multiply": operator.mul,
    "divide": operator.truediv,
    "square": lambda unit: unit**2,
    **dict.fromkeys(("var", "nanvar"), lambda unit, *_: unit**2),
    "sqrt": lambda unit: unit**0.5,
    "reciprocal": lambda unit: unit**-1,
}
_MEETING = COMPARING | words("add subtract maximum minimum clip where")


def require_alike(step: str, units: Iterable[Unit]) -> None:
    found = [*dict.fromkeys(units)]
    for first, other in itertools.product(found[:1], found[1:]):
        with contextlib.suppress(ValueError):
            if first.own == other.own:
                continue
        raise UnitError(
            f"{first.text or 'no unit'} and {other.text or 'no unit'} meet in {step}, which would "
            f"read only their numbers; convert one first, as in x.to({first.text!r})"
        )


def check_operands(step: str, operands: Iterable[object]) -> None:
    """Where it is not known which operands meet, refuse two units of one dimension."""
    found = (each.meaning for each in operands if isinstance(each, Column))
    for pair in itertools.combinations([each for each in found if isinstance(each, Unit)], 2):
        one, other = (each.own for each in pair)
        if (getattr(one, "is_equivalent", None) or one.is_compatible_with)(other):
            require_alike(step, pair)


def converted(step: TracedStep) -> Traced:
    """Return `x.to(unit)`, where that is a product."""
    x, wanted = step.given[:2]
    # Pint refuses to multiply a unit such as degrees Celsius.
    with contextlib.suppress(TypeError):
        zero, one = (reading.read((n * x._meaning.own).to(wanted), "unit") for n in (0.0, 1.0))
        if not zero.at(()):
            return carrying(x._values * one.at(()), None, one.meaning)
    raise TraceError(f"{x._meaning.text} to {wanted} is no product; convert it before the call")


def require_quantities(step: str, operands: list[Traced]) -> None:
    """A plain number has no unit, and so meets only a quantity that has none, or is zero."""
    units = [meaning_of(each) for each in operands if _is_quantity(each)]
    require_alike(step, units)
    for each in operands if units and units[0].own != units[0].own ** 0 else ():
        if not (each is None or _is_quantity(each) or (is_python(each) and plain(each) == 0)):
            raise UnitError(
                f"{units[0].text} and a plain number meet in {step}; give the number a unit, or "
                "take the quantity's .magnitude or .value"
            )


def _is_quantity(value: Traced) -> bool:
    return isinstance(meaning_of(value), Unit) and bool(value._label)


def as_the_library_reads(step: TracedStep) -> TracedStep:
    """Check the units of a step on quantities. What an `ac` function gave has none."""
    step = step.each(lambda each: each if _is_quantity(each) else values_of(each))
    if step.op in _MEETING:
        is_keyword = ("min", "max", "a_min", "a_max").__contains__
        met = (n for key, n in step.operands.items() if isinstance(key, int) or is_keyword(key))
        require_quantities(step.op, [*met][step.op == "where" :])
    elif step.op not in _DERIVED and any(map(_is_quantity, step.given[1:])):
        decline()
    elif step.operands.keys() & {"initial", "where", "weights", "prepend", "append", "dtype"}:
        decline("with these keywords")
    is_pinned = step.op in (*_MEETING, "power")
    return step.each(lambda n: plain(n) if is_pinned and _is_given_number(n) else n)


def _is_given_number(value: Traced) -> bool:
    return isinstance(value, Traced) and not meaning_of(value) and is_python(value)


def _units_of(step: TracedStep) -> list[Unit]:
    """A condition counts only as zero or not, so its unit is left out."""
    operands = leaves(step.given[step.op in ("where", "select") :])
    return [each for each in map(meaning_of, operands) if each]


def _with_unit(result: Traced, unit: Callable[[], Unit | None]) -> Traced:
    is_numbers = type(result) is Traced and dtype_of(result) != "bool"
    return carrying(result, None, unit()) if is_numbers else result


def matched(step: TracedStep) -> Traced:
    """The operands must have one unit, and the result has none."""
    require_alike(step.op, _units_of(step))
    return step.each(values_of).run()


def kept(step: TracedStep) -> Traced:
    """The operands must have one unit, which is the result's."""
    return _with_unit(matched(step), lambda: next(iter(_units_of(step)), None))


def derived(step: TracedStep) -> Traced:
    """The operands may have any units, as in a product."""

    def unit() -> Unit | None:
        own = [getattr(meaning_of(each), "own", None) for each in step.given]
        # Pint has no product of units such as degrees Celsius, and two libraries have none at all.
        with contextlib.suppress(KeyError, TypeError, ValueError):
            given = (_units_of(step)[0].own ** 0 if each is None else each for each in own)
            is_power = step.op == "power" and own[1] is None
            made = own[0] ** plain(step.given[1]) if is_power else _DERIVED[step.op](*given)
            return Unit(str(made), made)
        return None

    return _with_unit(step.each(values_of).run(), unit)
