"""`x[key]` and `x[key] = value`, and NumPy's functions that do the same."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import BoundsError, DTypeError, ShapeError, TraceError
from akg_compare.frontend.spellings import common, dry_run, ordered
from akg_compare.frontend.spellings.common import by_element, cast, dtype_of, rank_of, size
from akg_compare.frontend.spellings.creation import positions
from akg_compare.frontend.spellings.reshaping import moveaxis
from akg_compare.frontend.spellings.shape_checks import differ, element, exactly
from akg_compare.frontend.spellings.sorting import Sorted
from akg_compare.frontend.table import spelled
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    Integer,
    Number,
    Operand,
    Traced,
    array,
    derived,
    fresh,
    library_of,
    lift,
    number,
    operate,
    plain,
    traced_in,
)
from akg_compare.interop.kinds import Listed
from akg_compare.ir import lookups, nodes, selections
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import Size, is_integer
from akg_compare.ir.shapes.rules import normalise_axis
from akg_compare.ir.shapes.views import WHOLE, Indexed, Slice

_indexing = functools.partial(spelled, "Indexing")
# A list of up to this many indices is a view for each, and not a lookup.
_FEW_INDICES = 16
# An array of indices, or a mask, in a key.
_Array = Traced | np.ndarray


class _Key(NamedTuple):
    """A key's effect: a view whose leading axes the `arrays` index, and where their axes end up."""

    view: Traced
    arrays: list[_Array]
    place: int


def _item(item: Any, is_sorted: bool) -> Any:
    """Return None, `...`, a `Slice`, a size, or an array."""
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        bounds = item.start, item.stop
        start, stop = (n if n is None else size(n, "a slice's bound") for n in bounds)
        if not (step := 1 if item.step is None else size(plain(item.step), "a slice's step")):
            raise ShapeError("a slice has the step 0; give another")
        own = Slice(None if str(start) == "0" and step > 0 else start, stop, step)
        return WHOLE if own.start is None and own.stop is None and step == 1 else own
    if isinstance(item, list | tuple | range) and next(traced_in(item), None) is None:
        item = np.array(item, None if len(item) else np.int64).view(Listed)
    if isinstance(item, str) or (dtype := dtype_of(item)) not in ("bool", *dtypes.INTEGERS):
        kind = "str" if isinstance(item, str) else dtype
        raise DTypeError(f"an index is {kind}; use integers or a mask, as in x[i.astype(int)]")
    is_known = item._size is not None if isinstance(item, Number) else lift(item).is_weak
    # A rank such as `int(0.9 * len(x))` is worth a trace for each of its values.
    is_known |= is_sorted and isinstance(item, Number) and item._has_value
    if is_integer(item) or (is_known and dtype != "bool"):
        return _Integer(size(item))
    return item if isinstance(item, np.ndarray) else array(item)


class _Integer(NamedTuple):
    at: Size


def _axes_of(item: object) -> int:
    """Return how many of the array's axes an item takes."""
    if item is None or item is ...:
        return 0
    return rank_of(item) if isinstance(item, _Array) and dtype_of(item) == "bool" else 1


