"""The two containers of `torch.save`: where the pickle is, and where each storage's bytes lie."""

from __future__ import annotations

import functools
import io
import mmap
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from akg_compare.errors import FormatError
from akg_compare.formats.blocks import Blocks
from akg_compare.formats.inert_pickle import Meanings, Name, Placeholder, read_pickle
from akg_compare.formats.pickled_arrays import regrouped
from akg_compare.formats.source import SourceFile
from akg_compare.formats.tensors import BlockData, Layout, MappedTensor, StoredTensor
from akg_compare.formats.torch_dtypes import ITEM_SIZES, STORAGE_DTYPES, is_size
from akg_compare.formats.torch_stand_ins import stand_in

MAX_INFLATED_PICKLE = 256 << 20
# What zipfile, struct and our own checks raise on a damaged file.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, OSError)
DAMAGE_ERRORS = (*_ZIP_ERRORS, ValueError, OverflowError)

_ZIP_START = b"PK\x03\x04"
_PICKLE_STARTS = (b"\x80", b"L")  # Protocol 1 has no mark of its own.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_KEY = 100
# A zip record's header ends with the lengths of the name and the extra field that precede its data.
_RECORD_HEADER = struct.Struct("<4s22xHH")


@dataclass(eq=False)
class Record:
    """The bytes of a storage. `at` gives the tensor that starts so many bytes into them."""

    size: int
    itemsize: int
    at: Callable[[Layout, int], StoredTensor] | None = None
    is_big_endian: bool = False


@dataclass(eq=False)
class Storage:
    """What stands for a storage in the pickle. Before torch 0.4 it could be part of a record."""

    dtype: str
    record: Record
    start: int
    size: int


@dataclass(frozen=True)
class InflatedTensor(StoredTensor):
    """A tensor in a compressed record, which is unpacked into a temporary file and mapped."""

    unpack: Callable[[zipfile.ZipInfo], _Scratch]
    member: zipfile.ZipInfo
    offset: int

    def read(self, blocks: Blocks) -> BlockData:
        scratch = self.unpack(self.member)
        for block in blocks:
            yield self.layout.map(scratch.file, self.offset, block)


def read_content(source: SourceFile) -> Any:
    """Return what was saved, in stand-ins. Raises one of `DAMAGE_ERRORS` for a bad file."""
    if source.start.startswith(_ZIP_START):
        with source.open() as file:
            return _Archive(source, file).content()
    if source.start.startswith(_PICKLE_STARTS):
        with source.open() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
            return _read_legacy(source, pages)
    raise ValueError("it is neither a zip archive nor a pickle")


class _Records(dict[str, Record]):
    """The records that a pickle refers to, by their keys."""

    def resolve(self, reference: object) -> object:
        match reference:
            case ("module", kind, _, _):  # The legacy format keeps the source of such a class.
                return kind
            case ("storage", Name(text=kind), str(key), _, count, *view) if (
                is_size(count) and len(key) <= _MAX_KEY
            ):
                if not (dtype := STORAGE_DTYPES.get(kind.rpartition(".")[2])):
                    raise ValueError(f"it has a storage of the unknown type {kind!r}")
            case _:
                raise ValueError("its pickle refers to something that is not a storage")
        itemsize = ITEM_SIZES[dtype]
        record = self.setdefault(key, Record(count * itemsize, itemsize))
        match view:
            case [] | [None]:
                start = 0
            case [(_, start, count)] if is_size(start) and is_size(count):
                pass
            case _:
                raise ValueError("its pickle has a wrong view of a storage")
        if (start + count) * itemsize > record.size:
            raise ValueError(f"storage {key!r} is given two sizes")
        return Storage(dtype, record, start * itemsize, count * itemsize)


def _mapped(source: SourceFile, start: int, layout: Layout, offset: int) -> MappedTensor:
    return MappedTensor(source, layout, start + offset)


def _read_legacy(source: SourceFile, pages: mmap.mmap) -> Any:
    """Five pickles, then each storage after its length, always little-endian."""
    records = _Records()
    read = functools.partial(
        read_pickle, pages, source.size, Meanings(stand_in, records.resolve, regrouped)
    )
    if read() != _LEGACY_MAGIC:
        raise source.error("is a pickle that torch.save did not write; save it with torch.save")
    _version, _machine, content, keys = read(), read(), read(), read()
    if type(keys) is not list or not all(type(n) is str and len(n) <= _MAX_KEY for n in keys):
        raise ValueError("it does not list its storages")
    if len(keys) != len(records) or set(keys) != records.keys():
        raise ValueError("it lists other storages than it uses")
    position = pages.tell()
    for key in keys:
        record, start = records[key], position + 8
        count = int.from_bytes(pages[position:start], "little")
        position = start + record.size
        if count * record.itemsize != record.size or position > source.size:
            raise ValueError(f"storage {key!r} does not have its {record.size:,} bytes")
        record.at = functools.partial(_mapped, source, start)
    return content


