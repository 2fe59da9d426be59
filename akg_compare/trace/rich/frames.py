"""The traced value of a data frame or a structured array."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from akg_compare.interop.columns.column import blank
from akg_compare.interop.columns.labels import Named
from akg_compare.ir import nodes
from akg_compare.ir.nodes import Node
from akg_compare.trace.containers import (
    WHOLE_TABLE,
    Columns,
)
from akg_compare.trace.spellings import labels
from akg_compare.trace.tracing import LABELLED, Lesson, Trace
from akg_compare.trace.values import (
    Composite,
    Traced,
    array,
    call,
    fresh,
    lift,
    plain,
)


def _traced(value: Any) -> Traced:
    return value if isinstance(value, Traced) else array(value)


def row_numbers(column: Any) -> Traced:
    return fresh(nodes.position(lift(column), [0]))


class Table(Composite):
    """A data frame or a structured array. Only the columns that are read become operands."""

    __slots__ = ("_columns", "_is_changed", "_kept", "_template")

    def __init__(self, trace: Trace, template: Columns, columns: dict[Any, Any]) -> None:
        super().__init__(trace)
        self._template, self._columns, self._is_changed = template, columns, False
        self._label, self._labels = template.label, template.name if template.label else None
        # The table whose rows these are, and the mask that keeps them.
        self._kept: tuple[Table, Any] | None = None

    @property
    def _is_mixed(self) -> bool:
        """Whether it goes column by column when it is used whole."""
        return bool(self._is_changed or self._kept or self._column(WHOLE_TABLE) is None)

    def _all_names(self) -> list[Any]:
        missing = [key for key in self._names() if key not in self._columns]
        if missing and not self._kept:
            self._trace.ask(*((Lesson.COLUMN, self._template.name, key) for key in missing))
        return self._names()

    def _rows(self) -> Any:
        """Return the positions of its rows in the caller's table."""
        if self._kept:
            return self._kept[0]._rows()[self._kept[1]]
        first = self._first()
        # A column that its library works on is no operand.
        return row_numbers(
            getattr(first, "_values", first) if isinstance(first, Traced) else blank((len(first),))
        )

    @property
    def _node(self) -> Node:
        return lift(self[self._all_names()] if self._is_mixed else self._column(WHOLE_TABLE))

    def _column(self, key: Any) -> Any:
        if key not in self._columns and self._kept:
            self._columns[key] = self._kept[0]._column(key)[self._kept[1]]
        if key not in self._columns:
            self._trace.ask((Lesson.COLUMN, self._template.name, key))
        return self._columns[key]

    def _names(self) -> list[Any]:
        every = (
            *(self._kept[0]._names() if self._kept else self._template.columns),
            *self._columns,
        )
        return [key for key in dict.fromkeys(every) if key is not WHOLE_TABLE]

    def _is_name(self, key: Any) -> bool:
        if isinstance(key, str) and key not in self._names():
            raise KeyError(f"{self._template.name} has no column {key!r}; use {self._names()}")
        return isinstance(key, str | int) and key in self._names()

    def __getitem__(self, key: Any) -> Any:
        if self._is_name(key):
            return self._column(key)
        if type(key) is list and all(type(n) is not bool and self._is_name(n) for n in key):
            made = self._labelled(np.stack([_traced(self._column(each)) for each in key], -1))
            made._labels = Named(tuple(key))
            return made
        is_array = not isinstance(key, tuple) and (
            isinstance(key, list) or hasattr(key, "__array__")
        )
        mask = call(self._trace, "._taken", [key], {}) if is_array else None
        if mask is None or mask.ndim != 1 or mask.dtype != bool:
            self._refuse("rows")
        labels.meet([self, key], from_left=True)
        rows = Table(self._trace, self._template, {})
        rows._kept, rows._labels = (self, mask), None
        return rows

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, str):
            self._refuse("rows")
        if self._template.dtype is not None:
            self[key][...] = value
            return
        if not isinstance(value, str) and type(value).__module__.partition(".")[0] not in LABELLED:
            value = self._labelled(np.broadcast_to(_traced(value), (self._length(),)).copy())
        self._columns[key], self._is_changed = value, True

    def _labelled(self, made: Any) -> Any:
        made._label = self._label
        return made

    def _refuse(self, what: str) -> Any:
        self._trace.refuse(
            f"{self._template.name} is traced by its columns, so its {what} cannot be taken; "
            "write table['x'] for a column, and table[mask] for rows"
        )

    def _length(self) -> Any:
        return np.shape(self._first())[0]

    def _first(self) -> Any:
        known = (key for key in self._columns if key is not WHOLE_TABLE)
        return self._column(next(known, self._names()[0]))

    def __len__(self) -> int:
        self._trace.ask_for_overlay()
        return plain(self._length())

    def __iter__(self) -> Iterator[Any]:
        return self._refuse("items")

    def __contains__(self, key: Any) -> Any:
        return key in self._names()

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and self._template.dtype is not None:
            return self._template.dtype
        if name == "shape":
            columns = (len(self._names()),) * (self._template.dtype is None)
            return *np.shape(self._first()), *columns
        if name == "ndim":
            return 2 if self._template.dtype is None else np.ndim(self._first())
        if name.startswith("_") or name in ("dtype", "astype", "values", "to_numpy"):
            return super().__getattr__(name)
        if name in ("columns", "column_names"):
            return self._names()
        if name == "filter" and self._label != "pandas":
            return self.__getitem__
        return self._column(name) if name in self._names() else self._refuse(f".{name}")

    def _as_text(self, write: Callable[[Any], str]) -> str:
        return f"<traced table of {self._names()}>"
