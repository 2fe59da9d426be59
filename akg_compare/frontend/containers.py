"""Takes a call's arguments apart into operands, and puts traced values together in their shape."""

from __future__ import annotations

import collections
import dataclasses
import enum
import numbers
import operator
from collections.abc import Collection, Iterator
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.frontend.captures import is_constant
from akg_compare.frontend.dispatch import pieces
from akg_compare.frontend.tracing import LARGE, RetraceReason, has_own_operators
from akg_compare.interop.adapter import Place
from akg_compare.interop.columns import frames, reading
from akg_compare.interop.columns.column import Column, Form
from akg_compare.interop.columns.libraries import label_of
from akg_compare.interop.kinds import TORCH_NUMBER, place_of
from akg_compare.interop.te_tensors import TE
from akg_compare.interop.torch_tensors import pinned
from akg_compare.ir.shapes.dims import Dim

MAX_OPERANDS = 256
MAX_DEPTH = 16
# A list of up to this many numbers is taken apart, and a longer one is fixed in the trace.
_MAX_NUMBERS = 64
_ARRAY_PROTOCOLS = ("__array__", "__dlpack__", "__array_interface__")
_SEQUENCES, _MAPPINGS = (list, tuple), (dict, collections.OrderedDict)
_EAGER_MAPPINGS = (collections.defaultdict, collections.UserDict, MappingProxyType)
# The key of a table's column that stands for all of it, as one array.
WHOLE_TABLE = ...


class Role(enum.Enum):
    ARGUMENT, LIST, TUPLE, ITEM = enum.auto(), enum.auto(), enum.auto(), enum.auto()


_WHOLE: dict[type, Role] = {list: Role.LIST, tuple: Role.TUPLE}


class Operand(NamedTuple):
    name: str
    role: Role
    # Its library, if that has labels.
    label: str = ""


class Carried(NamedTuple):
    """An operand that carries more than numbers, as the plain ones that it is made of."""

    name: str
    form: Form
    label: str
    items: tuple[Operand, ...]


class Fixed(NamedTuple):
    value: Any
    # Tells apart values that compare equal, such as 1 and True.
    text: str


class Nested(NamedTuple):
    """A dict, a list, a tuple or a dataclass."""

    name: str
    kind: type
    keys: tuple[Any, ...]
    items: tuple[Template, ...]
    # Whether it may also be used whole, as one array.
    is_array: bool


class Columns(NamedTuple):
    """A data frame or a structured array, with those of its columns that the function reads."""

    name: str
    kind: type
    label: str
    # That of a structured array.
    dtype: Any
    columns: tuple[Any, ...]
    keys: tuple[Any, ...]
    items: tuple[Template, ...]


class Again(NamedTuple):
    """A container that the call has had before, by its place among those."""

    position: int


Template = Operand | Fixed | Nested | Columns | Again | Carried


def is_record(kind: type) -> bool:
    if issubclass(kind, tuple):
        # The second is for those written in C, such as what torch's `max` returns.
        return hasattr(kind, "_make") or hasattr(kind, "n_sequence_fields")
    return kind is SimpleNamespace or dataclasses.is_dataclass(kind)


def entries(container: Any) -> dict[Any, Any] | None:
    """Return the items of a container that can be made again from them."""
    kind = type(container)
    if kind in _MAPPINGS:
        return dict(container)
    if kind in _SEQUENCES or (is_record(kind) and issubclass(kind, tuple)):
        return dict(enumerate(container))
    if not is_record(kind) or isinstance(container, dict):
        return None
    if kind is SimpleNamespace:
        return dict(vars(container))
    names = (field.name for field in dataclasses.fields(container))
    found = {name: getattr(container, name) for name in names if hasattr(container, name)}
    return found | getattr(container, "__dict__", {})


def rebuilt(kind: type, keys: Collection[Any], items: Collection[Any]) -> Any:
    if kind in _MAPPINGS:
        return kind(zip(keys, items, strict=True))
    if issubclass(kind, _SEQUENCES):
        return getattr(kind, "_make", kind)([*items])
    record: Any = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    for key, item in zip(keys, items, strict=True):
        put(record, key, item)
    return record


def put(container: Any, key: Any, item: Any) -> None:
    if is_record(type(container)):
        object.__setattr__(container, key, item)
    elif type(container) is list:
        container[key : key + 1] = [item]
    else:
        container[key] = item


