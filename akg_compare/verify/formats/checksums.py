"""Verifying the CRC-32 of a record that is mapped, and so never passes through zipfile."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from zlib_ng import zlib_ng

from akg_compare.verify.formats.opaque import bytes_layout
from akg_compare.verify.formats.source import SourceFile

_PIECE = 2 << 20
_MAX_THREADS = 8
_POLYNOMIAL = 0xEDB88320


@dataclass(eq=False)
class Checksum:
    """A call verifies the record, once. `tensor` is a name for it in the error."""

    source: SourceFile
    start: int
    size: int
    expected: int
    tensor: str = ""
    is_verified: bool = False

    def __call__(self) -> None:
        if not self.is_verified and crc32(self.source, self.start, self.size) != self.expected:
            cause = f"is damaged: the data of {self.tensor[-100:]!r} fails its CRC-32"
            raise self.source.error(f"{cause}; save or download it again, or exclude that tensor")
        self.is_verified = True


def crc32(source: SourceFile, start: int, size: int) -> int:
    """Return the CRC of a span, computed in pieces on several threads."""
    if size <= _PIECE // 8:
        return zlib_ng.crc32(source.read(start, size))

    def of_piece(stop: int) -> int:
        source.require_unchanged(file.fileno())
        first = max(stop - _PIECE, start)
        return zlib_ng.crc32(bytes_layout(stop - first).map(file, first).data)

    # Only the first piece is short, so one factor joins them all.
    stops = range(start + size, start, -_PIECE)[::-1]
    with source.open() as file:
        if len(stops) == 1:
            return of_piece(stops[0])
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
            return functools.reduce(_joined, pool.map(of_piece, stops))


def _joined(before: int, piece: int) -> int:
    """Return the CRC of some bytes and a further piece: `before * x**bits + piece` in GF(2)."""
    factor = _shift()
    for bit in reversed(range(32)):
        piece ^= factor * (before >> bit & 1)
        factor = factor >> 1 ^ _POLYNOMIAL * (factor & 1)
    return piece


@functools.cache
def _shift() -> int:
    """Return x to the power of a piece's bits. A CRC's top bit stands for 1."""
    zeros = bytes(_PIECE)
    return zlib_ng.crc32(zeros, 1 << 31) ^ zlib_ng.crc32(zeros)
