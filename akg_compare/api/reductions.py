"""The public operators that reduce. Inside a fused function their operand is never stored.

`axis` is None for all axes, or an axis or a tuple of them, as in NumPy.
"""

from typing import Any

import numpy as np

from akg_compare.api.operators import axis_options, caller
from akg_compare.interop.adapter import Place
from akg_compare.interop.kinds import place_of
from akg_compare.interop.session import read
from akg_compare.interop.torch_tensors import local
from akg_compare.runtime import _native


def any(mask: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Return whether any element is not zero, stopping at the first.

    >>> ac.any([[0, 0], [0, 3]], axis=1)
    array([False,  True])
    """
    return _reduce("any", mask, axis, keepdims)


def all(mask: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Return whether no element is zero, stopping at the first that is.

    >>> bool(ac.all([]))
    True
    """
    return _reduce("all", mask, axis, keepdims)


def count(mask: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Return how many elements are not zero, as int64.

    >>> ac.count([[True, False], [True, True]], axis=0)
    array([2, 1])
    """
    return _reduce("count", mask, axis, keepdims)


def packbits(mask: Any) -> Any:
    """Return the mask in C order as flat uint8, least significant bit first, as Arrow has it.

    >>> ac.packbits([1, 0, 1, 0, 0, 0, 0, 0, 1])
    array([5, 1], dtype=uint8)
    """
    return caller("packbits")(None, None, mask)


def allclose(
    input1: Any, input2: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    """Return whether `isclose` holds everywhere, stopping at the first pair where it does not.

    >>> ac.allclose([1.0, 2.0], [1.0, 2.000001])
    True
    """
    call = caller("allclose", "input1", "input2", "rtol", "atol")
    return _truth(call((("equal_nan", equal_nan),), None, input1, input2, rtol, atol))


def array_equal(input1: Any, input2: Any, equal_nan: bool = False) -> Any:
    """Return whether the inputs have one shape and equal elements. It does not broadcast.

    >>> ac.array_equal([1, 1], [1]), ac.array_equal([np.nan], [np.nan], equal_nan=True)
    (False, True)
    """
    return _truth(caller("array_equal")((("equal_nan", equal_nan),), None, input1, input2))


def _reduce(name: str, operand: Any, axis: Any, keepdims: bool) -> Any:
    return caller(name)(axis_options(axis, keepdims), None, operand)


def _truth(result: Any) -> Any:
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
