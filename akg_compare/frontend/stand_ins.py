"""What a fused function gets in place of its containers, and of the arrays that it captures."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.storage import Storage
from akg_compare.frontend.tracing import Array, RetraceReason, Trace, current_trace
from akg_compare.frontend.values import (
    Composite,
    Number,
    Result,
    Traced,
    array,
    has_traced,
    is_python,
    lift,
    traced_in,
)
from akg_compare.ir.nodes import Node
from akg_compare.ir.shapes.dims import is_integer


def _is_position(key: PyTree) -> bool:
    is_number = isinstance(key, Number) or (type(key) is Traced and key._node.is_weak)
    return is_number or is_integer(key) or isinstance(key, slice)


def _traced_if_given(name: str) -> Callable[..., Result]:
    """Return a method of `ndarray` that is traced if any of its arguments is."""

    def method(self: Lookup, *arguments: PyTree, **keywords: PyTree) -> Result:
        own = array(self) if has_traced(arguments, keywords) else super(Lookup, self)
        return getattr(own, name)(*arguments, **keywords)

    return method


class Lookup(np.ndarray[Any, Any]):
    """A real array that a traced value can index."""

    def __getitem__(self, key: PyTree) -> Result:
        is_traced = any(not is_python(each) for each in traced_in([key]))
        return array(self)[key] if is_traced else super().__getitem__(key)

    __setitem__, take, searchsorted = map(_traced_if_given, ("__setitem__", "take", "searchsorted"))

    def copy(self, *arguments: PyTree, **keywords: PyTree) -> Result:
        own = current_trace.get()
        is_traced = own and not own.depth and own.overlay and RetraceReason.BUFFERS in own.hints
        source: Array = array(self) if is_traced else super()
        return source.copy(*arguments, **keywords)

    def __array_wrap__(
        self, result: Array, context: object = None, return_scalar: bool = False
    ) -> Result:
        return result[()] if return_scalar else result.view(type(self))


class Unopened(Traced):
    """A list of numbers. It is one array, until the function asks for its items."""

    __slots__ = ("_kind",)
    _has_value = True

    def __init__(self, storage: Storage, kind: type) -> None:
        super().__init__(storage)
        self._kind = kind

    def __getattr__(self, name: str) -> Result:
        is_own = not name.startswith("_") and hasattr(self._kind, name)
        return self._open() if is_own else super().__getattr__(name)

    def _open(self, *_: object) -> Result:
        self._trace.ask((RetraceReason.ITEMS, self._trace.names[self._storage.position or 0]))

    def __getitem__(self, key: PyTree) -> Result:
        return self._open() if _is_position(key) else super().__getitem__(key)

    __iter__ = __len__ = __setitem__ = __delitem__ = __contains__ = __bool__ = _open


def _of_items(function: Callable[..., object]) -> Callable[..., Result]:
    return lambda self, *arguments: function(self._items, *arguments)


class Items(Composite):
    """A list or a tuple of operands."""

    __slots__ = ("_items", "_kind")
    _has_value = True

    def __init__(self, trace: Trace, items: PyTree) -> None:
        super().__init__(trace)
        self._items, self._kind = items, list if isinstance(items, list) else tuple

    @property
    def _node(self) -> Node:
        return lift(list(self._items))

    def __getitem__(self, key: PyTree) -> Result:
        return self._items[key] if _is_position(key) else super().__getitem__(key)

    __setitem__, __delitem__ = _of_items(operator.setitem), _of_items(operator.delitem)
    __iter__, __len__, __bool__ = _of_items(iter), _of_items(len), _of_items(bool)
    __contains__ = _of_items(operator.contains)

    def __getattr__(self, name: str) -> Result:
        is_own = name != "_items" and hasattr(self._items, name) and not name.startswith("__")
        return getattr(self._items, name) if is_own else super().__getattr__(name)

    def _as_text(self, write: Callable[[object], str]) -> str:
        return write(self._items)
