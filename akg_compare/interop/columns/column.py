"""Such an operand as plain arrays, and what those mean."""

import bisect
import dataclasses
import enum
import itertools
from typing import Any, NamedTuple

import numpy as np

from akg_compare.interop.adapter import Array

_OFFSETS = [np.array(bit) for bit in range(8)]


@dataclasses.dataclass(frozen=True)
class Zone:
    """A time zone as its library gives it, which may not be hashable."""

    text: str
    own: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, own: Any) -> "Zone | None":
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
    own: Any = dataclasses.field(compare=False)


class Opaque(NamedTuple):
    """Values that only their library can move, such as strings."""

    name: str
    # Whether they are also numbers, as categories may be.
    has_values: bool = False


Meaning = Time | Unit | Opaque | None


class Nulls(enum.Enum):
    """How a column says where its nulls are: not at all, by a True byte, or by a 0 bit."""

    NONE, BYTES, BITS = enum.auto(), enum.auto(), enum.auto()


class Bits(NamedTuple):
    """Arrow's bitmap, from this bit of its first byte on."""

    data: Array
    offset: int

    def cut(self, start: int, stop: int) -> "Bits":
        first, offset = divmod(self.offset + start, 8)
        return Bits(self.data[first : (self.offset + stop + 7) // 8], offset)


class Chunk(NamedTuple):
    """Booleans may be `packed`, and the values then give only the length."""

    values: Any
    packed: Bits | None = None
    nulls: Array | Bits | None = None

    def cut(self, start: int, stop: int) -> "Chunk":
        if not start and stop == len(self.values):
            return self

        def own(part: Any) -> Any:
            return part.cut(start, stop) if isinstance(part, Bits) else part[start:stop]

        return Chunk(*(None if part is None else own(part) for part in self))

    def unpacked(self) -> tuple[Array, Array]:
        """Return the values of a chunk that has a bitmap of nulls, and where those are."""
        assert isinstance(self.nulls, Bits)
        length = len(self.values)
        values = _unpacked(self.packed, length).view(bool) if self.packed else self.values
        return values, _unpacked(self.nulls, length) == 0

    def arrays(self) -> list[Any]:
        """Return the operands of a kernel, the values last. A bitmap makes two."""
        found: list[Any] = []
        for part in self[::-1]:
            if part is not None:
                found += [part.data, _OFFSETS[part.offset]] if isinstance(part, Bits) else [part]
        return found


class Form(NamedTuple):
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
        nulls = Nulls.BITS if isinstance(first.nulls, Bits) else Nulls.BYTES
        self.form = Form(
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
        return Chunk(blank(self.shape) if packed[0] else np.concatenate(values), *bitmaps)

    def at(self, index: tuple[int, ...]) -> Any:
        """Return one value as a Python number, or None for a null."""
        chunk = self.chunks[0]
        if len(self.shape) == 1:
            chunk, index = self.cut(index[0], index[0] + 1), (0,)
        if isinstance(chunk.nulls, Bits):
            if not _unpacked(chunk.nulls, 1)[0]:
                return None
        elif chunk.nulls is not None and chunk.nulls[index]:
            return None
        if chunk.packed:
            return bool(_unpacked(chunk.packed, 1)[0])
        return np.asarray(chunk.values[index]).item()


def blank(shape: tuple[int, ...]) -> Array:
    """Return an array that has a shape and takes no memory."""
    return np.broadcast_to(False, shape)


def opaque(name: str, shape: tuple[int, ...]) -> Column:
    return Column([Chunk(blank(shape))], Opaque(name))


def _unpacked(bits: Bits, length: int) -> Array:
    return np.unpackbits(bits.data, bitorder="little")[bits.offset : bits.offset + length]


def _joined_bits(bitmaps: Any, lengths: list[int]) -> Bits:
    whole = np.concatenate([*map(_unpacked, bitmaps, lengths)])
    return Bits(np.packbits(whole, bitorder="little"), 0)
