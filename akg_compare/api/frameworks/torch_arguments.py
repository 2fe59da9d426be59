"""Takes a call apart into what torch's graph holds and a fixed form, and puts it together again.

`torch.compile` runs this file's bytecode itself, so it keeps to the Python that it can follow.
"""

import collections
import dataclasses
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_MAPPINGS = (dict, collections.OrderedDict)
# A form is one of these with a number, or NESTED with its type's number, its keys and its items.
LEAF, KEPT, AGAIN, NESTED = range(4)


def entries(value: Any) -> dict[Any, Any] | None:
    """Return a container's items."""
    kind = type(value)
    if kind in _MAPPINGS:
        return dict(value)
    is_record = hasattr(kind, "_make") or hasattr(kind, "n_sequence_fields")
    if kind in (list, tuple, torch.Size) or (isinstance(value, tuple) and is_record):
        return dict(enumerate(value))
    if kind is types.SimpleNamespace:
        return dict(value.__dict__)
    if hasattr(kind, "__dataclass_fields__") and not isinstance(value, (dict, torch.nn.Module)):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return {**fields, **getattr(value, "__dict__", {})}
    return None


def put(container: Any, key: Any, item: Any) -> None:
    if isinstance(container, list) and key == len(container):
        container.append(item)
    elif isinstance(container, (list, dict)):
        container[key] = item
    else:
        object.__setattr__(container, key, item)


def remove(container: Any, key: Any) -> None:
    if isinstance(container, (list, dict)):
        container.pop(key)
    else:
        delattr(container, key)


def is_operand(value: Any) -> bool:
    """While the compiler follows this, a dynamic number has the type of a Python one."""
    return isinstance(value, (torch.Tensor, np.ndarray)) or type(value) in (int, float)


def is_result(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat))


def form_of(
    value: Any,
    is_leaf: Callable[[Any], bool],
    leaves: list[Any],
    containers: list[Any],
    keep: Callable[[Any], int],
) -> Any:
    """Return a value's form. Its leaves and its containers that can change go to the lists."""
    if is_leaf(value):
        leaves.append(value)
        return LEAF, len(leaves) - 1
    items = entries(value)
    if items is None:
        return KEPT, keep(value)
    for at, known in enumerate(containers):
        if known is value:
            return AGAIN, at
    forms = [form_of(each, is_leaf, leaves, containers, keep) for each in items.values()]
    if not isinstance(value, tuple):
        containers.append(value)
    return NESTED, keep(type(value)), tuple(items), tuple(forms)


def leaves_of(form: Any, value: Any) -> list[Any]:
    """Return the leaves of another value of a known form."""
    if form[0] != NESTED:
        return [value] if form[0] == LEAF else []
    pairs = zip(form[3], (entries(value) or {}).values(), strict=True)
    return [leaf for pair in pairs for leaf in leaves_of(*pair)]


def value_of(form: Any, leaves: Any, containers: list[Any], kept: Callable[[int], Any]) -> Any:
    """Return what `form_of` took apart."""
    if form[0] == KEPT:
        return kept(form[1])
    if form[0] != NESTED:
        return (leaves if form[0] == LEAF else containers)[form[1]]
    kind, items = kept(form[1]), [value_of(each, leaves, containers, kept) for each in form[3]]
    if issubclass(kind, tuple):
        return kind(*items) if hasattr(kind, "_make") else kind(items)
    made = kind() if kind in (list, *_MAPPINGS, types.SimpleNamespace) else object.__new__(kind)
    for key, item in zip(form[2], items, strict=True):
        put(made, key, item)
    containers.append(made)
    return made
