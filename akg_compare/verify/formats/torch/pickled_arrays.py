"""NumPy's arrays and scalars in a pickle, and other bytes that may be weights."""

import math
from typing import Any

import numpy as np

from akg_compare.verify.formats.opaque import comparable
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import MAX_RANK, FileTensor, LoadedTensor, OpaqueTensor
from akg_compare.verify.formats.torch.dtypes import is_size
from akg_compare.verify.formats.torch.inert_pickle import Placeholder
from akg_compare.verify.formats.torch.pickled_dtypes import any_dtype, code_of, numeric_dtype

# Shorter bytes are taken for text, such as a date or a digest.
MIN_PAYLOAD_BYTES = 256
SCALAR = "numpy._core.multiarray.scalar"
_ARRAY = "numpy._core.multiarray._reconstruct"
_BUFFER = "numpy._core.numeric._frombuffer"
_MASKED = "numpy.ma.core._mareconstruct"
# What to call those that hold objects or text.
TYPE_NAMES = {SCALAR: "numpy.generic", _ARRAY: "numpy.ndarray", _BUFFER: "numpy.ndarray"}
_BOOL = Placeholder("numpy.dtype", ("b1", False, True))
_BOOL.add("states", [(3, "|")])


def is_scalar(node: Placeholder) -> bool:
    """Whether this stands for a scalar of a dtype that has arithmetic here."""
    return node.kind == SCALAR and numeric_dtype(_parts(node)[0]) is not None


def is_array(node: object) -> bool:
    """Whether this is an array of anything but objects or a little text, or else many bytes.

    An array's state counts by itself, since other libraries pass it to functions of their own.
    """
    if type(node) is tuple:
        if len(node) != 5:
            return False
    elif type(node) is not Placeholder or node.kind not in (_ARRAY, _BUFFER):
        return not isinstance(node, str) and (_length(node) or 0) >= MIN_PAYLOAD_BYTES
    dtype, _, _, data, _ = _parts(node)
    if numeric_dtype(dtype) is not None:
        return True
    code, length = code_of(dtype), _length(data)
    if code is None or length is None:
        return False
    return length >= MIN_PAYLOAD_BYTES or not code.startswith(("S", "U"))


def regrouped(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Set an array's state apart from what a subclass appended to it, such as a mask."""
    if len(values) <= 5 or type(values[2]) is not Placeholder or not is_array(state := values[:5]):
        return values
    version, shape, _, is_fortran, _, mask, *rest = values
    if are_sizes(shape) and not isinstance(mask, str) and (length := _length(mask)) is not None:
        # A record has a flag for each field.
        mask = version, shape if length == math.prod(shape) else (length,), _BOOL, is_fortran, mask
    return state, mask, *rest


def masked_parts(node: Placeholder) -> dict[str, Any]:
    """Return the data and the mask of a masked array, or nothing for another object."""
    match node.states:
        case [(data, mask, _)] if node.kind == _MASKED and is_array(data):
            return {"data": data, "mask": mask}
    return {}


class Arrays:
    """Makes the arrays of one pickle. Bytes and dtypes that several share are decoded once."""

    def __init__(self, source: SourceFile) -> None:
        self._source = source
        self._encoded: dict[int, bytes] = {}
        self._dtypes: dict[int, np.dtype[Any] | None] = {}

    def make(self, node: object) -> FileTensor:
        """Return the tensor of an array or a scalar, or raise `ValueError`."""
        spelled, shape, order, data, axes = _parts(node)
        if (code := code_of(spelled)) is None:
            content = self._bytes(node)
            return self._opaque("bytes", (len(content),), content)
        if id(spelled) not in self._dtypes:
            self._dtypes[id(spelled)] = any_dtype(spelled)
        dtype, content = self._dtypes[id(spelled)], self._bytes(data)
        if not are_sizes(shape) or not (axes is None or are_sizes(axes)):
            raise ValueError("a NumPy array has an impossible shape")
        if dtype is None or dtype.subdtype or not dtype.itemsize:
            stored = " in Fortran order" if order == "F" else f" with axes {axes}" if axes else ""
            return self._opaque(code + stored, shape, content)
        if math.prod(shape) * dtype.itemsize != len(content):
            raise ValueError(f"a NumPy array of shape {shape} has {len(content):,} bytes")
        array = np.frombuffer(content, dtype).reshape(shape, order="F" if order == "F" else "C")
        array = array if axes is None else array.transpose(axes)
        return comparable(LoadedTensor.of(self._source, array), is_plain=False)

    def _opaque(self, dtype: str, shape: tuple[int, ...], content: bytes) -> OpaqueTensor:
        data = LoadedTensor.of(self._source, np.frombuffer(content, np.uint8))
        return OpaqueTensor(self._source, dtype, shape, data)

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


def short_bytes(node: object) -> bytes | None:
    """Return bytes that are too few to be a tensor, however they are spelled."""
    if isinstance(node, str) or (length := _length(node)) is None or length >= MIN_PAYLOAD_BYTES:
        return None
    if isinstance(node, Placeholder):
        return node.args[0].encode("latin-1") if node.args else b""
    return node if isinstance(node, bytes) else None


def _length(data: object) -> int | None:
    """Return the length of bytes, however they are spelled, or None for anything else."""
    match data:
        case bytes() | str():
            return len(data)
        case Placeholder(kind="builtins.bytes" | "builtins.bytearray", args=()):
            return 0
        case Placeholder(kind="builtins.bytes", args=(str(text),)):
            return len(text)
    return None


def _parts(node: object) -> tuple[Any, Any, Any, Any, Any]:
    """Return the dtype, shape, order, data and order of axes, none of them checked."""
    if type(node) is Placeholder:
        match node.args, node.states:
            case (dtype, data), () if node.kind == SCALAR:
                return dtype, (), "C", data, None
            case (data, dtype, shape, order), () if node.kind == _BUFFER:
                return dtype, shape, order, data, None
            case (data, dtype, shape, order, axes), () if node.kind == _BUFFER:
                return dtype, shape, order, data, axes
            case _, [(_, shape, dtype, is_fortran, data)] if node.kind == _ARRAY:
                return dtype, shape, "F" if is_fortran else "C", data, None
    match node:
        case (int(), tuple(shape), dtype, int(is_fortran), data) if _length(data) is not None:
            return dtype, shape, "F" if is_fortran else "C", data, None
    return None, None, None, None, None
