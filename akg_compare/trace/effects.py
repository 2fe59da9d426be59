"""What a function changes outside itself must change once a call, and with real values.

A trace may run the function several times. So its changes are undone between runs, and a function
whose changes could not be undone is told everything beforehand, and gets one run.
"""

import contextlib
import gc
import operator
import zlib
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.trace import bytecode
from akg_compare.trace.bytecode import place_of
from akg_compare.trace.containers import Columns, Flattened
from akg_compare.trace.facts import shares_memory
from akg_compare.trace.reach import CONTAINERS, Reach
from akg_compare.trace.tracing import LARGE, Lesson
from akg_compare.trace.values import Traced

_UNSET = object()
# How far below a changed variable a traced value is looked for.
_DEPTH = 6


def lessons(reach: Reach, flat: Flattened, templates: Any, function: Any) -> set[tuple[Any, ...]]:
    """Return what a function must be told before it runs. It may not alias an operand."""
    found: set[tuple[Any, ...]] = set()
    written = [
        n
        for n, name in zip(flat.operands, flat.names, strict=True)
        if (Lesson.ACCESS, name) in flat.learnt
    ]
    is_shared = any(shares_memory(each, *written) for each in reach.arrays)
    is_shared |= "writes" in reach.traits and any(id(n) in reach.values for n in flat.containers)
    for operand, name in zip(flat.operands, flat.names, strict=True):
        is_scalar = type(operand) in (*dtypes.WEAK_TYPES, list, tuple) or isinstance(
            operand, np.generic
        )
        is_compared = "compares" in reach.traits and (
            id(operand) in reach.values or any(operand is n for n in reach.variables)
        )
        is_shared |= is_compared and not is_scalar
        if is_scalar and (reach.effect or is_compared):
            found.add((Lesson.VALUE, name, False))
        elif reach.effect and "writes" in reach.traits:
            found.add((Lesson.ACCESS, name))
    if is_shared:
        raise TraceError(
            "an argument is also a variable that the function captures, and the function writes to "
            f"it or tests it with `is`; use one name for it, or pass a copy{place_of(function)}"
        )
    if "writes" in reach.traits and any(shares_memory(n, *flat.operands) for n in reach.arrays):
        found.add((Lesson.SHARED,))
    if reach.effect:
        found |= {(Lesson.OVERLAY,), *[(Lesson.STRIDES,)] * ("writes" in reach.traits)}
        tables = (each for each in templates if isinstance(each, Columns))
        found |= {
            (Lesson.COLUMN, n.name, key) for n in tables for key in n.columns if key in reach.names
        }
    return found


class _State(NamedTuple):
    """Something that can change: how to read its items, and if possible how to put them back."""

    holder: Any
    read: Callable[[], list[Any]]
    put_back: Callable[[list[Any]], object] | None
    is_same: Callable[[Any, Any], bool] = operator.is_


class Snapshot:
    """All that a function can reach and change, as it was before a run."""

    def __init__(self, reach: Reach) -> None:
        may_change = reach.effect or "writes" in reach.traits
        states = (each for value in reach.values.values() for each in _states(value, reach))
        self._before = [(each, each.read()) for each in states] if may_change else []

    def _changes(self) -> Iterator[tuple[_State, list[Any], list[Any]]]:
        for state, old in self._before:
            if len(new := state.read()) != len(old) or not all(map(state.is_same, old, new)):
                yield state, old, new

    def changed(self) -> list[Any]:
        return [state.holder for state, _, _ in self._changes()]

    def undo(self) -> bool:
        """Put back what has changed, and say whether all of it could be."""
        changes = [*self._changes()]
        for state, old, _ in changes:
            if state.put_back:
                state.put_back(old)
        return all(state.put_back for state, _, _ in changes)

    def holds_traced(self) -> bool:
        """Say whether the run has left a traced value, which has no data, outside."""
        added: list[Any] = []
        for _, old, new in self._changes():
            known = {*map(id, old)}
            added += (each for each in new if id(each) not in known)
        for _ in range(_DEPTH):
            if any(isinstance(each, Traced) for each in added):
                return True
            added = gc.get_referents(*filter(_is_data, added))
        return False


def _is_data(value: Any) -> bool:
    return not isinstance(value, type | ModuleType | FunctionType)


def _states(value: Any, reach: Reach) -> Iterator[_State]:
    if isinstance(value, np.ndarray):
        yield from _of_array(value, reach)
    elif hasattr(type(value), "_version") and hasattr(value, "is_inference"):
        yield _State(value, lambda: [value.is_inference() or value._version], None, operator.eq)
    elif isinstance(value, CONTAINERS):
        yield _of_container(value)
    elif bytecode.is_users(value):
        steps = bytecode.read(value.__code__).steps
        stored = {name for step, name in steps if step.startswith(("STORE", "DELETE"))}
        yield from (_of_item(value.__globals__, name) for name in stored)
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from (_of_cell(cell) for name, cell in cells if name in stored)
    if isinstance(value, ModuleType | type):
        is_users = bytecode.package_of(value) not in bytecode.LIBRARIES
        yield from (_of_attribute(value, name) for name in reach.names if is_users)
    elif (
        type(own := getattr(value, "__dict__", None)) is dict
        and bytecode.package_of(value) != "akg_compare"
    ):
        yield from map(
            _of_container, (own, *(n for n in own.values() if isinstance(n, CONTAINERS)))
        )
    else:
        yield from (_of_attribute(value, name) for name in getattr(value, "__slots__", ()))


def _of_array(array: Any, reach: Reach) -> Iterator[_State]:
    if not array.flags.writeable or array.dtype.hasobject:
        return
    if array.size < LARGE:
        saved = array.copy()
        yield _State(
            array, lambda: [array.tobytes()], lambda _: np.copyto(array, saved), operator.eq
        )
    elif not any(array is each for each in reach.variables):
        # A large variable is traced, and so cannot be written.
        yield _State(array, lambda: [zlib.crc32(array.ravel("K").view("u1"))], None, operator.eq)


def _of_container(container: Any) -> _State:
    def read() -> list[Any]:
        return [*container, *container.values()] if isinstance(container, dict) else [*container]

    def put_back(items: list[Any]) -> None:
        container.clear()
        if isinstance(container, dict):
            half = len(items) // 2
            for key, item in zip(items[:half], items[half:], strict=True):
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(items)

    return _State(container, read, put_back)


def _of_variable(holder: Any, get: Any, put: Any, remove: Any) -> _State:
    def read() -> list[Any]:
        with contextlib.suppress(AttributeError, KeyError, ValueError):
            return [get()]
        return [_UNSET]

    return _State(holder, read, lambda old: remove() if old[0] is _UNSET else put(old[0]))


def _of_item(scope: dict[str, Any], name: str) -> _State:
    return _of_variable(
        scope, lambda: scope[name], lambda old: scope.update({name: old}), lambda: scope.pop(name)
    )


def _of_attribute(holder: Any, name: str) -> _State:
    is_slot = not isinstance(holder, ModuleType | type)
    return _of_variable(
        holder,
        lambda: getattr(holder, name) if is_slot else vars(holder)[name],
        lambda old: setattr(holder, name, old),
        lambda: delattr(holder, name),
    )


def _of_cell(cell: CellType) -> _State:
    return _of_attribute(cell, "cell_contents")
