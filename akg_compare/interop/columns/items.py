"""The values of a column that no kernel can read, as Python's objects, with nothing lost."""

import dataclasses
import datetime
import sys
from typing import Any

import numpy as np

from akg_compare.errors import DTypeError
from akg_compare.interop.columns import frames, reading
from akg_compare.interop.columns.column import Column, Foreign, Opaque

# One value of a column, as a Python object.
Item = Any
_EPOCH = datetime.datetime(1970, 1, 1)
# The extensions whose stored values say it all.
_PLAIN_EXTENSIONS = ("arrow.uuid", "arrow.json", "arrow.bool8")


@dataclasses.dataclass(frozen=True)
class FineTime:
    """One of Python's times, which end at microseconds, and the nanoseconds after it."""

    time: datetime.datetime | datetime.time | datetime.timedelta
    nanoseconds: int

    def __repr__(self) -> str:
        return f"{self.time} + {self.nanoseconds} ns"


def items_of(column: Foreign) -> list[Item] | None:
    """Return the values, with None for each null; or None if they are numbers or plain times."""
    found = reading.read(column, "a leaf")
    if isinstance(found, np.ndarray) and found.dtype.hasobject:
        return found.ravel().tolist()
    meaning = found.meaning if isinstance(found, Column) else None
    if not isinstance(meaning, Opaque) or meaning.has_values:
        return None
    library = frames.library_of(column)
    if library == "pandas" and hasattr(column.dtype, "pyarrow_dtype"):
        own: Foreign = getattr(column, "array", column)
        return _of_arrow(own.__arrow_array__())
    if library == "pandas" and getattr(column, "nlevels", 1) > 1:
        return column.to_list()
    if library == "pandas":
        return column.to_numpy(object, na_value=None).tolist()
    if library == "pyarrow":
        return [_of_scalar(column)] if hasattr(column, "as_py") else _of_arrow(column)
    if library == "polars":
        return _of_polars(column)
    if not hasattr(column, "__array__"):
        raise DTypeError(f"a {type(column).__name__} of {meaning.name} needs pyarrow")
    return np.ravel(column).tolist()


def exact(item: Item) -> Item:
    """Return NumPy's and pandas' times as `items_of` gives those of Arrow and Polars."""
    is_zoned = getattr(item, "tzinfo", None) is not None
    if frames.library_of(item) == "pandas" and hasattr(item, "asm8"):
        item = item.asm8
    if not isinstance(item, np.datetime64 | np.timedelta64) or np.isnat(item):
        return item
    if np.datetime_data(item.dtype) != ("ns", 1):
        own = item.item()
        if not isinstance(own, datetime.date | datetime.timedelta):
            return item
        if is_zoned and isinstance(own, datetime.datetime):
            return own.replace(tzinfo=datetime.UTC)
        return own
    return _time("duration" if item.dtype.kind == "m" else "date", item.item(), is_zoned)


def _time(kind: str, nanoseconds: int, is_zoned: bool) -> Item:
    whole, rest = divmod(nanoseconds, 1000)
    time: Item = datetime.timedelta(microseconds=whole)
    if kind != "duration":
        time = (_EPOCH + time).replace(tzinfo=datetime.UTC if is_zoned else None)
        time = time.time() if kind in ("time", "time64") else time
    return FineTime(time, rest) if rest else time


def _of_arrow(column: Foreign) -> list[Item]:
    is_exact = not any(mark in str(column.type) for mark in ("[ns", "extension<"))
    return column.to_pylist() if is_exact else [*map(_of_scalar, column)]


def _of_scalar(scalar: Foreign) -> Item:
    pa, kind = sys.modules["pyarrow"], scalar.type
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.StructScalar):
        return {name: _of_scalar(each) for name, each in scalar.items()}
    if isinstance(scalar, pa.MapScalar):
        return [tuple(each.values()) for each in _of_arrow(scalar.values)]
    if isinstance(scalar, pa.ListScalar):
        return _of_arrow(scalar.values)
    if isinstance(scalar, pa.DictionaryScalar | pa.UnionScalar | pa.RunEndEncodedScalar):
        return _of_scalar(scalar.value)
    if isinstance(scalar, pa.ExtensionScalar) and kind.extension_name not in _PLAIN_EXTENSIONS:
        # A period's frequency and an interval's closed side are in the type.
        is_pythons = isinstance(kind, pa.ExtensionType)
        own = kind.__arrow_ext_serialize__().decode(errors="replace") if is_pythons else str(kind)
        return kind.extension_name, own, _of_scalar(scalar.value)
    if getattr(kind, "unit", None) == "ns":
        return _time(str(kind).partition("[")[0], scalar.value, bool(getattr(kind, "tz", None)))
    return scalar.as_py()


def _of_polars(column: Foreign) -> list[Item]:
    pl, kind = sys.modules["polars"], column.dtype
    if not any(mark in str(kind) for mark in ("'ns'", "Time", "Extension")):
        return column.to_list()
    if isinstance(kind, pl.List | pl.Array):
        return [None if each is None else _of_polars(each) for each in column]
    if isinstance(kind, pl.Struct):
        names = column.struct.fields
        rows = zip(*(_of_polars(column.struct[n]) for n in range(len(names))), strict=True)
        own: list[Item] = [dict(zip(names, row, strict=True)) for row in rows]
    elif hasattr(kind, "ext_name"):
        own = [(kind.ext_name(), kind.ext_metadata(), n) for n in _of_polars(column.ext.storage())]
    elif kind.is_temporal():
        name, is_zoned = type(kind).__name__.lower(), bool(getattr(kind, "time_zone", None))
        own = [_time(name, n or 0, is_zoned) for n in column.to_physical()]
    elif kind.is_nested():
        return _of_polars(column.map.entries())
    else:
        return column.to_list()
    return [None if is_null else n for n, is_null in zip(own, column.is_null(), strict=True)]
