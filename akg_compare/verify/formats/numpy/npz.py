"""NumPy's .npz format: a zip archive of .npy files, streamed so that checksums are verified."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from akg_compare.verify.formats.blocks import Blocks, shape_of
from akg_compare.verify.formats.leftovers import ZIP_METHODS, outside_members
from akg_compare.verify.formats.numpy.npy import read_header
from akg_compare.verify.formats.opaque import comparable
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import (
    BlockData,
    Listing,
    StoredTensor,
    Tensors,
    UnreadableTensor,
)

# zipfile returns a new bytes object for each read; one of this size stays in the CPU's cache.
_PIECE_BYTES = 256 << 10
_OTHER_METHOD = "is compressed by a method other than deflate; save it with np.savez_compressed"
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError, OSError)


@dataclass(frozen=True)
class ZippedTensor(StoredTensor):
    """A member of an archive, which can only be read from its start to its end."""

    archive: zipfile.ZipFile
    member: zipfile.ZipInfo

    def read(self, blocks: Blocks) -> BlockData:
        is_in_order = blocks.is_single or blocks.order == self.layout.order
        return self._stream(blocks) if is_in_order else self._unpack_and_map(blocks)

    def _stream(self, blocks: Blocks) -> BlockData:
        dtype = self.layout.dtype
        buffer = np.empty(min(blocks.limit * dtype.itemsize, self.layout.extent), np.uint8)
        with self._data() as stream:
            for block in blocks:
                shape = shape_of(block)
                data = buffer[: math.prod(shape) * dtype.itemsize]
                for start in range(0, data.size, _PIECE_BYTES):
                    piece = data[start : start + _PIECE_BYTES]
                    content = stream.read(piece.size)
                    if len(content) < piece.size:
                        raise EOFError(f"{self.member.filename!r} ends early")
                    piece[:] = np.frombuffer(content, np.uint8)
                yield data.view(dtype).reshape(shape, order=self.layout.order)

    def _unpack_and_map(self, blocks: Blocks) -> BlockData:
        with tempfile.TemporaryFile() as scratch:
            with self._data() as stream:
                try:
                    shutil.copyfileobj(stream, scratch, _PIECE_BYTES)
                    scratch.flush()
                except OSError as error:
                    cause = f"cannot be unpacked into {tempfile.gettempdir()} ({error.strerror})"
                    fix = f"set TMPDIR to a folder with {self.layout.extent:,} bytes free"
                    raise self.source.error(f"{cause}; {fix}") from None
                if scratch.tell() < self.layout.extent:
                    raise EOFError(f"{self.member.filename!r} ends early")
            for block in blocks:
                yield self.layout.map(scratch, 0, block)

    @contextmanager
    def _data(self) -> Iterator[IO[bytes]]:
        with _reporting_damage(self.source), self.archive.open(self.member) as stream:
            stream.read(self.member.file_size - self.layout.extent)
            yield stream


def list_npz(source: SourceFile) -> Listing:
    """Return the arrays of a .npz file, which stays open while any of them lives."""
    tensors: Tensors = {}
    with _reporting_damage(source):
        archive = zipfile.ZipFile(source.path)
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in tensors:
                raise source.error(f"holds two arrays named {name!r}; save it again with one")
            if member.filename.endswith("/") and not member.file_size:
                continue
            if member.compress_type not in ZIP_METHODS:
                tensors[name] = UnreadableTensor(source, _OTHER_METHOD)
                continue
            with archive.open(member) as stream:
                layout = read_header(source, stream, member.file_size)
            if isinstance(layout, UnreadableTensor):
                tensors[name] = layout
            else:
                tensors[name] = comparable(ZippedTensor(source, layout, archive, member))
        return Listing(tensors, unread=outside_members(source, archive))


@contextmanager
def _reporting_damage(source: SourceFile) -> Iterator[None]:
    try:
        yield
    except ZIP_ERRORS as error:
        raise source.damaged("a .npz", error) from None
