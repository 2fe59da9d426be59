"""What a traced function returned or changed: flattened into nodes, and rebuilt at each call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DivisionByZeroError, ScalarOverflowError, TraceError
from akg_compare.frontend import containers, pytrees
from akg_compare.frontend.annotated import columns, nulls
from akg_compare.frontend.annotated import results as annotated
from akg_compare.frontend.annotated.frames import Table
from akg_compare.frontend.annotated.steps import as_annotated
from akg_compare.frontend.annotated.value import AnnotatedArray, valid_of, values_of
from akg_compare.frontend.arguments import Made
from akg_compare.frontend.captures import is_constant
from akg_compare.frontend.containers import Fixed
from akg_compare.frontend.dispatch.function import Results
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.spellings.numbers import Either
from akg_compare.frontend.stand_ins import Items
from akg_compare.frontend.tracing import Array, RetraceReason, Trace
from akg_compare.frontend.values import Number, Traced, is_python, lift
from akg_compare.interop.adapter import Place
from akg_compare.interop.columns import frames, labels
from akg_compare.interop.columns.column import Opaque
from akg_compare.interop.kinds import place_of
from akg_compare.interop.session import read
from akg_compare.interop.torch_tensors import local
from akg_compare.ir.nodes import Node, in_order

MAX_RESULTS = 256


class _Value(NamedTuple):
    number: int
    is_python: bool = False


class _Computed(NamedTuple):
    """A number that Python works out after the kernels. With no function, a mask picks one."""

    function: Callable[..., object] | None
    items: tuple[_Part, ...]


class _Given(NamedTuple):
    """An operand of the call, or one of its containers."""

    position: int
    is_container: bool


class _Annotated(NamedTuple):
    """Values with perhaps their mask of nulls, and what they mean."""

    values: _Part
    is_null: _Part | None
    kind: annotated.Kind


class _Rows(NamedTuple):
    """Some rows, or all, of what only its library can move: an argument by name, or a capture."""

    source: Array
    indices: _Part | None


class _Nested(NamedTuple):
    kind: type
    keys: tuple[Hashable, ...]
    items: tuple[_Part, ...]


_Part: TypeAlias = _Value | _Computed | _Given | _Annotated | _Rows | Fixed | _Nested
# A container's position, a key, and the item to set there, or None to remove it.
_Update: TypeAlias = tuple[int, Hashable, _Part | None]


class Outputs(NamedTuple):
    """What is returned, and the items that are set or removed: each by container and key."""

    returned: _Part
    updates: tuple[_Update, ...]
    meetings: tuple[labels.Meeting, ...] = ()

    def arrays(self) -> set[int]:
        """Return the numbers of the values that the caller gets as its own library's arrays."""
        parts = [self.returned, *(part for _, _, part in self.updates)]
        for part in parts:
            if isinstance(part, _Nested) or (isinstance(part, _Computed) and not part.function):
                parts += part.items
        return {part.number for part in parts if isinstance(part, _Value) and not part.is_python}

    def check_labels(self, flat: containers.Flattened) -> None:
        for each in self.meetings:
            each.check(flat.sources)

    def made(self, values: Sequence[Array], flat: containers.Flattened) -> PyTree:
        """Set those items in the call's containers, and return what the function would."""
        operands, given = flat.operands, flat.containers

        def make(part: _Part) -> PyTree:
            if isinstance(part, _Value):
                return _as_python(values[part.number]) if part.is_python else values[part.number]
            if isinstance(part, _Given):
                return (given if part.is_container else operands)[part.position]
            if isinstance(part, _Nested):
                return pytrees.rebuilt(part.kind, part.keys, [*map(make, part.items)])
            if isinstance(part, _Computed):
                if part.function:
                    return _evaluated(part.function, [*map(make, part.items)])
                return make(part.items[1 if _as_python(make(part.items[0])) else 2])
            if isinstance(part, _Annotated):
                is_null = part.is_null and make(part.is_null)
                return annotated.made(make(part.values), is_null, part.kind)
            if isinstance(part, _Rows):
                whole = flat.sources[part.source] if isinstance(part.source, str) else part.source
                if not part.indices:
                    return whole
                return frames.rows_at(whole, annotated.made(make(part.indices)))
            return part.value

        for position, key, part in self.updates:
            if part is None:
                pytrees.remove(given[position], key)
            else:
                pytrees.put(given[position], key, make(part))
        return make(self.returned)


def _evaluated(function: Callable[..., object], operands: list[Array]) -> object:
    numbers = [*map(_as_python, operands)]
    try:
        return function(*numbers)
    except ZeroDivisionError:
        raise DivisionByZeroError(f"the Python numbers {numbers} divide by zero") from None
    except (OverflowError, ValueError) as error:
        raise ScalarOverflowError(f"{error}; test the value with np.isfinite first") from None


def _as_python(value: Array) -> Array:
    if type(value) in dtypes.WEAK_TYPES:
        return value
    place = place_of(value := local(value))
    return value if place > Place.GPU else read(value) if place is Place.GPU else value.item()


