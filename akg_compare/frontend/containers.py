"""Flattens a call's arguments into operands, and templates that say where each one was."""

from __future__ import annotations

import collections
import enum
import numbers
from collections.abc import Collection, Hashable, Iterator
from types import MappingProxyType, SimpleNamespace
from typing import NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.frontend.captures import is_constant
from akg_compare.frontend.dispatch import pieces
from akg_compare.frontend.origins import called
from akg_compare.frontend.pytrees import SEQUENCES, Entries, PyTree, entries, is_record
from akg_compare.frontend.tracing import LARGE, Array, Hint, RetraceReason, has_own_operators
from akg_compare.interop.adapter import Place
from akg_compare.interop.columns import frames, reading
from akg_compare.interop.columns.column import Column, ColumnForm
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
_EAGER_MAPPINGS = (collections.defaultdict, collections.UserDict, MappingProxyType)
# The key of a table's column that stands for all of it, as one array.
WHOLE_TABLE = ...


class Role(enum.Enum):
    ARGUMENT, LIST, TUPLE, ITEM = enum.auto(), enum.auto(), enum.auto(), enum.auto()


_WHOLE: dict[type, Role] = {list: Role.LIST, tuple: Role.TUPLE}


class Leaf(NamedTuple):
    """An operand."""

    name: str
    role: Role
    # Its library, if that has labels.
    label: str = ""


class Carried(NamedTuple):
    """An operand that carries more than numbers, as the plain ones that it is made of."""

    name: str
    form: ColumnForm
    label: str
    items: tuple[Leaf, ...]


class Fixed(NamedTuple):
    """A static value: the function gets it as it is."""

    value: PyTree
    # Tells apart values that compare equal, such as 1 and True.
    text: str


class Nested(NamedTuple):
    """A dict, a list, a tuple or a dataclass."""

    name: str
    kind: type
    keys: tuple[Hashable, ...]
    items: tuple[Template, ...]
    # Whether it may also be used whole, as one array.
    is_array: bool


class Columns(NamedTuple):
    """A data frame or a structured array, with those of its columns that the function reads."""

    name: str
    kind: type
    label: str
    # That of a structured array.
    dtype: np.dtype[np.void] | None
    columns: tuple[Hashable, ...]
    keys: tuple[Hashable, ...]
    items: tuple[Template, ...]


class Again(NamedTuple):
    """A container that the call has had before, by its place among those."""

    position: int


Template = Leaf | Fixed | Nested | Columns | Again | Carried


class Flattened:
    """The operands of one call. `hints` say what earlier traces have needed."""

    def __init__(self, hints: Collection[Hint]) -> None:
        self.hints = hints
        self.operands: list[Array] = []
        self.names: list[str] = []
        # By name, the arguments that have labels or were taken apart.
        self.sources: dict[str, Array] = {}
        # In the order in which their templates end.
        self.containers: list[PyTree] = []
        # The places among those of the ones that the function also captures.
        self.captured: list[int] = []
        # Whether all that is fixed is sure to stay as it is, so that the trace can be kept.
        self.is_constant = True
        # If not, the first argument that has what may change, and its class.
        self.varying = ""
        # The large arrays that the function gets as they are, for NumPy to work on.
        self.left_to_numpy: list[str] = []

    def argument(self, value: PyTree, name: str) -> Template:
        operands, containers = len(self.operands), len(self.containers)
        found = self._take(value, name, 0)
        if not (self.is_constant or self.varying):
            self.varying = called(name, value)
        if len(self.operands) <= MAX_OPERANDS or isinstance(found, Leaf):
            return found
        del self.operands[operands:], self.names[operands:], self.containers[containers:]
        role = _WHOLE.get(type(value))
        return self._operand(value, name, role) if role else self._fixed(value)

    def qualified(self, hint: Hint) -> Hint:
        """Return a hint as it is kept: that a scalar must be fixed says nothing of an array."""
        if not isinstance(hint, tuple) or hint[0] is not RetraceReason.VALUE:
            return hint
        given = dict(zip(self.names, self.operands, strict=True)) | self.sources
        return *hint, bool(getattr(given.get(hint[1]), "ndim", 0))

    def _take(self, value: PyTree, name: str, depth: int) -> Template:
        if type(value) is np.ndarray and value.dtype.kind in "biufc" and not (self.hints or depth):
            return self._operand(value, name, Role.ARGUMENT)
        is_pinned = (RetraceReason.VALUE, name, bool(getattr(value, "ndim", 0))) in self.hints
        # An item that is a bool is a flag, which the function may test with `is`.
        if is_pinned or depth > MAX_DEPTH or (depth and type(value) is bool):
            self.left_to_numpy += [name] * (_elements(value) >= LARGE)
            return self._fixed(value)
        if type(value) in SEQUENCES and _holds_numbers(value):
            if not depth and (RetraceReason.ITEMS, name) not in self.hints:
                return self._operand(value, name, _WHOLE[type(value)])
            if len(value) > _MAX_NUMBERS:
                return self._fixed(value)
        is_short = isinstance(value, SEQUENCES) and len(value) <= _MAX_NUMBERS
        if not is_short and isinstance(found := reading.read(value, name), Column):
            self.sources[name] = value
            parts = (self._operand(each, name, _role(depth)) for each in pieces.operands_of(found))
            return Carried(name, found.form, label_of(value), tuple(parts))
        if not isinstance(value, tuple) and id(value) in (known := [*map(id, self.containers)]):
            return Again(known.index(id(value)))
        if (items := entries(value)) is not None:
            return self._nested(value, name, items, depth)
        if (columns := _columns(value)) is not None:
            every = (WHOLE_TABLE, *columns)
            keys = tuple(n for n in every if (RetraceReason.COLUMN, name, n) in self.hints)
            taken = tuple(self._column(value, name, key, depth) for key in keys)
            self.containers.append(value)
            self.sources[name] = value
            dtype = value.dtype if isinstance(value, np.ndarray) else None
            return Columns(name, type(value), label_of(value), dtype, columns, keys, taken)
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

    def _nested(self, value: PyTree, name: str, items: Entries, depth: int) -> Template:
        kind = type(value)
        if not is_constant(tuple(items)):
            return self._fixed(value)
        # The methods of a class may read what nothing watches.
        self.is_constant &= kind is SimpleNamespace or not (is_record(kind) and _has_methods(kind))
        fields = getattr(kind, "_fields", None) or (is_record(kind) and [*items])
        names = [f"{name}.{n}" for n in fields] if fields else [f"{name}[{n!r}]" for n in items]
        taken = [self._take(*each, depth + 1) for each in zip(items.values(), names, strict=True)]
        self.containers.append(value)
        is_array = not depth and isinstance(value, SEQUENCES)
        return Nested(name, kind, tuple(items), tuple(taken), is_array)

    def _column(self, table: Array, name: str, key: Hashable, depth: int) -> Template:
        if key is WHOLE_TABLE:
            is_whole = isinstance(table, np.ndarray) or frames.is_one_array(table)
            return self._operand(table, name, Role.ARGUMENT) if is_whole else Fixed(None, "")
        return self._take(table[key], f"{name}[{key!r}]", depth + 1)

    def _operand(self, value: PyTree, name: str, role: Role) -> Leaf:
        self.operands.append(value)
        self.names.append(name)
        return Leaf(name, role)

    def _fixed(self, value: PyTree) -> Fixed:
        if not is_constant(value := pinned(value)):
            self.is_constant = False
        return Fixed(value, repr(value) if self.is_constant else "")


