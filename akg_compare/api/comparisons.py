"""The operators that give a bool mask.

Each takes arrays of any supported library, lists, scalars, TE tensors or traced values, broadcasts
them as NumPy does, and returns an array of its operands' library. `out` is an array of exactly the
result's shape and dtype, which is then filled and returned. `dtype` asks for 1 and 0 of that dtype.
"""

from __future__ import annotations

import numbers

from akg_compare.api.operators import ArrayLike, operator
from akg_compare.errors import OptionError
from akg_compare.frontend.tracing import Array
from akg_compare.frontend.values import DTypeLike

# Looked up once, since that would be a tenth of a small call.
_less, _less_equal = operator("less", "dtype"), operator("less_equal", "dtype")
_greater, _greater_equal = operator("greater", "dtype"), operator("greater_equal", "dtype")
_equal, _not_equal = operator("equal", "dtype"), operator("not_equal", "dtype")
_isclose = operator("isclose", "equal_nan dtype", "input1", "input2", "rtol", "atol")


def less(
    input1: ArrayLike, input2: ArrayLike, *, out: Array = None, dtype: DTypeLike = None
) -> Array:
    """Return where `input1 < input2`. Integers of any two dtypes are compared exactly.

    >>> ac.less(np.int32([-1, 5]), np.uint32([1, 1]))
    array([ True, False])
    """
    return _less(dtype, out, input1, input2)


def less_equal(
    input1: ArrayLike, input2: ArrayLike, *, out: Array = None, dtype: DTypeLike = None
) -> Array:
    """Return where `input1 <= input2`. A Python scalar takes the dtype of the array beside it.

    >>> ac.less_equal(np.float32([0.07, np.nan]), 0.07)
    array([ True, False])
    """
    return _less_equal(dtype, out, input1, input2)


def greater(
    input1: ArrayLike, input2: ArrayLike, *, out: Array = None, dtype: DTypeLike = None
) -> Array:
    """Return where `input1 > input2`: as bool, or as 1 and 0 of `dtype`.

    >>> ac.greater([1, 2, 3], 2, dtype="float16")
    array([0., 0., 1.], dtype=float16)
    """
    return _greater(dtype, out, input1, input2)


def greater_equal(
    input1: ArrayLike, input2: ArrayLike, *, out: Array = None, dtype: DTypeLike = None
) -> Array:
    """Return where `input1 >= input2`. A Python integer need not fit the array's dtype.

    >>> ac.greater_equal(np.uint8([0, 255]), -1)
    array([ True,  True])
    """
    return _greater_equal(dtype, out, input1, input2)


def equal(
    input1: ArrayLike,
    input2: ArrayLike,
    tolerance: ArrayLike = 0.0,
    equal_nan: bool = False,
    *,
    out: Array = None,
    dtype: DTypeLike = None,
) -> Array:
    """Return where the inputs are equal, or differ by strictly less than `tolerance`.

    The difference is taken in float64, exactly for integers, and part by part for complex numbers.
    With `equal_nan`, NaN equals NaN.

    >>> ac.equal([1.0, 1.5, np.nan], [1.25, 1.0, np.nan], tolerance=0.5, equal_nan=True)
    array([ True, False,  True])
    """
    if type(tolerance) is float and not tolerance and equal_nan is False:
        return _equal(dtype, out, input1, input2)
    return _with_tolerance("equal", (input1, input2), tolerance, equal_nan, out, dtype)


def not_equal(
    input1: ArrayLike,
    input2: ArrayLike,
    tolerance: ArrayLike = 0.0,
    equal_nan: bool = False,
    *,
    out: Array = None,
    dtype: DTypeLike = None,
) -> Array:
    """Return the negation of `equal` with the same options.

    >>> ac.not_equal([1.0, np.nan], [1.0, np.nan])
    array([False,  True])
    """
    if type(tolerance) is float and not tolerance and equal_nan is False:
        return _not_equal(dtype, out, input1, input2)
    return _with_tolerance("not_equal", (input1, input2), tolerance, equal_nan, out, dtype)


