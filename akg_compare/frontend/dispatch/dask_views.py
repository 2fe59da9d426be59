"""Views and patches of Dask arrays, as Dask's own steps. They move blocks and compute nothing."""

from typing import Any

import dask.array as da

from akg_compare.ir.shapes.views import Indexed, Permuted, Slice, Viewing, Windows

# Dask's own types are not followed.
DaskArray = Any
_Item = int | slice | None


def viewed(viewing: Viewing, array: DaskArray) -> DaskArray:
    if isinstance(viewing, Indexed):
        return array[_key(viewing, array.shape)]
    if isinstance(viewing, Permuted):
        return array.transpose(viewing.axes)
    if isinstance(viewing, Windows):
        return da.lib.stride_tricks.sliding_window_view(array, viewing.width, viewing.axis)
    shape = viewing.of(array.shape).shape
    try:
        return array.reshape(shape)
    except NotImplementedError:
        # Dask only merges axes or splits them.
        return array.ravel().reshape(shape)


def patched(viewing: Indexed, array: DaskArray, part: DaskArray) -> DaskArray:
    part = da.broadcast_to(part, viewing.of(array.shape).shape)
    new = [each for each in viewing.items if each is None or isinstance(each, Slice)]
    # Dask assigns in the order of the array's own indices.
    part = part[
        tuple(0 if each is None else slice(None, None, each.step // abs(each.step)) for each in new)
    ]
    key = [each for each in _key(viewing, array.shape) if each is not None]
    result = array.copy()
    result[tuple(_rising(each, size) for each, size in zip(key, array.shape, strict=True))] = part
    return result


def _key(viewing: Indexed, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Return the index, with bounds inside the axes, which Dask needs for a negative step."""
    sizes, key = iter(shape), list[Any]()
    for item in viewing.items:
        size = 1 if item is None else next(sizes)
        if not isinstance(item, Slice):
            key.append(item)
        elif taken := range(size)[slice(*list[Any](item))]:
            key.append(slice(taken.start, None if taken.stop < 0 else taken.stop, taken.step))
        else:
            key.append(slice(0, 0))
    return tuple(key)


def _rising(item: _Item, size: int) -> _Item:
    if not isinstance(item, slice) or not (taken := range(size)[item]) or taken.step > 0:
        return item
    return slice(taken[-1], taken[0] + 1, -taken.step)
