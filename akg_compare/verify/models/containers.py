"""Walking nested containers, dataclasses and other objects down to the tensors in them."""

import dataclasses
import enum
import functools
import itertools
import numbers
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from akg_compare.api.extension import frames, labels, may_be_annotated, take
from akg_compare.errors import Error, LabelError, ShapeError
from akg_compare.verify.formats.tensors import FileTensor
from akg_compare.verify.models import objects
from akg_compare.verify.models.objects import HiddenState, Leaf, Metadata

MAX_NESTING = 64
MISSING: Leaf = object()

_PLAIN = (str, bytes, type(None), type, enum.Enum, set, frozenset, slice, PurePath, np.dtype)
# Other values whose `==` sees all of them, by the library and the name of a class.
_VALUES = {
    *(("builtins", "range"), ("datetime", "time"), ("datetime", "tzinfo"), ("re", "Pattern")),
    *(("decimal", "Decimal"), ("fractions", "Fraction"), ("uuid", "UUID"), ("cftime", "datetime")),
    *(("pandas", name) for name in ("Period", "Interval", "BaseOffset")),
    *(("torch", name) for name in ("dtype", "device", "layout")),
    ("akg_compare", "FineTime"),
}
_ARROW_MARKS = ("__arrow_c_stream__", "__arrow_c_array__")
_TENSOR_MARKS = ("__array__", "__dlpack__", "__array_interface__", *_ARROW_MARKS)


class LeafPair(NamedTuple):
    """What two sides hold at one place. `path` is as Python writes it, and `name` is dotted."""

    name: str
    path: str
    actual: Leaf
    expected: Leaf

    @property
    def is_lone(self) -> bool:
        """Whether one side lacks the place."""
        return self.actual is MISSING or self.expected is MISSING


def leaf_pairs(
    pair: LeafPair,
    opened: Callable[[Leaf], Leaf] = objects.opened,
    ancestors: tuple[object, ...] = (),
) -> Iterator[LeafPair]:
    """Walk two sides together. A side that lacks a place has `MISSING` there."""
    name, path, *given = pair
    actual, expected = map(opened, given)
    children = _paired_children(actual, expected)
    if children is None:
        yield LeafPair(name, path, actual, expected)
        one, other = _carried(actual), _carried(expected)
        children = [(key, one[key], other[key]) for key in other if key in one]
    else:
        ancestors = _entered(ancestors, (id(given[0]), id(given[1])), "actual and expected", path)
    if notes := objects.metadata_of(expected):
        own = objects.metadata_of(actual)
        children += [(key, own[key], notes[key]) for key in notes if key in own]
    is_keyed = isinstance(expected, Mapping | list) or type(expected) is tuple
    is_keyed = is_keyed or frames.is_frame(expected)
    for key, got, wanted in children:
        step = f"[{key!r}]" if is_keyed or not isinstance(key, str) else f".{key}"
        inner = _dotted(name, key, got if wanted is MISSING else wanted)
        yield from leaf_pairs(LeafPair(inner, path + step, got, wanted), opened, ancestors)


def without_metadata(
    pairs: Iterable[LeafPair],
) -> tuple[list[LeafPair], dict[str, tuple[object, object]]]:
    """Return the pairs that become rows, and the settings that differ."""
    rows, settings = [], {}
    for pair in pairs:
        notes = [each for each in pair[2:] if isinstance(each, Metadata)]
        values = [each.value if isinstance(each, Metadata) else each for each in pair[2:]]
        if not notes:
            rows.append(pair)
        elif any(each is MISSING for each in values) or labels.are_equal(*values):
            continue
        elif notes[1:] and notes[0].is_setting:
            one, other = (n.tolist() if hasattr(n, "tolist") else n for n in values)
            settings[pair.name] = one, other
        else:
            rows.append(LeafPair(pair.name, pair.path, *values))
    return rows, settings


def flattened(value: object, side: str, is_whole: Callable[[str], bool]) -> dict[str | None, Leaf]:
    """Return one side's leaves by their dotted names. `is_whole` says so of a list of numbers."""
    leaves: dict[str | None, Leaf] = {}

    def walk(given: object, name: str, ancestors: tuple[object, ...]) -> None:
        children = children_of(value := objects.opened(given))
        is_empty = children is not None and all(isinstance(n, Metadata) for n in children.values())
        is_leaf = children is None or (is_empty and bool(ancestors))
        if is_leaf or (is_whole(name) and _holds_only_numbers(value)):
            if (key := name if ancestors else None) in leaves:
                raise ShapeError(f"{side} has two entries named {name!r}; rename one")
            leaves[key] = value
            return
        ancestors = _entered(ancestors, id(given), f"the containers of {side}", name)
        for key, child in (children or {}).items():
            walk(child, _dotted(name, key, child), ancestors)
        if is_record(value) and not _is_data(value):
            walk(Metadata(type(value), is_setting=False), f"{name}@class", ancestors)

    walk(value, "", ())
    return leaves