def _read(x: Traced, key: object) -> _Key:
    if isinstance(key, Traced) and getattr(key, "_kind", None) is tuple:
        key = tuple(key)
    is_sorted = isinstance(x._storage, Sorted)
    items = [_item(each, is_sorted) for each in (key if isinstance(key, tuple) else (key,))]
    left = x.ndim - sum(map(_axes_of, items))
    if left < 0 or sum(each is ... for each in items) > 1:
        fix = "give at most one index for each, and one ..."
        raise BoundsError(f"there are too many indices for an array of {x.ndim} axes; {fix}")
    # As in NumPy, integers count as arrays here, and any other item between two separates them.
    advanced = [at for at, n in enumerate(items) if isinstance(n, _Array | _Integer)]
    are_adjacent = bool(advanced) and advanced[-1] - advanced[0] < len(advanced)
    basic, indexed, place = list[object](), list[int](), 0
    for at, item in enumerate(items if any(each is ... for each in items) else [*items, ...]):
        rank = Indexed(tuple(basic)).rank(0)
        place = rank if are_adjacent and at == advanced[0] else place
        if not isinstance(item, _Array):
            own = item.at if isinstance(item, _Integer) else item
            basic += [WHOLE] * left if item is ... else [own]
        elif count := _axes_of(item):
            indexed += range(rank, rank + count)
            basic += [WHOLE] * count
        else:
            # A mask of no axes selects from a new one.
            indexed, basic, items[at] = [*indexed, rank], [*basic, None], array(item)[None]
    view = x if all(each is WHOLE for each in basic) else x._viewed(Indexed(tuple(basic)))
    front = moveaxis(view, indexed, [*range(len(indexed))])
    return _Key(front, [each for each in items if isinstance(each, _Array)], place)


def _is_mask(arrays: list[_Array]) -> bool:
    return len(arrays) == 1 and dtype_of(arrays[0]) == "bool"


def _is_short_list(arrays: list[_Array]) -> bool:
    first = arrays[0]
    is_list = len(arrays) == 1 and isinstance(first, np.ndarray) and first.dtype.kind != "b"
    return is_list and first.ndim == 1 and 0 < first.size <= _FEW_INDICES


@spelled("", "._item")
def item(x: Traced, key: object) -> Traced:
    view, arrays, place = _read(array(x), key)
    is_scalar = not any(n is ... for n in (key if type(key) is tuple else [key]))
    if not arrays:
        is_copy = getattr(x, "_is_flat", False) or (is_scalar and not view.ndim)
        return fresh(view._node) if is_copy else view
    are_integers = all(type(n) is Traced and not n.ndim and dtype_of(n) != "bool" for n in arrays)
    # An array of no axes gives a copy. Only a function that writes to an argument asks which it is.
    are_integers &= library_of(x).name == "torch" or all(
        dry_run.is_scalar(each, may_ask=bool(trace().facts.access)) for each in arrays
    )
    if are_integers and (view.ndim > len(arrays) or not is_scalar):
        # To NumPy these are integers, so they give a view.
        at = tuple(array(each).copy() for each in arrays)
        return derived(view, lambda: _taken(view, [*at], 0), lambda row: update_at(view, at, row))
    return _taken(view, arrays, place)


def _taken(view: Traced, arrays: list[_Array], place: int) -> Traced:
    if _is_mask(arrays):
        return moveaxis(operate("filter", view, arrays[0]), 0, place)
    if _is_short_list(arrays):
        return np.stack([view[at] for at in arrays[0].tolist()], place)
    index, rank = _flat_index(view, arrays)
    whole = lift(view if view.ndim == 1 else view.flat)
    found = by_element(functools.partial(lookups.take, whole), index)
    return moveaxis(found, [*range(rank)], [*range(place, place + rank)])


def _flat_index(view: Traced, arrays: list[_Array]) -> tuple[Traced, int]:
    """Return the flat index of each element that is taken, and the rank of the `arrays`."""
    indices: list[_Array] = []
    for each in arrays:
        if dtype_of(each) != "bool":
            indices.append(each)
            continue
        own = view.shape[len(indices) : len(indices) + rank_of(each)]
        indices += np.nonzero(exactly(each, positions(own, []), "a mask"))
    flat = None
    for given, extent in zip(indices, view.shape, strict=False):
        index = cast(given, "int64")
        if dtype_of(given) not in dtypes.UNSIGNED[:-1]:
            index = np.where(index < 0, index + extent, index)
        index = common.in_bounds(index, extent)
        flat = index if flat is None else flat * extent + index
    assert flat is not None
    if not (trailing := view.shape[len(indices) :]):
        return flat, flat.ndim
    rest = positions(trailing, range(len(trailing)))
    return common.padded(flat, len(trailing)) * math.prod(trailing) + rest, flat.ndim


