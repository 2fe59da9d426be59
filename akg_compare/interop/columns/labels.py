"""Operands are read by position. This refuses those whose labels say that is not what is meant."""

import itertools
import reprlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from akg_compare.errors import LabelError, LabelWarning, warn
from akg_compare.interop.columns.column import Foreign
from akg_compare.interop.columns.frames import is_frame, library_of

_FIXES = {
    "pandas": "align them, as in b.reindex_like(a) or b.loc[a.index]",
    "xarray": "align them, as in xr.broadcast(a, b), b.transpose(*a.dims) or b.reindex_like(a)",
}
# The attributes that say what stored numbers mean. netCDF4 applies all but the first two itself.
_MEANINGS = ("units", "calendar", "scale_factor", "add_offset", "_FillValue", "missing_value")
_SIDES = ("actual", "expected")


class _Axis(NamedTuple):
    name: Hashable
    labels: Foreign
    size: int | None = None


class Named(NamedTuple):
    """Stands for some columns of a frame."""

    column_names: tuple[Hashable, ...]


def axes_of(value: Foreign) -> list[_Axis]:
    """Return nothing for an operand with no labels."""
    library = library_of(value)
    if library == "xarray" and hasattr(value, "dims"):
        indexes = getattr(value, "indexes", {})
        return [_Axis(name, indexes.get(name), size) for name, size in value.sizes.items()]
    if library == "pandas":
        return [_Axis(None, each, len(each)) for each in getattr(value, "axes", ())]
    if library == "polars":
        # It takes microseconds to say that it lacks an attribute.
        names = is_frame(value) and value.columns
    else:
        names = getattr(type(value), "column_names", None) and value.column_names
    return [_Axis(None, None), _Axis(None, names)] if names else []


def check(named: Iterable[tuple[str, object]], from_left: bool = False) -> None:
    """Check operands that meet element by element, lined up from the right or from the left."""
    labelled = [(name, value, axes) for name, value in named if (axes := axes_of(value))]
    step = 1 if from_left else -1
    for (one, value, own), (other, _, its) in itertools.combinations(labelled, 2):
        for left, right in zip(own[::step], its[::step], strict=False):
            _check_axes((one, other), library_of(value), left, right)


def require_same(actual: Foreign, expected: Foreign, rows_only: bool = False) -> None:
    """Refuse the two sides of a comparison unless all the labels that both have are equal."""
    axes = [axes_of(each)[: 1 if rows_only else None] for each in (actual, expected)]
    for left, right in zip(axes[0][::-1], axes[1][::-1], strict=False):
        _check_axes(_SIDES, library_of(actual), left._replace(size=None), right, is_strict=True)
        names = [[*getattr(each.labels, "names", [None])] for each in (left, right)]
        if any(None not in pair and pair[0] != pair[1] for pair in zip(*names, strict=False)):
            cause = "the labels of actual are named {}, and those of expected {}".format(*names)
            raise LabelError(f"{cause}; pass .to_numpy() of one to go by position")
    for side, own, its in zip(_SIDES, axes, axes[::-1], strict=True):
        # Row numbers, even with gaps, are what a frame with no index would have too.
        is_lone = own and its and own[0].name is None and its[0].size is None
        index: Foreign = own[0].labels if is_lone and own[0].labels is not None else ()
        if len(index) and (index.dtype.kind not in "iu" or index.name is not None):
            fix = "use .reset_index() to compare it as a column, with drop=True to leave it out"
            raise LabelError(f"only {side} has an index; {fix}")
    one, other = _descriptions(actual), _descriptions(expected)
    if all(library_of(each) == "xarray" and hasattr(each, "coords") for each in (actual, expected)):
        for name in {*actual.coords} ^ {*expected.coords}:
            cause = f"only {_SIDES[name in expected.coords]} has the coordinate {name!r}"
            raise LabelError(f"{cause}; use .drop_vars({name!r}) to compare without it")
        for name in expected.coords if actual.shape == expected.shape else ():
            if not _is_same_coordinate(actual[name].variable, expected[name].variable):
                cause = f"actual and expected differ in the coordinate {name!r}"
                raise LabelError(f"{cause}; use .drop_vars({name!r}) to compare without it")
    for name in (n for n in other if n in one and not are_equal(one[n], other[n])):
        values = f"{reprlib.repr(one[name])}, expected {reprlib.repr(other[name])}"
        raise LabelError(f"{name}: {values}; pass np.asarray() of both to compare the bare values")


