"""NumPy's functions that find positions, or put elements into bins."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import ShapeError, TraceError
from akg_compare.frontend.spellings import common
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, only, rank_of, size
from akg_compare.frontend.spellings.creation import full, linspace, positions
from akg_compare.frontend.spellings.ordered import in_order
from akg_compare.frontend.spellings.shape_checks import exactly, is_empty
from akg_compare.frontend.table import spelled
from akg_compare.frontend.values import (
    Integer,
    Operand,
    ShapeLike,
    Traced,
    apply,
    array,
    constant,
    fresh,
    lift,
    operate,
    plain,
)
from akg_compare.ir import aggregates, faults, lookups
from akg_compare.ir.ops import Fault
from akg_compare.ir.shapes.rules import normalise_axis

_positions, _bins = (functools.partial(spelled, group) for group in ("Positions", "Bins"))
# Where in its byte each of eight bits goes.
_SHIFTS = {"big": range(8)[::-1], "little": range(8)}


@_positions("np.nonzero .nonzero")
def nonzero(a: Operand) -> tuple[Traced, ...]:
    mask = cast(a, bool)
    found = operate("nonzero", mask)
    for axis, each in enumerate(found):
        each._origin = lift(mask), axis
    return found


@_positions("np.flatnonzero")
def flatnonzero(a: Operand) -> Traced:
    return nonzero(a)[0] if rank_of(a) == 1 else operate("flatnonzero", array(a))


_positions("np.argwhere")(lambda a: operate("argwhere", array(a)))


@_positions("np.unravel_index")
def unravel_index(indices: Operand, shape: ShapeLike) -> tuple[Traced, ...]:
    rest, found = cast(indices, "int64"), []
    shape = common.listed(shape)
    if not shape:
        raise ShapeError("shape has no axes, so there are no indices; give at least one size")
    rest = common.in_bounds(rest, math.prod(shape))
    for extent in shape[:0:-1]:
        rest, index = divmod(rest, extent)
        found.append(index)
    return rest, *found[::-1]


@_positions("np.ravel_multi_index")
def ravel_multi_index(multi_index: Sequence[Operand], dims: ShapeLike) -> Traced:
    flat = 0
    for given, extent in zip(multi_index, dims, strict=True):
        flat = flat * extent + common.in_bounds(cast(given, "int64"), extent)
    return flat


@_bins("np.searchsorted .searchsorted")
def searchsorted(
    a: Operand, v: Operand, side: str = "left", sorter: Operand | None = None
) -> Traced:
    if sorter is not None:
        order = exactly(cast(sorter, "int64"), a, "sorter")
        a = array(a)[failing(order, order < 0, Fault.BAD_INDEX)]
    return operate("searchsorted", a, v, side=side)


@_bins("np.digitize")
def digitize(x: Operand, bins: Operand, right: bool = False) -> Traced:
    side = "left" if plain(right) else "right"
    if _is_known(bins) and np.all(np.asarray(bins)[:-1] <= np.asarray(bins)[1:]):
        return searchsorted(bins, x, side)
    edges = array(bins)
    # NumPy takes the direction from the first two edges that differ. A NaN counts as falling.
    falls = operate("first", edges[:-1] != edges[1:]) != operate("first", edges[:-1] < edges[1:])
    edges = np.where(falls, edges[::-1], edges)
    if dtype_of(edges) in dtypes.FLOATS:
        # Its search reaches one NaN at the start only if the next edge is too high as well.
        is_first = np.isnan(edges) & (positions(edges.shape, [0]) == 0)
        edges = np.where(is_first, np.nanmin(edges, initial=math.nan), edges)
    found = searchsorted(_require_increasing(edges, lambda a, b: (a <= b) | np.isnan(b)), x, side)
    return np.where(falls, edges.size - found, found)


def _is_known(bins: Operand) -> bool:
    if isinstance(bins, list | tuple):
        return not any(isinstance(each, Traced) for each in bins)
    return isinstance(bins, np.ndarray | range)


def _require_increasing(edges: Operand, test: Callable[..., Traced] = np.less_equal) -> Traced:
    return failing(edges, ~test(edges[:-1], edges[1:]).all(), Fault.BAD_RANGE)


@_bins("np.bincount")
def bincount(x: Operand, weights: Operand | None = None, minlength: Integer = 0) -> Traced:
    if rank_of(x) != 1:
        raise ShapeError(f"np.bincount takes one axis, and x has {rank_of(x)}; pass x.ravel()")
    counts = apply("bincount", {"x": x, "minlength": minlength})
    # Of no elements, NumPy gives integers whatever the weights.
    is_count = weights is None or is_empty(x)
    return counts if is_count else _weighted(counts, cast(x, "int64"), weights)


def _weighted(counts: Operand, index: Operand, weights: Operand, dtype: str = "") -> Traced:
    """Return the sum of the weights in each bin. An index of -1 is in none."""
    dtype = dtype or dtypes.promote(dtype_of(weights), "float64")
    values = exactly(cast(weights, dtype), index, "weights")
    return in_order("add", index, index, values, np.zeros_like(counts, values.dtype))


@_bins("np.histogram_bin_edges")
def bin_edges(a: Operand, bins: Operand = 10, range: Operand | None = None) -> Traced:
    if isinstance(bins, str):
        raise TraceError(f"bins={bins!r} needs sorting or a logarithm; give a number, or the edges")
    if _is_known(bins):
        edges = np.histogram_bin_edges([], bins)
        return _require_increasing(constant(edges)) if np.isnan(edges).any() else constant(edges)
    if rank_of(bins):
        return _require_increasing(array(bins))
    a = cast(a, "uint8") if dtype_of(a) == "bool" else array(a)
    if range is not None:
        model = np.zeros(0, dtypes.to_numpy(dtype_of(a)))
        return constant(np.histogram_bin_edges(model, plain(bins), plain(range)))
    if (count := plain(bins)) < 1:
        raise ShapeError(f"bins is {count}; give at least one")
    a = common.inexact(a)
    first, last = a.min(initial=math.inf), a.max(initial=-math.inf)
    has_none, is_flat = first > last, first == last
    first = np.where(has_none, 0, np.where(is_flat, first - 0.5, first))
    last = np.where(has_none, 1, np.where(is_flat, last + 0.5, last))
    return _require_increasing(linspace(first, last, count + 1), np.less)


def _counts(
    samples: list[Traced], edges: list[Traced], weights: Operand, dtype: str = ""
) -> Traced:
    """Count points in a grid. Each axis's last bin holds its upper edge too."""
    index, is_inside, total = 0, True, 1
    for values, own in zip(samples, edges, strict=True):
        count = own.size - 1
        place = np.minimum(searchsorted(own, values, "right") - 1, count - 1)
        index = place if isinstance(index, int) else index * count + place
        # The search reports edges that do not rise. Left in here, that would take another pass.
        top = fresh(faults.unchecked(lift(own), [Fault.BAD_RANGE]))[-1]
        is_inside, total = (place >= 0) & (values <= top) & is_inside, total * count
    if weights is not None:
        return _weighted(full(total, 0), np.where(is_inside, index, -1), weights, dtype)
    rule = functools.partial(lookups.bins_below, size(total))
    return fresh(aggregates.aggregate(rule, lift(index), where=lift(is_inside)))


