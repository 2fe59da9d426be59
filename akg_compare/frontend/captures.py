"""Watches what a fused function reads, if all of it is on a short list of what is safe to watch.

The values are copied before any trace, and a trace is kept only if the copy gives the same one.
So it cannot hold a value that another thread set for a moment.
"""

import builtins
import contextlib
import datetime
import dis
import functools
import inspect
import itertools
import math
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from akg_compare.frontend.bytecode import is_users, package_of, place, place_of
from akg_compare.frontend.origins import Read, place_of_step
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.table import SPELLINGS, is_cupys, name_in_jax

T = TypeVar("T")
_MAX_VALUES, MAX_BYTES = 500, 4096
_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes, range)
_TIMES = (datetime.date, datetime.datetime, datetime.timedelta, np.datetime64, np.timedelta64)
_BUILTINS = """abs all any bool complex dict divmod enumerate filter float frozenset int isinstance
    iter len list map max min next pow range reversed round set slice sorted str sum tuple zip
    NotImplementedError RuntimeError TypeError ValueError"""
_NUMPY = """arange array asanyarray asarray ascontiguousarray c_ dtype empty errstate eye finfo full
    iinfo indices isscalar issubdtype mgrid ndarray ogrid ones promote_types r_ tri zeros"""
_WITH_STATE = ("save", "array_str", "array_repr", "array2string")
# The functions that read nothing but their arguments, by name or by type.
_PURE = {
    id(value): value
    for module, names, kinds in [
        (builtins, _BUILTINS.split(), ()),
        (np, _NUMPY.split(), (np.ufunc, type(np.where))),
        (np.linalg, [], (type(np.where),)),
        (np.lib.stride_tricks, ["sliding_window_view"], ()),
        (functools, ["partial", "reduce"], ()),
        (math, [], (BuiltinFunctionType,)),
        (operator, [], (BuiltinFunctionType,)),
    ]
    for name, value in vars(module).items()
    if name in names or (type(value) in kinds and not name.startswith(_WITH_STATE))
}
# Only the first two can be watched. `except` and `match` can see that an attribute is absent.
_READING_STEPS = ("LOAD_GLOBAL", "LOAD_DEREF", "IMPORT_NAME", "PUSH_EXC_INFO", "MATCH_CLASS")
_STATEMENTS = {"IMPORT_NAME": "imports a module", "MATCH_CLASS": "matches a class"}
_STATEMENTS["PUSH_EXC_INFO"] = "handles exceptions"
_MISSING, _PRINT = object(), print
# Every call runs the test, and one expression takes a third of the time of a loop.
_TEST = """def test():
    try: return {}
    except Exception: return False"""
_compile = functools.lru_cache(maxsize=1024)(compile)

# The attributes that code takes of a value, and theirs in turn. The key None marks any other use.
_Uses = dict[Any, "_Uses"]


def is_constant(value: Any) -> bool:
    """Say whether nothing about a value can change, nor what it returns if it is called."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_constant, value))
    if kind in _SCALARS or id(value) in _PURE or repr(kind) == "<class 'torch.dtype'>":
        return True
    if kind in _TIMES or (
        kind.__name__ in ("Timestamp", "Timedelta") and isinstance(value, _TIMES)
    ):
        return True
    if kind is type and value.__module__ in ("numpy", "ml_dtypes") and np.generic in value.__mro__:
        # A record is a view of its array, and a date can read the clock.
        return value not in (np.void, np.record, np.object_, np.datetime64)
    if issubclass(kind, np.dtype | np.generic):
        return is_constant(getattr(value, "type", kind)) and not getattr(value, "metadata", None)
    if name_in_jax(value) or kind.__name__ == "_ScalarMeta":
        return True
    if kind is type and (value.__module__, value.__name__) == ("cupy", "ndarray"):
        return True
    if kind is type and value.__module__ == "torch" and value.__name__ in ("finfo", "iinfo"):
        return True
    if kind is not ModuleType and is_cupys(value):
        return True
    if kind is BuiltinFunctionType and value.__module__ == "torch":
        return f"torch.{value.__name__}" in SPELLINGS
    return kind is FunctionType and value.__globals__.get("__package__") == "akg_compare.api"


def is_fused(value: object) -> bool:
    return (package_of(type(value)), type(value).__name__) == ("akg_compare", "Fused")


def contents(value: PyTree) -> object:
    """Return something that equals its earlier self while an array, list or dict is unchanged."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    return [*map(id, (*value, *value.values()) if type(value) is dict else value)]


