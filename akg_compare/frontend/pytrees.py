"""Reads, rebuilds and changes the containers of a call: dicts, lists, tuples and records.

`torch.compile` interprets this file's bytecode itself, so it keeps to the Python that it supports.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, TypeAlias

# A container, or one of its items, which may be a container in turn.
PyTree: TypeAlias = Any
# A container's items by key, position or attribute.
Entries: TypeAlias = dict[Any, PyTree]

SEQUENCES, _MAPPINGS = (list, tuple), (dict, collections.OrderedDict)


def is_record(kind: type) -> bool:
    """Say whether a class is a named tuple, a dataclass or a namespace."""
    if issubclass(kind, tuple):
        # The second is for those written in C, such as what torch's `max` returns.
        return hasattr(kind, "_make") or hasattr(kind, "n_sequence_fields")
    return kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__")


def entries(container: PyTree) -> Entries | None:
    """Return a container's items, or None for a value that could not be rebuilt from items."""
    kind = type(container)
    if kind in _MAPPINGS:
        return dict(container)
    if kind in SEQUENCES or (issubclass(kind, tuple) and is_record(kind)):
        return dict(enumerate(container))
    if not is_record(kind) or isinstance(container, dict):
        return None
    if kind is SimpleNamespace:
        return dict(container.__dict__)
    names = [field.name for field in dataclasses.fields(container)]
    fields = {name: getattr(container, name) for name in names if hasattr(container, name)}
    return {**fields, **getattr(container, "__dict__", {})}


def rebuilt(kind: type, keys: Iterable[object], items: list[PyTree]) -> PyTree:
    """Return a container with these entries. A record's `__init__` is not run."""
    if issubclass(kind, SEQUENCES):
        return getattr(kind, "_make", kind)(items)
    made = kind() if kind in (*_MAPPINGS, SimpleNamespace) else object.__new__(kind)
    for key, item in zip(keys, items, strict=True):
        put(made, key, item)
    return made


def changes(before: Entries, now: Entries) -> tuple[list[Any], list[Any]]:
    """Return the keys to remove, last first, and then the keys to set."""
    removed = [key for key in reversed(before) if key not in now]
    return removed, [key for key in now if key not in before or now[key] is not before[key]]


def put(container: PyTree, key: Any, item: PyTree) -> None:
    if is_record(type(container)):
        object.__setattr__(container, key, item)
    elif type(container) is list and key >= len(container):
        container.append(item)
    else:
        container[key] = item


def remove(container: PyTree, key: Any, delete: Callable[..., None] = object.__delattr__) -> None:
    """`delete` removes a record's attribute. `torch.compile` supports only `delattr`."""
    if is_record(type(container)):
        delete(container, key)
    else:
        del container[key]
