"""NumPy's functions that give a view, or tell of a shape."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import ShapeError, TraceError
from akg_compare.frontend.spellings import common
from akg_compare.frontend.spellings.common import ALL, dtype_of, packed, rank_of, shape_of, sizes
from akg_compare.frontend.spellings.probing import sample
from akg_compare.frontend.table import spelled
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    AxisLike,
    Integer,
    Operand,
    ShapeLike,
    Traced,
    array,
    derived,
    fresh,
    lift,
    number,
    plain,
)
from akg_compare.ir import nodes, selections
from akg_compare.ir.shapes import sizes as arithmetic
from akg_compare.ir.shapes.rules import normalise_axes, normalise_axis
from akg_compare.ir.shapes.views import Permuted, Reshaped, Windows

_views, _sizes = (functools.partial(spelled, group) for group in ("Views", "Sizes and types"))


def _axes(axes: AxisLike, rank: int) -> list[int]:
    """Return one axis or several, counted from the left and in their order."""
    axes = plain(axes)
    axes = tuple(axes) if isinstance(axes, tuple | range | np.ndarray) else (axes,)
    normalise_axes(axes, rank)
    return [normalise_axis(axis, rank) for axis in axes]


@_views("np.transpose np.permute_dims")
def transpose(a: Operand, axes: AxisLike = None) -> Traced:
    a = array(a)
    order = [*range(a.ndim)][::-1] if axes is None else _axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise ShapeError(f"axes has {len(order)} axes, but the array has {a.ndim}; list them all")
    if order == sorted(order):
        return a
    trace().has_permuted = True
    return a._viewed(Permuted(tuple(order)))


_views(".transpose")(lambda a, *axes: transpose(a, packed(axes) if axes else None))
_views(".T", True)(transpose)
_views(".mT", True)(lambda a: a.swapaxes(-1, -2))


@_views("np.swapaxes .swapaxes")
def swapaxes(a: Operand, axis1: Integer, axis2: Integer) -> Traced:
    order = [*range(rank_of(a))]
    (one,), (other,) = _axes(axis1, len(order)), _axes(axis2, len(order))
    order[one], order[other] = other, one
    return transpose(a, order)


@_views("np.moveaxis")
def moveaxis(a: Operand, source: AxisLike, destination: AxisLike) -> Traced:
    moved, places = _axes(source, rank_of(a)), _axes(destination, rank_of(a))
    order = [axis for axis in range(rank_of(a)) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(a, order)


@_views("np.reshape")
def reshape(a: Operand, shape: Any, order: str = "C", *, copy: bool | None = None) -> Traced:
    common.only("order", order, "C", "F", fix="use 'C' or 'F'")
    if order == "F":
        return transpose(reshape(transpose(a), [*map(number, sizes(shape))][::-1], copy=copy))
    own = shape if isinstance(shape, tuple | list) else [shape]
    if any(map(common.is_counted, own)):
        if not _is_own_length(own, a):
            return _reshaped_to_another(array(a), own, copy)
        # A length that the data decides is whatever is left, so a -1 must be worked out.
        given = (n for n in own if not common.is_counted(n) and str(n) != "-1")
        rest = math.prod(n for n in shape_of(a) if not common.is_counted(n)) // math.prod(given)
        shape = [-1 if common.is_counted(n) else rest if str(n) == "-1" else n for n in own]
    source = array(a).copy() if (copy := plain(copy)) else array(a)
    return _reshaped(source, Reshaped(sizes(shape)), False, copy is not False)


def _is_own_length(shape: Sequence[Any], a: Operand) -> bool:
    given, own = ([*filter(common.is_counted, each)] for each in (shape, shape_of(a)))
    if len(given) != 1 or len(own) != 1:
        return False
    symbols = {str(trace().shape_of(each._length_of)) for each in given + own}
    return len(symbols) == 1 or selections.are_same(given[0]._node, own[0]._node)


def _reshaped_to_another(a: Traced, shape: Sequence[Any], copy: bool) -> Traced:
    """Reshape by a length that the data decides of another array. The call checks that it fits."""
    axis, *others = (at for at, n in enumerate(shape) if common.is_counted(n) or str(n) == "-1")
    if others:
        raise TraceError("beside -1, a length from the data must be the array's own; give the size")
    rows = moveaxis(reshape(a, [*shape[:axis], -1, *shape[axis + 1 :]], copy=copy), axis, 0)
    length = shape[axis]._length_of
    write = functools.partial(common.assign, rows)
    checked = derived(rows, lambda: fresh(nodes.fitting(rows._node, length, "mask")), write)
    return moveaxis(checked, 0, axis)


def _reshaped(a: Traced, viewing: Reshaped, is_ravel: bool, may_copy: bool) -> Traced:
    if not may_copy:
        a._storage._need_strides((viewing,))
    if a._storage.can_view((*a._path, viewing), is_ravel):
        return a._viewed(viewing)
    if not may_copy:
        raise ShapeError("copy is False, but the array's strides need a copy; pass copy=None")
    return fresh(selections.viewed(a._node, viewing), is_in_c_order=True)


_views(".reshape")(
    lambda a, *shape, order="C", copy=None: reshape(a, packed(shape), order, copy=copy)
)


@_views("np.ravel .ravel")
def ravel(a: Operand, order: str = "C") -> Traced:
    common.only("order", order, "C", "F", fix="use 'C' or 'F'")
    return flattened(transpose(a) if order == "F" else array(a))


def flattened(a: Traced, may_copy: bool = True) -> Traced:
    """Return the elements in C order. They are a view only if they lie so in memory."""
    return _reshaped(a, Reshaped((-1,)), True, may_copy)


_views(".flatten")(lambda a, order="C": ravel(a.copy(), order).copy())


@_views(".flat", True)
def _flat(a: Traced) -> Traced:
    view = a._viewed(Reshaped((-1,)))
    view._is_flat = True
    return view


@_views("np.squeeze .squeeze")
def squeeze(a: Operand, axis: AxisLike = None) -> Traced:
    a, own = array(a), trace()
    shape = own.shape_of(a._node)
    asked = normalise_axes(plain(axis), a.ndim)
    assumed = None if axis is None else 0
    ones = [n for n in asked if not own.value_of(arithmetic.differs(shape[n], 1), assumed)]
    if axis is not None and len(ones) < len(asked):
        raise ShapeError(f"axis {axis} cannot be squeezed out, as its size is not 1; index it")
    key = (*(0 if n in ones else ALL for n in range(a.ndim)), ...)
    if not any(own.value_of(arithmetic.differs(shape[n], 1), 1) for n in ones):
        return a[key]
    # Only the call knows these sizes, and checks that each is that of its first row.
    first = a[tuple(slice(1) if n in ones else ALL for n in range(a.ndim))]
    return derived(
        a,
        lambda: fresh(nodes.fitting(first._node, a._node, "value"))[key],
        lambda value: common.assign(a[key], value),
    )


@_views("np.expand_dims")
def expand_dims(a: Operand, axis: AxisLike) -> Traced:
    rank = rank_of(a) + (len(axis) if isinstance(axis := plain(axis), tuple) else 1)
    new = _axes(axis, rank)
    return array(a)[(*(None if n in new else ALL for n in range(rank)), ...)]


def _at_least(keys: dict[int, object], *arrays: Operand) -> Traced | tuple[Traced, ...]:
    return packed(tuple(array(a)[keys.get(rank_of(a), ...)] for a in arrays))


_views("np.atleast_1d")(functools.partial(_at_least, {0: None}))
_views("np.atleast_2d")(functools.partial(_at_least, {0: (None, None), 1: None}))
_views("np.atleast_3d")(
    functools.partial(_at_least, {0: (None,) * 3, 1: (None, ALL, None), 2: (..., None)})
)


@_views("np.flip")
def flip(m: Operand, axis: AxisLike = None) -> Traced:
    axes = normalise_axes(plain(axis), rank_of(m))
    return array(m)[tuple(slice(None, None, -1 if n in axes else 1) for n in range(rank_of(m)))]


_views("np.flipud")(lambda m: flip(m, 0))
_views("np.fliplr")(lambda m: flip(m, 1))


@_views("np.rot90")
def rot90(m: Operand, k: Integer = 1, axes: AxisLike = (0, 1)) -> Traced:
    one, other = _axes(axes, rank_of(m))
    for _ in range(plain(k) % 4):
        m = swapaxes(flip(m, other), one, other)
    return array(m)


@_views("np.broadcast_to")
def broadcast_to(array_: Operand, shape: ShapeLike, subok: bool = False) -> Traced:
    source, like = array(array_), nodes.blank(sizes(shape))
    return _broadcast(source, nodes.fitting(like, source._node, "value"))


def _broadcast(source: Traced, like: nodes.Node) -> Traced:
    return derived(source, lambda: fresh(nodes.spread(source._node, like)), None)


@_views("np.broadcast_arrays")
def broadcast_arrays(*args: Operand, subok: bool = False) -> tuple[Traced, ...]:
    like = functools.reduce(nodes.spread, (array(each)._node for each in args))
    found = tuple(_broadcast(array(each), like) for each in args)
    for each in found:
        each._storage.lock = "a write to a broadcast array cannot be traced; write to a .copy()"
    return found


@_views("np.lib.stride_tricks.sliding_window_view")
def sliding_window_view(x: Operand, window_shape: ShapeLike, axis: AxisLike = None) -> Traced:
    x, widths = array(x), sizes(window_shape)
    axes = [normalise_axis(each, x.ndim) for each in common.axes_in(axis, x.ndim)]
    if len(axes) != len(widths) or any(isinstance(n, int) and n < 0 for n in widths):
        raise ShapeError(f"window_shape is {widths}; give a size of 0 or more for each of {axes}")
    return functools.reduce(Traced._viewed, map(Windows, axes, widths), x)


@_views("np.array_split")
def array_split(
    ary: Operand, indices_or_sections: Operand, axis: Integer = 0, is_even: bool = False
) -> list[Traced]:
    a, cuts = moveaxis(ary, axis, 0), indices_or_sections
    if not common.is_sequence(cuts):
        if (count := plain(cuts)) < 1:
            raise ShapeError(f"the axis cannot split into {count} parts; give 1 or more")
        each, extra = divmod(a.shape[0], count)
        if is_even and extra:
            raise ShapeError(f"the axis does not split into {count} equal parts; use array_split")
        cuts = [n * each + (0 if is_even else min(n, extra)) for n in range(1, count)]
    ends = [None, *(cuts if isinstance(cuts, list | tuple) else plain(cuts)), None]
    return [moveaxis(a[start:stop], 0, axis) for start, stop in itertools.pairwise(ends)]


_views("np.split")(
    lambda ary, indices_or_sections, axis=0: array_split(ary, indices_or_sections, axis, True)
)
_views("np.unstack")(lambda x, *, axis=0: tuple(moveaxis(x, axis, 0)))


def _size(a: Operand, axis: AxisLike = None) -> Operand:
    shape = shape_of(a)
    return math.prod(shape[each] for each in normalise_axes(plain(axis), len(shape)))


for _name, _rule in {"shape": shape_of, "ndim": rank_of, "size": _size}.items():
    _sizes(f"np.{_name}")(_rule)
    _sizes(f".{_name}", True)(_rule)
_sizes(".itemsize", True)(lambda a: dtypes.itemsize(dtype_of(a)))
_sizes(".nbytes", True)(lambda a: _size(a) * dtypes.itemsize(dtype_of(a)))
_sizes("np.iscomplexobj")(lambda x: dtype_of(x) in dtypes.COMPLEX)
_sizes("np.isrealobj")(lambda x: dtype_of(x) not in dtypes.COMPLEX)
_sizes("np.isscalar")(lambda element: not lift(element).rank)


@_sizes("np.result_type")
def result_type(*arrays_and_dtypes: object) -> np.dtype:
    return np.result_type(*(sample(n) if isinstance(n, Traced) else n for n in arrays_and_dtypes))
