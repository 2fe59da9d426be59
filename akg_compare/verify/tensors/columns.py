"""The figures of `diff` for operands with nulls, times or units."""

from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import OptionError
from akg_compare.frontend.annotated import nulls, times, units
from akg_compare.frontend.annotated.ticks import is_nat
from akg_compare.frontend.annotated.value import meaning_of
from akg_compare.frontend.fusion import unwatched
from akg_compare.frontend.values import fresh, lift
from akg_compare.interop.columns import reading
from akg_compare.interop.columns.column import Column, Time, Unit
from akg_compare.ir.nodes import Node
from akg_compare.verify.tensors import differences


class _Aligned(NamedTuple):
    """Two operands as plain numbers, and which pairs are compared or fail without that."""

    actual: Node
    expected: Node
    compared: Node
    null_mismatch: Any
    nat_mismatch: Any


def aligned(actual: Any, expected: Any, equal_nan: bool) -> _Aligned:
    has_actual, has_expected = map(nulls.validity, (actual, expected))
    meanings = [meaning_of(each) for each in (actual, expected)]
    if own := [each for each in meanings if isinstance(each, Unit)]:
        units.require_alike("diff", own)
    actual, expected = map(nulls.known, (actual, expected))
    compared = has_actual & has_expected
    failed = compared & False
    if any(isinstance(each, Time) for each in meanings):
        _, (actual, expected) = times.aligned(actual, expected)
        one, other = is_nat(actual), is_nat(expected)
        failed = compared & (one ^ other if equal_nan else one | other)
        compared = compared & ~(one | other)
    return _Aligned(lift(actual), lift(expected), lift(compared), has_actual ^ has_expected, failed)


def _figures(actual: Any, expected: Any, rtol: Any, atol: Any, nan: str) -> tuple[Any, ...]:
    """Return the usual figures, then how often a null meets a value, and a NaT fails."""
    own = aligned(actual, expected, nan == "equal")
    found = differences.figures(*own[:2], lift(rtol), lift(atol), nan == "equal", own.compared)
    return *map(fresh, found), own.null_mismatch.sum(), own.nat_mismatch.sum()


def _failures(actual: Any, expected: Any, rtol: Any, atol: Any, nan: str) -> tuple[Any, ...]:
    own = aligned(actual, expected, nan == "equal")
    masks = own.compared, lift(own.null_mismatch | own.nat_mismatch)
    found = differences.failures(*own[:2], lift(rtol), lift(atol), nan == "equal", masks)
    return tuple(map(fresh, found))


def _scaled_sums(actual: Any, expected: Any, error: Any, one: Any, other: Any) -> tuple[Any, ...]:
    own, scales = aligned(actual, expected, True), [*map(lift, (error, one, other))]
    return tuple(map(fresh, differences.sums(*own[:2], own.compared, scales)))


_NAMES = ("actual", "expected", "rtol", "atol", "equal_nan")
figures, failures = unwatched(_figures, _NAMES), unwatched(_failures, _NAMES)
scaled_sums = unwatched(_scaled_sums, (*_NAMES[:2], "error_scale", "scale", "other_scale"))


def dtype_name(value: Any, name: str) -> str:
    if not isinstance(value, Column):
        return dtypes.name_of(value.dtype, name)
    if isinstance(value.meaning, Time):
        return str(value.meaning.dtype)
    return dtypes.name_of(value.chunks[0].values.dtype, name)


def tolerances(pair: tuple[Any, Any], rtol: Any, atol: Any) -> tuple[Any, Any]:
    """Count a duration in the ticks that times are compared in. A date has no size for `rtol`."""
    found = [each.meaning for each in pair if isinstance(each, Column)]
    own = [each.dtype for each in found if isinstance(each, Time)]
    given = reading.read(atol, "atol")
    is_duration = isinstance(given, Column) and isinstance(given.meaning, Time)
    if not own:
        # A frame's one `atol` may be meant for its times.
        return rtol, None if is_duration else atol
    if is_duration:
        try:
            tick = np.ones((), np.result_type(*own).str.replace("M8", "m8"))
            atol = float(given.chunks[0].values.view(given.meaning.dtype) / tick)
        except TypeError:
            raise OptionError(
                f"atol is {atol!r}, which {own[0]} cannot count; give ticks"
            ) from None
    return (0.0 if own[0].kind == "M" else rtol), atol
