"""A variance of a Dask array in one pass over its blocks. A second would hold them all."""

import functools
from collections.abc import Sequence

import dask.array as da
import numpy as np
from dask.core import flatten

from akg_compare.frontend.dispatch.blocks import on_block
from akg_compare.frontend.dispatch.dask_views import DaskArray
from akg_compare.ir.nodes import Node, Nodes, literal, select, spread
from akg_compare.ir.reductions import compensated_sum

_Axes = tuple[int, ...]
# A count, a mean as two words that add up to it, and the sum of squared distances from that.
_State = Sequence[np.ndarray]
# Keeps a sum of the largest floats finite.
_SCALE = 2.0**-64


def deviations(values: DaskArray, kept: DaskArray | None, axes: _Axes, keepdims: bool) -> DaskArray:
    """Return the sum of squared distances from their mean of the values that are kept."""
    meta = np.empty((0,) * (values.ndim - len(axes) * (not keepdims)))
    options = {"combine": _merged, "concatenate": False, "meta": meta, "weights": kept}
    return da.reduction(values, _of_block, _total, axes, keepdims, np.float64, **options)


def _pooled(axes: _Axes, count: Node, mean: Node, rest: Node, squares: Node) -> Nodes:
    """Return the state of many states."""

    def added(each: Node) -> Node:
        return compensated_sum(spread(select(count > 0, each, 0), mean), "float64", axes, True)

    total = added(count)
    near = added(count * (mean * _SCALE)) / total / _SCALE
    gap = mean - near + rest
    error = added(count * gap) / total
    # If the gaps overflow, so do their squares.
    error = select(abs(error) < np.inf, error, 0)
    gap = gap - error
    # Where the sum overflows, so does NumPy's mean, and every distance from it.
    pooled = added(squares + count * gap * gap)
    return total, near, error, select(abs(near * total) >= np.inf, pooled + np.inf, pooled)


def _of_block(
    block: np.ndarray, *kept: np.ndarray, axis: _Axes, keepdims: bool, computing_meta: bool = False
) -> _State | np.ndarray:
    def rule(values: Node, *mask: Node) -> Nodes:
        count, zero = mask[0] if mask else literal(1, "bool"), literal(0, "float64")
        return _pooled(axis, count.cast("float64"), values.cast("float64"), zero, zero)

    return block if computing_meta else list(on_block(rule, block, *kept)(block, *kept))


def _merged(states: _State, axis: _Axes, keepdims: bool, computing_meta: bool = False) -> _State:
    if computing_meta:
        return states
    words = [*flatten(states)]
    stacked = [np.stack(words[n::4]) for n in range(4)]
    pool = on_block(functools.partial(_pooled, (0,)), *stacked)
    return [each[0] for each in pool(*stacked)]


def _total(
    states: _State, axis: _Axes, keepdims: bool, computing_meta: bool = False
) -> _State | np.ndarray:
    if computing_meta:
        return states
    squares = _merged(states, axis, keepdims)[-1]
    return squares if keepdims else squares.squeeze(axis)