def is_storable(leaf: object) -> bool:
    """Say whether a file could list a leaf of `flattened`, which no empty container is."""
    return not isinstance(leaf, Metadata) and (
        children_of(leaf) is None or _holds_only_numbers(leaf)
    )


def is_plain(value: Leaf) -> bool:
    """Say whether a value is compared by `==`, as a string, a class or a dtype is."""
    return _is_plain_kind(value.__class__)


@functools.lru_cache(maxsize=1024)
def _is_plain_kind(kind: type) -> bool:
    if any((n.__module__.partition(".")[0], n.__name__) in _VALUES for n in kind.__mro__):
        return True
    return issubclass(kind, _PLAIN) and not issubclass(kind, numbers.Number)


def is_tensor(leaf: object) -> bool:
    """Say whether a leaf is one that `diff` takes, or refuses with a reason of its own."""
    if isinstance(leaf, FileTensor | numbers.Number) or may_be_annotated(leaf):
        return True
    return any(hasattr(leaf, n) for n in (*_TENSOR_MARKS, "shape")) or _converts(leaf)


def is_record(value: object) -> bool:
    """Say whether a value holds others by name, and is no tuple."""
    return not isinstance(value, list | tuple) and children_of(value) is not None


def is_vector(items: list[Leaf] | tuple[Leaf, ...]) -> bool:
    """Say whether the items make one array with no rounding, as ints beside floats might not."""
    types = set(map(type, items))
    if types == {int}:
        return min(items) >= -(2**63) and max(items) < 2**63
    return types in ({bool}, {float}, {complex})


def clash(actual: object, expected: object) -> str | None:
    """Return why the labels do not line up. Names that only one frame has are reported later."""
    try:
        labels.require_same(actual, expected, rows_only=_are_renamed(actual, expected))
    except LabelError as error:
        return str(error)
    return None


def _dotted(name: str, key: object, child: object) -> str:
    return f"{name}.{key}" if name and not isinstance(child, Metadata) else f"{name}{key}"


def _entered(
    ancestors: tuple[object, ...], key: object, what: str, path: str
) -> tuple[object, ...]:
    if key in ancestors:
        raise ShapeError(f"{what} contain themselves at {path}; remove the cycle")
    if len(ancestors) == MAX_NESTING:
        raise ShapeError(f"{what} nest deeper than {MAX_NESTING} levels at {path}; flatten them")
    return (*ancestors, key)


def _paired_children(actual: Leaf, expected: Leaf) -> list[tuple[Hashable, Leaf, Leaf]] | None:
    """Return the keys and the two values under each, or None if the pair is a leaf."""
    pair = actual, expected
    if hasattr(type(actual), "__dlpack__") or hasattr(type(expected), "__dlpack__"):
        return None
    if all(isinstance(each, list | tuple) for each in pair):
        one, other = map(_extras, pair)
        if _fields(actual) and _fields(actual) == _fields(expected) and not (one or other):
            return list(zip(actual._fields, actual, expected, strict=True))
        if _fields(actual) != _fields(expected) and all(map(_fields, pair)):
            return _paired_children(*map(children_of, pair))
        if is_vector(actual) and is_vector(expected) and not (one or other):
            return None
        one, other = dict(enumerate(actual)) | one, dict(enumerate(expected)) | other
    elif any(map(frames.is_frame, pair)):
        if not all(isinstance(each, Mapping) or frames.is_frame(each) for each in pair):
            return None
        if clash(actual, expected) or () in map(frames.names_of, pair):
            return None
        # Two frames have had their rows checked, but each series in a dict has its own.
        split = frames.unlabelled_columns if all(map(frames.is_frame, pair)) else frames.columns_of
        one, other = (dict(n) if isinstance(n, Mapping) else _columns(n, split(n)) for n in pair)
    elif all(map(is_record, pair)) and (type(actual) is type(expected) or all(map(_is_data, pair))):
        one, other = (dict(children_of(each) or {}) for each in pair)
    else:
        return None
    return [(key, one.get(key, MISSING), other.get(key, MISSING)) for key in one | other]


