"""The public operators whose result has a length that the data decides. It is in C order."""

from typing import Any

from akg_compare.api.operators import caller, typed_if_empty


def filter(values: Any, mask: Any) -> Any:
    """Return `values[mask]`. The bool mask covers the leading axes, so rows stay whole.

    >>> ac.filter([[1, 2], [3, 4], [5, 6]], [True, False, True])
    array([[1, 2],
           [5, 6]])
    """
    return caller("filter")(None, None, values, typed_if_empty(mask, "bool"))


def flatnonzero(mask: Any) -> Any:
    """Return the flat indices of the elements that are not zero.

    >>> ac.flatnonzero([[0, 7], [7, 0]])
    array([1, 2])
    """
    return caller("flatnonzero")(None, None, mask)


def nonzero(mask: Any) -> Any:
    """Return a tuple with, for each axis, the indices of the elements that are not zero.

    >>> ac.nonzero([[0, 7], [7, 0]])
    (array([0, 1]), array([1, 0]))
    """
    return caller("nonzero")(None, None, mask)


def argwhere(mask: Any) -> Any:
    """Return a row of indices for each element that is not zero.

    >>> ac.argwhere([[0, 7, 7]])
    array([[0, 1],
           [0, 2]])
    """
    return caller("argwhere")(None, None, mask)
