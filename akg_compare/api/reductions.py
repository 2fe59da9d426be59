"""The operators that reduce a mask. Inside a fused function, the mask is never stored.

`axis` is an axis, a tuple of them, or None for all. With `keepdims` those stay, with size 1.
"""

from __future__ import annotations

import numpy as np

from akg_compare.api.operators import ArrayLike, operator, reduce
from akg_compare.frontend.tracing import Array
from akg_compare.frontend.values import AxisLike
from akg_compare.interop.adapter import Place
from akg_compare.interop.kinds import place_of
from akg_compare.interop.session import read
from akg_compare.interop.torch_tensors import local
from akg_compare.runtime import _native


def any(mask: ArrayLike, axis: AxisLike = None, *, keepdims: bool = False) -> Array:
    """Return whether any element is not zero, stopping at the first.

    >>> ac.any([[0, 0], [0, 3]], axis=1)
    array([False,  True])
    """
    return reduce("any", mask, axis, keepdims)


def all(mask: ArrayLike, axis: AxisLike = None, *, keepdims: bool = False) -> Array:
    """Return whether no element is zero, stopping at the first that is.

    >>> bool(ac.all([]))
    True
    """
    return reduce("all", mask, axis, keepdims)


def count(mask: ArrayLike, axis: AxisLike = None, *, keepdims: bool = False) -> Array:
    """Return how many elements are not zero, as int64.

    >>> ac.count([[True, False], [True, True]], axis=0)
    array([2, 1])
    """
    return reduce("count", mask, axis, keepdims)


def packbits(mask: ArrayLike) -> Array:
    """Return the mask in C order as flat uint8, least significant bit first, as Arrow has it.

    >>> ac.packbits([1, 0, 1, 0, 0, 0, 0, 0, 1])
    array([5, 1], dtype=uint8)
    """
    return operator("packbits")(None, None, mask)


def allclose(
    input1: ArrayLike,
    input2: ArrayLike,
    rtol: ArrayLike = 1e-5,
    atol: ArrayLike = 1e-8,
    equal_nan: bool = False,
) -> Array:
    """Return whether `isclose` holds everywhere, stopping at the first pair where it does not.

    The result is a Python bool, unless the operands are lazy or traced.

    >>> ac.allclose([1.0, 2.0], [1.0, 2.000001])
    True
    """
    call = operator("allclose", "equal_nan", "input1", "input2", "rtol", "atol")
    return _truth(call(equal_nan, None, input1, input2, rtol, atol))


def array_equal(input1: ArrayLike, input2: ArrayLike, equal_nan: bool = False) -> Array:
    """Return whether the inputs have one shape and equal elements. It does not broadcast.

    With `equal_nan`, NaN equals NaN. The result is a Python bool, as that of `allclose` is.

    >>> ac.array_equal([1, 1], [1]), ac.array_equal([np.nan], [np.nan], equal_nan=True)
    (False, True)
    """
    return _truth(operator("array_equal", "equal_nan")(equal_nan, None, input1, input2))


def _truth(result: Array) -> Array:
    """Give a Python bool, as NumPy and torch do, unless the value does not exist yet."""
    if type(result) is np.bool_:
        return bool(result)
    if found := _native.fetch(result):
        return found[0]
    if (place := place_of(result := local(result))) is Place.GPU:
        return read(result)
    if place is Place.TRACED:
        return result
    is_ready = hasattr(result, "__dlpack__") or hasattr(result, "__array_interface__")
    return bool(result) if is_ready else result
