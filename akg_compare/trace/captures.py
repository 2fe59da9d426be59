"""Watches the Python values that a fused function can read, so that its trace never goes stale.

The walk follows the function's bytecode to its globals and closure, and on into containers,
objects and other functions. Whatever it cannot see through makes every call trace again.
"""

from __future__ import annotations

import builtins
import collections
import dis
import enum
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_MAX_VALUES = 500
_MAX_ARRAY_BYTES = 4096
_MISSING = object()

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_LASTING = (np.number, np.bool_, np.character, np.dtype, enum.Enum, types.MemberDescriptorType)
_PLAIN_CALLABLES = (type, types.FunctionType, types.BuiltinFunctionType, np.ufunc, type(np.where))
# Functions of these packages depend on their arguments alone, but for the names below.
_PURE_PACKAGES = {
    *("akg_compare", "numpy", "ml_dtypes", "builtins", "math", "cmath"),
    *("operator", "_operator", "functools", "_functools", "itertools"),
}
_READS_THE_WORLD = {
    *("open", "input", "eval", "exec", "globals", "vars", "__import__"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "memmap", "datetime64"),
}
_BOOKKEEPING = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slots__"),
    *("__init__", "__new__", "__repr__", "__str__", "__eq__", "__hash__", "__setattr__"),
    *("__delattr__", "__dataclass_fields__", "__dataclass_params__", "__match_args__"),
    *("__getstate__", "__setstate__", "__replace__", "__orig_bases__", "__getnewargs__"),
    *("_make", "_replace", "_asdict", "_abc_impl"),
}
_FIELD = type(vars(collections.namedtuple("Pair", "first"))["first"])
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class _OpaqueError(Exception):
    """A value may change in a way that cannot be watched."""


