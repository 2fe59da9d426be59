"""What a fused function gets in place of its containers, and of the arrays that it captures."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from akg_compare.frontend.storage import Storage
from akg_compare.frontend.tracing import RetraceReason, Trace, current_trace
from akg_compare.frontend.values import (
    Composite,
    Number,
    Traced,
    array,
    has_traced,
    is_python,
    lift,
    traced_in,
)
from akg_compare.ir.nodes import Node
from akg_compare.ir.shapes.dims import is_integer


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
        is_traced = own and not own.depth and own.overlay and own.overlay.traces_buffers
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
        self._trace.ask((RetraceReason.ITEMS, self._trace.names[self._storage.position or 0]))

    def __getitem__(self, key: Any) -> Any:
        return self._open() if _is_position(key) else super().__getitem__(key)

    __iter__ = __len__ = __setitem__ = __delitem__ = __contains__ = __bool__ = _open


class Items(Composite):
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
