"""Runs a function with stand-ins for what NumPy and Python do not hand over to a traced value.

`np.zeros(x.shape)`, `np.asarray(x)`, `len(x)`, `float(x.mean())` and `TABLE[x]` never reach
`__array_function__`. So a function that needs one of them runs as a copy, which looks its global
names up through an `Overlay`. No module is changed, and no other thread sees anything.
"""

from __future__ import annotations

import builtins
import functools
import sys
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend import bytecode, table, type_tests
from akg_compare.frontend.annotated.frames import Table
from akg_compare.frontend.annotated.value import AnnotatedArray
from akg_compare.frontend.libraries import like_cupy
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.reach import Reach
from akg_compare.frontend.spellings import numbers
from akg_compare.frontend.spellings.creation import MADE_FROM_SHAPES
from akg_compare.frontend.stand_ins import Lookup
from akg_compare.frontend.tracing import LARGE, Array, RetraceReason, Trace, current_trace, trace
from akg_compare.frontend.values import (
    Result,
    Traced,
    array,
    call,
    call_numpy,
    has_traced,
    is_python,
    library_of,
    plain,
    traced_in,
)
from akg_compare.interop.adapter import Place
from akg_compare.interop.kinds import Listed, place_of

# What makes an array that a function may go on to write to.
_BUFFERS = ("zeros", "ones", "empty", "full", "array", "copy")
_TORCH_MAKERS = ("zeros", "ones", "empty", "full", "arange", "eye", "as_tensor")


class _Made(Lookup, Listed):
    """One that the function made, and so is a constant."""


def _as_lookup(value: Array, kind: type = _Made) -> Array:
    return value.view(kind) if type(value) is np.ndarray else value


class _Function:
    """One of NumPy's functions, which also looks for traced values inside lists."""

    def __init__(self, function: Any, is_maker: bool, method: str = "__call__") -> None:
        self._function, self._is_maker, self._method = function, is_maker, method

    def __call__(self, *arguments: PyTree, **keywords: PyTree) -> Result:
        found = [*traced_in([arguments, keywords])]
        name = table.name_in_numpy(self._function) or ""
        makes = name in MADE_FROM_SHAPES and all(map(is_python, found))
        is_buffer = name[3:].removesuffix("_like") in _BUFFERS
        is_buffer &= RetraceReason.BUFFERS in trace().hints
        if is_buffer or (self._is_maker if makes else found):
            return call_numpy(trace(), self._function, self._method, arguments, keywords)
        result = self._call_real(arguments, keywords)
        return result if self._method == "__getitem__" else _as_lookup(result)

    def _call_real(self, arguments: Sequence[PyTree], keywords: dict[str, PyTree]) -> Array:
        if self._method == "__getitem__":
            return self._function[arguments[0] if len(arguments) == 1 else arguments]
        is_call = self._method == "__call__"
        real = self._function if is_call else getattr(self._function, self._method)
        return real(*(plain(n) if has_traced(n) else n for n in arguments), **keywords)

    def __getitem__(self, key: object) -> Result:
        own = type(self)(self._function, self._is_maker, "__getitem__")
        return own(*key) if isinstance(key, tuple) else own(key)

    def __getattr__(self, name: str) -> object:
        is_method = name in ("reduce", "outer", "accumulate", "at", "reduceat")
        own = type(self)(self._function, False, name)
        return own if is_method else getattr(self._function, name)

    def __eq__(self, other: object) -> bool:
        return self._function is getattr(other, "_function", other)

    def __hash__(self) -> int:
        return hash(self._function)


class _CupyFunction(_Function):
    """One of CuPy's functions, none of which is handed to a traced value."""

    def __call__(self, *arguments: PyTree, **keywords: PyTree) -> Result:
        found = [*traced_in([arguments, keywords])]
        is_on_gpu = _is_on_gpu([*arguments, *keywords.values()])
        makes = all(map(is_python, found)) and not is_on_gpu
        if self._is_maker if makes else found:
            return like_cupy.call(self._function, self._method, arguments, keywords)
        return self._call_real(arguments, keywords)


