"""An operand with nulls, times or units as plain arrays, and what those mean."""

import bisect
import dataclasses
import enum
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare.interop.adapter import Array, Tensor
from akg_compare.runtime import _native

# A column, a data frame or a scalar of pandas, Polars, Arrow, xarray or a library of units. None of
# those is imported, so their classes cannot be named.
Foreign = Any

_OFFSETS = [np.array(bit) for bit in range(8)]


@dataclasses.dataclass(frozen=True)
class Zone:
    """A time zone as its library gives it, which may not be hashable."""

    text: str
    own: Foreign = dataclasses.field(compare=False)

    @classmethod
    def of(cls, own: Foreign) -> "Zone | None":
        return cls(str(own), own) if own else None


class Time(NamedTuple):
    """Ticks of a datetime64 or timedelta64 dtype. Those of a zoned time count from UTC's epoch."""

    dtype: np.dtype[Any]
    zone: Zone | None = None

    @property
    def is_zoned(self) -> bool:
        return self.zone is not None

    def __str__(self) -> str:
        return f"{'zoned ' * self.is_zoned}{self.dtype}"


@dataclasses.dataclass(frozen=True)
class Unit:
    """A unit of pint or astropy. Pint refuses to compare those of two registries."""

    text: str
    own: Foreign = dataclasses.field(compare=False)


class Opaque(NamedTuple):
    """Values that only their library can move, such as strings."""

    name: str
    # Whether they are also numbers, as categories may be.
    has_values: bool = False


Meaning = Time | Unit | Opaque | None


class Nulls(enum.Enum):
    """How a column says where its nulls are: not at all, by a True byte, or by a 0 bit."""

    NONE, BYTES, BITS = enum.auto(), enum.auto(), enum.auto()


class Bitmap(NamedTuple):
    """Arrow's bitmap, from this bit of its first byte on."""

    data: Array
    offset: int

    def cut(self, start: int, stop: int) -> "Bitmap":
        first, offset = divmod(self.offset + start, 8)
        return Bitmap(self.data[first : (self.offset + stop + 7) // 8], offset)


class Chunk(NamedTuple):
    """Booleans may be `packed`, and the values then give only the length."""

    values: Any
    packed: Bitmap | None = None
    nulls: Array | Bitmap | None = None

    def cut(self, start: int, stop: int) -> "Chunk":
        if not start and stop == len(self.values):
            return self

        def own(part: Array | Bitmap) -> Any:
            return part.cut(start, stop) if isinstance(part, Bitmap) else part[start:stop]

        return Chunk(*(None if part is None else own(part) for part in self))

    def unpacked(self) -> tuple[Array, Array]:
        """Return the values and where they are null, with a byte for each flag."""
        values, is_null = self.values, self.nulls
        if self.packed:
            values = _unpacked(self.packed, len(values)).view(bool)
        if isinstance(is_null, Bitmap):
            is_null = _unpacked(is_null, len(values)) == 0
        return values, blank(np.shape(values)) if is_null is None else is_null

    def arrays(self) -> list[Array]:
        """Return the operands of a kernel, the values last. A bitmap makes two."""
        found: list[Array] = []
        for part in self[::-1]:
            if part is not None:
                found += [part.data, _OFFSETS[part.offset]] if isinstance(part, Bitmap) else [part]
        return found


class ColumnForm(NamedTuple):
    """All that a trace knows of a column, beside its operands."""

    meaning: Meaning
    is_packed: bool
    nulls: Nulls


@dataclasses.dataclass
class Column:
    """It has at least one chunk. With several it has one axis, and all have the same parts."""

    chunks: list[Chunk]
    meaning: Meaning = None

    def __post_init__(self) -> None:
        first = self.chunks[0]
        self.starts, self.shape = [0], np.shape(first.values)
        if len(self.chunks) > 1:
            *self.starts, length = 0, *itertools.accumulate(len(n.values) for n in self.chunks)
            self.shape = (length,)
        nulls = Nulls.BITS if isinstance(first.nulls, Bitmap) else Nulls.BYTES
        self.form = ColumnForm(
            self.meaning, bool(first.packed), Nulls.NONE if first.nulls is None else nulls
        )

    def cut(self, start: int, stop: int) -> Chunk:
        """Return rows that lie in one chunk."""
        at = bisect.bisect_right(self.starts, start) - 1
        return self.chunks[at].cut(start - self.starts[at], stop - self.starts[at])

    def joined(self) -> Chunk:
        """Return all the rows, which copies them if there are several chunks."""
        if len(self.chunks) == 1:
            return self.chunks[0]
        lengths = [len(each.values) for each in self.chunks]
        values, packed, nulls = zip(*self.chunks, strict=True)
        bitmaps = (n[0] and _joined_bits(n, lengths) for n in (packed, nulls))
        return Chunk(blank(self.shape) if packed[0] else concatenated(values), *bitmaps)

    def at(self, index: tuple[int, ...]) -> Any:
        """Return one value as a Python number, or None for a null."""
        chunk = self.chunks[0]
        if len(self.shape) == 1:
            chunk, index = self.cut(index[0], index[0] + 1), (0,)
        values, is_null = chunk.unpacked()
        return None if is_null[index] else np.asarray(values[index]).item()


# What reading an operand gives: a `Column`, or an array of any library if numbers say it all.
Reading = Column | Tensor


def blank(shape: tuple[int, ...]) -> Array:
    """Return an array that has a shape and takes no memory."""
    return np.broadcast_to(False, shape)


def concatenated(parts: Sequence[Array]) -> Array:
    """Return rows of one dtype end to end, in memory from the pool."""
    return np.concatenate(parts, out=_native.empty(sum(map(len, parts)), parts[0].dtype))


def opaque(name: str, shape: tuple[int, ...]) -> Column:
    return Column([Chunk(blank(shape))], Opaque(name))


def categorical(values: Array, is_null: Array) -> Column:
    """Return a column of categories that also serve as numbers."""
    chunk = Chunk(values, None, is_null if is_null.any() else None)
    return Column([chunk], Opaque("categorical", has_values=True))


def _unpacked(bits: Bitmap, length: int) -> Array:
    return np.unpackbits(bits.data, bitorder="little")[bits.offset : bits.offset + length]


def _joined_bits(bitmaps: Iterable[Bitmap], lengths: list[int]) -> Bitmap:
    whole = np.concatenate([*map(_unpacked, bitmaps, lengths)])
    return Bitmap(np.packbits(whole, bitorder="little"), 0)
