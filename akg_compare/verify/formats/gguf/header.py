"""The header of a GGUF file, parsed with every count bounded.

The `gguf` package's own reader trusts counts, and takes seconds to make an array of each token.
"""

import hashlib
import mmap
import struct
from typing import NamedTuple

import numpy as np

from akg_compare.verify.formats.blocks import Shape
from akg_compare.verify.formats.settings import hashed, of_numbers
from akg_compare.verify.formats.source import Json, SourceFile, as_text

MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 50_000  # keys, and tensors
MAX_STRINGS = 10_000_000  # in all arrays; the largest tokenizers have under a million
MAX_NESTING = 8
MAX_AXES = 16  # ggml has 4
# The types of values. Those of numbers have their NumPy codes.
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
_NUMBERS = dict(enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "b1")))
_NUMBERS |= {_UINT64: "u8", 11: "i8", 12: "f8"}


class TensorEntry(NamedTuple):
    """What the header says of a tensor. `shape` is in NumPy's order; `offset` is in the file."""

    name: str
    shape: Shape
    type_code: int
    offset: int


class Header:
    """A file's tensors and its metadata, in which a long array is its hash."""

    def __init__(self, source: SourceFile) -> None:
        self.source = source
        self.entries: list[TensorEntry] = []
        self.values: dict[str, Json] = {}
        self.size = 0  # of what has been parsed
        self.is_big_endian = source.start[4:6] == b"\0\0"  # The version is a small number.
        self._order, self._strings_left = "<>"[self.is_big_endian], MAX_STRINGS
        with (
            source.open() as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as self._data,
            source.parsing("a GGUF", ValueError),
        ):
            self._parse()

    def _parse(self) -> None:
        if self._take(4) != b"GGUF":
            raise ValueError("its magic number is wrong")
        if (version := self._number(_UINT32)) not in (2, 3):
            raise ValueError(f"it has the unknown version {version}")
        tensors = _bounded(self._number(_UINT64), MAX_ENTRIES, "tensors")
        for _ in range(_bounded(self._number(_UINT64), MAX_ENTRIES, "keys")):
            key, kind = self._string().decode(), self._number(_UINT32)
            if key in self.values or (key == "general.alignment" and kind != _UINT32):
                raise ValueError(f"its key {key!r} is repeated or has the wrong type")
            self.values[key] = self._value(kind)
        if (alignment := self.values.get("general.alignment", 32)).bit_count() != 1:
            raise ValueError("its alignment is no power of two")
        for _ in range(tensors):
            name, sizes = self._string().decode(), self._numbers(_UINT64, self._number(_UINT32))
            _bounded(sizes.size, MAX_AXES, "axes in a tensor")
            type_code, offset = self._number(_UINT32), self._number(_UINT64)
            if offset % alignment:
                raise ValueError(f"{name!r} does not start at a multiple of the alignment")
            self.entries.append(TensorEntry(name, tuple(sizes.tolist()[::-1]), type_code, offset))
        start = self.size + -self.size % alignment
        self.entries = [each._replace(offset=start + each.offset) for each in self.entries]

    def _take(self, size: int) -> bytes:
        start, end = self.size, self.size + size
        if end > len(self._data):
            raise ValueError(
                f"its header needs {end:,} bytes, and the file has {len(self._data):,}"
            )
        self.size = _bounded(end, MAX_HEADER_BYTES, "bytes in its header")
        return self._data[start:end]

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind}")
        dtype = np.dtype(self._order + _NUMBERS[kind])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _number(self, kind: int) -> int:
        return self._numbers(kind, 1).item()

    def _string(self) -> bytes:
        return self._take(self._number(_UINT64))

    def _value(self, kind: int, depth: int = 1) -> Json:
        if kind != _ARRAY:
            return as_text(self._string()) if kind == _STRING else self._number(kind)
        _bounded(depth, MAX_NESTING, "levels of arrays")
        kind, count = self._number(_UINT32), self._number(_UINT64)
        if kind not in (_STRING, _ARRAY):
            return of_numbers(self._numbers(kind, count))
        # An array takes as long to parse as a hundred strings.
        self._strings_left -= count * (100 if kind == _ARRAY else 1)
        if self._strings_left < 0:
            raise ValueError(f"its arrays are over the limit of {MAX_STRINGS:,} strings")
        digest = hashlib.sha256()
        if kind == _ARRAY:
            for _ in range(count):
                digest.update(repr(self._value(kind, depth + 1)).encode())
        elif self.is_big_endian:  # The hash is that of the little-endian form.
            for _ in range(count):
                text = self._take(int.from_bytes(self._take(8), "big"))
                digest.update(len(text).to_bytes(8, "little") + text)
        else:
            digest.update(self._take(self._size_of_strings(count)))
        return hashed(count, digest.digest())

    def _size_of_strings(self, count: int) -> int:
        """Step over a tokenizer's strings in a tight loop, and leave the bounds to `_take`."""
        length_at, data, end = struct.Struct("<Q").unpack_from, self._data, self.size
        try:
            for _ in range(count):
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):
            end += 8
        return end - self.size


def _bounded(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"it has {count:,} {what}, and the limit is {limit:,}")
    return count