def _is_on_gpu(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_is_on_gpu, value))
    return not isinstance(value, Traced | type) and place_of(value) is Place.GPU


def _array_module(*values: Array) -> object:
    """Stands for `cupy.get_array_module`."""
    is_cupys = any(library_of(each).name == "cupy" for each in values)
    return trace().inner(sys.modules["cupy"] if is_cupys else np)


class _Type(type):
    """Stands for `float` or `np.float32`: as a dtype, in `isinstance`, and as a conversion."""

    _real: Any

    def __call__(cls, *arguments: PyTree, **keywords: PyTree) -> Result:
        if cls._real is type and len(arguments) == 1:
            return type_tests.answer(type, *arguments)
        if len(arguments) != 1 or not has_traced(arguments):
            return _as_lookup(cls._real(*arguments, **keywords))
        if cls._real in dtypes.WEAK_TYPES:
            return call(trace(), "._as_python", (cls._real, *arguments), {})
        made = call(trace(), "np.asarray", (*arguments, cls._real), {})
        return made if made.ndim else made[()]

    def __instancecheck__(cls, value: Any) -> bool:
        return bool(type_tests.answer(isinstance, value, cls._real))

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls._real)

    def __eq__(cls, other: object) -> bool:
        return cls is other or bool(other == cls._real)

    def __hash__(cls) -> int:
        return hash(cls._real)

    def __getattr__(cls, name: str) -> object:
        return getattr(cls._real, name)

    def __repr__(cls) -> str:
        return repr(cls._real)


def _length(value: PyTree) -> Result:
    if isinstance(value, Table):
        return value._length()
    return value._call("._length", value) if type(value) in (Traced, AnnotatedArray) else len(value)


def _extreme(builtin: Callable[..., Result], *arguments: PyTree, **keywords: PyTree) -> Result:
    values = list(arguments[0]) if len(arguments) == 1 else arguments
    are_scalars = all(isinstance(n, Traced | np.generic) or is_python(n) for n in values)
    if keywords or not (are_scalars and has_traced(values)) or any(map(np.ndim, values)):
        return builtin(values, **keywords)
    return numbers.extreme(builtin, values)


_TYPE = _Type("type", (), {"_real": type})
_OTHERS: dict[int, object] = {id(len): _length}
_OTHERS |= {id(builtin): functools.partial(_extreme, builtin) for builtin in (max, min)}
_KINDS: list[Any] = [bool, int, float, *(getattr(np, n) for n in dtypes.DTYPES if hasattr(np, n))]
for _kind in _KINDS:
    _OTHERS[id(_kind)] = _Type(_kind.__name__, (), {"_real": _kind, "dtype": np.dtype(_kind)})


class _Names(dict[str, object]):
    def __init__(self, overlay: Overlay, function: Any) -> None:
        real = function.__globals__
        super().__init__({name: real[name] for name in [*real] if name.startswith("__")})
        self._overlay, self._scopes = overlay, (real, function.__builtins__)
        if "cupy" in function.__code__.co_names:
            # For an `import cupy` inside the function.
            load = function.__builtins__["__import__"]
            importer = {
                "__import__": lambda *given, **named: overlay.if_cupys(load(*given, **named))
            }
            self["__builtins__"] = function.__builtins__ | importer

    def __missing__(self, name: str) -> object:
        return self._overlay(self._scopes[name not in self._scopes[0]][name], name)


