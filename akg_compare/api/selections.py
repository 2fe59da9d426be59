"""The operators whose result has a data-dependent length. It is in C order; indices are int64."""

from __future__ import annotations

from akg_compare.api.operators import ArrayLike, operator, typed_if_empty
from akg_compare.frontend.tracing import Array


def filter(values: ArrayLike, mask: ArrayLike) -> Array:
    """Return `values[mask]`. The bool mask covers the leading axes, so rows stay whole.

    >>> ac.filter([[1, 2], [3, 4], [5, 6]], [True, False, True])
    array([[1, 2],
           [5, 6]])
    """
    return operator("filter")(None, None, values, typed_if_empty(mask, "bool"))


def flatnonzero(mask: ArrayLike) -> Array:
    """Return the flat indices of the elements that are not zero.

    >>> ac.flatnonzero([[0, 7], [7, 0]])
    array([1, 2])
    """
    return operator("flatnonzero")(None, None, mask)


def nonzero(mask: ArrayLike) -> Array:
    """Return a tuple with, for each axis, the indices of the elements that are not zero.

    >>> ac.nonzero([[0, 7], [7, 0]])
    (array([0, 1]), array([1, 0]))
    """
    return operator("nonzero")(None, None, mask)


def argwhere(mask: ArrayLike) -> Array:
    """Return a row of indices for each element that is not zero.

    >>> ac.argwhere([[0, 7, 7]])
    array([[0, 1],
           [0, 2]])
    """
    return operator("argwhere")(None, None, mask)
