"""NumPy's functions that put arrays, or shifted views of one, together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import BoundsError, DTypeError, ShapeError, TraceError
from akg_compare.frontend.spellings import common, creation
from akg_compare.frontend.spellings.common import cast, dtype_of, rank_of
from akg_compare.frontend.spellings.reshaping import flattened, moveaxis
from akg_compare.frontend.table import spelled
from akg_compare.frontend.values import (
    AxisLike,
    DTypeLike,
    Integer,
    Operand,
    Traced,
    array,
    chosen,
    fresh,
    is_python,
    plain,
    type_of,
)
from akg_compare.ir import selections
from akg_compare.ir.shapes.rules import normalise_axes, normalise_axis

_joining, _neighbours = (functools.partial(spelled, group) for group in ("Joining", "Neighbours"))


def _alike(arrays: Sequence[Operand], dtype: DTypeLike) -> list[Traced]:
    given = [array(each) for each in arrays]
    if not given or len({each.ndim for each in given}) > 1:
        cause = "there are no arrays to join, or their ranks differ"
        raise ShapeError(f"{cause}; give some of one rank")
    name = dtypes.promote(*map(dtype_of, given)) if dtype is None else dtype
    return [cast(each, name) for each in given]


@_joining("np.concatenate")
def concatenate(arrays: Sequence[Operand], axis: Integer = 0, *, dtype: DTypeLike = None) -> Traced:
    if axis is None:
        # Only here may they be Python numbers, which are weak.
        dtype = dtype or dtypes.promote(*map(type_of, arrays := list(arrays)))
    given = _alike([array(each).ravel() for each in arrays] if axis is None else arrays, dtype)
    axis = normalise_axis(plain(axis) or 0, given[0].ndim)
    return fresh(selections.joined([each._node for each in given], axis))


@_joining("np.stack")
def stack(arrays: Sequence[Operand], axis: Integer = 0, *, dtype: DTypeLike = None) -> Traced:
    given = _alike(arrays, dtype)
    if not given[0].ndim and len(given) <= 32:
        normalise_axis(plain(axis), 1)
        return fresh(chosen([each._node for each in given], (len(given),)))
    return concatenate([np.expand_dims(each, axis) for each in given], axis)


@_joining("np.hstack")
def hstack(tup: Sequence[Operand], *, dtype: DTypeLike = None) -> Traced:
    given = [np.atleast_1d(array(each)) for each in tup]
    return concatenate(given, int(given[0].ndim > 1), dtype=dtype)


@_joining("np.vstack")
def vstack(tup: Sequence[Operand], *, dtype: DTypeLike = None) -> Traced:
    return concatenate([np.atleast_2d(array(each)) for each in tup], dtype=dtype)


_joining("np.dstack")(lambda tup: concatenate([np.atleast_3d(array(each)) for each in tup], 2))
_joining("np.append")(lambda arr, values, axis=None: concatenate([array(arr), array(values)], axis))


def _columns(axis: int, tup: Sequence[Operand]) -> Traced:
    given = (np.atleast_1d(array(each)) for each in tup)
    return concatenate([each[:, None] if each.ndim == 1 else each for each in given], axis)


_joining("np.column_stack")(functools.partial(_columns, 1))


def _bracketed(join: Callable[..., Traced], *items: Operand) -> Traced:
    """Return `np.r_[items]` or `np.c_[items]`, in which Python numbers are weak."""
    if any(isinstance(each, slice | str) for each in items):
        raise TraceError("np.r_ and np.c_ are traced for arrays and numbers; use np.arange in them")
    dtype = dtypes.promote(*(type_of(n) if is_python(n) else dtype_of(n) for n in items))
    return join([np.atleast_1d(common.typed(each, dtype)) for each in items])


_joining("np.r_")(functools.partial(_bracketed, concatenate))
_joining("np.c_")(functools.partial(_bracketed, functools.partial(_columns, -1)))


@_joining("np.insert")
def insert(arr: Operand, obj: Operand, values: Operand, axis: Integer | None = None) -> Traced:
    if rank_of(obj):
        raise TraceError("np.insert is traced at one place; join the pieces with np.concatenate")
    a, obj = moveaxis(array(arr).ravel() if axis is None else arr, axis or 0, 0), plain(obj)
    if obj and abs(obj) > a.shape[0]:
        raise BoundsError(f"obj is {obj}, which is past the end of the axis; use np.append")
    new = np.atleast_1d(common.typed(values, dtype_of(a)))
    new = new[(None,) * (a.ndim - new.ndim)]
    new = np.broadcast_to(new, (new.shape[0], *a.shape[1:]))
    pieces = [a[:obj], new, a[obj:]] if obj else [new, a]
    return moveaxis(concatenate(pieces), 0, axis or 0)


@_joining("np.delete")
def delete(arr: Operand, obj: Operand, axis: Integer | None = None) -> Traced:
    a = array(arr).ravel() if axis is None else array(arr)
    keep = creation.full(a.shape[plain(axis) or 0], True)
    keep[(obj,)] = False
    return np.compress(keep, a, axis or 0)


@_joining("np.repeat .repeat")
def repeat(a: Operand, repeats: Operand, axis: Integer | None = None) -> Traced:
    if rank_of(repeats):
        raise TraceError("repeats is traced as one number; repeat by an array after the call")
    a, axis = common.along(a, axis)
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    wide = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, size, repeats, *after))
    return wide.copy().reshape(*before, size * repeats, *after)


@_joining("np.tile")
def tile(A: Operand, reps: Operand) -> Traced:
    a, counts = array(A), common.listed(reps)
    a, counts = a[(None,) * (len(counts) - a.ndim)], [1] * (a.ndim - len(counts)) + counts
    pairs = list(zip(counts, a.shape, strict=True))
    wide = np.broadcast_to(a[(None, slice(None)) * a.ndim], sum(pairs, ()))
    return wide.copy().reshape([count * size for count, size in pairs])


@_neighbours("np.diff")
def diff(
    a: Operand,
    n: Integer = 1,
    axis: Integer = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Traced:
    if (n := plain(n)) < 0:
        raise ShapeError(f"n is {n}; give an order of 0 or more")
    a = array(a)
    axis = normalise_axis(plain(axis), a.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :]) if a.ndim > 1 else (1,)
        given = (array(each) for each in (prepend, a, append) if each is not None)
        a = concatenate([n if n.ndim else np.broadcast_to(n, edge) for n in given], axis)
    for _ in range(n):
        later, earlier = (a[(*[slice(None)] * axis, s)] for s in (slice(1, None), slice(-1)))
        a = later != earlier if dtype_of(a) == "bool" else later - earlier
    return a


@_neighbours("np.ediff1d")
def ediff1d(ary: Operand, to_end: Operand | None = None, to_begin: Operand | None = None) -> Traced:
    flat = array(ary).ravel()
    given = [each for each in (to_begin, flat[1:] - flat[:-1], to_end) if each is not None]
    return concatenate(given, None, dtype=dtype_of(flat))


@_neighbours("np.gradient")
def gradient(f: Operand, *spacing: Operand, axis: AxisLike = None) -> Traced | tuple[Traced, ...]:
    if dtype_of(f) == "bool":
        raise DTypeError("np.gradient does not take bools; convert them with .astype(float)")
    f, axes = common.inexact(f), common.axes_in(axis, rank_of(f))
    normalise_axes(plain(axis), f.ndim)
    steps = list(spacing or [1.0]) * (len(axes) if len(spacing) < 2 else 1)
    if any(map(rank_of, steps)):
        raise TraceError("np.gradient is traced for even spacing; compute it before the call")
    found = []
    for each, step in zip(axes, steps, strict=True):
        x, result = moveaxis(f, each, 0), creation.empty(f.shape, f.dtype)
        rows = moveaxis(result, each, 0)
        rows[1:-1] = (x[2:] - x[:-2]) / (2.0 * step)
        rows[0], rows[-1] = (x[1] - x[0]) / step, (x[-1] - x[-2]) / step
        found.append(result)
    return common.packed(tuple(found))


@_neighbours("np.roll")
def roll(a: Operand, shift: Operand, axis: AxisLike = None) -> Traced:
    a = array(a)
    if axis is None:
        return roll(a, shift, 0) if a.ndim == 1 else roll(a.ravel(), shift, 0).reshape(a.shape)
    axes, shifts = np.broadcast_arrays(plain(axis), plain(shift))
    for each, by in zip(axes.ravel().tolist(), shifts.ravel().tolist(), strict=True):
        extent, each = a.shape[each], normalise_axis(each, a.ndim)
        if not (abs(by) <= 1 or abs(by) <= extent):
            by %= max(plain(extent), 1)
        if by:
            rows = [slice(None)] * each
            a = concatenate([a[(*rows, slice(-by, None))], a[(*rows, slice(-by))]], each)
    return a.copy("K")


# The rows before and after an array, given how many.
_BORDERS = {
    "edge": lambda x, n, m: (_repeated(x[0], n), _repeated(x[-1], m)),
    "reflect": lambda x, n, m: (x[n:0:-1], x[-2 : -2 - m : -1]),
    "symmetric": lambda x, n, m: (x[:n][::-1], x[::-1][:m]),
    "wrap": lambda x, n, m: (x[::-1][:n][::-1], x[:m]),
}


def _repeated(row: Traced, count: Integer) -> Traced:
    return np.broadcast_to(row, (count, *row.shape))


@_neighbours("np.pad")
def pad(
    array_: Operand, pad_width: Operand, mode: str = "constant", *, constant_values: Operand = 0
) -> Traced:
    common.only("mode", mode, "constant", *_BORDERS, fix="pad before the call")
    a = array(array_)
    is_in_c_order = flattened(a)._storage is a._storage
    widths, values = _pairs(pad_width, a.ndim), _pairs(constant_values, a.ndim)
    for axis, ((before, after), ends) in enumerate(zip(widths, values, strict=True)):
        if plain(before < 0) or plain(after < 0):
            raise ShapeError("pad_width is negative; slice the array to shorten it")
        if not (before or after):
            continue
        x = moveaxis(a, axis, 0)
        if mode == "constant":
            rest = x.shape[1:]
            pairs = zip((before, after), ends, strict=True)
            borders = [creation.full((n, *rest), value, dtype_of(a)) for n, value in pairs]
        elif mode != "edge" and max(before, after) + (mode == "reflect") > x.shape[0]:
            raise TraceError(f"mode={mode!r} is traced for borders within the size; pad before")
        else:
            borders = list(_BORDERS[mode](x, before, after))
        pieces = zip((borders[0], x, borders[1]), (before, True, after), strict=True)
        a = concatenate([moveaxis(each, 0, axis) for each, width in pieces if width], axis)
    return a.copy("C" if is_in_c_order else "K")


def _pairs(given: Operand, rank: int) -> list[tuple[Operand, Operand]]:
    """Return a value for both ends of each axis, from one, one pair, or a pair for each."""

    def listed(value: Operand, count: int) -> list[Operand]:
        return items * count if len(items := common.listed(value)) == 1 else items

    rows = listed(given, rank) if common.is_sequence(listed(given, 1)[0]) else [given] * rank
    return [(one, other) for one, other in (listed(row, 2) for row in rows)]


@spelled("Arithmetic", "np.outer")
def outer(a: Operand, b: Operand) -> Traced:
    return array(a).ravel()[:, None] * array(b).ravel()


@spelled("Arithmetic", "np.cross")
def cross(a: Operand, b: Operand, *, axis: Integer = -1) -> Traced:
    if plain((array(a).shape[plain(axis)], array(b).shape[plain(axis)])) != (3, 3):
        raise TraceError("np.cross is traced for 3 coordinates; write a0 * b1 - a1 * b0 for 2")
    (a0, a1, a2), (b0, b1, b2) = moveaxis(a, axis, 0), moveaxis(b, axis, 0)
    return stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis)