class _Module:
    __slots__ = ("_module", "_overlay")
    __class__ = property(lambda self: type(self._module))

    def __init__(self, overlay: Overlay, module: Any) -> None:
        object.__setattr__(self, "_overlay", overlay)
        object.__setattr__(self, "_module", module)

    def __getattr__(self, name: str) -> Any:
        return self._overlay(getattr(self._module, name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)


class Overlay:
    """Call it on a value to get its stand-in. Without the hint `OVERLAY`, few have one."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._identities, hints = trace, trace.identities, trace.hints
        self._is_full = RetraceReason.OVERLAY in hints
        self._makes_ranges = RetraceReason.REAL_RANGES not in hints
        self._takes_captures = trace.facts.is_on_host and RetraceReason.REAL_CAPTURES not in hints
        self._made: dict[int, tuple[object, object]] = {}

    def __call__(self, value: Any, name: str = "") -> Any:
        # A thread that the function starts is no part of the trace.
        is_outside = current_trace.get() is not self._trace
        if is_outside or (name in self._identities and isinstance(value, type | np.ufunc)):
            return value
        if id(value) not in self._made:
            # A function may find itself among its own closure variables.
            self._made[id(value)] = value, value
            self._made[id(value)] = value, self._stand_in(value)
        return self._made[id(value)][1]

    def if_cupys(self, value: object) -> object:
        """For a value that comes by no name: NumPy's would still find a traced operand."""
        return self(value) if table.is_cupys(value) else value

    def close(self) -> None:
        self._made.clear()

    def _stand_in(self, value: Any) -> object:
        kind = type(value)
        if kind is np.ndarray and self._takes_captures and _is_large(value):
            # Traced, it cannot be written, and so needs no checksum.
            checksums, self._trace.checksums = self._trace.checksums, None
            made, self._trace.checksums = array(value), checksums
            return made
        if kind is MethodType and bytecode.is_users(value.__func__):
            return MethodType(self(value.__func__), value.__self__)
        if kind is functools.partial:
            named = {key: self.if_cupys(each) for key, each in value.keywords.items()}
            return kind(self(value.func), *map(self.if_cupys, value.args), **named)
        if kind is SimpleNamespace or (isinstance(value, ModuleType) and value is not builtins):
            return _Module(self, value)
        if bytecode.is_users(value):
            return self._copy(value)
        # These stand in whenever the function names them, since they would be wrong unasked.
        if table.is_cupys(value):
            is_traced = table.in_numpy(value) is not None
            return _CupyFunction(value, self._makes_ranges) if is_traced else _array_module
        if (test := _TYPE if value is type else type_tests.stand_in(value)) or not self._is_full:
            return test or value
        if any(value is getattr(sys.modules.get("pandas"), n, self) for n in ("isna", "notna")):
            return lambda x: (
                call(trace(), f".{value.__name__}", [x], {}) if isinstance(x, Traced) else value(x)
            )
        if name := table.name_in_jax(value) or self._name_in_torch(value):
            return lambda *given, **named: call(trace(), name, given, named)
        if table.name_in_numpy(value):
            return _Function(value, self._makes_ranges)
        return _OTHERS.get(id(value)) or _as_lookup(value, Lookup)

    def _name_in_torch(self, value: object) -> str | None:
        torch = sys.modules.get("torch")
        names = _TORCH_MAKERS if torch and self._makes_ranges else ()
        return next((f"torch.{name}" for name in names if value is getattr(torch, name)), None)

    def _copy(self, function: FunctionType) -> FunctionType:
        code = function.__code__
        steps, identities, _ = bytecode.read(code)
        self._identities |= identities
        if any(step == "STORE_GLOBAL" or name == "globals" for step, name in steps):
            return function
        cells = [
            cell
            if ("STORE_DEREF", name) in steps or not bytecode.is_set(cell)
            else CellType(self(cell.cell_contents, name))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        defaults = tuple(map(self.if_cupys, function.__defaults__ or ()))
        copy = FunctionType(code, _Names(self, function), None, defaults or None, (*cells,))
        named = {key: self.if_cupys(n) for key, n in (function.__kwdefaults__ or {}).items()}
        copy.__kwdefaults__, copy.__dict__ = named or None, function.__dict__
        return copy


def _is_large(value: Any) -> bool:
    return type(value) is np.ndarray and value.size >= LARGE and value.dtype.name in dtypes.DTYPES


def is_needed(reach: Reach) -> bool:
    """Say whether a function or a helper tests a type, uses CuPy, or reads a large array."""
    if "cupy" in sys.modules and ("__array_namespace__" in reach.names or reach.has_cupy):
        return True
    return (
        "cupy" in reach.names
        or not type_tests.NAMES.isdisjoint(reach.names)
        or any(map(_is_large, reach.variables))
    )
