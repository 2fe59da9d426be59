"""What a function changes outside itself must change once a call, and with real values.

A trace may run the function several times. If all that it reads can be watched, the spare runs are
those of a private copy. Otherwise it gets every hint that it may need beforehand, and its changes
are undone between runs. One whose changes could not be undone gets one run.
"""

import contextlib
import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.frontend import bytecode
from akg_compare.frontend.bytecode import place_of
from akg_compare.frontend.containers import Columns, Flattened, Template
from akg_compare.frontend.facts import shares_memory
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.reach import CONTAINERS, MOST_ITEMS, Reach
from akg_compare.frontend.tracing import ALIASED, LARGE, Array, Hint, RetraceReason, Trace, checksum
from akg_compare.frontend.values import Traced, has_traced

_UNSET = object()
# How to get, set and delete a variable: a global; a slot or a cell; that of a module or a class.
_GLOBAL = operator.getitem, operator.setitem, operator.delitem
_SLOT = getattr, setattr, delattr
_STORED = (lambda holder, name: vars(holder)[name]), setattr, delattr


def of_function(reach: Reach, flat: Flattened, is_pure: bool) -> set[Hint]:
    """Return the hints that a function needs before it runs, in this call and in later ones."""
    found: set[Hint] = set()
    if "writes" in reach.traits and any(shares_memory(n, *flat.operands) for n in reach.arrays):
        found.add(RetraceReason.SHARED)
    if reach.effect and not is_pure:
        found |= {RetraceReason.OVERLAY, RetraceReason.REAL_SIZES}
    return found


def of_call(
    reach: Reach, flat: Flattened, templates: Sequence[Template], is_pure: bool
) -> set[Hint]:
    """Return the hints for this call. One that is traced at every call gets real numbers."""
    found: set[Hint] = set()
    is_once = bool(reach.effect) and not is_pure
    for operand, name in zip(flat.operands, flat.names, strict=True):
        is_number = type(operand) in dtypes.WEAK_TYPES or isinstance(operand, np.generic)
        is_listed = is_once and type(operand) in (list, tuple)
        if is_listed or (is_number and (not is_pure or _is_compared(operand, reach))):
            found.add((RetraceReason.VALUE, name, False))
        elif is_once and "writes" in reach.traits:
            found |= {(RetraceReason.ACCESS, name), RetraceReason.STRIDES}
        access = RetraceReason.ACCESS, name
        may_write = access in flat.hints or access in found
        if may_write and shares_memory(operand, *reach.arrays):
            found.add((RetraceReason.SHARED, name))
    for table in (each for each in templates if is_once and isinstance(each, Columns)):
        named = reach.names.intersection(table.columns)
        found |= {(RetraceReason.COLUMN, table.name, key) for key in named}
    return found


def _is_compared(operand: Array, reach: Reach) -> bool:
    is_captured = id(operand) in reach.values or any(operand is each for each in reach.variables)
    return is_captured and "compares" in reach.traits


def require_distinct(reach: Reach, flat: Flattened, function: object) -> None:
    """Refuse an operand that the function also captures, if it could tell the two apart."""
    if any(_is_compared(each, reach) for each in flat.operands):
        raise aliased(function)
    flat.captured = [at for at, each in enumerate(flat.containers) if id(each) in reach.values]


def aliased(function: object) -> TraceError:
    return TraceError(f"{ALIASED}{place_of(function)}")


def survivors(trace: Trace) -> list[Traced]:
    """Return the traced values that something still holds, once the trace has let go of them."""
    for generation in (None, 1, 2):
        if generation:
            gc.collect(generation)
        if all(each() is None for each in trace.values):
            return []
    return [value for each in trace.values if (value := each()) is not None]


class _State(NamedTuple):
    """Something that can change: how to read its items, and if possible how to put them back."""

    holder: object
    read: Callable[[], list[PyTree]]
    put_back: Callable[[list[PyTree]], object] | None
    is_same: Callable[[object, object], bool] = operator.is_