class _Archive:
    """A zip archive. `torch.save` does not compress its records, but a repacking tool may."""

    def __init__(self, source: SourceFile, file: BinaryIO) -> None:
        self.source, self.file, self.zip = source, file, zipfile.ZipFile(file)
        members = self.zip.infolist()
        if len({member.filename for member in members}) < len(members):
            raise ValueError("it has two records of one name")
        pickles = [each.filename for each in members if each.filename.endswith("/data.pkl")]
        if not pickles:
            raise ValueError("it is a zip archive without a data.pkl")
        folder = min(pickles, key=len).removesuffix("data.pkl")
        own = (member for member in members if member.filename.startswith(folder))
        self.members = {member.filename.removeprefix(folder): member for member in own}
        order = self._read("byteorder") if "byteorder" in self.members else b"little"
        if order not in (b"little", b"big"):
            raise ValueError("its byte order is unknown")
        self.is_big_endian = order == b"big"
        self.unpack = _Unpacker(source)

    def content(self) -> Any:
        content = self._pickle("data")
        # TorchScript keeps the weights of a frozen model among the constants of its code.
        if "constants.pkl" in self.members and isinstance(content, Placeholder):
            constants = [("CONSTANTS", self._pickle("constants"))]
            content.add("states", [Placeholder.holding("builtins.dict", "pairs", constants)])
        return content

    def _pickle(self, name: str) -> Any:
        records, data = _Records(), self._read(f"{name}.pkl")
        content = read_pickle(
            io.BytesIO(data), len(data), Meanings(stand_in, records.resolve, regrouped)
        )
        for key, record in records.items():
            member = self._member(f"{name}/{key}")
            if member.file_size < record.size:
                raise ValueError(f"storage {key!r} does not have its {record.size:,} bytes")
            record.is_big_endian = self.is_big_endian
            if member.compress_type == zipfile.ZIP_STORED:
                record.at = functools.partial(_mapped, self.source, self._start_of(member))
            else:
                record.at = functools.partial(self.unpack.tensor, member)
        return content

    def _member(self, name: str) -> zipfile.ZipInfo:
        if not (member := self.members.get(name)):
            raise ValueError(f"it lacks the record {name!r}")
        # zipfile inflates other methods without a bound on memory, and torch does not read them.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed by a method other than deflate")
        if member.flag_bits & 1:
            raise ValueError("it is encrypted")
        if not member.CRC:  # torch was told to write no checksums. This way zipfile checks none.
            member.CRC = None  # type: ignore[assignment]
        return member

    def _start_of(self, member: zipfile.ZipInfo) -> int:
        """Return where the data of an uncompressed record is."""
        header = os.pread(self.file.fileno(), _RECORD_HEADER.size, member.header_offset)
        mark, *lengths = _RECORD_HEADER.unpack(header)
        start = member.header_offset + len(header) + sum(lengths)
        is_whole = member.file_size == member.compress_size <= self.source.size - start
        if mark != _ZIP_START or not is_whole:
            raise ValueError(f"the record {member.filename!r} is not where its archive says")
        return start

    def _read(self, name: str) -> bytes:
        member = self._member(name)
        if member.compress_type == zipfile.ZIP_STORED:
            self._start_of(member)
        elif member.file_size > MAX_INFLATED_PICKLE:
            cause = f"has a compressed {name} of over {MAX_INFLATED_PICKLE:,} bytes"
            raise self.source.error(f"{cause}; repack it without compression")
        with self.zip.open(member) as stream:
            return stream.read(member.file_size)


class _Scratch:
    """A temporary file that lasts while it is in use."""

    def __init__(self) -> None:
        self.file: BinaryIO = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class _Unpacker:
    """Unpacks records, and keeps the last: many tensors may be views of one."""

    def __init__(self, source: SourceFile) -> None:
        self._source = source
        self._archive: zipfile.ZipFile | None = None
        self._last: tuple[zipfile.ZipInfo, _Scratch] | None = None

    def tensor(self, member: zipfile.ZipInfo, layout: Layout, offset: int) -> InflatedTensor:
        return InflatedTensor(self._source, layout, self, member, offset)

    def __call__(self, member: zipfile.ZipInfo) -> _Scratch:
        last = self._last
        if last is None or last[0] is not member:
            with self._source.open():
                last = self._last = member, self._unpacked(member)
        return last[1]

    def _unpacked(self, member: zipfile.ZipInfo) -> _Scratch:
        scratch = _Scratch()
        try:
            self._archive = self._archive or zipfile.ZipFile(self._source.path)
            with self._archive.open(member) as stream:
                try:
                    shutil.copyfileobj(stream, scratch.file)
                    scratch.file.flush()
                except OSError as error:
                    cause = f"cannot be unpacked into {tempfile.gettempdir()} ({error.strerror})"
                    fix = f"set TMPDIR to a folder with {member.file_size:,} bytes free"
                    raise self._source.error(f"{cause}; {fix}") from None
            if scratch.file.tell() < member.file_size:
                raise EOFError(f"{member.filename!r} ends early")
        except FormatError:
            raise
        except DAMAGE_ERRORS as error:
            raise self._source.damaged("a torch", error) from None
        return scratch
