"""Medians, quantiles and the top k, found by comparing and counting, with no sort of the input.

`axis`, `keepdims` and `where` are those of the aggregates. A NaN spreads, unless `where` leaves it
out. An axis with no elements is an error, and a result that `where` leaves none is NaN.
"""

from __future__ import annotations

from akg_compare.api.operators import ArrayLike, check_axis, operator, reduce
from akg_compare.errors import DTypeError
from akg_compare.frontend.tracing import Array
from akg_compare.frontend.values import AxisLike, Integer, Number


def median(
    x: ArrayLike, axis: AxisLike = None, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """Return the middle element, or the mean of the two in the middle. Integers give float64.

    >>> ac.median([[7, 1, 4], [2, 9, 5]], axis=1, where=[[True, True, True], [True, False, True]])
    array([4. , 3.5])
    """
    return reduce("median", x, axis, keepdims, where=where)


def quantile(
    x: ArrayLike,
    q: ArrayLike,
    axis: AxisLike = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    method: str = "linear",
) -> Array:
    """Return the value that a share `q` of the elements lie below, from 0 to 1.

    Several shares are found together, and make the result's first axis. Between two elements,
    `method` is "linear", "lower", "higher", "nearest" or "midpoint", as in NumPy.

    >>> ac.quantile([10, 40, 20, 30], (0.25, 0.5))
    array([17.5, 25. ])
    """
    check_axis(axis)
    # In a trace, this stands for one of Python's numbers.
    names, options = "axis keepdims method is_weak", (axis, keepdims, method, type(q) is Number)
    if where is None:
        return operator("quantile", names)(options, None, x, q)
    return operator("quantile", names, "x", "q", "where")(options, None, x, q, where)


def topk(x: ArrayLike, k: Integer, axis: Integer = -1, largest: bool = True) -> tuple[Array, Array]:
    """Return the `k` largest elements along an axis, or the smallest, and their int64 indices.

    The best comes first. NaN is the largest, and of equal elements the lowest index is the best.

    >>> ac.topk([3, 9, 4, 9], 3)
    (array([9, 9, 4]), array([1, 3, 2]))
    """
    check_axis(axis)
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise DTypeError(f"k must be an integer, not {type(k).__name__}; use // or int()")
    found: tuple[Array, Array] = operator("topk", "k axis largest")((k, axis, largest), None, x)
    return found
