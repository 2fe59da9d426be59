"""Takes a call apart into what torch's graph holds and a fixed form, and puts it together again.

`torch.compile` runs this file's bytecode itself, so it keeps to the Python that it can follow.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from akg_compare.frontend import pytrees
from akg_compare.frontend.pytrees import Entries, PyTree

LEAF, KEPT, AGAIN, NESTED = range(4)
# One of those with a number, or NESTED with its type's number, its keys and its items' forms.
Form: TypeAlias = tuple[Any, ...]


def entries(value: PyTree) -> Entries | None:
    if type(value) is torch.Size:
        return dict(enumerate(value))
    return None if isinstance(value, torch.nn.Module) else pytrees.entries(value)


def is_operand(value: PyTree) -> bool:
    """While the compiler follows this, a dynamic number has the type of a Python one."""
    return isinstance(value, (torch.Tensor, np.ndarray)) or type(value) in (int, float)


def is_result(value: PyTree) -> bool:
    return isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat))


def form_of(
    value: PyTree,
    is_leaf: Callable[[object], bool],
    leaves: list[PyTree],
    containers: list[PyTree],
    keep: Callable[[object], int],
) -> Form:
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


def leaves_of(form: Form, value: PyTree) -> list[PyTree]:
    """Return the leaves of another value of a known form."""
    if form[0] != NESTED:
        return [value] if form[0] == LEAF else []
    pairs = zip(form[3], (entries(value) or {}).values(), strict=True)
    return [leaf for pair in pairs for leaf in leaves_of(*pair)]


def value_of(
    form: Form, leaves: Sequence[PyTree], containers: list[PyTree], kept: Callable[[int], PyTree]
) -> PyTree:
    """Return what `form_of` took apart."""
    if form[0] == KEPT:
        return kept(form[1])
    if form[0] != NESTED:
        return (leaves if form[0] == LEAF else containers)[form[1]]
    kind, items = kept(form[1]), [value_of(each, leaves, containers, kept) for each in form[3]]
    if issubclass(kind, tuple):
        return kind(*items) if hasattr(kind, "_make") else kind(items)
    containers.append(pytrees.rebuilt(kind, form[2], items))
    return containers[-1]
