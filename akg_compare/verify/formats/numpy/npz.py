"""NumPy's .npz format: a zip archive of .npy files, streamed so that checksums are verified."""

import math
import zipfile
from dataclasses import dataclass

import numpy as np

from akg_compare.verify.formats import zips
from akg_compare.verify.formats.blocks import Blocks, shape_of
from akg_compare.verify.formats.numpy.npy import read_header
from akg_compare.verify.formats.opaque import comparable
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import (
    BlockData,
    FileTensor,
    Listing,
    StoredTensor,
    Tensors,
    UnreadableError,
    or_unreadable,
)

_OTHER_METHOD = "is compressed by a method other than deflate; save it with np.savez_compressed"


@dataclass(frozen=True)
class ZippedTensor(StoredTensor):
    """A member of an archive, which can only be read from its start to its end."""

    archive: zipfile.ZipFile
    member: zipfile.ZipInfo

    def read(self, blocks: Blocks) -> BlockData:
        layout, member = self.layout, self.member
        with self.source.parsing("a .npz", *zips.ERRORS):
            if blocks.is_single or blocks.order == layout.order:
                yield from self._stream(blocks)
                return
            unpacked = zips.Unpacked(self.source, self.archive, member)
        for block in blocks:
            yield layout.map(unpacked.file, member.file_size - layout.extent, block)

    def _stream(self, blocks: Blocks) -> BlockData:
        dtype = self.layout.dtype
        buffer = np.empty(min(blocks.limit * dtype.itemsize, self.layout.extent), np.uint8)
        with self.archive.open(self.member) as stream:
            stream.read(self.member.file_size - self.layout.extent)
            for block in blocks:
                shape = shape_of(block)
                data = buffer[: math.prod(shape) * dtype.itemsize]
                for start in range(0, data.size, zips.PIECE_BYTES):
                    piece = data[start : start + zips.PIECE_BYTES]
                    content = stream.read(piece.size)
                    if len(content) < piece.size:
                        raise EOFError(f"{self.member.filename!r} ends early")
                    piece[:] = np.frombuffer(content, np.uint8)
                yield data.view(dtype).reshape(shape, order=self.layout.order)


def list_npz(source: SourceFile) -> Listing:
    """Return the arrays of a .npz file, which stays open while any of them lives."""
    tensors: Tensors = {}
    with source.parsing("a .npz", *zips.ERRORS):
        archive = zipfile.ZipFile(source.path)
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in tensors:
                raise source.error(f"holds two arrays named {name!r}; save it again with one")
            if member.file_size or not member.filename.endswith("/"):
                tensors[name] = or_unreadable(source, _tensor, source, archive, member)
        return Listing(tensors, unread=zips.outside_members(source, archive))


def _tensor(source: SourceFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> FileTensor:
    if member.compress_type not in zips.METHODS:
        raise UnreadableError(_OTHER_METHOD)
    with archive.open(member) as stream:
        layout = read_header(stream, member.file_size)
    return comparable(ZippedTensor(source, layout, archive, member))
