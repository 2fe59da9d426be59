"""The public operators that total numbers, or find one. Several over one input share a pass.

`axis` is as for `any`. `where` is a bool mask that broadcasts to `x`, and an element that it
leaves out has no effect, even a NaN or a zero divisor.
"""

from typing import Any

from akg_compare.api.operators import axis_options, call_with, caller


def sum(x: Any, axis: Any = None, keepdims: bool = False, where: Any = None) -> Any:
    """Return the total, in NumPy's dtype. Floats are added in float64, in a fixed order.

    >>> ac.sum(np.int8([[100, 100], [1, 2]]), axis=1, where=[True, True])
    array([200,   3])
    """
    return call_with("sum", axis_options(axis, keepdims), x=x, where=where)


def mean(x: Any, axis: Any = None, keepdims: bool = False, where: Any = None) -> Any:
    """Return the mean, which is NaN for no elements.

    >>> float(ac.mean([1.0, np.nan, 4.0], where=[True, False, True]))
    2.5
    """
    return call_with("mean", axis_options(axis, keepdims), x=x, where=where)


def max(
    x: Any, axis: Any = None, keepdims: bool = False, where: Any = None, initial: Any = None
) -> Any:
    """Return the highest element, or NaN if there is one. With none it needs an `initial`.

    >>> ac.max([[1, 7], [5, 2]], axis=1, where=[[True, False], [False, False]], initial=0)
    array([1, 0])
    """
    return call_with("max", axis_options(axis, keepdims), x=x, where=where, initial=initial)


def min(
    x: Any, axis: Any = None, keepdims: bool = False, where: Any = None, initial: Any = None
) -> Any:
    """Return the lowest element, or NaN if there is one. With none it needs an `initial`.

    >>> ac.min([[1.0, 7.0], [5.0, np.nan]], axis=0)
    array([ 1., nan])
    """
    return call_with("min", axis_options(axis, keepdims), x=x, where=where, initial=initial)


def argmax(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Return the index of the first NaN, or else of the first highest element.

    >>> ac.argmax([[1.0, 7.0, 7.0], [5.0, np.nan, 9.0]], axis=1)
    array([1, 1])
    """
    return caller("argmax")(axis_options(axis, keepdims), None, x)


def argmin(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Return the index of the first NaN, or else of the first lowest element.

    >>> int(ac.argmin([[3, 2], [1, 1]]))
    2
    """
    return caller("argmin")(axis_options(axis, keepdims), None, x)


def first(mask: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Return the lowest index at which the mask is not zero, or -1. It stops once that is known.

    >>> ac.first([[0, 3, 3], [0, 0, 0]], axis=1)
    array([ 1, -1])
    """
    return caller("first")(axis_options(axis, keepdims), None, mask)
