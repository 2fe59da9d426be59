"""The containers of `torch.save` and `pickle.dump`: the pickle, and where each storage lies."""

from __future__ import annotations

import functools
import hashlib
import io
import mmap
import os
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from akg_compare.verify.formats import zips
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.formats.checksums import Checksum
from akg_compare.verify.formats.registry import NAME_THE_FOLDER
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import (
    BlockData,
    ByteLayout,
    LoadedTensor,
    MappedTensor,
    StoredTensor,
    Unread,
    UnreadableError,
)
from akg_compare.verify.formats.torch.dtypes import ITEM_SIZES, STORAGE_DTYPES, is_size
from akg_compare.verify.formats.torch.inert_pickle import (
    Call,
    Name,
    Pickled,
    Placeholder,
    Stream,
    read_pickle,
)
from akg_compare.verify.formats.torch.pickled_arrays import regrouped
from akg_compare.verify.formats.torch.script import code_digest
from akg_compare.verify.formats.torch.stand_ins import stand_in

MAX_INFLATED_PICKLE = 256 << 20
# What was saved, in stand-ins, and the records that it does not lead to.
Saved = tuple[Pickled, dict[str, Unread]]
DAMAGE_ERRORS = (*zips.ERRORS, OverflowError)
_ZIP_START = b"PK\x03\x04"
_PICKLE_STARTS = (b"\x80", b"L")  # Protocol 1 has no mark of its own.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_KEY = 100
_DESCRIPTOR_SIZES = (0, 12, 16, 20, 24)  # of what may follow a record's data
# Records that say how, when, or from which source lines and examples the file was written.
_BOOKKEEPING = re.compile(
    r"(\.data/)?version|\.format_version|\.storage_alignment|\.data/serialization_id"
    r"|code/.*\.debug_pkl|traced_inputs(\.pkl|/\d+)"
)


@dataclass(eq=False)
class StorageRecord:
    """The bytes of a storage. `at` gives the tensor that starts so many bytes into them."""

    size: int
    itemsize: int
    at: Callable[[ByteLayout, int], StoredTensor] | None = None
    is_big_endian: bool = False
    checksum: Checksum | None = None


@dataclass(eq=False)
class StorageView:
    """What stands for a storage in the pickle. Before torch 0.4 it could be part of a record."""

    dtype: str
    record: StorageRecord
    start: int
    size: int


@dataclass(frozen=True)
class InflatedTensor(StoredTensor):
    """A tensor in a compressed record, which is unpacked into a temporary file and mapped."""

    offset: int
    unpack: Callable[[], zips.Unpacked]

    def read(self, blocks: Blocks) -> BlockData:
        unpacked = self.unpack()
        for block in blocks:
            yield self.layout.map(unpacked.file, self.offset, block)


def read_content(source: SourceFile, span: range | None = None) -> Saved:
    """Read a file, or the archive in a span of it. Raises one of `DAMAGE_ERRORS` for a bad one."""
    if span is not None or source.start.startswith(_ZIP_START):
        with source.open() as file:
            span = range(source.size) if span is None else span
            window = zips.Window(lambda start, size: os.pread(file.fileno(), size, start), span)
            return _Archive(source, window).saved()
    if source.start.startswith(_PICKLE_STARTS):
        with source.open() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
            call = functools.partial(_plain_stand_in, source, {})
            at = functools.partial(_mapped, source, None)
            return _read_pickles(pages, source.size, call, at), {}
    raise ValueError("it is neither a zip archive nor a pickle of protocol 2 or later")


class _Records(dict[str, StorageRecord]):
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
        record = self.setdefault(key, StorageRecord(count * itemsize, itemsize))
        match view:
            case [] | [None]:
                start = 0
            case [(_, start, count)] if is_size(start) and is_size(count):
                pass
            case _:
                raise ValueError("its pickle has a wrong view of a storage")
        if (start + count) * itemsize > record.size:
            raise ValueError(f"storage {key!r} is given two sizes")
        return StorageView(dtype, record, start * itemsize, count * itemsize)


def _mapped(
    source: SourceFile, checksum: Checksum | None, start: int, layout: ByteLayout, offset: int
) -> MappedTensor:
    return MappedTensor(source, layout, start + offset, checksum)


def _loaded(
    source: SourceFile, data: bytes, start: int, layout: ByteLayout, offset: int
) -> LoadedTensor:
    array: np.ndarray = np.ndarray(layout.shape, layout.dtype, data, start + offset, layout.strides)
    return LoadedTensor(source, layout, array)