@_bins("np.histogram")
def histogram(
    a: Operand,
    bins: Operand = 10,
    range: Operand | None = None,
    density: bool | None = None,
    weights: Operand | None = None,
) -> tuple[Traced, ...]:
    edges = bin_edges(a, bins, range)
    # Between given edges NumPy adds integers as such, and otherwise as floats.
    is_exact = weights is not None and dtype_of(weights) in dtypes.INTEGERS and rank_of(bins)
    counts = _counts([array(a)], [edges], weights, "int64" if is_exact else "")
    counts = counts if weights is None else cast(counts, dtype_of(weights))
    if plain(density):
        counts = counts / cast(np.diff(edges), "float64") / counts.sum()
    return counts, edges


@_bins("np.histogram2d")
def histogram2d(
    x: Operand,
    y: Operand,
    bins: Operand = 10,
    range: Operand | None = None,
    *,
    weights: Operand | None = None,
) -> tuple[Traced, ...]:
    is_pair = common.is_sequence(bins) and len(bins) == 2
    if rank_of(x) != 1:
        raise ShapeError(f"np.histogram2d takes one axis, and x has {rank_of(x)}; pass x.ravel()")
    samples = list(np.stack([array(x), array(y)], dtype="float64" if is_empty(x) else None))
    edges = []
    both = bins if is_pair else [bins] * 2
    for values, own, span in zip(samples, both, range or [None] * 2, strict=True):
        is_count = not _is_known(own) and not rank_of(own)
        if is_count and span is not None:
            own = np.linspace(*np.histogram_bin_edges([], 1, plain(span)), plain(own) + 1)
        edges.append(bin_edges(values, own))
    counts = _counts(samples, edges, weights).reshape([each.size - 1 for each in edges])
    return cast(counts, "float64"), *edges


@_bins("np.packbits")
def packbits(a: Operand, axis: Integer | None = None, bitorder: str = "big") -> Traced:
    only("bitorder", bitorder, "big", "little", fix="use 'big' or 'little'")
    if axis is None:
        packed = operate("packbits", array(a))
        for shift, mask in ((4, 0x0F), (2, 0x33), (1, 0x55)) if bitorder == "big" else ():
            packed = (packed >> shift) & mask | (packed & mask) << shift
        return packed
    axis = normalise_axis(plain(axis), rank_of(a))
    bits = np.moveaxis(cast(cast(a, bool), "uint8"), axis, -1)
    bits = np.pad(bits, [*[(0, 0)] * (bits.ndim - 1), (0, 7)])
    count = bits.shape[-1] // 8
    places = (bits[..., n : 8 * count : 8] << by for n, by in enumerate(_SHIFTS[bitorder]))
    return np.moveaxis(functools.reduce(np.bitwise_or, places), -1, axis)


@_bins("np.unpackbits")
def unpackbits(
    a: Operand, axis: Integer | None = None, count: Integer | None = None, bitorder: str = "big"
) -> Traced:
    only("dtype", dtype_of(a), "uint8", fix="convert it with .astype(np.uint8)")
    only("bitorder", bitorder, "big", "little", fix="use 'big' or 'little'")
    a, axis = (array(a).ravel(), 0) if axis is None else (array(a), plain(axis))
    a = np.moveaxis(a, axis, -1)
    shifts = constant(np.uint8(_SHIFTS[bitorder]))
    bits = (a[..., None] >> shifts & 1).reshape(*a.shape[:-1], a.shape[-1] * 8)
    if count is not None and plain(-count > bits.shape[-1]):
        raise ShapeError("count takes off more bits than there are; give one nearer to 0")
    if count is not None and plain(count > bits.shape[-1]):
        bits = np.pad(bits, [*[(0, 0)] * (a.ndim - 1), (0, count - bits.shape[-1])])
    return np.moveaxis(bits[..., :count], -1, axis)
