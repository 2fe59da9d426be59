"""The bytes of a file that no tensor accounts for."""

import hashlib
import struct
import zipfile
from collections.abc import Iterable
from typing import Any

from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import Unread

_NAME = "extra-bytes"
_PIECE_BYTES = 1 << 20
# A zip member's own header, which ends in the lengths of two fields that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")
_HAS_DESCRIPTOR, _DESCRIPTOR_BYTES = 8, 24
_END, _END_BYTES, _MAX_COMMENT_BYTES = b"PK\x05\x06", 22, 1 << 16
# zipfile inflates other methods without a bound on memory.
ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def outside(source: SourceFile, spans: Iterable[tuple[int, int]]) -> dict[str, Unread]:
    """Return an entry for what lies in none of these spans, unless that is padding of zeros."""
    digest, count, end = hashlib.sha256(), 0, 0
    for start, stop in (*sorted(spans), (source.size, source.size)):
        for offset in range(end, min(start, source.size), _PIECE_BYTES):
            piece = source.read(offset, min(start - offset, _PIECE_BYTES))
            if piece.count(0) < len(piece):
                digest.update(piece)
                count += len(piece)
        end = max(end, stop)
    kind = f"{count:,} bytes outside the file's own structure"
    return {_NAME: Unread(kind, digest.digest())} if count else {}


def data_start(source: SourceFile, member: zipfile.ZipInfo) -> int:
    header = source.read(member.header_offset, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
    return member.header_offset + _LOCAL_HEADER.size + int(sum(_LOCAL_HEADER.unpack(header)))


def outside_members(source: SourceFile, archive: zipfile.ZipFile) -> dict[str, Unread]:
    """Return an entry for what an archive's directory leaves out, such as an archive before it."""
    tail = max(source.size - _MAX_COMMENT_BYTES - _END_BYTES, 0)
    end = tail + source.read(tail, source.size - tail).rfind(_END) + _END_BYTES
    spans = [(archive.start_dir, end)]
    for member in archive.infolist():
        after = _DESCRIPTOR_BYTES if member.flag_bits & _HAS_DESCRIPTOR else 0
        stop = data_start(source, member) + member.compress_size + after
        spans.append((member.header_offset, stop))
    return outside(source, spans)


def unread_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Unread:
    if member.compress_type not in ZIP_METHODS:
        return Unread("file in the archive")
    stream: Any
    with archive.open(member) as stream:
        digest = hashlib.file_digest(stream, "sha256")
    return Unread("file in the archive", digest.digest())