class Snapshot:
    """All that a function can reach and change, as it was before a run."""

    def __init__(self, reach: Reach, is_shared: bool) -> None:
        """`is_shared` says that a large array which it captures may be an operand too."""
        states = (n for value in reach.values.values() for n in _states(value, reach, is_shared))
        self._before = [(each, each.read()) for each in states]

    def _changes(self) -> Iterator[tuple[_State, list[PyTree], list[PyTree]]]:
        for state, old in self._before:
            if len(new := state.read()) != len(old) or not all(map(state.is_same, old, new)):
                yield state, old, new

    def changed(self) -> list[PyTree]:
        return [state.holder for state, _, _ in self._changes()]

    def undo(self) -> bool:
        """Put back what has changed, and say whether all of it could be."""
        changes = [*self._changes()]
        for state, old, _ in changes:
            if state.put_back:
                state.put_back(old)
        return all(state.put_back for state, _, _ in changes)

    def holds_traced(self) -> bool:
        return any(has_traced(*new) for _, _, new in self._changes())


def _states(value: PyTree, reach: Reach, is_shared: bool) -> Iterator[_State]:
    if isinstance(value, np.ndarray):
        yield from _of_array(value, is_shared) if "writes" in reach.traits else ()
    elif hasattr(type(value), "_version") and hasattr(value, "is_inference"):
        yield _State(value, lambda: [value.is_inference() or value._version], None, operator.eq)
    elif isinstance(value, CONTAINERS):
        yield _of_container(value)
    elif bytecode.is_users(value):
        steps = bytecode.read(value.__code__).steps
        stored = {name for step, name in steps if step.startswith(("STORE", "DELETE"))}
        yield from (_of_variable(value.__globals__, name, _GLOBAL) for name in stored)
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from (_of_variable(n, "cell_contents", _SLOT) for name, n in cells if name in stored)
    package = bytecode.package_of(value)
    if isinstance(value, ModuleType | type):
        is_users = package not in bytecode.LIBRARIES
        yield from (_of_variable(value, name, _STORED) for name in reach.names if is_users)
    elif type(own := getattr(value, "__dict__", None)) is dict and package != "akg_compare":
        # A library's object, such as a queue, keeps its items under names that the code lacks.
        held = own.values() if package in sys.stdlib_module_names else ()
        yield from map(_of_container, (own, *(n for n in held if isinstance(n, CONTAINERS))))
    else:
        yield from (_of_variable(value, name, _SLOT) for name in getattr(value, "__slots__", ()))


def _of_array(array: Array, is_shared: bool) -> Iterator[_State]:
    if not array.flags.writeable or array.dtype.hasobject:
        return
    if array.size < LARGE:
        saved = array.copy()
        yield _State(
            array, lambda: [array.tobytes()], lambda _: np.copyto(array, saved), operator.eq
        )
    elif is_shared:
        yield _State(array, lambda: [checksum(array)], None, operator.eq)


def _of_long(container: PyTree) -> _State:
    """Only what is added to a long one, such as a log or a cache, is noticed."""

    def shorten(old: list[int]) -> None:
        while len(container) > old[0]:
            container.popitem() if isinstance(container, dict) else container.pop()

    put_back = None if isinstance(container, set) else shorten
    return _State(container, lambda: [len(container)], put_back, operator.eq)


def _of_container(container: PyTree) -> _State:
    if len(container) > MOST_ITEMS:
        return _of_long(container)

    def read() -> list[PyTree]:
        return [*container, *container.values()] if isinstance(container, dict) else [*container]

    def put_back(items: list[PyTree]) -> None:
        container.clear()
        if isinstance(container, dict):
            half = len(items) // 2
            for key, item in zip(items[:half], items[half:], strict=True):
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(items)

    return _State(container, read, put_back)


def _of_variable(holder: object, name: str, access: Sequence[Callable[..., object]]) -> _State:
    get, put, remove = (functools.partial(each, holder, name) for each in access)

    def read() -> list[object]:
        with contextlib.suppress(AttributeError, KeyError, ValueError):
            return [get()]
        return [_UNSET]

    return _State(holder, read, lambda old: remove() if old[0] is _UNSET else put(old[0]))
