"""The public operators that look each element up. Other sets or edges need no other kernel."""

from typing import Any

from akg_compare.api.operators import call_with, caller, typed_if_empty


def isin(x: Any, values: Any, invert: bool = False) -> Any:
    """Return where `x` equals one of the values, which may repeat and come in any order.

    >>> ac.isin([1.0, -0.0, np.nan], [0, 5, np.nan])
    array([False,  True, False])
    """
    values = list(values) if isinstance(values, set | frozenset) else values
    return caller("isin")((("invert", invert),), None, x, values)


def searchsorted(edges: Any, x: Any, side: str = "left") -> Any:
    """Return how many of the sorted edges are below each element, or on the "right" not above.

    >>> ac.searchsorted([0, 10, 20], [-1, 10, np.nan], side="right")
    array([0, 2, 3])
    """
    return caller("searchsorted")((("side", side),), None, edges, x)


def bincount(x: Any, minlength: Any = 0, where: Any = None) -> Any:
    """Return how often each of 0, 1, 2 and so on comes, among the elements of any shape.

    >>> ac.bincount([[1, 1], [3, -1]], minlength=5, where=[[True, True], [True, False]])
    array([0, 2, 0, 1, 0])
    """
    return call_with(
        "bincount", None, x=typed_if_empty(x, "int64"), minlength=minlength, where=where
    )
