"""The operators that look each element up. The set or the edges are operands, not constants."""

from __future__ import annotations

from collections.abc import Set

from akg_compare.api.operators import ArrayLike, operator, typed_if_empty
from akg_compare.frontend.tracing import Array


def isin(x: ArrayLike, values: ArrayLike | Set[complex], invert: bool = False) -> Array:
    """Return where `x` equals one of the values, which may repeat and come in any order.

    `values` may also be a set. With `invert`, return where `x` equals none of them.

    >>> ac.isin([1.0, -0.0, np.nan], [0, 5, np.nan])
    array([False,  True, False])
    """
    listed = list(values) if isinstance(values, set | frozenset) else values
    return operator("isin", "invert")(invert, None, x, listed)


def searchsorted(edges: ArrayLike, x: ArrayLike, side: str = "left") -> Array:
    """Return the index at which each element of `x` would go among the ascending `edges`.

    With `side="left"` that is the number of edges below it. With "right", equal ones count too.

    >>> ac.searchsorted([0, 10, 20], [-1, 10, np.nan], side="right")
    array([0, 2, 3])
    """
    return operator("searchsorted", "side")(side, None, edges, x)


def bincount(x: ArrayLike, minlength: ArrayLike = 0, where: ArrayLike | None = None) -> Array:
    """Return how often each of 0, 1, 2 and so on comes, among the elements of any shape.

    The result has at least `minlength` bins. Only elements where the mask `where` holds count.

    >>> ac.bincount([[1, 1], [3, -1]], minlength=5, where=[[True, True], [True, False]])
    array([0, 2, 0, 1, 0])
    """
    x = typed_if_empty(x, "int64")
    if where is None:
        return operator("bincount")(None, None, x, minlength)
    return operator("bincount", "", "x", "minlength", "where")(None, None, x, minlength, where)
