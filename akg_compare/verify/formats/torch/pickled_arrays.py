"""NumPy's arrays, scalars and dtypes in a pickle, and other bytes that may be weights."""

import math
import re
from collections.abc import Iterator

import numpy as np

from akg_compare.dtypes import DTYPES, to_numpy
from akg_compare.verify.formats.opaque import comparable, of_bytes
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import FileTensor, LoadedTensor
from akg_compare.verify.formats.torch.dtypes import are_sizes
from akg_compare.verify.formats.torch.inert_pickle import Name, Pickled, Placeholder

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
_MAX_FIELDS = 256
_CODES = {
    np.dtype(name).str[1:]: name for name in DTYPES if not name.startswith(("bfloat", "float8"))
}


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
        return not isinstance(node, str) and len(_content(node) or "") >= MIN_PAYLOAD_BYTES
    dtype, _, _, data, _ = _parts(node)
    if numeric_dtype(dtype) is not None:
        return True
    code, content = code_of(dtype), _content(data)
    if code is None or content is None:
        return False
    return len(content) >= MIN_PAYLOAD_BYTES or not code.startswith(("S", "U"))


def regrouped(values: tuple[Pickled, ...]) -> tuple[Pickled, ...]:
    """Set an array's state apart from what a subclass appended to it, such as a mask."""
    if len(values) <= 5 or type(values[2]) is not Placeholder or not is_array(state := values[:5]):
        return values
    version, shape, _, is_fortran, _, mask, *rest = values
    if are_sizes(shape) and not isinstance(mask, str) and (flags := _content(mask)) is not None:
        length = len(flags)
        # A record has a flag for each field.
        mask = version, shape if length == math.prod(shape) else (length,), _BOOL, is_fortran, mask
    return state, mask, *rest


def masked_parts(node: Placeholder) -> dict[str, Pickled]:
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
        self._dtypes: dict[int, np.dtype | None] = {}

    def make(self, node: object) -> FileTensor:
        """Return the tensor of an array or a scalar, or raise `ValueError`."""
        spelled, shape, order, data, axes = _parts(node)
        if (code := code_of(spelled)) is None:
            content = self._bytes(node)
            return of_bytes(self._source, "bytes", (len(content),), content)
        if id(spelled) not in self._dtypes:
            self._dtypes[id(spelled)] = any_dtype(spelled)
        dtype, content = self._dtypes[id(spelled)], self._bytes(data)
        if not are_sizes(shape) or not (axes is None or are_sizes(axes)):
            raise ValueError("a NumPy array has an impossible shape")
        if dtype is None or dtype.subdtype or not dtype.itemsize:
            stored = " in Fortran order" if order == "F" else f" with axes {axes}" if axes else ""
            return of_bytes(self._source, code + stored, shape, content)
        if math.prod(shape) * dtype.itemsize != len(content):
            raise ValueError(f"a NumPy array of shape {shape} has {len(content):,} bytes")
        array = np.frombuffer(content, dtype).reshape(shape, order="F" if order == "F" else "C")
        array = array if axes is None else array.transpose(axes)
        return comparable(LoadedTensor.of(self._source, array), is_plain=False)

    def _bytes(self, data: object) -> bytes:
        if (content := _content(data)) is None:
            raise ValueError("a NumPy array has no bytes")
        if isinstance(content, bytes):
            return content
        if id(content) not in self._encoded:
            # Bare text is Python 2's bytes, which happened to be UTF-8.
            self._encoded[id(content)] = content.encode("utf-8" if content is data else "latin-1")
        return self._encoded[id(content)]


def short_bytes(node: object) -> bytes | None:
    """Return bytes that are too few to be a tensor, however they are spelled."""
    content = None if isinstance(node, str) else _content(node)
    if content is None or len(content) >= MIN_PAYLOAD_BYTES:
        return None
    return content if isinstance(content, bytes) else content.encode("latin-1")


def _content(data: object) -> bytes | str | None:
    """Return bytes or the text that spells them, or None for anything else."""
    match data:
        case (
            bytes(content) | str(content) | Placeholder(kind="builtins.bytes", args=(str(content),))
        ):
            return content
        case Placeholder(kind="builtins.bytes" | "builtins.bytearray", args=()):
            return b""
    return None


def _parts(node: object) -> tuple[Pickled, Pickled, Pickled, Pickled, Pickled]:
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
        case (int(), tuple(shape), dtype, int(is_fortran), data) if _content(data) is not None:
            return dtype, shape, "F" if is_fortran else "C", data, None
    return None, None, None, None, None


def code_of(spelled: object) -> str | None:
    """Return what a dtype calls itself, such as "V12" or "int4", or None if it is no dtype."""
    match spelled:
        case Placeholder(kind="numpy.dtype", args=(str(code) | Name(text=code), _, _)):
            return code[:100].removeprefix("ml_dtypes.")
    return None


def numeric_dtype(spelled: Pickled) -> np.dtype | None:
    """Return a dtype if it has arithmetic here."""
    match code_of(spelled), getattr(spelled, "states", ()):
        case str(code), [tuple(state)] if code in _CODES:
            dtype = to_numpy(_CODES[code])
            return dtype.newbyteorder(">") if state[1:2] == (">",) else dtype
        case str(code), [tuple(state)] if code in DTYPES and state[1:2] != (">",):
            return to_numpy(code)
    return None


def any_dtype(spelled: object) -> np.dtype | None:
    """Return a dtype of numbers, records, times or text, if NumPy can make it from its parts."""
    try:
        return _made(spelled, iter(range(_MAX_FIELDS, 0, -1)))
    except (KeyError, OverflowError, TypeError, ValueError):
        return None


def _made(spelled: Pickled, budget: Iterator[int]) -> np.dtype:
    if not next(budget, 0):  # Fields may share a dtype, or have that of their record.
        raise ValueError
    if (numeric := numeric_dtype(spelled)) is not None:
        return numeric
    if not re.fullmatch(r"[SUVMmfc][0-9]{1,9}|numpy\.record", code := code_of(spelled) or ""):
        raise ValueError
    match spelled.states:
        case [(_, _, (base, tuple(shape)), *_)] if all(type(size) is int for size in shape):
            return np.dtype((_made(base, budget), shape))
        case [(_, _, None, tuple(), Placeholder(pairs=pairs), int(size), *_)]:
            record: Pickled = {"names": [], "formats": [], "offsets": [], "itemsize": size}
            for name, (dtype, offset, *_) in pairs:
                if type(name) is not str or type(offset) is not int:
                    raise ValueError
                record["names"].append(name[:1000])
                record["formats"].append(_made(dtype, budget))
                record["offsets"].append(offset)
            return np.dtype(record)
        case [(_, str(order), *_, (_, (unit, int(count), _, _)))] if code[0] in "Mm":
            match unit:
                case bytes():
                    return np.dtype(f"{order[:1]}{code}[{count}{unit[:9].decode()}]")
                case str(text) | Placeholder(args=(str(text),)):
                    return np.dtype(f"{order[:1]}{code}[{count}{text[:9]}]")
        case [(_, str(order), None, None, *_)]:
            return np.dtype(order[:1] + code)
    raise ValueError