def is_constant(value: Any) -> bool:
    """Say whether nothing about a value can change."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    is_dtype = (isinstance(value, type) and _is_pure(value)) or _is_torch_dtype(value)
    return type(value) in _CONSTANTS or isinstance(value, _LASTING) or is_dtype


class Captures:
    """What a function could read at the time that this was made."""

    def __init__(self, function: Any) -> None:
        self._bindings: list[tuple[Any, str, Any]] = []
        self._tests: list[Callable[[], bool]] = []
        self._seen: dict[int, Any] = {}
        try:
            self._watch(function)
        except (_OpaqueError, RecursionError):
            self._bindings, self._tests = [], [bool]
        self._seen.clear()

    def are_unchanged(self) -> bool:
        for namespace, name, value in self._bindings:
            if namespace.get(name, _MISSING) is not value:
                return False
        return not self._tests or all(test() for test in self._tests)

    def _watch(self, value: Any) -> None:
        if (
            id(value) in self._seen
            or type(value) is _FIELD
            or (type(value) is not tuple and is_constant(value))
        ):
            return
        self._seen[id(value)] = value
        if len(self._seen) > _MAX_VALUES:
            raise _OpaqueError
        if type(value) in (tuple, frozenset):
            self._watch_all(value)
        elif isinstance(value, tuple):
            self._watch_all((*value, type(value), getattr(value, "__dict__", None)))
        elif type(value) in (list, set):
            self._watch_reading(lambda: tuple(value))
        elif type(value) is dict:
            self._watch_reading(lambda: (*value, *value.values()))
        elif (
            type(value) is np.ndarray
            and value.nbytes <= _MAX_ARRAY_BYTES
            and not value.dtype.hasobject
        ):
            state = (value.shape, value.dtype, value.tobytes())
            self._tests.append(lambda: (value.shape, value.dtype, value.tobytes()) == state)
        elif hasattr(type(value), "_traces_to"):
            self._watch(value._traces_to)
        elif isinstance(value, functools.partial):
            self._watch_all((value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType):
            self._watch_all((value.__func__, value.__self__))
        elif isinstance(value, property):
            self._watch(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self._watch(value.__func__)
        elif _is_pure(value):
            return
        elif isinstance(value, types.FunctionType):
            self._watch_function(value)
        elif isinstance(value, type):
            self._watch_class(value)
            # The function may make an instance, unless the class is a named tuple.
            makers = () if issubclass(value, tuple) else ("__new__", "__init__")
            self._watch_all([vars(b).get(name) for b in value.__mro__[:-1] for name in makers])
        else:
            self._watch_object(value)

    def _watch_all(self, values: Any) -> None:
        if len(values) > _MAX_VALUES:
            raise _OpaqueError
        for each in values:
            self._watch(each)

    def _watch_reading(self, read: Callable[[], tuple[Any, ...]]) -> None:
        before = read()

        def is_same() -> bool:
            now = read()
            return len(now) == len(before) and all(map(operator.is_, now, before))

        self._tests.append(is_same)
        self._watch_all(before)

    def _watch_function(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            self._watch_reading(lambda: (function.__defaults__, function.__kwdefaults__))
        self._watch(function.__dict__ or None)
        for is_global, name, attributes in _reads(function.__code__):
            if is_global:
                value = self._bound(function.__globals__, name)
                value = getattr(builtins, name, None) if value is _MISSING else value
            elif name in cells:
                value = self._enclosed(cells[name])
            else:
                continue
            for attribute in attributes:
                if not isinstance(value, types.ModuleType):
                    break
                is_pure = value.__name__.partition(".")[0] in _PURE_PACKAGES
                value = (
                    getattr(value, attribute, None)
                    if is_pure
                    else self._bound(vars(value), attribute)
                )
            self._watch(value)

    def _bound(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace.get(name, _MISSING)
        if not any(known is namespace and key == name for known, key, _ in self._bindings):
            self._bindings.append((namespace, name, value))
        return value

    def _enclosed(self, cell: types.CellType) -> Any:
        def contents() -> Any:
            try:
                return cell.cell_contents
            except ValueError:
                return _MISSING

        value = contents()
        self._tests.append(lambda: contents() is value)
        return value

    def _watch_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base in (object, tuple, types.SimpleNamespace):
                continue
            if base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
                raise _OpaqueError
            members = vars(base)
            self._watch_reading(lambda m=members: tuple(m[k] for k in m if k not in _BOOKKEEPING))  # type: ignore[misc]

    def _watch_object(self, value: Any) -> None:
        kind: Any = type(value)
        if kind is object or kind.__new__ not in (object.__new__, types.SimpleNamespace.__new__):
            # Written in C, a module, or a name that is not there yet.
            raise _OpaqueError
        self._watch_class(kind)
        members = (each for base in kind.__mro__ for each in vars(base).items())
        slots = [name for name, each in members if isinstance(each, types.MemberDescriptorType)]
        self._watch_reading(lambda: tuple(getattr(value, n, None) for n in (*slots, "__dict__")))


def _is_torch_dtype(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def _is_pure(value: Any) -> bool:
    """Say whether this is a library's function or class that reads nothing but its arguments."""
    owner = getattr(value, "__self__", None)
    # Not just any callable: an object such as np.vectorize's holds a function of the user's.
    if not isinstance(value, _PLAIN_CALLABLES) or not isinstance(owner, types.ModuleType | None):
        return False
    module = getattr(value, "__module__", None) or ""
    return (
        module.partition(".")[0] in _PURE_PACKAGES
        and not module.startswith("numpy.random")
        and getattr(value, "__name__", "open") not in _READS_THE_WORLD
    )


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType) -> tuple[tuple[bool, str, tuple[str, ...]], ...]:
    """Return each outer name that code loads: whether it is global, and the attributes taken."""
    return tuple(dict.fromkeys(_scan(code)))


def _scan(code: types.CodeType) -> Iterator[tuple[bool, str, tuple[str, ...]]]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for position, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            raise _OpaqueError
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"):
            end = position + 1
            while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                end += 1
            attributes = tuple(each.argval for each in steps[position + 1 : end])
            yield "DEREF" not in step.opname, step.argval, attributes
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _scan(inner)
