"""The header of a GGUF file, read by the `gguf` package with every count bounded."""

import hashlib
import struct
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from akg_compare.verify.formats.settings import hashed, of_numbers
from akg_compare.verify.formats.source import SourceFile

MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 50_000  # keys, and tensors
MAX_STRINGS = 10_000_000  # in all arrays; the largest tokenizers have under a million
MAX_NESTING = 8
MAX_AXES = 16  # ggml has 4
_Value = gguf.GGUFValueType


class TensorEntry(NamedTuple):
    """What the header says of a tensor. `shape` is in NumPy's order; `offset` is in the file."""

    name: str
    type_code: int
    shape: tuple[int, ...]
    offset: int


class Header(NamedTuple):
    """A file's tensors and its metadata, in which a long array is its hash."""

    source: SourceFile
    entries: list[TensorEntry]
    values: dict[str, Any]
    is_swapped: bool
    size: int


def read_header(source: SourceFile) -> Header:
    with source.open():
        try:
            reader = _Reader(source.path)
        except (ValueError, KeyError) as error:
            raise source.damaged("a GGUF", error) from None
        values = {key: _value(n) for key, n in reader.fields.items() if not key.startswith("GGUF.")}
    return Header(source, reader.entries, values, reader.byte_order == "S", reader.size)


def _value(field: Any) -> Any:
    value = field.parts[-1]
    if field.types[0] == _Value.STRING:
        return value.tobytes().decode(errors="backslashreplace")
    return value.value if field.types[0] == _Value.ARRAY else value.item()


class _Array(NamedTuple):
    value: Any


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """The package's reader trusts counts, and takes seconds to make an array of each token."""

    _strings_left = MAX_STRINGS

    def _require(self, end: int) -> None:
        if end > self.data.size:
            raise ValueError(f"its header needs {end:,} bytes, and the file has {self.data.size:,}")
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")

    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        ordered = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        self._require(offset + int(count) * ordered.itemsize)
        return np.frombuffer(self.data, ordered, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> Any:
        return super()._build_fields(offs, _bounded(count, MAX_ENTRIES, "keys"))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        self.size, fields = super()._build_tensor_info(
            offs, _bounded(count, MAX_ENTRIES, "tensors")
        )
        return self.size, fields

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _Value.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        end, value = self._array(orig_offs, 1)
        return end - orig_offs, [_Array(value)], [], [_Value.ARRAY]

    def _array(self, offset: int, depth: int) -> tuple[int, Any]:
        """Return where an array ends, and its value."""
        _bounded(depth, MAX_NESTING, "levels of arrays")
        kind = _Value(self._get(offset, np.uint32).item())
        length: Any = self._get(offset + 4, np.uint64)
        count, offset = length.item(), offset + 12
        if scalar := self.gguf_scalar_to_np.get(kind):
            numbers = self._get(offset, scalar, count)
            return offset + numbers.nbytes, of_numbers(numbers)
        digest = hashlib.sha256()
        if kind == _Value.ARRAY:
            # Stepping over an array takes as long as over a hundred strings.
            self._spend(100 * count)
            for _ in range(count):
                offset, inner = self._array(offset, depth + 1)
                digest.update(repr(inner).encode())
            return offset, hashed(count, digest.digest())
        self._spend(count)
        size_at = struct.Struct(length.dtype.str[0] + "Q").unpack_from
        header, start = self.data[:MAX_HEADER_BYTES].data, offset
        try:
            for _ in range(count):
                offset += 8 + size_at(header, offset)[0]
        except (struct.error, OverflowError):
            offset += 8
        self._require(offset)
        # The lengths count as little-endian.
        while start < offset and length.dtype.str[0] == ">":
            (size,) = size_at(header, start)
            digest.update(size.to_bytes(8, "little") + header[start + 8 : start + 8 + size])
            start += 8 + size
        digest.update(header[start:offset])
        return offset, hashed(count, digest.digest())

    def _spend(self, strings: int) -> None:
        self._strings_left -= strings
        if self._strings_left < 0:
            raise ValueError(f"its arrays are over the limit of {MAX_STRINGS:,} strings")

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        """Map nothing, and let a type that the package does not know spoil only its tensor."""
        self.entries = []
        for field in fields:
            *_, sizes, type_code, offset = field.parts
            _bounded(sizes.size, MAX_AXES, "axes in a tensor")
            if offset.item() % int(self.alignment):
                raise ValueError(f"{field.name!r} does not start at a multiple of the alignment")
            shape, start = tuple(sizes.tolist()[::-1]), int(start_offs) + offset.item()
            self.entries.append(TensorEntry(field.name, type_code.item(), shape, start))


def _bounded(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"it has {count:,} {what}, and the limit is {limit:,}")
    return count