class Captures:
    """What a function reads. `are_unchanged()` is always false if that cannot be watched."""

    def __init__(self, function: object = _MISSING) -> None:
        self.are_unchanged: Callable[[], bool] = lambda: False
        self._tests, self._names = ["True"], dict[str, Any]()
        # Where its private copy has printed, if it has.
        self.printed, self._function = "", function
        # What each test is about; what is being copied; and the step that cannot be watched.
        self._tested: list[Read | None] = [None]
        self._read: Read | None = None
        self._step = ""
        self._functions: dict[FunctionType, FunctionType] = {}
        with contextlib.suppress(ValueError, RecursionError):
            self._frozen = self._copy(function)
            exec(_compile(_TEST.format(" and ".join(self._tests)), "<test>", "exec"), self._names)
            self.are_unchanged = self._names["test"]

    @property
    def cause(self) -> str:
        """Why `are_unchanged()` is false, with the user's line."""
        if self.printed:
            return f"it prints{self.printed}"
        if (read := self._read) and self._step in _STATEMENTS:
            return f"it {_STATEMENTS[self._step]}{place_of_step(read.code, self._step)}"
        if read:
            return f"it reads `{read.name}`{read.place}" if self._step else read.described
        for test, read in zip(self._tests, self._tested, strict=True):
            exec(_TEST.format(test), names := dict(self._names))
            if read and not names["test"]():
                return f"`{read.name}` changes from call to call{read.place}"
        return f"it is not a plain function that only computes{place_of(self._function)}"

    def rehearse(self, trace: Callable[[FunctionType], T]) -> T | None:
        """Return the trace of the function's private copy, on which effects do no harm, or None."""
        self.printed = ""
        return trace(self._frozen) if self.are_unchanged() else None

    def confirm(self, is_alike: bool) -> None:
        """Count as changed from now on, unless the function has traced as its copy did."""
        if self.printed or not is_alike:
            self.are_unchanged = lambda: False

    def _print(self, *values: object, **_: object) -> None:
        caller = sys._getframe(1)
        self.printed = place(caller.f_code.co_filename, caller.f_lineno)
        for each in values:
            str(each)

    def _watch(self, form: str, holder: Any, value: Any) -> Any:
        """Expect the expression `form` of `holder` to give this very value at each call."""
        at = len(self._tests)
        self._tested.append(self._read)
        self._names |= {f"holder{at}": holder, f"value{at}": value}
        self._tests.append(f"{form.format(f'holder{at}')} is value{at}")
        return value

    def _copy(self, value: Any, uses: _Uses | None = None) -> Any:
        """Watch a value and return a private copy, or raise ValueError if it is not on the list."""
        kind = type(value)
        if is_constant(value):
            return value
        if value is _PRINT:
            return self._print
        if kind is FunctionType:
            return self._functions.get(value) or self._copy_function(value)
        if is_fused(value):
            return self._copy(value._function)
        if kind is functools.partial:
            return kind(*self._copy((value.func, *value.args)), **self._copy(value.keywords))
        if kind is tuple:
            return tuple(map(self._copy, value))
        is_small = kind is np.ndarray and value.nbytes <= MAX_BYTES and is_constant(value.dtype)
        is_small &= "base" not in (uses or ())
        if is_small or (kind in (list, dict) and len(value) + len(self._tests) <= _MAX_VALUES):
            before = value.copy()
            state = contents(before)
            # Holding `before` keeps the ids of its items from being reused.
            self._watch("{}()", lambda _held=before: contents(value) == state, True)
            if kind is np.ndarray:
                return before
            return kind(map(self._copy, before.items() if kind is dict else before))
        if not uses or None in uses:
            raise ValueError
        # Of a module or an object, only stored attributes count: a descriptor is not on the list.
        stand_in, outer = SimpleNamespace(), self._read
        assert outer
        for name, further in uses.items():
            found = inspect.getattr_static(value, name, _MISSING)
            is_method = type(found) is FunctionType or is_fused(found)
            if is_method and found is inspect.getattr_static(kind, name, None):
                self._read = outer
                raise ValueError
            is_own = not outer.is_closed and name in getattr(value, "__dict__", ())
            self._read = (
                outer._replace(name=f"{outer.name}.{name}", value=found) if is_own else outer
            )
            setattr(stand_in, name, self._copy(self._watch(f"{{}}.{name}", value, found), further))
        self._read = outer
        return stand_in

    def _copy_function(self, function: Any) -> FunctionType:
        code = self._watch("{}.__code__", function, function.__code__)
        cells = {name: CellType() for name in code.co_freevars}
        # NumPy's C code imports through the builtins of its caller.
        names: dict[str, Any] = {"__builtins__": {"__import__": __import__}}
        names["__name__"] = function.__globals__.get("__name__")
        copy = self._functions[function] = FunctionType(code, names, closure=(*cells.values(),))
        outer = self._read
        is_closed = outer and (not is_users(function) or "-packages" in code.co_filename)

        def reading(name: str, value: object = None) -> None:
            self._read = (
                outer._replace(is_closed=True) if outer and is_closed else Read(code, name, value)
            )

        for name in ("__defaults__", "__kwdefaults__"):
            # Without any, a call that worked gave every argument.
            if defaults := getattr(function, name):
                reading(f"{function.__name__}.{name}", defaults)
                setattr(copy, name, self._copy(self._watch(f"{{}}.{name}", function, defaults)))
        for (step, name), uses in _reads(code).items():
            if step == "LOAD_GLOBAL":
                scope = function.__globals__
                if name not in scope:
                    self._watch(f"({name!r} in {{}})", scope, False)
                    scope = function.__builtins__
                reading(name, found := scope.get(name, _MISSING))
                names[name] = self._copy(self._watch(f"{{}}[{name!r}]", scope, found), uses)
            elif step != "LOAD_DEREF":
                reading(name)
                self._step = "" if is_closed else step
                raise ValueError
            elif name in cells:
                cell = function.__closure__[code.co_freevars.index(name)]
                reading(name, cell.cell_contents)
                found = self._watch("{}.cell_contents", cell, cell.cell_contents)
                cells[name].cell_contents = self._copy(found, uses)
        self._read = outer
        return copy


@functools.lru_cache(maxsize=1024)
def _reads(code: CodeType) -> _Uses:
    """Return the uses of all that code takes from outside, by the step and the name."""
    reads: _Uses = {}
    for each in (pending := [code]):
        pending += (inner for inner in each.co_consts if isinstance(inner, CodeType))
        uses: _Uses = {}
        steps = [*dis.get_instructions(each)]
        for step, following in itertools.pairwise([*steps, steps[-1]]):
            if following.opname == "WITH_EXCEPT_START":
                # What `with` does about an exception is up to its manager, which is watched.
                continue
            is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if is_attribute and not step.argval.startswith("__"):
                uses = uses.setdefault(step.argval, {})
            elif step.opname != "EXTENDED_ARG":
                uses[None] = {}
                is_read = is_attribute or step.opname in _READING_STEPS
                uses = reads.setdefault((step.opname, step.argval), {}) if is_read else {}
    return reads
