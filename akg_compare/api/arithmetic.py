"""The operators that give numbers, with NumPy's result dtype and NumPy's bits.

Each takes arrays of any supported library, lists, scalars, TE tensors or traced values, broadcasts
them as NumPy does, and returns an array of its operands' library. `out` is an array of exactly the
result's shape and dtype, which is then filled and returned.
"""

from __future__ import annotations

from akg_compare.api.operators import ArrayLike, operator
from akg_compare.frontend.tracing import Array
from akg_compare.frontend.values import DTypeLike


def add(input1: ArrayLike, input2: ArrayLike, *, out: Array = None) -> Array:
    """Return `input1 + input2`. Integers wrap, and two bools give their `or`.

    >>> ac.add(np.uint8([1, 255]), 1)
    array([2, 0], dtype=uint8)
    """
    return operator("add")(None, out, input1, input2)


def subtract(input1: ArrayLike, input2: ArrayLike, *, out: Array = None) -> Array:
    """Return `input1 - input2`.

    >>> ac.subtract([1.0, np.inf], [0.5, np.inf])
    array([0.5, nan])
    """
    return operator("subtract")(None, out, input1, input2)


def multiply(input1: ArrayLike, input2: ArrayLike, *, out: Array = None) -> Array:
    """Return `input1 * input2`. Two bools give their `and`.

    >>> ac.multiply(np.float32([1, 2]), 0.5)
    array([0.5, 1. ], dtype=float32)
    """
    return operator("multiply")(None, out, input1, input2)


def divide(
    input1: ArrayLike, input2: ArrayLike, rounding_mode: str | None = None, *, out: Array = None
) -> Array:
    """Return `input1 / input2`.

    `rounding_mode` is None for true division, or "trunc" or "floor", with which integers stay
    integers. A rounded integer division by zero raises `DivisionByZeroError`.

    >>> [ac.divide(-7, 2, mode).item() for mode in (None, "trunc", "floor")]
    [-3.5, -3, -4]
    """
    return operator("divide", "rounding_mode")(rounding_mode, out, input1, input2)


def maximum(input1: ArrayLike, input2: ArrayLike, *, out: Array = None) -> Array:
    """Return the larger input. A NaN on either side wins, and 0.0 is above -0.0.

    >>> ac.maximum([np.nan, -0.0, 2.0], 0.0)
    array([nan,  0.,  2.])
    """
    return operator("maximum")(None, out, input1, input2)


def minimum(input1: ArrayLike, input2: ArrayLike, *, out: Array = None) -> Array:
    """Return the smaller input. A NaN on either side wins, and -0.0 is below 0.0.

    >>> ac.minimum([np.nan, -0.0, 2.0], 0.0)
    array([nan, -0.,  0.])
    """
    return operator("minimum")(None, out, input1, input2)


def negative(input1: ArrayLike, *, out: Array = None) -> Array:
    """Return `-input1`.

    >>> ac.negative(np.int8([5, -128]))
    array([  -5, -128], dtype=int8)
    """
    return operator("negative")(None, out, input1)


def abs(input1: ArrayLike, *, out: Array = None) -> Array:
    """Return the absolute value, which is real for a complex input.

    >>> ac.abs([3 + 4j, -2])
    array([5., 2.])
    """
    return operator("abs")(None, out, input1)


def clip(
    input1: ArrayLike,
    low: ArrayLike | None = None,
    high: ArrayLike | None = None,
    *,
    out: Array = None,
) -> Array:
    """Return `minimum(maximum(input1, low), high)`. A bound of None is no bound.

    >>> ac.clip(np.uint8([1, 200]), -5, 100)
    array([  1, 100], dtype=uint8)
    """
    bounds = {name: bound for name, bound in (("low", low), ("high", high)) if bound is not None}
    return operator("clip", "", "input1", *bounds)(None, out, input1, *bounds.values())


def where(mask: ArrayLike, input1: ArrayLike, input2: ArrayLike, *, out: Array = None) -> Array:
    """Return `input1` where `mask` is not zero, and `input2` elsewhere.

    >>> ac.where([True, False], np.float32([1, 2]), -np.inf)
    array([  1., -inf], dtype=float32)
    """
    return operator("where")(None, out, mask, input1, input2)


def astype(input1: ArrayLike, dtype: DTypeLike, *, out: Array = None) -> Array:
    """Return the input converted to `dtype`. Floats round to the nearest, and integers wrap.

    From a float to an integer, the fraction is dropped.

    >>> ac.astype([1.9, -1.9], "int8")
    array([ 1, -1], dtype=int8)
    """
    return operator("astype", "to")(dtype, out, input1)