@spelled("", "._set_item")
def set_item(x: Traced, key: object, value: Any) -> None:
    if getattr(x, "_is_flat", False) and rank_of(value):
        value = _cycled(array(value).ravel(), item(x, key))
    view, arrays, place = _read(array(x), key)
    if not arrays:
        # After `x[1:] += 1`, Python assigns the view to itself.
        is_itself = type(value) is Traced and value._storage is view._storage
        if not (is_itself and str(value._path) == str(view._path)):
            is_tensor = library_of(x).name == "torch"
            common.assign(view, value if is_tensor else element(value, dtype_of(x)))
        return None
    if _is_short_list(arrays):
        rows = np.broadcast_to(common.typed(value, dtype_of(x)), item(x, key).shape)
        for at, row in zip(arrays[0].tolist(), moveaxis(rows.copy(), place, 0), strict=True):
            common.assign(view[at, ...], row)
        return None
    mask = array(arrays[0]) if _is_mask(arrays) else _mask_behind(view, arrays)
    rows = None if mask is None else _for_all_rows(view, mask, value, place)
    if mask is None or rows is None:
        return update_at(x, key, value)
    old = by_element(lambda own, kept: nodes.fitting(own, kept, "mask"), view, mask)
    chosen = common.padded(mask, view.ndim - mask.ndim)
    return common.assign(view, operate("where", chosen, common.typed(rows, dtype_of(view)), old))


def _cycled(values: Traced, like: Traced) -> Traced:
    """Return values repeated or cut short to fill a shape, as `.flat[...] =` takes them."""
    own = trace()
    is_found, fills_found = (any(map(own.is_found, own.shape_of(n._node))) for n in (values, like))
    if like.ndim == 1 and (is_found or not (fills_found or differ(values, like))):
        return values
    return take(values, fresh(nodes.position(like._node, range(like.ndim))), mode="wrap")


@spelled("", "._at")
def update_at(x: Operand, key: object, value: Operand, name: str | None = None) -> None:
    """Do `ufunc.at`, or with no name assign, one element after another."""
    view, arrays, place = _read(array(x), key)
    if not arrays:
        return common.assign(view, getattr(np, name)(view, value) if name else value)
    index, rank = _flat_index(view, arrays)
    return ordered.scatter(view, index, _rows_first(value, index.ndim, rank, place), name)


def _mask_behind(view: Traced, arrays: list[Traced]) -> Traced | None:
    """Return the mask of which these are the `nonzero`, if it covers the leading axes."""
    origins = [getattr(each, "_origin", None) for each in arrays]
    if not origins[0] or origins != [(origins[0][0], n) for n in range(origins[0][0].rank)]:
        return None
    if any(each._storage.node is not each._storage.first for each in arrays):
        return None
    return None if common.sizes_differ(origins[0][0], view._node, True) else fresh(origins[0][0])


def _rows_first(value: Operand, total: int, rank: int, place: int) -> Operand:
    """Line a value up with a result of `total` axes, whose `rank` indexed ones are moved first."""
    if rank_of(value) <= total - rank - place:
        return value
    value = array(value)[(None,) * (total - rank_of(value))]
    return moveaxis(value, [*range(place, place + rank)], [*range(rank)])


def _for_all_rows(view: Traced, mask: Traced, value: Any, place: int) -> Operand | None:
    """Return a value for every row, kept or not, if it is one for all or comes from this mask."""
    total = view.ndim - mask.ndim + 1
    if rank_of(value := _rows_first(value, total, 1, place)) != total:
        return value if rank_of(value) < total else None
    found, kept = (selections.as_selection(each._node) for each in (value, mask))
    if not found:
        own = trace()
        return None if own.value_of(sizes.differs(own.shape_of(value._node)[0], 1), 1) else value[0]
    if kept and selections.are_same(found.mask, kept.narrowed(kept.values)):
        return operate("filter", fresh(found.values), fresh(kept.mask))
    return fresh(found.values) if selections.are_same(found.mask, mask._node) else None