def _plain_stand_in(
    source: SourceFile, known: dict[int, Pickled], callee: object, args: tuple[Pickled, ...]
) -> object:
    """`pickle.dump` writes each storage as bytes, which are a file in the legacy format."""
    match getattr(callee, "text", None), args:
        case "torch.storage._load_from_bytes", (
            bytes(held) | Placeholder(kind="builtins.bytes", args=(str(held),)),
        ):
            if id(held) not in known:
                data = held.encode("latin-1") if isinstance(held, str) else held
                at = functools.partial(_loaded, source, data)
                known[id(held)] = held, _read_pickles(io.BytesIO(data), len(data), stand_in, at)
            return known[id(held)][1]
        case "joblib.numpy_pickle.NumpyArrayWrapper", _:
            raise source.error("is a joblib file; load it, and save it with pickle.dump")
    return stand_in(callee, args)


def _read_pickles(
    stream: Stream, size: int, call: Call, at: Callable[..., StoredTensor]
) -> Pickled:
    """One pickle, or the legacy format: five, then each storage after its length."""
    records = _Records()
    read = functools.partial(read_pickle, stream, size, call, records.resolve, regrouped)
    content, keys = read(), []
    if type(content) is int and content == _LEGACY_MAGIC:
        _version, _machine, content, keys = read(), read(), read(), read()
    if type(keys) is not list or not all(type(n) is str and len(n) <= _MAX_KEY for n in keys):
        raise ValueError("it does not list its storages")
    if len(keys) != len(records) or set(keys) != records.keys():
        raise ValueError("it lists other storages than it uses")
    position = stream.tell()
    for key in keys:
        stream.seek(position)
        record, start = records[key], position + 8
        count = int.from_bytes(stream.read(8), "little")
        position = start + record.size
        if count * record.itemsize != record.size or position > size:
            raise ValueError(f"storage {key!r} does not have its {record.size:,} bytes")
        record.at = functools.partial(at, start)
    _require_end(position, size)
    return content


def _require_end(position: int, size: int) -> None:
    if position != size:
        cause = f"has {size - position:,} bytes after the end of what was saved first"
        raise UnreadableError(f"{cause}; save each object to a file of its own")