def _role(depth: int) -> Role:
    return Role.ITEM if depth else Role.ARGUMENT


def operands_in(templates: Collection[Template]) -> Iterator[Leaf]:
    for each in templates:
        if isinstance(each, Leaf):
            yield each
        elif isinstance(each, Nested | Columns | Carried):
            yield from operands_in(each.items)


def fixed_in(templates: Collection[Template]) -> Iterator[object]:
    """Yield what the function gets as it is, and the classes whose methods it may call."""
    for each in templates:
        if isinstance(each, Fixed):
            yield each.value
        if isinstance(each, Nested):
            yield each.kind
        if isinstance(each, Nested | Columns):
            yield from fixed_in(each.items)


def _elements(value: PyTree) -> int:
    shape = getattr(value, "shape", None)
    is_plain = isinstance(shape, tuple) and all(type(size) is int for size in shape)
    return int(np.prod(shape)) if is_plain and shape else 0


def _holds_numbers(sequence: PyTree) -> bool:
    """Say whether a list is one of numbers, or of such lists. A long one goes by its first item."""
    for _ in range(MAX_DEPTH):
        items = sequence if len(sequence) <= _MAX_NUMBERS else sequence[:1]
        if not all(isinstance(each, (numbers.Number, np.bool_, Dim, *SEQUENCES)) for each in items):
            return False
        if not items or type(sequence := items[0]) not in SEQUENCES:
            break
    return True


def _columns(value: PyTree) -> tuple[Hashable, ...] | None:
    return value.dtype.names if isinstance(value, np.ndarray) else frames.names_of(value)


def _has_methods(kind: type) -> bool:
    generated = """__init__ __new__ __repr__ __eq__ __hash__ __lt__ __le__ __gt__ __ge__ __setattr__
        __delattr__ __getstate__ __setstate__ __getnewargs__ __post_init__ __replace__ _make
        _replace _asdict _fields _field_defaults"""
    fields = {*getattr(kind, "_fields", ()), *getattr(kind, "__dataclass_fields__", ())}
    ignored = fields | set(generated.split())
    bases = (vars(base) for base in kind.__mro__ if base.__module__ != "builtins")
    own = ((name, value) for base in bases for name, value in base.items() if name not in ignored)
    return any(callable(value) or name[:2] != "__" for name, value in own)


def _is_operand(value: PyTree) -> bool:
    if isinstance(value, type):
        return False
    if isinstance(value, numbers.Number | list | tuple | Dim) or TE().recognises(value):
        return True
    return any(hasattr(value, n) for n in _ARRAY_PROTOCOLS) or place_of(value) > Place.GPU


def _is_item(value: PyTree) -> bool:
    """An item that no kernel could take, such as an array of strings, is the function's to use."""
    if type(value) in dtypes.WEAK_TYPES or TORCH_NUMBER.recognises(value):
        return True
    if not (_is_operand(value) and hasattr(value, "dtype")):
        return hasattr(value, "__dlpack__") and not hasattr(value, "dtype")
    try:
        return bool(dtypes.name_of(value.dtype))
    except DTypeError:
        return False
