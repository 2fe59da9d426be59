"""Runs a function with stand-ins for what NumPy and Python do not hand over to a traced value.

`np.zeros(x.shape)`, `np.asarray(x)`, `len(x)`, `float(x.mean())` and `TABLE[x]` never reach
`__array_function__`. So a function that needs one of them runs as a copy, which looks its global
names up through an `Overlay`. No module is changed, and no other thread sees anything.
"""

from __future__ import annotations

import builtins
import dis
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.interop.kinds import Listed
from akg_compare.trace import table
from akg_compare.trace.spellings.attributes import in_torch
from akg_compare.trace.spellings.common import cast, dtype_of
from akg_compare.trace.spellings.creation import MADE_FROM_SHAPES
from akg_compare.trace.stand_ins import Items, Table, Unopened
from akg_compare.trace.tracing import LARGE, Lesson, Trace, trace
from akg_compare.trace.values import (
    Traced,
    array,
    call,
    call_numpy,
    is_python,
    plain,
    traced_in,
)

_LIBRARIES = {"numpy", "torch", "akg_compare", "ml_dtypes", "tvm", *sys.stdlib_module_names}
_TORCH_MAKERS = ("zeros", "ones", "empty", "full", "arange", "eye")


def _has_traced(*values: Any) -> bool:
    return next(traced_in(values), None) is not None


class _Lookup(np.ndarray[Any, Any]):
    """A real array that a traced value can index."""

    def __getitem__(self, key: Any) -> Any:
        is_traced = any(not is_python(each) for each in traced_in([key]))
        return array(self)[key] if is_traced else super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        own: Any = array(self) if _has_traced(key, value) else super()
        own.__setitem__(key, value)

    def take(self, *arguments: Any, **keywords: Any) -> Any:
        own: Any = array(self) if _has_traced(arguments, keywords) else super()
        return own.take(*arguments, **keywords)

    def searchsorted(self, *arguments: Any, **keywords: Any) -> Any:
        own: Any = array(self) if _has_traced(arguments, keywords) else super()
        return own.searchsorted(*arguments, **keywords)

    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return result[()] if return_scalar else result.view(type(self))


class _Made(_Lookup, Listed):
    """One that the function made, and so is a constant."""


def _as_lookup(value: Any, kind: type = _Made) -> Any:
    return value.view(kind) if type(value) is np.ndarray else value


class _Function:
    """One of NumPy's functions, which also looks for traced values inside lists."""

    def __init__(self, function: Any, is_maker: bool, method: str = "__call__") -> None:
        self._function, self._is_maker, self._method = function, is_maker, method

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        found = [*traced_in([arguments, keywords])]
        makes = table.name_in_numpy(self._function) in MADE_FROM_SHAPES
        if self._is_maker if makes and all(map(is_python, found)) else found:
            return call_numpy(trace(), self._function, self._method, arguments, keywords)
        real = getattr(self._function, self._method)
        if self._method == "__getitem__":
            return real(arguments[0] if len(arguments) == 1 else arguments)
        return _as_lookup(real(*(plain(n) if _has_traced(n) else n for n in arguments), **keywords))

    def __getitem__(self, key: Any) -> Any:
        own = _Function(self._function, self._is_maker, "__getitem__")
        return own(*key) if isinstance(key, tuple) else own(key)

    def __getattr__(self, name: str) -> Any:
        is_method = name in ("reduce", "outer", "accumulate", "at", "reduceat")
        return (
            _Function(self._function, False, name) if is_method else getattr(self._function, name)
        )

    def __eq__(self, other: object) -> bool:
        return self._function is getattr(other, "_function", other)

    def __hash__(self) -> int:
        return hash(self._function)


class _Type(type):
    """Stands for `float` or `np.float32`: as a dtype, in `isinstance`, and as a conversion."""

    _real: Any

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or not _has_traced(arguments):
            return _as_lookup(cls._real(*arguments, **keywords))
        if cls._real in dtypes.WEAK_TYPES:
            return call(trace(), "._as_python", (cls._real, *arguments), {})
        return cast(arguments[0], cls._real)

    def __instancecheck__(cls, value: Any) -> bool:
        return _is_instance(value, cls._real)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls._real)

    def __eq__(cls, other: object) -> bool:
        return cls is other or bool(other == cls._real)

    def __hash__(cls) -> int:
        return hash(cls._real)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls._real, name)

    def __repr__(cls) -> str:
        return repr(cls._real)


def _model(value: Any) -> Any:
    """Return a value of the type that the function would have here if it were not traced."""
    if isinstance(value, Items | Unopened):
        return getattr(value, "_items", [])
    if not isinstance(value, Traced) or isinstance(value, Table):
        return value
    zero = np.zeros((), dtypes.to_numpy(dtype_of(value)))
    if is_python(value):
        return zero.item()
    if trace().facts.has_only("torch"):
        return sys.modules["torch"].zeros(())
    return zero if value.ndim else zero[()]


def _is_instance(value: Any, kinds: Any) -> bool:
    return isinstance(_model(value), kinds)


def _length(value: Any) -> Any:
    if isinstance(value, Table):
        return value._length()
    return value._call("._length", value) if type(value) is Traced else len(value)


