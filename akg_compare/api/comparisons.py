"""The public operators that give a mask.

Each takes arrays, lists, scalars, TE tensors or traced values, and broadcasts them as NumPy does.
`out` is an array of the result's shape and dtype. `dtype` asks for 1 and 0 instead of bool.
"""

from typing import Any

from akg_compare.api.operators import caller, check_tolerance

_less, _less_equal = caller("less"), caller("less_equal")
_greater, _greater_equal = caller("greater"), caller("greater_equal")
_equal, _not_equal = caller("equal"), caller("not_equal")
_isclose = caller("isclose", "input1", "input2", "rtol", "atol")


def less(input1: Any, input2: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where `input1 < input2`.

    >>> ac.less(np.int32([-1, 5]), np.uint32([1, 1]))
    array([ True, False])
    """
    return _less(None if dtype is None else (("dtype", dtype),), out, input1, input2)


def less_equal(input1: Any, input2: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where `input1 <= input2`.

    >>> ac.less_equal(np.float32([0.07, np.nan]), 0.07)
    array([ True, False])
    """
    return _less_equal(None if dtype is None else (("dtype", dtype),), out, input1, input2)


def greater(input1: Any, input2: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where `input1 > input2`.

    >>> ac.greater([1, 2, 3], 2, dtype="float16")
    array([0., 0., 1.], dtype=float16)
    """
    return _greater(None if dtype is None else (("dtype", dtype),), out, input1, input2)


def greater_equal(input1: Any, input2: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where `input1 >= input2`.

    >>> ac.greater_equal(np.uint8([0, 255]), -1)
    array([ True,  True])
    """
    return _greater_equal(None if dtype is None else (("dtype", dtype),), out, input1, input2)


def equal(
    input1: Any,
    input2: Any,
    tolerance: Any = 0.0,
    equal_nan: bool = False,
    *,
    out: Any = None,
    dtype: Any = None,
) -> Any:
    """Return where the inputs are equal, or differ by strictly less than `tolerance`.

    >>> ac.equal([1.0, 1.5, np.nan], [1.25, 1.0, np.nan], tolerance=0.5, equal_nan=True)
    array([ True, False,  True])
    """
    if type(tolerance) is float and not tolerance and equal_nan is False and dtype is None:
        return _equal(None, out, input1, input2)
    return _with_options("equal", input1, input2, tolerance, equal_nan, out, dtype)


def not_equal(
    input1: Any,
    input2: Any,
    tolerance: Any = 0.0,
    equal_nan: bool = False,
    *,
    out: Any = None,
    dtype: Any = None,
) -> Any:
    """Return the negation of `equal` with the same options.

    >>> ac.not_equal([1.0, np.nan], [1.0, np.nan])
    array([False,  True])
    """
    if type(tolerance) is float and not tolerance and equal_nan is False and dtype is None:
        return _not_equal(None, out, input1, input2)
    return _with_options("not_equal", input1, input2, tolerance, equal_nan, out, dtype)


def isclose(
    input1: Any,
    input2: Any,
    rtol: Any = 1e-5,
    atol: Any = 1e-8,
    equal_nan: bool = False,
    *,
    out: Any = None,
    dtype: Any = None,
) -> Any:
    """Return where `abs(input1 - input2) <= atol + rtol * abs(input2)`, as `np.isclose` does.

    >>> ac.isclose([101.0, np.inf], [100.0, np.inf], rtol=0.01, atol=0)
    array([ True,  True])
    """
    return _isclose((("equal_nan", equal_nan), ("dtype", dtype)), out, input1, input2, rtol, atol)


def isnan(input1: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where the input is NaN. A complex number is if either part is.

    >>> ac.isnan([0.0, np.nan, np.inf])
    array([False,  True, False])
    """
    return _mask("isnan", out, dtype, input1)


def isinf(input1: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where the input is infinite. A complex number is if either part is.

    >>> ac.isinf([0.0, np.nan, -np.inf])
    array([False, False,  True])
    """
    return _mask("isinf", out, dtype, input1)


def isfinite(input1: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where the input is neither NaN nor infinite.

    >>> ac.isfinite([0.0, np.nan, np.inf])
    array([ True, False, False])
    """
    return _mask("isfinite", out, dtype, input1)


def logical_and(input1: Any, input2: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where both inputs are not zero.

    >>> ac.logical_and([1, 2, 0], [0.0, np.nan, 1.0])
    array([False,  True, False])
    """
    return _mask("logical_and", out, dtype, input1, input2)


def logical_or(input1: Any, input2: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where either input is not zero.

    >>> ac.logical_or([0, 2], False)
    array([False,  True])
    """
    return _mask("logical_or", out, dtype, input1, input2)


def logical_xor(input1: Any, input2: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where just one of the inputs is not zero.

    >>> ac.logical_xor([0, 2], True)
    array([ True, False])
    """
    return _mask("logical_xor", out, dtype, input1, input2)


def logical_not(input1: Any, *, out: Any = None, dtype: Any = None) -> Any:
    """Return where the input is zero.

    >>> ac.logical_not([-0.0, np.nan])
    array([ True, False])
    """
    return _mask("logical_not", out, dtype, input1)


def _mask(name: str, out: Any, dtype: Any, *operands: Any) -> Any:
    return caller(name)(None if dtype is None else (("dtype", dtype),), out, *operands)


def _with_options(
    name: str, input1: Any, input2: Any, tolerance: Any, equal_nan: bool, out: Any, dtype: Any
) -> Any:
    check_tolerance(tolerance)
    is_plain = equal_nan is False and dtype is None
    options = None if is_plain else (("equal_nan", equal_nan), ("dtype", dtype))
    if type(tolerance) in (int, float) and not tolerance:
        return caller(name)(options, out, input1, input2)
    return caller(name, "input1", "input2", "tolerance")(options, out, input1, input2, tolerance)