class _Flattener:
    def __init__(self, trace: Trace, given: Sequence[Made]) -> None:
        self._trace, self._given = trace, given
        self.nodes: list[Node] = []
        changed = {each.position for each in trace.storages if each.node is not each.first}
        self.written = [at for at, *_ in trace.facts.access if at in changed]

    def part(self, value: PyTree, depth: int = 0, is_flat: bool = True) -> _Part:
        """`is_flat` holds for a lone result and the items of a tuple, which a kernel must give."""
        if not self._trace.is_staged and len(self.nodes) < MAX_RESULTS // 2:
            if isinstance(value, Either):
                pair = (self.part(each, depth, False) for each in value._choices)
                return _Computed(None, (self.part(value._mask_of_first), *pair))
            if isinstance(value, Number) and value._recipe:
                function, operands = value._recipe
                return _Computed(function, tuple(self.part(n, depth, False) for n in operands))
        for position, each in enumerate(self._given):
            if value is each.given and not (
                self._trace.facts.is_compiled or isinstance(value, Items)
            ):
                return _Given(position, True)
        if type(value) is Traced and not value._path and value._storage.position in self.written:
            return _Given(value._storage.position or 0, False)
        value = value._items if isinstance(value, Items) and depth else value
        if isinstance(value, Table) and value._kept:
            if value._is_changed or value._kept[0]._is_changed:
                raise TraceError(
                    "the rows of a changed table are returned; return a dict of columns"
                )
            return _Rows(value._template.name, self.part(value._rows()))
        picked = value._all_columns() if isinstance(value, Table) and value._picked else ()
        if len({lift(values_of(each)).dtype for each in picked}) > 1:
            raise TraceError(
                "columns of several dtypes are returned, which one array would convert; return a "
                "dict of columns"
            )
        is_container = isinstance(value, Items) or pytrees.entries(value) is not None
        value = value if is_container else as_annotated(value)
        if isinstance(value, AnnotatedArray):
            return self._annotated(value)
        is_number = type(value) in dtypes.WEAK_TYPES or isinstance(value, np.generic)
        if isinstance(value, Traced) or (is_flat if is_number else hasattr(value, "__array__")):
            self.nodes.append(lift(value, "a result"))
            is_own = type(value) is not Either and is_python(value)
            is_own &= isinstance(value, Number) or not (is_flat and self._trace.is_staged)
            return _Value(len(self.nodes) - 1, is_own)
        items = pytrees.entries(value)
        if items is None and is_constant(value):
            return Fixed(value, "")
        if items is None or depth >= containers.MAX_DEPTH:
            raise TraceError(
                f"a {type(value).__name__} is returned; return arrays and numbers, in dicts, "
                f"lists, tuples and dataclasses nested up to {containers.MAX_DEPTH} deep"
            )
        is_flat = not depth and isinstance(value, tuple)
        parts = (self.part(each, depth + 1, is_flat) for each in items.values())
        return _Nested(type(value), tuple(items), tuple(parts))

    def _annotated(self, value: AnnotatedArray) -> _Part:
        if isinstance(value._meaning, Opaque):
            source, rows = value._source or value._refuse("a result")
            return _Rows(source, None if rows is None else self.part(rows))
        kind, value = annotated.kind_of(value), columns.returned(value)
        values = self.part(values_of(nulls.filled(value)))
        is_null = None if valid_of(value) is None else self.part(~nulls.validity(value))
        is_plain = is_null is None and kind == annotated.Kind()
        return values if is_plain else _Annotated(values, is_null, kind)

    def _item(self, value: PyTree) -> _Part:
        """An operand that only moves within the containers stays the caller's own object."""
        own = value._storage if type(value) is Traced and not value._path else None
        if own and own.position is not None and own.node is own.first:
            return _Given(own.position, False)
        return self.part(value, 1, False)

    def updates(self) -> list[_Update]:
        found: list[_Update] = []
        for position, (name, _, holder, before) in enumerate(self._given):
            now = pytrees.entries(holder) or {}
            is_reordered = [n for n in now if n in before] != [n for n in before if n in now]
            if is_reordered and isinstance(holder, dict):
                self._trace.ask((RetraceReason.VALUE, name))
            removed, changed = pytrees.changes(before, now)
            found += [(position, key, None) for key in removed]
            found += [(position, key, self._item(now[key])) for key in changed]
        return found


def results_of(trace: Trace, returned: PyTree, given: Sequence[Made]) -> Results:
    """Return the nodes that a call must compute: its results, then the arguments that it writes."""
    found = _Flattener(trace, given)
    outcome = Outputs(found.part(returned), tuple(found.updates()), (*trace.meetings.values(),))
    nodes = [*found.nodes, *(trace.storages[position].node for position in found.written)]
    if not 0 < len(nodes) <= MAX_RESULTS:
        kind = getattr(returned, "_kind", type(returned)).__name__
        raise TraceError(
            f"the function returned a {kind} with {len(nodes)} arrays or numbers that it "
            f"computes; return a value, or a container of up to {MAX_RESULTS}"
        )
    for needed in filter(trace.unknown.__contains__, in_order(nodes) if trace.unknown else ()):
        trace.refusal = TraceError(trace.unknown[needed][1])
        trace.ask(trace.unknown[needed][0])
    flat = tuple(map(_Value, range(len(nodes))))
    # A tuple is never written in place, which would come before the labels are checked.
    is_tuple = (
        len(nodes) > 1
        or bool(trace.meetings)
        or (bool(found.nodes) and not isinstance(outcome.returned, _Value))
    )
    plain = _Nested(tuple, tuple(range(len(nodes))), flat) if is_tuple else flat[0]
    is_plain = not found.written and repr(outcome) == repr(Outputs(plain, ()))
    rest = None if is_plain else outcome, tuple(found.written), tuple(trace.guards.values())
    return Results(nodes, is_tuple, trace.captured, *rest)