def isclose(
    input1: ArrayLike,
    input2: ArrayLike,
    rtol: ArrayLike = 1e-5,
    atol: ArrayLike = 1e-8,
    equal_nan: bool = False,
    *,
    out: Array = None,
    dtype: DTypeLike = None,
) -> Array:
    """Return where `abs(input1 - input2) <= atol + rtol * abs(input2)`, as `np.isclose` does.

    `rtol` and `atol` may be arrays, which broadcast too. With `equal_nan`, NaN is close to NaN.

    >>> ac.isclose([101.0, np.inf], [100.0, np.inf], rtol=0.01, atol=0)
    array([ True,  True])
    """
    return _isclose((equal_nan, dtype), out, input1, input2, rtol, atol)


def isnan(input1: ArrayLike, *, out: Array = None, dtype: DTypeLike = None) -> Array:
    """Return where the input is NaN. A complex number is if either part is.

    >>> ac.isnan([0.0, np.nan, np.inf])
    array([False,  True, False])
    """
    return operator("isnan", "dtype")(dtype, out, input1)


def isinf(input1: ArrayLike, *, out: Array = None, dtype: DTypeLike = None) -> Array:
    """Return where the input is infinite. A complex number is if either part is.

    >>> ac.isinf([0.0, np.nan, -np.inf])
    array([False, False,  True])
    """
    return operator("isinf", "dtype")(dtype, out, input1)


def isfinite(input1: ArrayLike, *, out: Array = None, dtype: DTypeLike = None) -> Array:
    """Return where the input is neither NaN nor infinite.

    >>> ac.isfinite([0.0, np.nan, np.inf])
    array([ True, False, False])
    """
    return operator("isfinite", "dtype")(dtype, out, input1)


def logical_and(
    input1: ArrayLike, input2: ArrayLike, *, out: Array = None, dtype: DTypeLike = None
) -> Array:
    """Return where both inputs are not zero.

    >>> ac.logical_and([1, 2, 0], [0.0, np.nan, 1.0])
    array([False,  True, False])
    """
    return operator("logical_and", "dtype")(dtype, out, input1, input2)


def logical_or(
    input1: ArrayLike, input2: ArrayLike, *, out: Array = None, dtype: DTypeLike = None
) -> Array:
    """Return where either input is not zero.

    >>> ac.logical_or([0, 2], False)
    array([False,  True])
    """
    return operator("logical_or", "dtype")(dtype, out, input1, input2)


def logical_xor(
    input1: ArrayLike, input2: ArrayLike, *, out: Array = None, dtype: DTypeLike = None
) -> Array:
    """Return where just one of the inputs is not zero.

    >>> ac.logical_xor([0, 2], True)
    array([ True, False])
    """
    return operator("logical_xor", "dtype")(dtype, out, input1, input2)


def logical_not(input1: ArrayLike, *, out: Array = None, dtype: DTypeLike = None) -> Array:
    """Return where the input is zero.

    >>> ac.logical_not([-0.0, np.nan])
    array([ True, False])
    """
    return operator("logical_not", "dtype")(dtype, out, input1)


def _with_tolerance(
    name: str,
    pair: tuple[ArrayLike, ArrayLike],
    tolerance: object,
    equal_nan: bool,
    out: Array,
    dtype: DTypeLike,
) -> Array:
    if isinstance(tolerance, numbers.Real) and not tolerance >= 0:  # type: ignore[operator]
        raise OptionError(f"tolerance is {tolerance}; give zero or a positive number")
    if type(tolerance) not in (int, float) or tolerance:
        call = operator(name, "equal_nan dtype", "input1", "input2", "tolerance")
        return call((equal_nan, dtype), out, *pair, tolerance)
    if equal_nan is False:
        return operator(name, "dtype")(dtype, out, *pair)
    return operator(name, "equal_nan dtype")((equal_nan, dtype), out, *pair)
