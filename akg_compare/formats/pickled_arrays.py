"""NumPy's arrays and scalars in a pickle, made from their bytes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from akg_compare.dtypes import DTYPES, to_numpy
from akg_compare.formats.inert_pickle import Name, Placeholder
from akg_compare.formats.tensors import MAX_RANK
from akg_compare.formats.torch_dtypes import is_size

SCALAR = "numpy._core.multiarray.scalar"
_ARRAY = "numpy._core.multiarray._reconstruct"
_BUFFER = "numpy._core.numeric._frombuffer"
# What to call those that hold objects, text or records.
TYPE_NAMES = {SCALAR: "numpy.generic", _ARRAY: "numpy.ndarray", _BUFFER: "numpy.ndarray"}
_CODES = {
    np.dtype(name).str[1:]: name for name in DTYPES if not name.startswith(("bfloat", "float8"))
}


def is_numeric(node: Placeholder) -> bool:
    """Whether this stands for an array or a scalar of a dtype that we compare."""
    return node.kind in TYPE_NAMES and _dtype_of(_parts(node)[0]) is not None


class Arrays:
    """Makes the arrays of one pickle. Bytes that several share are decoded once."""

    def __init__(self) -> None:
        self._encoded: dict[int, bytes] = {}

    def make(self, node: Placeholder) -> NDArray[Any]:
        """Return the array of a numeric placeholder, or raise `ValueError`."""
        spelled, shape, order, data, axes = _parts(node)
        dtype, content = _dtype_of(spelled), self._bytes(data)
        if dtype is None or not are_sizes(shape) or not (axes is None or are_sizes(axes)):
            raise ValueError("a NumPy array has an impossible shape")
        if math.prod(shape) * dtype.itemsize != len(content):
            raise ValueError(f"a NumPy array of shape {shape} has {len(content):,} bytes")
        array = np.frombuffer(content, dtype).reshape(shape, order="F" if order == "F" else "C")
        return array if axes is None else array.transpose(axes)

    def _bytes(self, data: object) -> bytes:
        match data:
            case bytes():
                return data
            case Placeholder(kind="builtins.bytes" | "builtins.bytearray", args=()):
                return b""
            case Placeholder(kind="builtins.bytes", args=(str(text),)):
                encoding = "latin-1"
            case str(text):  # Python 2's bytes, which happened to be text
                encoding = "utf-8"
            case _:
                raise ValueError("a NumPy array has no bytes")
        if id(text) not in self._encoded:
            self._encoded[id(text)] = text.encode(encoding)
        return self._encoded[id(text)]


def are_sizes(value: object) -> bool:
    """Whether a value from a file can be a shape."""
    return type(value) is tuple and len(value) <= MAX_RANK and all(map(is_size, value))


def _parts(node: Placeholder) -> tuple[Any, Any, Any, Any, Any]:
    """Return the dtype, shape, order, data and order of axes, none of them checked."""
    match node.args, node.states:
        case (dtype, data), () if node.kind == SCALAR:
            return dtype, (), "C", data, None
        case _, [(_, shape, dtype, is_fortran, data)] if node.kind == _ARRAY:
            return dtype, shape, "F" if is_fortran else "C", data, None
        case (data, dtype, shape, order), () if node.kind == _BUFFER:
            return dtype, shape, order, data, None
        case (data, dtype, shape, order, axes), () if node.kind == _BUFFER:
            return dtype, shape, order, data, axes
    return None, None, None, None, None


def _dtype_of(spelled: object) -> np.dtype[Any] | None:
    if not (isinstance(spelled, Placeholder) and spelled.kind == "numpy.dtype"):
        return None
    match spelled.args, spelled.states:
        case (str(code), _, _), [tuple(state)] if code in _CODES:
            dtype = to_numpy(_CODES[code])
            return dtype.newbyteorder(">") if state[1:2] == (">",) else dtype
        case (Name(text=text), _, _), [tuple(state)] if state[1:2] != (">",):
            name = text.removeprefix("ml_dtypes.")
            return to_numpy(name) if name in DTYPES else None
    return None
