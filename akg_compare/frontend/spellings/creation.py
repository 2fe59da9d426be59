"""NumPy's functions that make an array from a shape. What they make takes no memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError, TraceError
from akg_compare.frontend.spellings import common
from akg_compare.frontend.spellings.common import cast, dtype_of, is_counted, rank_of, size, sizes
from akg_compare.frontend.table import spelled
from akg_compare.frontend.values import (
    DTypeLike,
    Integer,
    Number,
    Operand,
    ShapeLike,
    Traced,
    array,
    as_dtype,
    constant,
    fresh,
    number,
    plain,
    type_of,
)
from akg_compare.ir import nodes
from akg_compare.ir.nodes import Node
from akg_compare.ir.shapes import sizes as arithmetic
from akg_compare.ir.shapes.views import WHOLE, Indexed

_creation = functools.partial(spelled, "New arrays")
# These take no array, so only an overlay can hand them over.
_FROM_SHAPES = "zeros ones empty full arange linspace indices ogrid mgrid eye tri"
MADE_FROM_SHAPES = {f"np.{name}" for name in _FROM_SHAPES.split()}


def _blank(shape: ShapeLike) -> Node:
    """Return a node of a shape, which may have lengths that the data decides."""
    given = shape if isinstance(shape, tuple | list) else [shape]
    counted = [n._length_of if isinstance(n, Number) else None for n in given]
    if not any(counted):
        return nodes.blank(sizes(shape))
    like = nodes.blank([1 if own else size(n) for own, n in zip(counted, given, strict=True)])
    for axis, own in enumerate(counted):
        if own:
            like = nodes.spread(like, nodes.expand(own, len(given) - axis))
    return like


def positions(shape: ShapeLike, axes: Iterable[int]) -> Traced:
    """Return each element's flat index among some axes of a shape."""
    return fresh(nodes.position(_blank(shape), axes), is_in_c_order=True)


@_creation("np.full")
def full(
    shape: ShapeLike, fill_value: Operand, dtype: DTypeLike = None, order: str = "C", **_: object
) -> Traced:
    name = dtype_of(fill_value) if dtype is None else dtype
    return _filled(_blank(shape), fill_value, name, common.is_c(order))


def _filled(like: Node, value: Operand, dtype: DTypeLike, is_in_c_order: bool) -> Traced:
    made = common.typed(value, dtypes.name_of(dtype))
    model = fresh(nodes.fitting(like, made._node, "value") if made.ndim else like)
    made = fresh(common.spread(made, model)._node, is_in_c_order)
    made._storage.is_scalar = False
    return made


@_creation("np.empty")
def empty(shape: ShapeLike, dtype: DTypeLike = None, order: str = "C", **_: object) -> Traced:
    like, name = _blank(shape), dtypes.name_of(float if dtype is None else dtype)
    is_simple = name in (*dtypes.INTEGERS, "bool", "float32", "float64")
    if like.operands or not (like.rank and is_simple):
        return _filled(like, 0, name, common.is_c(order))
    return fresh(nodes.blank(like.detail, name), common.is_c(order))


@_creation("np.full_like")
def full_like(
    a: Operand,
    fill_value: Operand,
    dtype: DTypeLike = None,
    order: str = "K",
    *,
    shape: ShapeLike | None = None,
    **_: object,
) -> Traced:
    like = array(a)._node if shape is None else _blank(shape)
    return _filled(like, fill_value, dtype_of(a) if dtype is None else dtype, common.is_c(order))


def _constant(
    value: int, shape: ShapeLike, dtype: DTypeLike = None, order: str = "C", **_: object
) -> Traced:
    return full(shape, value, float if dtype is None else dtype, order)


def _constant_like(
    value: int, a: Operand, dtype: DTypeLike = None, order: str = "K", **rest: object
) -> Traced:
    return full_like(a, value, dtype, order, **rest)


for _value, _name in enumerate(("zeros", "ones")):
    _creation(f"np.{_name}")(functools.partial(_constant, _value))
    _creation(f"np.{_name}_like")(functools.partial(_constant_like, _value))
_creation("np.empty_like")(functools.partial(_constant_like, 0))


@_creation("np.arange")
def arange(
    start: Operand = 0,
    stop: Operand | None = None,
    step: Operand = 1,
    dtype: DTypeLike = None,
    **_: object,
) -> Traced:
    start, stop = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else plain(step)
    are_whole = all(type_of(each) == "weak_int" for each in (start, stop, step))
    name = "int64" if dtype is None else dtypes.name_of(dtype)
    # In other dtypes NumPy rounds each step, or checks the first two elements.
    is_exact = name in ("int64", "float64") or (
        name in ("float32", *dtypes.INTEGERS) and (str(start), step) == ("0", 1)
    )
    if not (are_whole and step and is_exact):
        # NumPy's own first two elements and length give the rest.
        model = np.arange(*plain((start, stop, step)), dtype=dtype)
        if model.size < 3 or model.dtype.name not in ("float32", "float64", *dtypes.INTEGERS):
            return constant(model)
        index = cast(positions([model.size], [0]), model.dtype)
        return np.where(index == 1, model[1], model[0] + index * np.diff(model[:2])[0])
    function, terms = (isinstance(stop, Number) and stop._recipe) or (None, ())
    length, more = sorted(terms, key=is_counted)[::-1] if function is operator.add else (stop, 0)
    if is_counted(length) and step == 1 and plain(start) == plain(more):
        index = positions(length, [0])
        return cast(index + start if plain(start) else index, dtype or "int64")
    span = arithmetic.minus(*map(size, (stop, start) if step > 0 else (start, stop)))
    count = arithmetic.over(arithmetic.plus(arithmetic.larger(span, 0), abs(step) - 1), abs(step))
    index = positions([number(count)], [0])
    index = index if step == 1 else index * step
    return cast(index if str(start) == "0" else index + start, dtype or "int64")


