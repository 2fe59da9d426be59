"""Walking nested containers, dataclasses and other objects down to the tensors in them."""

import dataclasses
import enum
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from akg_compare.errors import Error, LabelError, ShapeError
from akg_compare.formats.mapping import TensorMapping
from akg_compare.formats.tensors import FileTensor
from akg_compare.interop import kinds
from akg_compare.interop.columns import frames, labels

MAX_NESTING = 64
MISSING: Any = object()

_PLAIN = (str, bytes, type(None), type, enum.Enum, set, frozenset, slice, PurePath, np.dtype)
_TENSOR_MARKS: tuple[str, ...] = (
    "__array__",
    "__dlpack__",
    "__array_interface__",
    "__arrow_c_stream__",
)
_TENSOR_MARKS += ("__arrow_c_array__",)


class Leaves(NamedTuple):
    """What two sides hold at one place. `path` is as Python writes it, and `name` is dotted."""

    name: str
    path: str
    actual: Any
    expected: Any


def leaf_pairs(pair: Leaves, ancestors: tuple[tuple[int, int], ...] = ()) -> Iterator[Leaves]:
    """Walk two sides together. A side that lacks a place has `MISSING` there."""
    name, path, actual, expected = pair
    children = _paired_children(actual, expected)
    if children is None:
        yield pair
        return
    ancestors = _entered(ancestors, (id(actual), id(expected)), "actual and expected", path)
    is_keyed = isinstance(expected, Mapping | list) or type(expected) is tuple
    is_keyed = is_keyed or frames.is_frame(expected)
    for key, got, wanted in children:
        step = f"[{key!r}]" if is_keyed or not isinstance(key, str) else f".{key}"
        yield from leaf_pairs(Leaves(_dotted(name, key), path + step, got, wanted), ancestors)


def flattened(value: Any, side: str, is_whole: Callable[[str], bool]) -> dict[str | None, Any]:
    """Return one side's leaves by their dotted names. `is_whole` says so of a list of numbers."""
    leaves: dict[str | None, Any] = {}

    def walk(value: Any, name: str, ancestors: tuple[Any, ...]) -> None:
        children = _children(value)
        if children is None or (is_whole(name) and _holds_only_numbers(value)):
            if leaves.setdefault(name if ancestors else None, value) is not value:
                raise ShapeError(f"{side} has two entries named {name!r}; rename one")
            return
        ancestors = _entered(ancestors, id(value), f"the containers of {side}", name)
        for key, child in children.items():
            walk(child, _dotted(name, key), ancestors)

    walk(value, "", ())
    return leaves


def is_plain(value: Any) -> bool:
    """Say whether a value is compared by `==`, as a string, a class or a dtype is."""
    kind = type(value)
    is_torchs = kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "layout")
    return is_torchs or (isinstance(value, _PLAIN) and not isinstance(value, numbers.Number))


def is_record(value: Any) -> bool:
    """Say whether a value holds others by name, and is no tuple."""
    return not isinstance(value, list | tuple) and _children(value) is not None


def is_vector(items: list[Any] | tuple[Any, ...]) -> bool:
    """Say whether the items make one array with no rounding, as ints beside floats might not."""
    types = set(map(type, items))
    if types == {int}:
        return min(items) >= -(2**63) and max(items) < 2**63
    return types in ({bool}, {float}, {complex})


def clash(actual: Any, expected: Any) -> str | None:
    """Return why the labels do not line up. Names that only one frame has are reported later."""
    rows = [
        n.index.to_series() if _are_renamed(actual, expected) and hasattr(n, "index") else n
        for n in (actual, expected)
    ]
    try:
        labels.check(zip(("actual", "expected"), rows, strict=True))
    except LabelError as error:
        return str(error)
    return None


def _dotted(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)


def _entered(ancestors: tuple[Any, ...], key: Any, what: str, path: str) -> tuple[Any, ...]:
    if key in ancestors:
        raise ShapeError(f"{what} contain themselves at {path}; remove the cycle")
    if len(ancestors) == MAX_NESTING:
        raise ShapeError(f"{what} nest deeper than {MAX_NESTING} levels at {path}; flatten them")
    return (*ancestors, key)


def _paired_children(actual: Any, expected: Any) -> list[tuple[Any, Any, Any]] | None:
    """Return the keys and the two values under each, or None if the pair is a leaf."""
    pair = actual, expected
    if hasattr(type(actual), "__dlpack__") or hasattr(type(expected), "__dlpack__"):
        return None
    if all(isinstance(each, list | tuple) for each in pair):
        if _fields(actual) and _fields(actual) == _fields(expected):
            return list(zip(actual._fields, actual, expected, strict=True))
        if is_vector(actual) and is_vector(expected):
            return None
        one, other = (dict(enumerate(each)) for each in pair)
    elif any(map(frames.is_frame, pair)):
        if not all(isinstance(each, Mapping) or frames.is_frame(each) for each in pair):
            return None
        if clash(actual, expected) or () in map(frames.names_of, pair):
            return None
        one, other = (dict(n) if isinstance(n, Mapping) else _columns(n) for n in pair)
    elif all(map(is_record, pair)) and (type(actual) is type(expected) or all(map(_is_data, pair))):
        one, other = (dict(_children(each) or {}) for each in pair)
    else:
        return None
    return [(key, one.get(key, MISSING), other.get(key, MISSING)) for key in one | other]


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value._tensors if isinstance(value, TensorMapping) else value
    if isinstance(value, list | tuple):
        return dict(zip(_fields(value) or itertools.count(), value, strict=False))
    if isinstance(value, FileTensor | BaseException) or is_plain(value):
        return None
    if any(hasattr(value, each) for each in _TENSOR_MARKS):
        return None
    if dataclasses.is_dataclass(value):
        fields = (each.name for each in dataclasses.fields(value) if each.compare)
        return {name: getattr(value, name) for name in fields if hasattr(value, name)}
    if callable(value) or hasattr(value, "shape") or isinstance(value, numbers.Number):
        return None
    # Such as the cache in a language model's output. The state is its attributes and its slots.
    try:
        state: Any = object.__getstate__(value)
    except TypeError:
        return None
    own = (state[0] or {}) | state[1] if isinstance(state, tuple) else state
    return own if own and not (hasattr(value, "__getitem__") and _converts(value)) else None


def _is_data(record: Any) -> bool:
    """Say whether a record is only its fields, so that its class does not matter."""
    return isinstance(record, Mapping) or dataclasses.is_dataclass(record)


def _converts(value: Any) -> bool:
    try:
        kinds.take(value, "it")
    except (Error, TypeError, ValueError, LookupError, RuntimeError):
        return False
    return True


def _fields(value: Any) -> tuple[str, ...]:
    return getattr(value, "_fields", ()) if isinstance(value, tuple) else ()


def _holds_only_numbers(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, list | tuple) or _fields(value) or depth == MAX_NESTING:
        return False
    if value and isinstance(value[0], list | tuple):
        return all(_holds_only_numbers(each, depth + 1) for each in value)
    return bool(value) and all(isinstance(each, numbers.Number) for each in value)


def _are_renamed(*pair: Any) -> bool:
    names = [frames.names_of(each) for each in pair]
    return None not in names and len({frozenset(each or ()) for each in names}) > 1


def _columns(frame: Any) -> dict[Any, Any]:
    names: Any = frames.names_of(frame)
    keys = names if len(set(names)) == len(names) else zip(names, itertools.count())
    return dict(zip(keys, frames.unlabelled_columns(frame) or (), strict=True))
