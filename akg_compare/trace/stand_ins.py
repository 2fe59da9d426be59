"""What a fused function gets in place of its containers, and of the arrays that it captures."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from akg_compare.ir.nodes import Node
from akg_compare.shapes.dims import is_integer
from akg_compare.trace import containers
from akg_compare.trace.containers import WHOLE_TABLE, Again, Columns, Fixed, Operand, Role, Template
from akg_compare.trace.storage import Storage
from akg_compare.trace.tracing import LABELLED, Lesson, Trace, current_trace
from akg_compare.trace.values import (
    Number,
    Traced,
    array,
    has_traced,
    is_python,
    lift,
    plain,
    traced_in,
)


def _is_position(key: Any) -> bool:
    is_number = isinstance(key, Number) or (type(key) is Traced and key._node.is_weak)
    return is_number or is_integer(key) or isinstance(key, slice)


class Lookup(np.ndarray[Any, Any]):
    """A real array that a traced value can index."""

    def __getitem__(self, key: Any) -> Any:
        is_traced = any(not is_python(each) for each in traced_in([key]))
        return array(self)[key] if is_traced else super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        own: Any = array(self) if has_traced(key, value) else super()
        own.__setitem__(key, value)

    def take(self, *arguments: Any, **keywords: Any) -> Any:
        own: Any = array(self) if has_traced(arguments, keywords) else super()
        return own.take(*arguments, **keywords)

    def searchsorted(self, *arguments: Any, **keywords: Any) -> Any:
        own: Any = array(self) if has_traced(arguments, keywords) else super()
        return own.searchsorted(*arguments, **keywords)

    def copy(self, *arguments: Any, **keywords: Any) -> Any:
        own = current_trace.get()
        is_traced = own is not None and not own.depth and own.overlay.traces_buffers
        source: Any = array(self) if is_traced else super()
        return source.copy(*arguments, **keywords)

    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return result[()] if return_scalar else result.view(type(self))


class Unopened(Traced):
    """A list of numbers. It is one array, until the function asks for its items."""

    __slots__ = ("_kind",)
    _has_value = True

    def __init__(self, storage: Storage, kind: type) -> None:
        super().__init__(storage)
        self._kind = kind

    def __getattr__(self, name: str) -> Any:
        is_own = not name.startswith("_") and hasattr(self._kind, name)
        return self._open() if is_own else super().__getattr__(name)

    def _open(self, *_: Any) -> Any:
        self._trace.ask((Lesson.ITEMS, self._trace.names[self._storage.position or 0]))

    def __getitem__(self, key: Any) -> Any:
        return self._open() if _is_position(key) else super().__getitem__(key)

    __iter__ = __len__ = __setitem__ = __delitem__ = __contains__ = __bool__ = _open


class _Composite(Traced):
    """It has no memory of its own. Used whole, it is a new array."""

    __slots__ = ()

    def __init__(self, trace: Trace) -> None:
        self._trace, self._origin, self._label = trace, None, ""


class Items(_Composite):
    """A list or a tuple of operands."""

    __slots__ = ("_items", "_kind")
    _has_value = True

    def __init__(self, trace: Trace, items: Any) -> None:
        super().__init__(trace)
        self._items, self._kind = items, list if isinstance(items, list) else tuple

    @property
    def _node(self) -> Node:
        return lift(list(self._items))

    def __getitem__(self, key: Any) -> Any:
        return self._items[key] if _is_position(key) else super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._items[key] = value

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __bool__(self) -> bool:
        return bool(self._items)

    def __contains__(self, value: Any) -> Any:
        return value in self._items

    def __getattr__(self, name: str) -> Any:
        is_own = name != "_items" and hasattr(self._items, name) and not name.startswith("__")
        return getattr(self._items, name) if is_own else super().__getattr__(name)

    def __delitem__(self, key: Any) -> None:
        del self._items[key]

    def _as_text(self, write: Callable[[Any], str]) -> str:
        return write(self._items)


class Table(_Composite):
    """A data frame or a structured array. Only the columns that are read become operands."""

    __slots__ = ("_columns", "_is_changed", "_template")

    def __init__(self, trace: Trace, template: Columns, columns: dict[Any, Any]) -> None:
        super().__init__(trace)
        self._template, self._columns, self._is_changed = template, columns, False
        self._label = "".join(LABELLED & {template.kind.__module__.partition(".")[0]})

    @property
    def _node(self) -> Node:
        return lift(self[self._names()] if self._is_changed else self._column(WHOLE_TABLE))

    def _column(self, key: Any) -> Any:
        if key not in self._columns:
            self._trace.ask((Lesson.COLUMN, self._template.name, key))
        return self._columns[key]

    def _names(self) -> list[Any]:
        every = (*self._template.columns, *self._columns)
        return [key for key in dict.fromkeys(every) if key is not WHOLE_TABLE]

    def _is_name(self, key: Any) -> bool:
        if isinstance(key, str) and key not in self._names():
            raise KeyError(f"{self._template.name} has no column {key!r}; use {self._names()}")
        return isinstance(key, str | int) and key in self._names()

    def __getitem__(self, key: Any) -> Any:
        if self._is_name(key):
            return self._column(key)
        if type(key) is list and all(map(self._is_name, key)):
            return self._labelled(np.stack([array(self._column(each)) for each in key], -1))
        return self._refuse("rows")

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, str):
            self._refuse("rows")
        if self._template.dtype is not None:
            self[key][...] = value
            return
        if not isinstance(value, str) and type(value).__module__.partition(".")[0] not in LABELLED:
            column = array(value)
            value = self._labelled(np.broadcast_to(column, (self._length(),)).copy())
        self._columns[key], self._is_changed = value, True

    def _labelled(self, made: Any) -> Any:
        made._label = self._label
        return made

    def _refuse(self, what: str) -> Any:
        self._trace.refuse(
            f"{self._template.name} is traced by its columns, so its {what} cannot be taken; use "
            "the columns, as in table['x'][mask], or return the mask and apply it after the call"
        )

    def _length(self) -> Any:
        return np.shape(self._first())[0]

    def _first(self) -> Any:
        known = (key for key in self._columns if key is not WHOLE_TABLE)
        return self._column(next(known, self._names()[0]))

    def __len__(self) -> int:
        self._trace.ask_for_overlay()
        return plain(self._length())

    def __iter__(self) -> Iterator[Any]:
        return self._refuse("items")

    def __contains__(self, key: Any) -> Any:
        return key in self._names()

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and self._template.dtype is not None:
            return self._template.dtype
        if name == "shape":
            columns = (len(self._names()),) * (self._template.dtype is None)
            return *np.shape(self._first()), *columns
        if name.startswith("_") or name in ("dtype", "ndim", "astype", "values", "to_numpy"):
            return super().__getattr__(name)
        if name in ("columns", "column_names"):
            return self._names()
        return self._column(name) if name in self._names() else self._refuse(f".{name}")

    def _as_text(self, write: Callable[[Any], str]) -> str:
        return f"<traced table of {self._names()}>"


class Made(NamedTuple):
    """A container that the function got, what holds its items, and those as they were."""

    name: str
    given: Any
    holder: Any
    before: dict[Any, Any]


class Arguments:
    """Makes a traced value for each operand, in containers like the caller's."""

    def __init__(self, trace: Trace, nodes: list[Node]) -> None:
        self._trace, self._nodes = trace, iter(enumerate(nodes))
        self.containers: list[Made] = []
        # What the function gets as it is.
        self.fixed: list[Any] = []

    def of(self, template: Template) -> Any:
        trace = self._trace
        if isinstance(template, Fixed):
            self.fixed.append(template.value)
            return template.value
        if isinstance(template, Again):
            return self.containers[template.position].given
        if isinstance(template, Operand):
            position, node = next(self._nodes)
            trace.storages.append(Storage(trace, node, position))
            kind = {Role.LIST: list, Role.TUPLE: tuple}.get(template.role)
            value = Unopened(trace.storages[-1], kind) if kind else Traced(trace.storages[-1])
            value._label = trace.facts.label_of(position)
            return value
        items = dict(zip(template.keys, map(self.of, template.items), strict=True))
        if isinstance(template, Columns):
            holder = dict(items)
            given: Any = Table(trace, template, holder)
        else:
            given = holder = containers.rebuilt(template.kind, items.keys(), items.values())
            if template.is_array and next(traced_in(holder), None) is not None:
                given = Items(trace, holder)
        self.containers.append(Made(template.name, given, holder, items))
        return given
