"""The public operators that give numbers, in NumPy's result dtype and with NumPy's bits."""

from typing import Any

from akg_compare.api.operators import caller


def add(input1: Any, input2: Any, *, out: Any = None) -> Any:
    """Return the sum. Integers wrap, and two bools give their `or`.

    >>> ac.add(np.uint8([1, 255]), 1)
    array([2, 0], dtype=uint8)
    """
    return caller("add")(None, out, input1, input2)


def subtract(input1: Any, input2: Any, *, out: Any = None) -> Any:
    """Return `input1 - input2`.

    >>> ac.subtract([1.0, np.inf], [0.5, np.inf])
    array([0.5, nan])
    """
    return caller("subtract")(None, out, input1, input2)


def multiply(input1: Any, input2: Any, *, out: Any = None) -> Any:
    """Return the product. Two bools give their `and`.

    >>> ac.multiply(np.float32([1, 2]), 0.5)
    array([0.5, 1. ], dtype=float32)
    """
    return caller("multiply")(None, out, input1, input2)


def divide(input1: Any, input2: Any, rounding_mode: str | None = None, *, out: Any = None) -> Any:
    """Return the true quotient, or one rounded by "trunc" or "floor", where integers stay integers.

    A rounded integer division by zero raises `DivisionByZeroError`.

    >>> [ac.divide(-7, 2, mode).item() for mode in (None, "trunc", "floor")]
    [-3.5, -3, -4]
    """
    return caller("divide")((("rounding_mode", rounding_mode),), out, input1, input2)


def maximum(input1: Any, input2: Any, *, out: Any = None) -> Any:
    """Return the larger input. A NaN on either side wins, and 0.0 is above -0.0.

    >>> ac.maximum([np.nan, -0.0, 2.0], 0.0)
    array([nan,  0.,  2.])
    """
    return caller("maximum")(None, out, input1, input2)


def minimum(input1: Any, input2: Any, *, out: Any = None) -> Any:
    """Return the smaller input. A NaN on either side wins, and -0.0 is below 0.0.

    >>> ac.minimum([np.nan, -0.0, 2.0], 0.0)
    array([nan, -0.,  0.])
    """
    return caller("minimum")(None, out, input1, input2)


def negative(input1: Any, *, out: Any = None) -> Any:
    """Return `-input1`.

    >>> ac.negative(np.int8([5, -128]))
    array([  -5, -128], dtype=int8)
    """
    return caller("negative")(None, out, input1)


def abs(input1: Any, *, out: Any = None) -> Any:
    """Return the magnitude.

    >>> ac.abs([3 + 4j, -2])
    array([5., 2.])
    """
    return caller("abs")(None, out, input1)


def clip(input1: Any, low: Any = None, high: Any = None, *, out: Any = None) -> Any:
    """Return `minimum(maximum(input1, low), high)`. A bound of None is no bound.

    >>> ac.clip(np.uint8([1, 200]), -5, 100)
    array([  1, 100], dtype=uint8)
    """
    bounds = {name: bound for name, bound in (("low", low), ("high", high)) if bound is not None}
    return caller("clip", "input1", *bounds)(None, out, input1, *bounds.values())


def where(mask: Any, input1: Any, input2: Any, *, out: Any = None) -> Any:
    """Return `input1` where `mask` is not zero, and `input2` elsewhere.

    >>> ac.where([True, False], np.float32([1, 2]), -np.inf)
    array([  1., -inf], dtype=float32)
    """
    return caller("where")(None, out, mask, input1, input2)


def astype(input1: Any, dtype: Any, *, out: Any = None) -> Any:
    """Return the input converted to `dtype`. Floats round to the nearest; integers wrap.

    >>> ac.astype([1.9, -1.9], "int8")
    array([ 1, -1], dtype=int8)
    """
    return caller("astype")((("to", dtype),), out, input1)