def attributes_of(value: Foreign) -> Mapping[Hashable, object]:
    """Return the attributes of an array, a frame or a group."""
    library = library_of(value)
    if library == "netCDF4" and hasattr(value, "ncattrs"):
        return {name: value.getncattr(name) for name in value.ncattrs()}
    return getattr(value, "attrs", {}) if library in ("xarray", "pandas", "h5py", "zarr") else {}


def are_equal(one: Foreign, other: Foreign) -> bool:
    """Compare two labels or attributes exactly. A NaN equals another."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(are_equal(one[n], other[n]) for n in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    try:
        one, other = np.asarray(one), np.asarray(other)
        return one.shape == other.shape and bool(
            np.all((one == other) | ((one != one) & (other != other)))
        )
    except (TypeError, ValueError):
        return one is other


def _descriptions(value: Foreign) -> dict[str, object]:
    """Return what, beside its axes, says what an operand's values mean."""
    library, attributes = library_of(value), attributes_of(value)
    names = _MEANINGS[:2] if library == "netCDF4" and getattr(value, "scale", False) else _MEANINGS
    found = {name: attributes[name] for name in names if name in attributes}
    if library == "netCDF4" and hasattr(value, "dimensions"):
        found["dimensions"] = value.dimensions
        found |= {"coordinates": value[...]} if value.dimensions == (value.name,) else {}
    elif library == "zarr" and getattr(getattr(value, "metadata", None), "dimension_names", None):
        found["dimensions"] = value.metadata.dimension_names
    elif library == "pyarrow" and hasattr(value, "schema"):
        # An extension that no library has registered is left in its field.
        own = {each.name: each.metadata or {} for each in value.schema}
        found |= {f"type of {n!r}": m.get(b"ARROW:extension:metadata") for n, m in own.items()}
    elif type(getattr(value, "dtype", None)).__name__ in ("CategoricalDtype", "Enum"):
        kind = value.dtype
        categories, is_ordered = kind.categories.to_list(), getattr(kind, "ordered", True)
        found["categories"] = categories if is_ordered else {*categories}
    return found


def _is_same_coordinate(one: Foreign, other: Foreign) -> bool:
    if {*one.dims} != {*other.dims} or not one.transpose(*other.dims).equals(other):
        return False
    own, its = _descriptions(one), _descriptions(other)
    return all(are_equal(own[name], its[name]) for name in own.keys() & its.keys())


class Meeting(NamedTuple):
    """Two axes that meet in a fused function: each a captured column or a name, and a number.

    It is strict in a step of their library, which would align labels that differ, or raise.
    """

    one: tuple[object, int]
    other: tuple[object, int]
    is_strict: bool

    def check(self, arguments: Mapping[str, object]) -> None:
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


def _agree(one: Foreign, other: Foreign) -> bool:
    """Labels of two lengths are left to broadcasting."""
    if one is None or other is None or len(one) != len(other):
        return True
    are_indexes = hasattr(one, "equals") and hasattr(other, "equals")
    if are_indexes and {one.dtype.kind, other.dtype.kind} in ({"i", "f"}, {"u", "f"}):
        # As floats, large integers would be rounded.
        return bool(one.to_list() == other.to_list()) or (one.hasnans and one.equals(other))
    # `equals` also minds some dtypes.
    return (are_indexes and one.equals(other)) or all(map(_is_same, one, other))


def _is_same(one: object, other: object) -> bool:
    # The answer for a null is a null.
    return one is other or (isinstance(same := one == other, bool | np.bool_) and bool(same))


def _are_reordered(one: Foreign, other: Foreign) -> bool:
    if getattr(one, "nlevels", 1) != getattr(other, "nlevels", 1):
        return False
    if hasattr(one, "isin") and hasattr(other, "isin"):
        return bool(one.isin(other).all() and other.isin(one).all())
    return set(one) == set(other)