def children_of(value: object) -> Mapping[Any, Any] | None:
    """Return what a value holds, by key, position or attribute, or None if it is a leaf."""
    if isinstance(value, Mapping):
        return {**value, **extras} if (extras := _extras(value)) else value
    if isinstance(value, list | tuple):
        keys: Iterable[Hashable] = _fields(value) or itertools.count()
        return dict(zip(keys, value, strict=False)) | _extras(value)
    if isinstance(value, FileTensor | Metadata | HiddenState | numbers.Number) or is_plain(value):
        return None
    if any(hasattr(value, each) for each in _TENSOR_MARKS):
        return None
    if dataclasses.is_dataclass(value):
        fields = (each.name for each in dataclasses.fields(value))
        if (own := objects.attributes(value)) is None:
            return None
        return {name: getattr(value, name) for name in fields if hasattr(value, name)} | own
    if callable(value) or hasattr(value, "shape") or isinstance(value, Iterator):
        return None
    # Such as the cache in a language model's output, whose unused layers may hold nothing.
    own = objects.attributes(value)
    if not own:
        return own if frames.library_of(value) == "transformers" else None
    return None if _converts(value) else own


def _extras(value: object) -> dict[Hashable, Leaf]:
    """Return the attributes of a subclass of dict, list or tuple, but those that are its items."""
    if type(value) in (dict, list, tuple) or not isinstance(value, dict | UserDict | list | tuple):
        return {}
    found: dict[Hashable, Leaf] = {}
    for name, held in objects.state_of(value).items():
        is_item = isinstance(value, Mapping) and name in value
        if held is None or is_item or (name == "data" and isinstance(value, UserDict)):
            continue
        parts = [*held.values()] if isinstance(held, dict) else held
        parts = parts if isinstance(parts, list | tuple) else [parts]
        if str(name)[:1] != "_":
            found[name] = held
        elif any(hasattr(each, "__dlpack__") for each in parts):
            found[name] = HiddenState(f"a private attribute of a {type(value).__name__}")
        elif all(isinstance(each, numbers.Number) or is_plain(each) for each in parts):
            is_one = not isinstance(held, dict | list | tuple)
            found[f"@{name}"] = Metadata(held if is_one else repr(held), is_setting=False)
    return found


def _carried(leaf: object) -> dict[str, Leaf]:
    """Return the values, such as a scale or a unit, that a user's own array carries."""
    if is_plain(leaf) or not (own := getattr(leaf, "__dict__", None)):
        return {}
    library = frames.library_of(leaf)
    bases = {each.__module__ for each in type(leaf).__mro__}
    is_subclass = bool(bases & {"numpy", "torch"}) and hasattr(leaf, "__dlpack__")
    is_listed = hasattr(leaf, "__getitem__") and not hasattr(leaf, "shape")
    if library in ("numpy", "torch") or isinstance(leaf, Mapping) or not (is_subclass or is_listed):
        return {}
    public = ((name, each) for name, each in own.items() if not name.startswith("_"))
    kept = (numbers.Number, str) if is_subclass else numbers.Number
    return {n: m for n, m in public if isinstance(m, kept) or hasattr(m, "__dlpack__")}


def _is_data(record: object) -> bool:
    """Say whether a record is only its fields, so that its class does not matter."""
    return isinstance(record, Mapping) or dataclasses.is_dataclass(record)


def _converts(value: object) -> bool:
    if not hasattr(value, "__getitem__"):
        return False
    try:
        take(value, "it")
    except (Error, TypeError, ValueError, LookupError, RuntimeError):
        return False
    return True


def _fields(value: object) -> tuple[str, ...]:
    return getattr(value, "_fields", ()) if isinstance(value, tuple) else ()


def _holds_only_numbers(value: object, depth: int = 0) -> bool:
    if not isinstance(value, list | tuple) or _fields(value) or depth == MAX_NESTING:
        return False
    if value and isinstance(value[0], list | tuple):
        return all(_holds_only_numbers(each, depth + 1) for each in value)
    return bool(value) and all(isinstance(each, numbers.Number) for each in value)


def _are_renamed(*pair: object) -> bool:
    names = [frames.names_of(each) for each in pair]
    return None not in names and len({frozenset(each or ()) for each in names}) > 1


def _columns(frame: Leaf, columns: Leaf) -> dict[Hashable, Leaf]:
    names: Leaf = frames.names_of(frame)
    keys = names if len(set(names)) == len(names) else zip(names, itertools.count())
    return dict(zip(keys, columns, strict=True))