def remove(container: Any, key: Any) -> None:
    (object.__delattr__ if is_record(type(container)) else operator.delitem)(container, key)


class Flattened:
    """The operands of one call. `learnt` is what the function has turned out to need."""

    def __init__(self, learnt: Collection[tuple[Any, ...]]) -> None:
        self.learnt = learnt
        self.operands: list[Any] = []
        self.names: list[str] = []
        # By name, the arguments that have labels or were taken apart.
        self.sources: dict[str, Any] = {}
        # In the order in which their templates end.
        self.containers: list[Any] = []
        # The places among those of the ones that the function also captures.
        self.captured: list[int] = []
        # Whether all that is fixed is sure to stay as it is, so that the trace can be kept.
        self.is_constant = True
        # The large arrays that the function gets as they are, for NumPy to work on.
        self.left_to_numpy: list[str] = []

    def argument(self, value: Any, name: str) -> Template:
        operands, containers = len(self.operands), len(self.containers)
        found = self._take(value, name, 0)
        if len(self.operands) <= MAX_OPERANDS or isinstance(found, Operand):
            return found
        del self.operands[operands:], self.names[operands:], self.containers[containers:]
        role = _WHOLE.get(type(value))
        return self._operand(value, name, role) if role else self._fixed(value)

    def lesson(self, lesson: RetraceReason, *about: Any) -> tuple[Any, ...]:
        """Return a lesson as it is kept. That a scalar is fixed says nothing of an array."""
        if lesson is not RetraceReason.VALUE:
            return lesson, *about
        given = dict(zip(self.names, self.operands, strict=True)) | self.sources
        return lesson, about[0], bool(getattr(given.get(about[0]), "ndim", 0))

    def _take(self, value: Any, name: str, depth: int) -> Template:
        if type(value) is np.ndarray and value.dtype.kind in "biufc" and not (self.learnt or depth):
            return self._operand(value, name, Role.ARGUMENT)
        is_pinned = (RetraceReason.VALUE, name, bool(getattr(value, "ndim", 0))) in self.learnt
        # An item that is a bool is a flag, which the function may test with `is`.
        if is_pinned or depth > MAX_DEPTH or (depth and type(value) is bool):
            self.left_to_numpy += [name] * (_elements(value) >= LARGE)
            return self._fixed(value)
        if type(value) in _SEQUENCES and _holds_numbers(value):
            if not depth and (RetraceReason.ITEMS, name) not in self.learnt:
                return self._operand(value, name, _WHOLE[type(value)])
            if len(value) > _MAX_NUMBERS:
                return self._fixed(value)
        is_short = isinstance(value, _SEQUENCES) and len(value) <= _MAX_NUMBERS
        if not is_short and isinstance(found := reading.read(value, name), Column):
            self.sources[name] = value
            parts = (self._operand(each, name, _role(depth)) for each in pieces.operands_of(found))
            return Carried(name, found.form, label_of(value), tuple(parts))
        if not isinstance(value, tuple) and id(value) in (known := [*map(id, self.containers)]):
            return Again(known.index(id(value)))
        if (items := entries(value)) is not None:
            return self._nested(value, name, items, depth)
        if (columns := _columns(value)) is not None:
            keys = [
                n for n in (WHOLE_TABLE, *columns) if (RetraceReason.COLUMN, name, n) in self.learnt
            ]
            taken = tuple(self._column(value, name, key, depth) for key in keys)
            self.containers.append(value)
            self.sources[name] = value
            return Columns(
                name,
                type(value),
                label_of(value),
                value.dtype if isinstance(value, np.ndarray) else None,
                columns,
                tuple(keys),
                taken,
            )
        if not is_short and (_is_item(found) if depth else _is_operand(found)):
            if label := label_of(value):
                self.sources[name] = value
            found = value if has_own_operators(value.__class__) else found
            return self._operand(found, name, _role(depth))._replace(label=label)
        if not depth and is_short:
            return self._operand(value, name, Role.ARGUMENT)
        if type(value) in _EAGER_MAPPINGS and len(value) <= MAX_OPERANDS:
            self.left_to_numpy += [name] * any(_elements(n) >= LARGE for n in value.values())
        return self._fixed(value)

    def _nested(self, value: Any, name: str, items: dict[Any, Any], depth: int) -> Template:
        kind = type(value)
        if not is_constant(tuple(items)):
            return self._fixed(value)
        # The methods of a class may read what nothing watches.
        self.is_constant &= kind is SimpleNamespace or not (is_record(kind) and _has_methods(kind))
        fields = getattr(kind, "_fields", None) or (is_record(kind) and [*items])
        names = [f"{name}.{n}" for n in fields] if fields else [f"{name}[{n!r}]" for n in items]
        taken = (self._take(*each, depth + 1) for each in zip(items.values(), names, strict=True))
        found = Nested(
            name, kind, tuple(items), tuple(taken), not depth and isinstance(value, _SEQUENCES)
        )
        self.containers.append(value)
        return found

    def _column(self, table: Any, name: str, key: Any, depth: int) -> Template:
        if key is WHOLE_TABLE:
            is_whole = isinstance(table, np.ndarray) or frames.is_one_array(table)
            return self._operand(table, name, Role.ARGUMENT) if is_whole else Fixed(None, "")
        return self._take(table[key], f"{name}[{key!r}]", depth + 1)

    def _operand(self, value: Any, name: str, role: Role) -> Operand:
        self.operands.append(value)
        self.names.append(name)
        return Operand(name, role)

    def _fixed(self, value: Any) -> Fixed:
        if not is_constant(value := pinned(value)):
            self.is_constant = False
        return Fixed(value, repr(value) if self.is_constant else "")


