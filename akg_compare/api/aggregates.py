"""The operators that total numbers, or find one. Several over one input share a pass when fused.

`axis` is an axis, a tuple of them, or None for all. With `keepdims` those stay, with size 1.
`where` is a bool mask that broadcasts to `x`. An element that it leaves out has no effect, even a
NaN or a zero divisor.
"""

from __future__ import annotations

from akg_compare.api.operators import ArrayLike, check_axis, operator, reduce
from akg_compare.frontend.tracing import Array
from akg_compare.frontend.values import AxisLike


def sum(
    x: ArrayLike, axis: AxisLike = None, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """Return the total, in NumPy's dtype. Floats are added in float64, in a fixed order.

    >>> ac.sum(np.int8([[100, 100], [1, 2]]), axis=1, where=[True, True])
    array([200,   3])
    """
    return reduce("sum", x, axis, keepdims, where=where)


def mean(
    x: ArrayLike, axis: AxisLike = None, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """Return the mean, which is NaN for no elements.

    >>> float(ac.mean([1.0, np.nan, 4.0], where=[True, False, True]))
    2.5
    """
    return reduce("mean", x, axis, keepdims, where=where)


def max(
    x: ArrayLike,
    axis: AxisLike = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    initial: ArrayLike | None = None,
) -> Array:
    """Return the highest element, or NaN if there is one.

    `initial` counts as one more element, and is needed if there is no other.

    >>> ac.max([[1, 7], [5, 2]], axis=1, where=[[True, False], [False, False]], initial=0)
    array([1, 0])
    """
    return reduce("max", x, axis, keepdims, where=where, initial=initial)


def min(
    x: ArrayLike,
    axis: AxisLike = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    initial: ArrayLike | None = None,
) -> Array:
    """Return the lowest element, or NaN if there is one.

    `initial` counts as one more element, and is needed if there is no other.

    >>> ac.min([[1.0, 7.0], [5.0, np.nan]], axis=0)
    array([ 1., nan])
    """
    return reduce("min", x, axis, keepdims, where=where, initial=initial)


def cumsum(x: ArrayLike, axis: int | None = None) -> Array:
    """Return the running totals along an axis, or with none those of the flattened array.

    Integers and bools are added in 64 bits. On the CPU floats have NumPy's order and bits.

    >>> ac.cumsum(np.array([[3, -1, 4], [-1, 5, 9]]) > 0, axis=1)
    array([[1, 1, 2],
           [0, 1, 2]])
    """
    check_axis(axis)
    return operator("cumsum", "axis")(axis, None, x)


def argmax(x: ArrayLike, axis: AxisLike = None, keepdims: bool = False) -> Array:
    """Return the index of the first NaN, or else of the first highest element.

    `axis` is one axis, or None for an index into the flattened array.

    >>> ac.argmax([[1.0, 7.0, 7.0], [5.0, np.nan, 9.0]], axis=1)
    array([1, 1])
    """
    return reduce("argmax", x, axis, keepdims)


def argmin(x: ArrayLike, axis: AxisLike = None, keepdims: bool = False) -> Array:
    """Return the index of the first NaN, or else of the first lowest element.

    `axis` is one axis, or None for an index into the flattened array.

    >>> int(ac.argmin([[3, 2], [1, 1]]))
    2
    """
    return reduce("argmin", x, axis, keepdims)


def first(mask: ArrayLike, axis: AxisLike = None, keepdims: bool = False) -> Array:
    """Return the lowest index at which the mask is not zero, or -1. It stops once that is known.

    `axis` is one axis, or None for an index into the flattened mask.

    >>> ac.first([[0, 3, 3], [0, 0, 0]], axis=1)
    array([ 1, -1])
    """
    return reduce("first", mask, axis, keepdims)
