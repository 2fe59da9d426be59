"""NumPy's functions that find positions, or put elements into bins."""

import functools
import math
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import ShapeError, TraceError
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, only, rank_of, size
from akg_compare.frontend.spellings.creation import full, linspace, positions
from akg_compare.frontend.spellings.fitting import exactly, is_empty
from akg_compare.frontend.spellings.ordered import in_order
from akg_compare.frontend.table import spelled
from akg_compare.frontend.values import Traced, apply, array, constant, fresh, lift, operate, plain
from akg_compare.ir import aggregates, faults, lookups
from akg_compare.ir.ops import Fault
from akg_compare.ir.shapes.rules import normalise_axis

_positions, _bins = (functools.partial(spelled, group) for group in ("Positions", "Bins"))


@_positions("np.nonzero .nonzero")
def nonzero(a: Any) -> Any:
    mask = cast(a, bool)
    found = operate("nonzero", mask)
    for axis, each in enumerate(found):
        each._origin = lift(mask), axis
    return found


@_positions("np.flatnonzero")
def flatnonzero(a: Any) -> Any:
    return nonzero(a)[0] if rank_of(a) == 1 else operate("flatnonzero", array(a))


_positions("np.argwhere")(lambda a: operate("argwhere", array(a)))


@_positions("np.unravel_index")
def unravel_index(indices: Any, shape: Any) -> Any:
    rest, found = cast(indices, "int64"), []
    shape = shape if isinstance(shape, tuple | list) or rank_of(shape) else [shape]
    if not len(shape):
        raise ShapeError("shape has no axes, so there are no indices; give at least one size")
    rest = failing(rest, (rest < 0) | (rest >= math.prod(shape)), Fault.BAD_INDEX)
    for extent in tuple(shape)[:0:-1]:
        rest, index = divmod(rest, extent)
        found.append(index)
    return rest, *found[::-1]


@_positions("np.ravel_multi_index")
def ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    flat = 0
    for given, extent in zip(multi_index, dims, strict=True):
        index = cast(given, "int64")
        flat = flat * extent + failing(index, (index < 0) | (index >= extent), Fault.BAD_INDEX)
    return flat


@_bins("np.searchsorted .searchsorted")
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    if sorter is not None:
        order = exactly(cast(sorter, "int64"), a, "sorter")
        a = array(a)[failing(order, order < 0, Fault.BAD_INDEX)]
    return operate("searchsorted", a, v, side=side)


@_bins("np.digitize")
def digitize(x: Any, bins: Any, right: Any = False) -> Any:
    side = "left" if plain(right) else "right"
    if _is_known(bins) and np.all(np.asarray(bins)[:-1] <= np.asarray(bins)[1:]):
        return searchsorted(bins, x, side)
    edges = array(bins)
    # NumPy goes by the first two edges that differ, and a NaN does not rise.
    falls = operate("first", edges[:-1] != edges[1:]) != operate("first", edges[:-1] < edges[1:])
    edges = np.where(falls, edges[::-1], edges)
    if dtype_of(edges) in dtypes.FLOATS:
        # Its search reaches one NaN at the start only if the next edge is too high as well.
        is_first = np.isnan(edges) & (positions(edges.shape, [0]) == 0)
        edges = np.where(is_first, np.nanmin(edges, initial=math.nan), edges)
    found = searchsorted(_rising(edges, lambda a, b: (a <= b) | np.isnan(b)), x, side)
    return np.where(falls, edges.size - found, found)


def _is_known(bins: Any) -> bool:
    if isinstance(bins, list | tuple):
        return not any(isinstance(each, Traced) for each in bins)
    return isinstance(bins, np.ndarray | range)


def _rising(edges: Any, test: Any = np.less_equal) -> Any:
    return failing(edges, ~test(edges[:-1], edges[1:]).all(), Fault.BAD_RANGE)


@_bins("np.bincount")
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    if rank_of(x) != 1:
        raise ShapeError(f"np.bincount takes one axis, and x has {rank_of(x)}; pass x.ravel()")
    counts = apply("bincount", {"x": x, "minlength": minlength})
    # Of no elements, NumPy gives integers whatever the weights.
    return (
        counts if weights is None or is_empty(x) else _weighted(counts, cast(x, "int64"), weights)
    )