def _role(depth: int) -> Role:
    return Role.ITEM if depth else Role.ARGUMENT


def operands_in(templates: Collection[Template]) -> Iterator[Operand]:
    for each in templates:
        if isinstance(each, Operand):
            yield each
        elif isinstance(each, Nested | Columns | Carried):
            yield from operands_in(each.items)


def fixed_in(templates: Collection[Template]) -> Iterator[Any]:
    """Yield what the function gets as it is, and the classes whose methods it may call."""
    for each in templates:
        if isinstance(each, Fixed):
            yield each.value
        elif isinstance(each, Nested | Columns):
            yield from (*[each.kind] * isinstance(each, Nested), *fixed_in(each.items))


def _elements(value: Any) -> int:
    shape = getattr(value, "shape", None)
    is_plain = isinstance(shape, tuple) and all(type(size) is int for size in shape)
    return int(np.prod(shape)) if is_plain and shape else 0


def _holds_numbers(sequence: Any) -> bool:
    """Say whether a list is one of numbers, or of such lists. A long one goes by its first item."""
    for _ in range(MAX_DEPTH):
        items = sequence if len(sequence) <= _MAX_NUMBERS else sequence[:1]
        if not all(
            isinstance(each, (numbers.Number, np.bool_, Dim, *_SEQUENCES)) for each in items
        ):
            return False
        if not items or type(sequence := items[0]) not in _SEQUENCES:
            break
    return True


def _columns(value: Any) -> tuple[Any, ...] | None:
    return value.dtype.names if isinstance(value, np.ndarray) else frames.names_of(value)


def _has_methods(kind: type) -> bool:
    generated = """__init__ __new__ __repr__ __eq__ __hash__ __lt__ __le__ __gt__ __ge__ __setattr__
        __delattr__ __getstate__ __setstate__ __getnewargs__ __post_init__ __replace__ _make
        _replace _asdict _fields _field_defaults"""
    fields = {*getattr(kind, "_fields", ()), *getattr(kind, "__dataclass_fields__", ())}
    own = (
        item
        for base in kind.__mro__
        if base.__module__ != "builtins"
        for item in vars(base).items()
    )
    return any(
        name not in fields
        and name not in generated.split()
        and (callable(value) or name[:2] != "__")
        for name, value in own
    )


def _is_operand(value: Any) -> bool:
    if isinstance(value, type):
        return False
    if isinstance(value, numbers.Number | list | tuple | Dim) or TE().recognises(value):
        return True
    return any(hasattr(value, n) for n in _ARRAY_PROTOCOLS) or place_of(value) > Place.GPU


def _is_item(value: Any) -> bool:
    """An item that no kernel could take, such as an array of strings, is the function's to use."""
    if type(value) in dtypes.WEAK_TYPES or TORCH_NUMBER.recognises(value):
        return True
    if not (_is_operand(value) and hasattr(value, "dtype")):
        return hasattr(value, "__dlpack__") and not hasattr(value, "dtype")
    try:
        return bool(dtypes.name_of(value.dtype))
    except DTypeError:
        return False
