"""A staged call as JSON. It goes into torch's graphs, which then need none of the user's code."""

import base64
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.api.frameworks.staged import Slot, Staged
from akg_compare.errors import FormatError
from akg_compare.frontend.tracing import Array
from akg_compare.interop.kinds import Listed
from akg_compare.ir.ops import Encoding, Fault, Op, Reduce
from akg_compare.ir.program import Program, Term
from akg_compare.ir.shapes.dims import Dim
from akg_compare.ir.shapes.views import Indexed, Permuted, Reshaped, Slice, Windows

# Saved programs hold the names and the fields of these classes.
VERSION = 1
_VIEWS = (Indexed, Permuted, Reshaped, Slice, Windows)
_CLASSES = (Staged, Slot, Program, Term, Op, Encoding, Fault, Reduce, Dim, complex, *_VIEWS)


def _array(dtype: str, shape: tuple[int, ...], content: str) -> Array:
    flat = np.frombuffer(base64.b64decode(content), dtypes.to_numpy(dtype))
    return flat.reshape(shape).copy().view(Listed)


_MAKERS: dict[str, Callable[..., object]] = {each.__name__: each for each in _CLASSES}
_MAKERS |= {"tuple": lambda *items: items, "array": _array}


def written(staged: Staged) -> str:
    return json.dumps([VERSION, _data(staged)], separators=(",", ":"))


def parsed(text: str) -> Staged:
    try:
        version, data = json.loads(text)
        found = _value(data) if version == VERSION else None
    except (ValueError, TypeError, LookupError):
        found = None
    if not isinstance(found, Staged):
        cause = "the graph holds a call that is damaged, or from a later akg-compare"
        raise FormatError(f"{cause}; upgrade, or export it again")
    return found


def _data(value: object) -> object:
    """Anything but a number, a string or None is a list: its maker's name, then the arguments."""
    fields: Any = value
    if isinstance(value, np.ndarray):
        content = base64.b64encode(value.tobytes()).decode()
        return ["array", dtypes.name_of(value.dtype), _data(value.shape), content]
    if isinstance(value, Op | Fault):
        fields = [value.value]
    elif isinstance(value, Dim):
        fields = value.operator, value.operands, value.name
    elif isinstance(value, complex):
        fields = value.real, value.imag
    elif not isinstance(value, tuple):
        return value.item() if isinstance(value, np.generic) else value
    name = type(value).__name__
    return [name if name in _MAKERS else "tuple", *map(_data, fields)]


def _value(data: object) -> object:
    return _MAKERS[data[0]](*map(_value, data[1:])) if isinstance(data, list) else data