@_creation("np.linspace")
def linspace(
    start: Operand,
    stop: Operand,
    num: Integer = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike = None,
) -> Traced:
    if rank_of(start) or rank_of(stop):
        raise TraceError("np.linspace is traced between two numbers; make it before the call")
    wide = dtypes.promote(type_of(start), type_of(stop), "weak_float")
    start, stop = (fresh(as_dtype(each, wide)) for each in (start, stop))
    if plain(num < 0):
        raise ShapeError("num is negative; give 0 or more")
    index, parts, span = positions([num], [0]), num - int(plain(endpoint)), stop - start
    y = cast(index, wide)
    if parts > 0:
        y = np.where(span / parts == 0, y / parts * span, y * (span / parts)) + start
        y = np.where(index == parts, stop, y)
    else:
        y = y * span + start
    is_whole = dtype is not None and dtypes.name_of(dtype) in dtypes.INTEGERS
    return cast(np.floor(y) if is_whole else y, dtype or wide)


@_creation("np.meshgrid")
def meshgrid(
    *xi: Operand, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Traced, ...]:
    common.only("indexing", indexing, "xy", "ij", fix="use 'xy' or 'ij'")
    axes = [*range(len(xi))]
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    keys = (tuple(WHOLE if n == axis else None for n in range(len(xi))) for axis in axes)
    lines = [array(x).reshape(-1)._viewed(Indexed(key)) for x, key in zip(xi, keys, strict=True)]
    grids = lines if plain(sparse) else np.broadcast_arrays(*lines)
    return tuple(array(each).copy() for each in grids) if plain(copy) else grids


@_creation("np.ix_")
def ix_(*args: Operand) -> tuple[Traced, ...]:
    lines = (np.flatnonzero(array(n)) if dtype_of(n) == "bool" else n for n in args)
    return tuple(meshgrid(*lines, copy=False, sparse=True, indexing="ij"))


@_creation("np.indices")
def indices(
    dimensions: Iterable[Integer], dtype: DTypeLike = int, sparse: bool = False
) -> Traced | tuple[Traced, ...]:
    grids = meshgrid(*(arange(n, dtype=dtype) for n in dimensions), sparse=sparse, indexing="ij")
    return grids if plain(sparse) else np.stack(grids)


def _grid(sparse: bool, *slices: slice) -> Traced | tuple[Traced, ...]:
    bounds = [(0 if s.start is None else s.start, s.stop, s.step) for s in slices]
    if all(n is None or type_of(n) == "weak_int" for own in bounds for n in own):
        lines = [arange(*own) for own in bounds]
        spans = ((stop - start) // -(1 if step is None else step) for start, stop, step in bounds)
        if not sparse and bounds[1:] and any(each > 0 for each in spans):
            raise ShapeError("a slice of np.mgrid ends before it starts; swap its bounds")
    else:
        # NumPy's steps here are not those of `arange` and `linspace`.
        known = tuple(slice(*plain(own)) for own in bounds)
        lines = [*map(constant, np.ogrid[known] if known[1:] else [np.ogrid[known[0]]])]
    grids = meshgrid(*lines, sparse=sparse, indexing="ij")
    return grids[0] if len(grids) == 1 else grids if sparse else np.stack(grids)


_creation("np.ogrid")(functools.partial(_grid, True))
_creation("np.mgrid")(functools.partial(_grid, False))


def _band(
    test: np.ufunc,
    N: Integer,
    M: Integer | None = None,
    k: Integer = 0,
    dtype: DTypeLike = float,
    **_: object,
) -> Traced:
    if dtypes.is_inexact(dtype_of(k)):
        raise DTypeError("k is no integer, but it counts diagonals; use // or int()")
    return cast(test(positions([N if M is None else M], [0]), positions([N, 1], [0]) + k), dtype)


_creation("np.eye")(functools.partial(_band, np.equal))
_creation("np.tri")(functools.partial(_band, np.less_equal))


def _triangle(test: np.ufunc, m: Operand, k: Integer = 0) -> Traced:
    m = array(m)
    mask = _band(test, m.shape[-min(m.ndim, 2)], m.shape[-1], k, bool)
    return np.where(mask, m, np.zeros_like(m))


_creation("np.tril")(functools.partial(_triangle, np.less_equal))
_creation("np.triu")(functools.partial(_triangle, np.greater_equal))


@spelled("Choices", "np.fill_diagonal")
def fill_diagonal(a: Traced, val: Operand) -> None:
    if rank_of(a) != 2 or rank_of(val):
        raise TraceError("np.fill_diagonal is traced for a matrix and a number; use np.where")
    common.assign(a, val, _band(np.equal, a.shape[0], a.shape[1], 0, bool))