def _extreme(builtin: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    values = list(arguments[0]) if len(arguments) == 1 else arguments
    are_scalars = all(isinstance(n, Traced | np.generic) or is_python(n) for n in values)
    if keywords or not (are_scalars and _has_traced(values)) or any(map(np.ndim, values)):
        return builtin(values, **keywords)
    return call(trace(), "._extreme", (builtin, *values), {})


# These stand in whenever the function names them, since they would give a wrong answer unasked.
_TYPE_TESTS = {id(isinstance): _is_instance, id(np.isscalar): lambda x: np.isscalar(_model(x))}
_OTHERS: dict[int, Any] = {id(len): _length}
_OTHERS |= {id(builtin): functools.partial(_extreme, builtin) for builtin in (max, min)}
_KINDS: list[Any] = [bool, int, float, *(getattr(np, n) for n in dtypes.DTYPES if hasattr(np, n))]
for _kind in _KINDS:
    _OTHERS[id(_kind)] = _Type(_kind.__name__, (), {"_real": _kind, "dtype": np.dtype(_kind)})


class _Names(dict[str, Any]):
    def __init__(self, overlay: Overlay, function: Any) -> None:
        real = function.__globals__
        super().__init__({name: real[name] for name in [*real] if name.startswith("__")})
        self._overlay, self._scopes = overlay, (real, function.__builtins__)

    def __missing__(self, name: str) -> Any:
        return self._overlay(self._scopes[name not in self._scopes[0]][name])


class _Module:
    def __init__(self, overlay: Overlay, module: Any) -> None:
        vars(self).update(_overlay=overlay, _module=module)

    def __getattr__(self, name: str) -> Any:
        return self._overlay(getattr(self._module, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)


class Overlay:
    """Call it on a value to get its stand-in. Without the lesson `OVERLAY`, few have one."""

    def __init__(self, trace: Trace, learnt: Collection[tuple[Any, ...]]) -> None:
        self.is_full = (Lesson.OVERLAY,) in learnt
        self._makes_ranges = (Lesson.REAL_RANGES,) not in learnt
        self._takes_captures = trace.facts.is_on_host and (Lesson.REAL_CAPTURES,) not in learnt
        self._made: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._made:
            # A function may find itself among its own closure variables.
            self._made[id(value)] = value, value
            self._made[id(value)] = value, self._stand_in(value)
        return self._made[id(value)][1]

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and self._takes_captures and _is_large(value):
            return array(value)
        if kind is MethodType and _is_users(value.__func__):
            return MethodType(self(value.__func__), value.__self__)
        if kind is functools.partial:
            return kind(self(value.func), *value.args, **value.keywords)
        if kind is SimpleNamespace or (isinstance(value, ModuleType) and value is not builtins):
            return _Module(self, value)
        if _is_users(value):
            return self._copy(value)
        if id(value) in _TYPE_TESTS or not self.is_full:
            return _TYPE_TESTS.get(id(value), value)
        if table.name_in_numpy(value):
            return _Function(value, self._makes_ranges)
        return _OTHERS.get(id(value)) or self._of_torch(value) or _as_lookup(value, _Lookup)

    def _of_torch(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        for name in _TORCH_MAKERS if torch and self._makes_ranges else ():
            if value is getattr(torch, name):
                return lambda *given, **named: call(trace(), f"torch.{name}", given, named)
        if torch and (value is torch.finfo or value is torch.iinfo):
            return lambda dtype: value(in_torch(dtype))
        return None

    def _copy(self, function: Any) -> Any:
        code = function.__code__
        if any(step == "STORE_GLOBAL" or name == "globals" for step, name in _steps(code)):
            return function
        cells = [
            cell
            if ("STORE_DEREF", name) in _steps(code) or not _is_set(cell)
            else CellType(self(cell.cell_contents))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        copy = FunctionType(code, _Names(self, function), None, function.__defaults__, (*cells,))
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        return copy


def _is_set(cell: CellType) -> bool:
    return cell != CellType()


def _is_large(value: Any) -> bool:
    return type(value) is np.ndarray and value.size >= LARGE and value.dtype.name in dtypes.DTYPES


def _is_users(value: Any) -> bool:
    if type(value) is not FunctionType:
        return False
    return str(value.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _steps(code: CodeType) -> frozenset[tuple[str, Any]]:
    """Return each step of some code and the code inside it that names a variable or attribute."""
    named = (n for n in dis.get_instructions(code) if n.opcode in (*dis.hasname, *dis.hasfree))
    inner = (_steps(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset((step.opname, step.argval) for step in named).union(*inner)


def is_needed(function: Any) -> bool:
    """Say whether a function or a helper tests a type, or reads a large array from outside."""
    pending, seen = [getattr(function, "__func__", function)], set()
    while pending:
        if _is_users(each := pending.pop()) and each not in seen:
            seen.add(each)
            names = {name for _, name in _steps(each.__code__)}
            pending += _read_by(each, names)
            if not names.isdisjoint(("isinstance", "isscalar")) or any(map(_is_large, pending)):
                return True
    return False


def _read_by(function: Any, names: Collection[str]) -> Iterator[Any]:
    yield from (function.__globals__.get(name) for name in names)
    yield from (cell.cell_contents for cell in function.__closure__ or () if _is_set(cell))
