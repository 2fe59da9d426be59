"""Operands are read by position. This refuses those whose labels say that is not what is meant."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare.errors import LabelError, LabelWarning, warn
from akg_compare.interop.columns.frames import library_of

_FIXES = {
    "pandas": "align them, as in b.reindex_like(a) or b.loc[a.index]",
    "xarray": "align them, as in xr.broadcast(a, b), b.transpose(*a.dims) or b.reindex_like(a)",
}


class _Axis(NamedTuple):
    name: Any
    labels: Any
    size: int | None = None


class Named(NamedTuple):
    """Stands for some columns of a frame."""

    column_names: tuple[Any, ...]


def axes_of(value: Any) -> list[_Axis]:
    """Return nothing for an operand with no labels."""
    library = library_of(value)
    if library == "xarray" and hasattr(value, "dims"):
        indexes = getattr(value, "indexes", {})
        return [_Axis(name, indexes.get(name), size) for name, size in value.sizes.items()]
    if library == "pandas":
        return [_Axis(None, each, len(each)) for each in getattr(value, "axes", ())]
    names = getattr(type(value), "column_names", None) and value.column_names
    names = value.columns if library == "polars" and hasattr(value, "get_columns") else names
    return [_Axis(None, None), _Axis(None, names)] if names else []


def check(named: Iterable[tuple[str, Any]], from_left: bool = False) -> None:
    """Check operands that meet element by element, lined up from the right or from the left."""
    labelled = [(name, value, axes) for name, value in named if (axes := axes_of(value))]
    step = 1 if from_left else -1
    for (one, value, own), (other, _, its) in itertools.combinations(labelled, 2):
        for left, right in zip(own[::step], its[::step], strict=False):
            _check_axes((one, other), library_of(value), left, right)


class Meeting(NamedTuple):
    """Two axes that meet in a fused function: each a captured column or a name, and a number.

    It is strict in a step of their library, which would align labels that differ, or raise.
    """

    one: tuple[Any, int]
    other: tuple[Any, int]
    is_strict: bool

    def check(self, arguments: Mapping[str, Any]) -> None:
        names = [n if isinstance(n, str) else "a captured column" for n, _ in self[:2]]
        values = [arguments[n] if isinstance(n, str) else n for n, _ in self[:2]]
        if not all(axes := [*map(axes_of, values)]):
            return
        left, right = axes[0][self.one[1]], axes[1][self.other[1]]
        _check_axes(names, library_of(values[0]), left, right, self.is_strict)


def _check_axes(
    names: Sequence[str], library: str, left: _Axis, right: _Axis, is_strict: bool = False
) -> None:
    one, other = names
    fix = _FIXES.get(library, "select the columns in one order")
    fix += ", or pass .to_numpy() of one to go by position"
    if None not in (left.name, right.name) and left.name != right.name:
        cause = f"dimension {left.name!r} of {one} lines up with {right.name!r} of {other}"
        raise LabelError(f"{cause}; {fix}")
    if is_strict and None not in (left.size, right.size) and left.size != right.size:
        raise LabelError(f"{one} has {left.size} labels and {other} has {right.size}; {fix}")
    if _agree(left.labels, right.labels):
        return
    if _are_reordered(left.labels, right.labels):
        raise LabelError(f"{one} and {other} have the same labels in another order; {fix}")
    if is_strict:
        raise LabelError(f"{one} and {other} have different labels; {fix}")
    warn(f"{one} and {other} have different labels, and are read by position; {fix}", LabelWarning)


def _agree(one: Any, other: Any) -> bool:
    """Labels of two lengths are left to broadcasting."""
    if one is None or other is None or len(one) != len(other):
        return True
    are_indexes = hasattr(one, "equals") and hasattr(other, "equals")
    # `equals` also minds some dtypes.
    return (are_indexes and one.equals(other)) or all(map(_is_same, one, other))


def _is_same(one: Any, other: Any) -> bool:
    # The answer for a null is a null.
    return one is other or (isinstance(same := one == other, bool | np.bool_) and bool(same))


def _are_reordered(one: Any, other: Any) -> bool:
    if hasattr(one, "isin") and hasattr(other, "isin"):
        return bool(one.isin(other).all() and other.isin(one).all())
    return set(one) == set(other)
