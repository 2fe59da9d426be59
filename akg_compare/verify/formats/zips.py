"""What the readers of zip archives share: .npz, .keras and torch's files."""

import hashlib
import io
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

from akg_compare.verify.formats.leftovers import outside
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import Unread

# What zipfile and struct raise on a damaged archive.
ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, OSError, ValueError)
# zipfile inflates other methods without a bound on memory.
METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# A member's own header: its signature, and the lengths of two fields that precede its data.
LOCAL_HEADER = struct.Struct("<4s22xHH")
# zipfile returns a new bytes object for each read; one of this size stays in the CPU's cache.
PIECE_BYTES = 256 << 10
_HAS_DESCRIPTOR, _DESCRIPTOR_BYTES = 8, 24
_END, _END_BYTES, _MAX_COMMENT_BYTES = b"PK\x05\x06", 22, 1 << 16


def data_start(source: SourceFile, member: zipfile.ZipInfo) -> int:
    header = source.read(member.header_offset, LOCAL_HEADER.size).ljust(LOCAL_HEADER.size)
    return member.header_offset + LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack(header)[1:])


def directory_end(read: Callable[[int, int], bytes], size: int) -> int:
    """Return where an archive ends, without its comment. `read` takes an offset and a size."""
    tail = max(size - _MAX_COMMENT_BYTES - _END_BYTES, 0)
    return tail + read(tail, size - tail).rfind(_END) + _END_BYTES


def outside_members(source: SourceFile, archive: zipfile.ZipFile) -> dict[str, Unread]:
    """Return an entry for what an archive's directory leaves out, such as an archive before it."""
    spans = [(archive.start_dir, directory_end(source.read, source.size))]
    for member in archive.infolist():
        after = _DESCRIPTOR_BYTES if member.flag_bits & _HAS_DESCRIPTOR else 0
        stop = data_start(source, member) + member.compress_size + after
        spans.append((member.header_offset, stop))
    return outside(source, spans)


def digest_of(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes | None:
    if member.compress_type not in METHODS:
        return None
    with archive.open(member) as stream:
        return hashlib.file_digest(stream, "sha256").digest()  # type: ignore[call-overload]


class Unpacked:
    """A member, unpacked into a temporary file that lasts as long as this object."""

    def __init__(
        self, source: SourceFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo
    ) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        with archive.open(member) as stream:
            try:
                shutil.copyfileobj(stream, self.file, PIECE_BYTES)
                self.file.flush()
            except OSError as error:
                cause = f"cannot be unpacked into {tempfile.gettempdir()} ({error.strerror})"
                fix = f"set TMPDIR to a folder with {member.file_size:,} bytes free"
                raise source.error(f"{cause}; {fix}") from None
        if self.file.tell() < member.file_size:
            raise EOFError(f"{member.filename!r} ends early")

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.file.fileno(), size, offset)


class Window(io.RawIOBase):
    """A span of a file, as a file. Unlike zipfile's stream, it seeks without reading."""

    def __init__(self, read: Callable[[int, int], bytes], span: range) -> None:
        self._read, self.span, self._position = read, span, 0

    def at(self, position: int, size: int) -> bytes:
        part = self.span[position : position + size]
        return self._read(part.start, len(part))

    def read(self, size: int = -1) -> bytes:
        content = self.at(self._position, len(self.span) if size < 0 else size)
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        memoryview(buffer).cast("B")[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := (0, self._position, len(self.span))[whence] + offset) < 0:
            raise OSError("it refers to a place before its start")
        self._position = position
        return position

    def seekable(self) -> bool:
        return True
