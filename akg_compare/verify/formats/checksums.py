"""Verifying the CRC-32 of a record that is mapped, and so never passes through zipfile."""

import functools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from akg_compare.verify.formats.source import SourceFile

try:  # About twice as fast as the zlib of most Pythons.
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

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
        if not self.is_verified and self.computed() != self.expected:
            cause = f"is damaged: the data of {self.tensor[-100:]!r} fails its CRC-32"
            raise self.source.error(f"{cause}; save or download it again, or exclude that tensor")
        self.is_verified = True

    def computed(self) -> int:
        if self.size <= _PIECE // 8:
            return crc32(self.source.read(self.start, self.size))
        # Only the first piece is short, so one factor joins them all.
        stops = range(self.start + self.size, self.start, -_PIECE)[::-1]
        with self.source.open() as file:
            piece = functools.partial(self._piece, file.fileno())
            if len(stops) == 1:
                return piece(stops[0])
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
                return functools.reduce(_joined, pool.map(piece, stops))

    def _piece(self, descriptor: int, stop: int) -> int:
        self.source.require_unchanged(descriptor)
        start = max(stop - _PIECE, self.start)
        page = start - start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(descriptor, stop - page, access=mmap.ACCESS_READ, offset=page)
        return crc32(memoryview(pages)[start - page :])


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
    return crc32(zeros, 1 << 31) ^ crc32(zeros)
