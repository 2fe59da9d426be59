"""Reads any column that speaks the Arrow C data interface, with no copy."""

from importlib.util import find_spec

import numpy as np

from akg_compare import versions
from akg_compare.errors import DTypeError
from akg_compare.forks import no_fork
from akg_compare.interop.adapter import Array
from akg_compare.interop.columns.column import (
    Bitmap,
    Chunk,
    Column,
    Foreign,
    Reading,
    Time,
    Zone,
    blank,
    categorical,
    opaque,
)

# By the interface's format strings.
_NUMBERS = {"c": "i1", "s": "i2", "i": "i4", "l": "i8", "e": "f2", "f": "f4", "g": "f8"}
_NUMBERS |= {"C": "u1", "S": "u2", "I": "u4", "L": "u8"}
_BYTE = np.dtype(np.uint8)
_UNITS = {"s": "s", "m": "ms", "u": "us", "n": "ns"}
_TIMES = {"tdD": ("i4", "M8[D]"), "tdm": ("i8", "M8[ms]")}
_TIMES |= {f"ts{key}": ("i8", f"M8[{unit}]") for key, unit in _UNITS.items()}
_TIMES |= {f"tD{key}": ("i8", f"m8[{unit}]") for key, unit in _UNITS.items()}
_OTHERS = {"u": "string", "U": "string", "vu": "string", "d": "decimal"}
_OTHERS |= {"z": "binary", "Z": "binary", "vz": "binary", "w": "binary", "tt": "time of day"}


def read(value: Foreign, name: str) -> Reading:
    """Return a `Column`, or a plain array if it has only numbers."""
    with no_fork:
        if not find_spec("nanoarrow"):
            return _without_extra(value, name)
        import nanoarrow
    if versions.is_too_old("nanoarrow"):
        return _without_extra(value, name)
    stream = nanoarrow.c_array_stream(value)
    schema, chunks = stream.get_schema(), [each for each in stream if each.length]
    code, _, zone = schema.format.partition(":")
    shape = (sum(each.length for each in chunks),)
    if schema.dictionary is not None:
        return _categories(schema, chunks, shape)
    if code == "n":
        return Column([Chunk(blank(shape), None, np.broadcast_to(True, shape))])
    if code == "+w" and not any(map(_has_nulls, chunks)) and _is_numeric(rows := np.asarray(value)):
        return rows
    extension = dict(schema.metadata or {}).get(b"ARROW:extension:name")
    if extension == b"pandas.period":
        return opaque("period", shape)
    if code not in (*_NUMBERS, *_TIMES, "b"):
        kind = _OTHERS.get(code) or _OTHERS.get(code[:2]) or getattr(value, "dtype", "nested")
        return opaque(str(kind), shape)
    stored, time = _TIMES.get(code) or (_NUMBERS.get(code, "?"), None)
    views = [each.view() for each in chunks]
    has_nulls = any(each.null_count for each in views)
    parts = [_chunk(each, np.dtype(stored), has_nulls) for each in views]
    parts = parts or [Chunk(np.empty(0, stored))]
    if extension == b"arrow.bool8":
        parts = [each._replace(values=each.values != 0) for each in parts]
    if len(parts) == 1 and not (has_nulls or time or parts[0].packed):
        return parts[0].values
    return Column(parts, Time(np.dtype(time), Zone.of(zone)) if time else None)


def _chunk(view: Foreign, dtype: np.dtype[np.generic], has_nulls: bool) -> Chunk:
    start, length = view.offset, view.length

    def bits(buffer: int) -> Bitmap:
        count = (start % 8 + length + 7) // 8
        return Bitmap(np.frombuffer(view.buffer(buffer), _BYTE, count, start // 8), start % 8)

    valid = bits(0) if view.null_count else None
    if has_nulls and not valid:
        valid = Bitmap(np.broadcast_to(np.uint8(255), ((length + 7) // 8,)), 0)
    if dtype.kind == "b":
        return Chunk(blank((length,)), bits(1), valid)
    return Chunk(np.frombuffer(view.buffer(1), dtype, length, start * dtype.itemsize), None, valid)


def _has_nulls(chunk: Foreign) -> bool:
    return bool(chunk.null_count) or any(map(_has_nulls, chunk.children))


def _is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biufc"


def _categories(schema: Foreign, chunks: list[Foreign], shape: tuple[int, ...]) -> Column:
    """Categories that are numbers, and have no order of their own, also serve as those.

    A null may be among the indices, or among the values that they pick.
    """
    code, is_ordered = schema.dictionary.format, schema.flags & 1
    if is_ordered or code not in (*_NUMBERS, "b"):
        return opaque("categorical", shape)
    dtype = np.dtype(_NUMBERS.get(code, "?"))
    values, nulls = [np.empty(0, dtype)], [np.empty(0, bool)]
    for view in (each.view() for each in chunks):
        indices, is_null = _chunk(view, np.dtype(_NUMBERS[schema.format]), True).unpacked()
        own, is_own_null = _chunk(view.dictionary, dtype, True).unpacked()
        # One more category stands for a null index, under which anything may lie.
        indices = np.where(is_null, len(own), indices.astype(np.intp))
        values.append(np.append(own, dtype.type(0))[indices])
        nulls.append(np.append(is_own_null, True)[indices])
    return categorical(np.concatenate(values), np.concatenate(nulls))


def _without_extra(value: Foreign, name: str) -> Reading:
    count = getattr(value, "null_count", 0)
    if not (count() if callable(count) else count) and _is_numeric(array := np.asarray(value)):
        return array
    raise DTypeError(
        f"{name} is an Arrow or Polars column with nulls, times or text, which needs nanoarrow "
        f"{versions.OLDEST['nanoarrow']} or later; in the checkout, run: pip install '.[tables]'"
    )