@_indexing("np.take .take")
def take(
    a: Operand, indices: Operand, axis: Integer | None = None, *, mode: str = "raise"
) -> Traced:
    common.only("mode", mode, "raise", "wrap", "clip", fix="use 'raise', 'wrap' or 'clip'")
    a, axis = common.along(a, axis)
    if mode != "raise":
        indices, extent = cast(indices, "int64"), a.shape[axis]
        indices = indices % extent if mode == "wrap" else indices.clip(0, extent - 1)
    elif dtype_of(indices) == "bool":
        indices = cast(indices, "int64")
    return a[(*[common.ALL] * axis, indices)].copy()


@_indexing("np.take_along_axis")
def take_along_axis(arr: Operand, indices: Operand, axis: Integer = -1) -> Traced:
    a = array(arr).ravel() if axis is None else array(arr)
    return a[key_along(a, indices, axis or 0)]


def key_along(a: Traced, indices: Operand, axis: Integer) -> tuple[Traced, ...]:
    """Return the key that takes these indices on one axis, and each position on the others."""
    if dtype_of(indices) == "bool":
        raise DTypeError("indices is bool; give integers, or select with arr[mask]")
    if rank_of(indices) != a.ndim:
        raise ShapeError("indices and arr differ in rank; add an axis, as in indices[:, None]")
    axis = normalise_axis(plain(axis), a.ndim)
    key = [positions([size, *[1] * (a.ndim - n - 1)], [0]) for n, size in enumerate(a.shape)]
    return *key[:axis], array(indices), *key[axis + 1 :]


@_indexing("np.put_along_axis")
def put_along_axis(arr: Operand, indices: Operand, values: Operand, axis: Integer) -> None:
    a = array(arr).flat if axis is None else array(arr)
    a[key_along(a, indices, axis or 0)] = values


@_indexing("np.put .put")
def put(a: Operand, ind: Operand, v: Operand) -> None:
    array(a).flat[cast(ind, "int64").ravel()] = v


@_indexing("np.choose .choose")
def choose(a: Operand, choices: Sequence[Operand]) -> Traced:
    index = common.in_bounds(array(a), len(options := list(choices)))
    return np.select([index == n for n in range(len(options))], options, options[0])


@_indexing("np.compress")
def compress(condition: Operand, a: Operand, axis: Integer | None = None) -> Traced:
    (a, axis), mask = common.along(a, axis), cast(condition, bool)
    # A condition may be shorter than the axis, or longer if the rest of it is False.
    is_whole = not differ(mask, positions([a.shape[axis]], []))
    return a[(*[common.ALL] * axis, mask if is_whole else np.flatnonzero(mask))]


_indexing(".compress")(lambda a, condition, axis=None: compress(condition, a, axis))
_indexing("np.extract")(lambda condition, arr: compress(array(condition).ravel(), arr))


@_indexing("np.diagonal .diagonal")
def diagonal(a: Operand, offset: Integer = 0, axis1: Integer = 0, axis2: Integer = 1) -> Traced:
    a, offset = moveaxis(a, (axis1, axis2), (-2, -1)), plain(offset)
    a = a[..., max(-offset, 0) :, max(offset, 0) :]
    index = positions([number(sizes.smaller(*map(size, a.shape[-2:])))], [0])
    return derived(a, lambda: a[..., index, index], None)


@_indexing("np.diag")
def diag(v: Operand, k: Integer = 0) -> Traced:
    if rank_of(v) != 2:
        fix = "write np.where(np.eye(n, dtype=bool), v, 0)"
        raise TraceError(f"np.diag is traced for a matrix; {fix}")
    return diagonal(v, k)


_indexing("np.trace .trace")(lambda a, offset=0: diagonal(a, offset).sum(-1))