def _weighted(counts: Any, index: Any, weights: Any, dtype: str = "") -> Any:
    """Return the sum of the weights in each bin. An index of -1 is in none."""
    values = exactly(
        cast(weights, dtype or dtypes.promote(dtype_of(weights), "float64")), index, "weights"
    )
    return in_order("add", index, index, values, np.zeros_like(counts, values.dtype))


@_bins("np.histogram_bin_edges")
def bin_edges(a: Any, bins: Any = 10, range: Any = None) -> Any:
    if isinstance(bins, str):
        raise TraceError(f"bins={bins!r} needs sorting or a logarithm; give a number, or the edges")
    if _is_known(bins):
        edges = np.histogram_bin_edges([], bins)
        return _rising(constant(edges)) if np.isnan(edges).any() else constant(edges)
    if rank_of(bins):
        return _rising(array(bins))
    a = cast(a, "uint8") if dtype_of(a) == "bool" else array(a)
    if range is not None:
        model = np.zeros(0, dtypes.to_numpy(dtype_of(a)))
        return constant(np.histogram_bin_edges(model, plain(bins), plain(range)))
    if (count := plain(bins)) < 1:
        raise ShapeError(f"bins is {count}; give at least one")
    a = a if dtypes.is_inexact(dtype_of(a)) else cast(a, "float64")
    first, last = a.min(initial=math.inf), a.max(initial=-math.inf)
    has_none, is_flat = first > last, first == last
    first = np.where(has_none, 0, np.where(is_flat, first - 0.5, first))
    last = np.where(has_none, 1, np.where(is_flat, last + 0.5, last))
    return _rising(linspace(first, last, count + 1), np.less)


def _counts(samples: list[Any], edges: list[Any], weights: Any, dtype: str = "") -> Any:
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
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    edges = bin_edges(a, bins, range)
    # Between given edges NumPy adds integers as such, and otherwise as floats.
    is_exact = weights is not None and dtype_of(weights) in dtypes.INTEGERS and rank_of(bins)
    counts = _counts([array(a)], [edges], weights, "int64" if is_exact else "")
    counts = counts if weights is None else cast(counts, dtype_of(weights))
    if plain(density):
        counts = counts / cast(np.diff(edges), "float64") / counts.sum()
    return counts, edges


@_bins("np.histogram2d")
def histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    is_pair = (isinstance(bins, list | tuple) or rank_of(bins)) and len(bins) == 2
    if rank_of(x) != 1:
        raise ShapeError(f"np.histogram2d takes one axis, and x has {rank_of(x)}; pass x.ravel()")
    samples = list(np.stack([array(x), array(y)], dtype="float64" if is_empty(x) else None))
    edges = []
    for values, own, span in zip(
        samples, bins if is_pair else [bins] * 2, range or [None] * 2, strict=True
    ):
        is_count = not _is_known(own) and not rank_of(own)
        if is_count and span is not None:
            own = np.linspace(*np.histogram_bin_edges([], 1, plain(span)), plain(own) + 1)
        edges.append(bin_edges(values, own))
    counts = _counts(samples, edges, weights).reshape([each.size - 1 for each in edges])
    return cast(counts, "float64"), *edges


@_bins("np.packbits")
def packbits(a: Any, axis: Any = None, bitorder: Any = "big") -> Any:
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
    places = (bits[..., n : 8 * count : 8] << (7 - n if bitorder == "big" else n) for n in _EIGHT)
    return np.moveaxis(functools.reduce(np.bitwise_or, places), -1, axis)


_EIGHT = range(8)


@_bins("np.unpackbits")
def unpackbits(a: Any, axis: Any = None, count: Any = None, bitorder: Any = "big") -> Any:
    only("dtype", dtype_of(a), "uint8", fix="convert it with .astype(np.uint8)")
    only("bitorder", bitorder, "big", "little", fix="use 'big' or 'little'")
    a, axis = (array(a).ravel(), 0) if axis is None else (array(a), plain(axis))
    a = np.moveaxis(a, axis, -1)
    shifts = constant(np.uint8(_EIGHT[:: -1 if bitorder == "big" else 1]))
    bits = (a[..., None] >> shifts & 1).reshape(*a.shape[:-1], a.shape[-1] * 8)
    if count is not None and plain(-count > bits.shape[-1]):
        raise ShapeError("count takes off more bits than there are; give one nearer to 0")
    if count is not None and plain(count > bits.shape[-1]):
        bits = np.pad(bits, [*[(0, 0)] * (a.ndim - 1), (0, count - bits.shape[-1])])
    return np.moveaxis(bits[..., :count], -1, axis)
