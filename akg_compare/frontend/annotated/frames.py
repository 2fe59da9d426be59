"""The traced value of a data frame or a structured array."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from akg_compare.frontend.annotated import alignment, conversions
from akg_compare.frontend.annotated.conversions import as_key, as_numpy, bare, labelled
from akg_compare.frontend.annotated.value import (
    AnnotatedArray,
    NotImitatedError,
    NullableScalar,
    carrying,
    decline,
    meaning_of,
    valid_of,
    values_of,
)
from akg_compare.frontend.containers import WHOLE_TABLE, Columns
from akg_compare.frontend.spellings.common import dtype_of, rank_of, spread
from akg_compare.frontend.tracing import RetraceReason, Trace
from akg_compare.frontend.values import Composite, Traced, array, call, fresh, lift, plain
from akg_compare.interop.columns.column import Opaque, blank
from akg_compare.interop.columns.labels import Named
from akg_compare.interop.columns.libraries import Label, label_of
from akg_compare.ir import nodes
from akg_compare.ir.nodes import Node

_OF_PANDAS = (Label.FRAME, Label.MIXED_FRAME)
_CONVERTED = (Label.SERIES, Label.POLARS, Label.ARROW_CHUNKS, Label.ARROW)


def _plain_dtype(column: Any) -> str:
    if not isinstance(column, Traced) and label_of(column) == Label.SERIES:
        return str(column.dtype) if column.dtype.kind in "biufc" else ""
    is_plain = isinstance(column, AnnotatedArray) and column._label == Label.SERIES
    return dtype_of(column._values) if is_plain and not column._meaning else ""


def _is_readable(column: object) -> bool:
    """Text that was assigned as a string or an array is a Series only after the call."""
    return isinstance(column, Traced) or hasattr(column, "iloc")


def row_numbers(column: object) -> Traced:
    return fresh(nodes.position(lift(column), [0]))


def columns_of(value: object) -> list[Traced]:
    return value._all_columns() if isinstance(value, Table) else []


class Table(Composite):
    """A data frame or a structured array. Only the columns that are read become operands."""

    __slots__ = ("_columns", "_is_changed", "_is_shared", "_kept", "_picked", "_template")

    def __init__(self, trace: Trace, template: Columns, columns: dict[Hashable, Any]) -> None:
        super().__init__(trace)
        self._template, self._columns, self._is_changed = template, columns, False
        self._label = template.label
        self._labels = alignment.axes(template.name, template.label, 2)
        # The table whose rows these are, and the mask that keeps them.
        self._kept: tuple[Table, Traced] | None = None
        # The names of its columns, if it has only some of the caller's.
        self._picked: list[Hashable] | None = None

    @property
    def _is_mixed(self) -> bool:
        """Whether it goes column by column when it is used whole."""
        return bool(self._is_changed or self._kept or self._column(WHOLE_TABLE) is None)

    def _all_names(self) -> list[Hashable]:
        missing = [key for key in self._names() if key not in self._columns]
        if missing and not self._kept:
            self._trace.ask(*((RetraceReason.COLUMN, self._template.name, key) for key in missing))
        return self._names()

    def _rows(self) -> Traced:
        """Return the positions of its rows in the caller's table."""
        if self._kept:
            return self._kept[0]._rows()[self._kept[1]]
        first = self._first()
        # A column that stays with its library has a length, but no node.
        return row_numbers(values_of(first) if isinstance(first, Traced) else blank((len(first),)))

    @property
    def _node(self) -> Node:
        if not self._is_mixed:
            return lift(self._column(WHOLE_TABLE))
        return lift(np.stack([*map(bare, self._all_columns())], -1))

    def _all_columns(self) -> list[Traced]:
        return [call(self._trace, "._column", [self._column(n)], {}) for n in self._all_names()]

    def _whole(self) -> Traced:
        """Return a frame of one dtype as one array, with its labels."""
        return labelled(fresh(self._node), self._label, self._labels)

    def _as_numpy(self) -> Traced:
        if not self._is_mixed:
            return conversions.locked(self._column(WHOLE_TABLE))
        columns = self._all_columns()
        is_plain = all(n._label in _CONVERTED and not meaning_of(n) for n in columns)
        if not is_plain or len({dtype_of(n._values) == "bool" for n in columns}) > 1:
            decline("for these dtypes")
        return conversions.locked(np.stack([*map(as_numpy, columns)], -1))

    def _model(self) -> object:
        """Return an empty table of its type, with its columns."""
        kind: Any = self._template.kind
        empty: dict[Hashable, list[object]] = {name: [] for name in self._names()}
        if self._template.dtype is not None:
            return np.zeros(1, self._template.dtype).view(kind)
        return kind.from_pydict(empty) if self._label == Label.ARROW_TABLE else kind(empty)

    def _column(self, key: Hashable) -> Any:
        if key not in self._columns and self._kept:
            whole, mask = self._kept
            self._columns[key] = conversions.rows(whole._column(key), mask)
        if key not in self._columns:
            self._trace.ask((RetraceReason.COLUMN, self._template.name, key))
        own = self._columns[key]
        if self._label not in _OF_PANDAS or key is WHOLE_TABLE:
            return own
        if not _is_readable(own):
            self._trace.refuse(
                f"the text that was assigned to column {key!r} is not read back; use the value "
                "itself, or assign it before the call"
            )
        # Since version 3, a write to a frame's column reaches only the object that it is made on.
        is_view = int(sys.modules["pandas"].__version__.partition(".")[0]) < 3
        if not isinstance(own, AnnotatedArray):
            return own.copy(deep=is_view) if label_of(own) else own
        return labelled(own, own._label, self._labels[:1], is_view)

    def _names(self) -> list[Hashable]:
        given = self._kept[0]._names() if self._kept else self._picked or self._template.columns
        return [key for key in dict.fromkeys((*given, *self._columns)) if key is not WHOLE_TABLE]

    def _is_name(self, key: Hashable) -> bool:
        if isinstance(key, str) and key not in self._names():
            raise KeyError(f"{self._template.name} has no column {key!r}; use {self._names()}")
        return isinstance(key, str | int | np.integer) and key in self._names()

    def __getitem__(self, key: Any) -> Any:
        if self._label in _OF_PANDAS and isinstance(key, sys.modules["pandas"].Index):
            key = key.tolist()
        if self._is_name(key):
            return self._column(key)
        if type(key) is list and key and all(type(n) is not bool and self._is_name(n) for n in key):
            return self._with_columns(key)
        rows = self._filter(key)
        # Polars takes a mask for one of columns, and raises unless it has a flag for each.
        length = self._length() if self._label == Label.POLARS_FRAME else None
        if getattr(length, "_has_value", True) and length == len(self._names()):
            self._trace.refuse(
                f"{self._template.name} has as many rows as columns, so Polars would take this "
                "mask for one of columns; write table.filter(mask)"
            )
        return rows

    def _with_columns(self, names: list[Hashable]) -> Traced:
        if not self._label or len(set(names)) < len(names):
            self._refuse("fields as one array")
        made = Table(self._trace, self._template, {name: self._column(name) for name in names})
        made._picked, made._labels = names, self._labels
        made._note_change()
        return made

    def _note_change(self) -> None:
        """A frame of pandas is one array only while all its columns have one plain dtype."""
        self._is_changed = True
        self._labels = self._labels[0], alignment.Axis(Named(tuple(self._names())), 1)
        if self._label in _OF_PANDAS:
            found = {_plain_dtype(self._columns.get(name)) for name in self._names()}
            self._label = Label.FRAME if len(found) == 1 and all(found) else Label.MIXED_FRAME

    def _filter(self, key: object) -> Table:
        is_array = isinstance(key, list) or hasattr(key, "__array__")
        given = call(self._trace, "._column", [key], {}) if is_array else None
        try:
            mask = None if given is None else as_key(given, self._label)
        except NotImitatedError:
            mask = None
        if not conversions.is_row_mask(mask):
            self._refuse("rows")
        alignment.meet([self, given], from_left=True)
        # The rows are a copy, which a later write to this table does not reach.
        whole = Table(self._trace, self._template, dict(self._columns))
        whole._is_changed, whole._kept, whole._picked = self._is_changed, self._kept, self._picked
        whole._label, whole._labels = self._label, self._labels
        rows = Table(self._trace, self._template, {})
        rows._kept, rows._label = (whole, fresh(lift(mask))), self._label
        rows._labels = alignment.kept(self._labels, lift(mask))
        return rows

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, str):
            self._refuse("rows")
        if self._template.dtype is not None:
            self[key][...] = value
            return
        if self._label not in _OF_PANDAS:
            self._trace.refuse(f"{self._label} takes no new column in place; return the values")
        given = value if isinstance(value, str) else call(self._trace, "._column", [value], {})
        is_text = isinstance(meaning_of(given), Opaque) and not isinstance(value, Traced)
        own = value if is_text or isinstance(value, str) else self._assigned(given)
        if isinstance(value, sys.modules["pandas"].Series) and not isinstance(value, Traced):
            # It stays pandas' own, for the steps that only pandas has.
            alignment.meet([given, self], from_left=True)
            own = value.copy().rename(key)
        self._columns[key] = own
        self._note_change()

    def __delitem__(self, key: Hashable) -> None:
        self._trace.refuse("a column cannot be deleted; drop it before or after the call")

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            self._trace.refuse(f"setting .{name} cannot be traced; write table[{name!r}] = values")
        super().__setattr__(name, value)

    def _assigned(self, value: Traced) -> Traced:
        value = value._settled() if isinstance(value, NullableScalar) else value
        meaning, own = meaning_of(value), values_of(value)
        is_plain = value._label in ("", Label.SERIES) and valid_of(value) is None
        if not is_plain or rank_of(own) > 1 or (meaning and not hasattr(meaning, "dtype")):
            self._trace.refuse(
                "only a plain array, a number or a Series of NumPy's dtypes is assigned to a "
                "frame; return the values, and assign them after the call"
            )
        alignment.meet([value, self], from_left=True)
        if self._kept and not rank_of(own):
            own = spread(array(own), self._rows())
        elif not value._labels:
            own = np.broadcast_to(array(own), (self._length(),))
        return labelled(carrying(own, None, meaning), Label.SERIES, self._labels[:1])

    def _refuse(self, what: str) -> NoReturn:
        self._trace.refuse(
            f"{self._template.name} is traced by its columns, so its {what} cannot be taken; "
            "write table['x'] for a column, and table[mask] for rows"
        )

    def _length(self) -> Traced:
        return np.shape(values_of(self._first()))[0]

    def _first(self) -> Any:
        known = (k for k, n in self._columns.items() if k is not WHOLE_TABLE and _is_readable(n))
        return self._column(next(known, self._names()[0]))

    def __len__(self) -> int:
        self._trace.ask_for_overlay()
        return plain(self._length())

    def __iter__(self) -> Iterator[Traced]:
        self._refuse("items")

    def __contains__(self, key: Hashable) -> Any:
        return key in self._names()

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and self._template.dtype is not None:
            return self._template.dtype
        if name == "shape":
            columns = (len(self._names()),) * (self._template.dtype is None)
            return *np.shape(self._first()), *columns
        if name == "ndim":
            return 2 if self._template.dtype is None else np.ndim(self._first())
        if name.startswith("_"):
            return super().__getattr__(name)
        if name == "columns" and self._label in _OF_PANDAS:
            return sys.modules["pandas"].Index(self._names())
        if name == "columns" and self._label == Label.ARROW_TABLE:
            return [*map(self._column, self._all_names())]
        if name in ("columns", "column_names"):
            return self._names()
        if name == "filter" and self._label not in _OF_PANDAS:
            return self._filter
        if name in self._names() and not hasattr(self._template.kind, name):
            return self._column(name)
        return super().__getattr__(name) if self._label else self._refuse(f".{name}")

    def _as_text(self, write: Callable[[object], str]) -> str:
        return f"<traced table of {self._names()}>"