class _Archive:
    """A zip archive. `torch.save` does not compress its records, but a repacking tool may."""

    def __init__(self, source: SourceFile, file: zips.Window) -> None:
        self.source, self.file, self.zip = source, file, zipfile.ZipFile(file)
        self.used: set[str] = set()
        members = self.zip.infolist()
        self.starts = self._laid_out(members)
        pickles = [each.filename for each in members if each.filename.endswith("/data.pkl")]
        if not pickles:
            raise ValueError("it is a zip archive without a data.pkl")
        folder = min(pickles, key=len).removesuffix("data.pkl")
        # A record outside the folder gets a name that none inside can have.
        self.members = {
            n.filename[len(folder) :] if n.filename.startswith(folder) else f"/{n.filename}": n
            for n in members
        }
        if len(self.members) < len(members):
            raise ValueError("it has two records of one name")
        order = self._read("byteorder") if "byteorder" in self.members else b"little"
        if order not in (b"little", b"big"):
            raise ValueError("its byte order is unknown")
        self.is_big_endian = order == b"big"
        self.unpack = _unpacker(source)

    def _laid_out(self, members: list[zipfile.ZipInfo]) -> dict[str, int]:
        """Return where each record's data starts. Together they must fill the archive."""
        starts, size = {}, len(self.file.span)
        members = sorted(members, key=lambda member: member.header_offset)
        heads = [*(member.header_offset for member in members), self.zip.start_dir]
        if heads[0] > 0 and self.file.at(0, 4) == _ZIP_START:
            cause = "holds several archives in a row, like a file of torch.distributed.checkpoint"
            raise self.source.error(f"{cause}; {NAME_THE_FOLDER}, or save each to its own file")
        for member, head, following in zip(members, heads, heads[1:], strict=False):
            mark, *lengths = zips.LOCAL_HEADER.unpack(self.file.at(head, zips.LOCAL_HEADER.size))
            start = head + zips.LOCAL_HEADER.size + sum(lengths)
            gap = following - start - member.compress_size
            is_stored = member.compress_type == zipfile.ZIP_STORED
            is_whole = member.file_size == member.compress_size or not is_stored
            if mark != _ZIP_START or gap not in _DESCRIPTOR_SIZES or not is_whole or heads[0]:
                raise ValueError(f"the record {member.filename!r} is not where its archive says")
            starts[member.filename] = self.file.span.start + start
        _require_end(zips.directory_end(self.file.at, size) + len(self.zip.comment), size)
        return starts

    def saved(self) -> Saved:
        content = self._pickle("data")
        # TorchScript keeps the weights of a frozen model among the constants of its code.
        if "constants.pkl" in self.members and isinstance(content, Placeholder):
            constants = [("CONSTANTS", self._pickle("constants"))]
            content.add("states", [Placeholder.holding("builtins.dict", "pairs", constants)])
        unread = {}
        if "constants.pkl" in self.used:
            unread["(code)"] = Unread("TorchScript", self._code_digest(), is_structure=True)
        for name in sorted(self.members.keys() - self.used):
            if _BOOKKEEPING.fullmatch(name) or not self.members[name].file_size:
                continue
            digest = zips.digest_of(self.zip, self._member(name))
            if "constants.pkl" in self.used and name.startswith("bytecode"):
                unread[f"({name})"] = Unread("TorchScript", digest, is_structure=True)
            else:
                unread[f"({name})"] = Unread("a record that the pickle does not use", digest)
        if comment := self.zip.comment:
            unread["(comment)"] = Unread("a zip comment", hashlib.sha256(comment).digest())
        return content, unread

    def _code_digest(self) -> bytes | None:
        code = [n for n in self.members if n.startswith("code/") and n.endswith(".py")]
        if sum(self._member(name).file_size for name in code) > MAX_INFLATED_PICKLE:
            return None
        return code_digest({name: self._read(name) for name in code}, self._read("data.pkl"))

    def _pickle(self, name: str) -> Pickled:
        records, data = _Records(), self._read(f"{name}.pkl")
        stream = io.BytesIO(data)
        content = read_pickle(stream, len(data), stand_in, records.resolve, regrouped)
        _require_end(stream.tell(), len(data))
        for key, record in records.items():
            member = self._member(f"{name}/{key}")
            if member.file_size != record.size:
                raise ValueError(f"storage {key!r} does not have its {record.size:,} bytes")
            record.is_big_endian = self.is_big_endian
            if member.compress_type == zipfile.ZIP_STORED:
                start = self.starts[member.filename]
                if member.CRC:
                    record.checksum = Checksum(self.source, start, record.size, member.CRC)
                record.at = functools.partial(_mapped, self.source, record.checksum, start)
            elif len(self.file.span) < self.source.size:
                raise ValueError("a shard is compressed")
            else:
                unpack = functools.partial(self.unpack, member)
                record.at = functools.partial(InflatedTensor, self.source, unpack=unpack)
        return content

    def _member(self, name: str) -> zipfile.ZipInfo:
        if not (member := self.members.get(name)):
            raise ValueError(f"it lacks the record {name!r}")
        self.used.add(name)
        if member.compress_type not in zips.METHODS:  # torch reads no other either.
            raise ValueError("it is compressed by a method other than deflate")
        if member.flag_bits & 1:
            raise ValueError("it is encrypted")
        if not member.CRC:  # torch was told to write no checksums. This way zipfile checks none.
            member.CRC = None  # type: ignore[assignment]
        return member

    def _read(self, name: str) -> bytes:
        member = self._member(name)
        if member.compress_type != zipfile.ZIP_STORED and member.file_size > MAX_INFLATED_PICKLE:
            cause = f"has a compressed {name} of over {MAX_INFLATED_PICKLE:,} bytes"
            raise self.source.error(f"{cause}; repack it without compression")
        with self.zip.open(member) as stream:
            return stream.read(member.file_size)


def _unpacker(source: SourceFile) -> Callable[[zipfile.ZipInfo], zips.Unpacked]:
    """Return a function that unpacks a record, and keeps the last: many tensors may view one."""
    archive = functools.cache(lambda: zipfile.ZipFile(source.path))

    @functools.lru_cache(maxsize=1)
    def unpack(member: zipfile.ZipInfo) -> zips.Unpacked:
        with source.open(), source.parsing("a torch", *DAMAGE_ERRORS):
            return zips.Unpacked(source, archive(), member)

    return unpack
