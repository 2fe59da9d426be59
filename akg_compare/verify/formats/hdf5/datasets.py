"""Listing and decoding the datasets of an HDF5 file. This runs only in libhdf5's own process."""

import functools
import hashlib
import itertools
import math
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from akg_compare.verify.formats.blocks import Block, Blocks
from akg_compare.verify.formats.hdf5 import keras
from akg_compare.verify.formats.hdf5.reader import DecodedTensor
from akg_compare.verify.formats.leftovers import outside
from akg_compare.verify.formats.opaque import comparable, of_items
from akg_compare.verify.formats.settings import MAX_ITEMS, hashed, of_numbers, of_text
from akg_compare.verify.formats.source import Json, SourceFile, as_text
from akg_compare.verify.formats.tensors import (
    ByteLayout,
    FileTensor,
    Listing,
    MappedTensor,
    Unread,
    UnreadableError,
    UnreadableTensor,
    checked_shape,
    natural_order,
    or_unreadable,
)

MAX_DEPTH = 64
MAX_ENTRIES = 1_000_000
# What was never written reads as a fill value, and the file's size puts no bound on it.
MAX_UNWRITTEN_BYTES = 4 << 30
MAX_MEMORY_BYTES = 4 << 30
# Of processor time, so that a slow disk or a busy machine does not count.
SECONDS_TO_LIST_ONE, SECONDS_TO_READ_BLOCK = 3.0, 30.0
_CHUNK_CACHE_BYTES = 32 << 20
_ITEMS_AT_ONCE = 1 << 14
_OUTSIDE = "is stored outside the file, as {}; compare the file that holds it"
# What readers of netCDF take a dataset without these attributes to have.
_UNPACKED = {"scale_factor": 1, "add_offset": 0}
# For each version of the superblock: where it has the size of an address, and the first address.
_SUPERBLOCKS = {0: (13, 24), 1: (13, 28)}
# The two sides' last datasets, which keep their caches of chunks from block to block.
_recent: dict[tuple[object, ...], h5py.Dataset] = {}


def list_datasets(source: SourceFile) -> Listing:
    with _guarded(source, SECONDS_TO_LIST_ONE):
        _recent.clear()  # libhdf5 would take a rewritten file for the one that it has open.
        data, offset = keras.weights_in(source)
        with _open(data) as file:
            walk = _Walk(source, offset, file)
            walk.group(file["/"], b"", 0)
            listing = keras.renamed(walk.finished(), walk.layers)
            start = file.userblock_size
        _limit_cpu_time(0)
        if not keras.is_archive(source):
            listing.unread |= outside(source, [_span(source, start)])
        return listing


def _span(source: SourceFile, start: int) -> tuple[int, int]:
    """Return where the HDF5 data lies, by its superblock at `start`."""
    block = source.read(start, 128)
    size_at, first = _SUPERBLOCKS.get(block[8], (9, 12))
    size = block[size_at]
    base, end = (int.from_bytes(block[first + n * size :][:size], "little") for n in (0, 2))
    # MATLAB's own header has only its version and the date.
    return 0 if source.start.startswith(b"MATLAB") else start, start + end - base


def read_block(source: SourceFile, path: bytes, block: Block) -> bytes:
    """Return a block in C order. An array would lose its byte order when it is pickled."""
    with _guarded(source, SECONDS_TO_READ_BLOCK):
        status = source.path.stat()
        key = status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size, path
        if (dataset := _recent.pop(key, None)) is None:
            dataset = _open(keras.weights_in(source)[0])[path]
        _recent[key] = dataset
        if len(_recent) > 2:
            del _recent[next(iter(_recent))]
        # The axes of an array dtype follow the dataset's own.
        array: Any = np.asarray(dataset[block[: dataset.ndim]], dataset.dtype.base)
        return array[(..., *block[dataset.ndim :])].tobytes()


def _open(data: object) -> h5py.File:
    return h5py.File(data, "r", locking=False, rdcc_nbytes=_CHUNK_CACHE_BYTES)


@contextmanager
def _guarded(source: SourceFile, seconds: float) -> Iterator[None]:
    for kind, most in (resource.RLIMIT_DATA, MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0):
        soft, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (most if soft < 0 else min(most, soft), hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _limit_cpu_time(seconds)
    try:
        # h5py maps libhdf5's failures to most of Python's classes.
        with source.parsing("an HDF5", Exception):
            try:
                yield
            except MemoryError:
                raise ValueError(f"it needs over {MAX_MEMORY_BYTES:,} bytes") from None
    finally:
        _limit_cpu_time(0)


def _limit_cpu_time(seconds: float) -> None:
    """End this process after so much more work. No handler could run inside the library."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


class _Walk:
    """Visits each object once, and follows no link that could lead out of the file."""

    def __init__(self, source: SourceFile, start: int | None, file: h5py.File) -> None:
        self._source, self._start, self._file = source, start, file
        self._listing = Listing({})
        self._first_names: dict[int, str] = {}
        self._links: dict[str, str] = {}
        self._unwritten = 0
        self.layers: dict[str, list[str]] = {}

    def group(self, group: h5py.Group, path: bytes, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._source.error(f"nests groups over {MAX_DEPTH} deep; save it flatter")
        self._first_names.setdefault(_identity(group), _text(path))
        self._attributes(group, _text(path))
        if weights := keras.listed(group.attrs, "weight_names"):
            self.layers[_text(path)] = weights
        links = group.id.links
        for key in _members(group):
            _limit_cpu_time(SECONDS_TO_LIST_ONE)
            inner = path + b"/" + key
            name, kind = _text(inner), links.get_info(key).type
            if kind == h5py.h5l.TYPE_SOFT:
                target = links.get_val(key)
                self._links[name] = _text(target if target[:1] == b"/" else path + b"/" + target)
            elif kind != h5py.h5l.TYPE_HARD:
                self._add(name, UnreadableTensor(self._source, _OUTSIDE.format("a link")))
            else:
                self._object(group[key], inner, depth)

    def _object(self, held: h5py.HLObject, path: bytes, depth: int) -> None:
        name = _text(path)
        if (first := self._first_names.setdefault(_identity(held), name)) != name:
            self._links[name] = first
        elif isinstance(held, h5py.Group):
            self.group(held, path, depth + 1)
        elif isinstance(held, h5py.Dataset):
            self._listing.settings |= {f"{name}@{key}": n for key, n in _UNPACKED.items()}
            self._attributes(held, name)
            self._add(name, or_unreadable(self._source, self._dataset, held, path))
        else:
            self._attributes(held, name)
            self._add(name, f"type {held.dtype} {h5py.check_enum_dtype(held.dtype) or ''}".strip())

    def finished(self) -> Listing:
        """Give each link the rows of the datasets that it leads to."""
        stored = {name: each for name, each in self._listing.tensors.items() if name}
        under: dict[str, list[str]] = {}
        for name in stored if self._links else ():
            _limit_cpu_time(SECONDS_TO_LIST_ONE)
            for end in itertools.accumulate(name.split("/"), lambda a, b: f"{a}/{b}"):
                under.setdefault(end, []).append(name)
        for link, target in self._links.items():
            _limit_cpu_time(SECONDS_TO_LIST_ONE)
            target = self._resolved(target)
            if target not in under or link.startswith(f"{target}/"):
                self._add(link, f"link to /{target}")
                continue
            for name in under[target]:
                self._add(link + name.removeprefix(target), stored[name])
        return self._listing

    def _resolved(self, path: str) -> str:
        """Follow the links in each step of a path, among those listed. No file is asked."""
        pending, hops = path.split("/")[::-1], 0
        done: list[str] = []
        while pending:
            # To HDF5, ".." is a name like any other.
            if (step := pending.pop()) not in ("", "."):
                done.append(step)
                if (target := self._links.get("/".join(done))) is not None:
                    pending += target.split("/")[::-1]
                    done, hops = [], hops + 1
                if hops > MAX_DEPTH or len(done) > MAX_DEPTH + 1:
                    return path
        return "/".join(done)

    def _add(self, name: str, found: FileTensor | str) -> None:
        tensors, passed_over = self._listing.tensors, self._listing.passed_over
        if len(tensors) + len(passed_over) >= MAX_ENTRIES:
            raise self._source.error(f"has over {MAX_ENTRIES:,} entries; split it")
        if isinstance(found, str):
            passed_over[name] = self._listing.settings[name] = found
        elif tensors.setdefault(name, found) is not found:
            raise ValueError(f"two datasets are named {name!r}")

    def _attributes(self, held: h5py.HLObject, name: str) -> None:
        for key in held.attrs:
            _limit_cpu_time(SECONDS_TO_LIST_ONE)
            if keras.BOOKKEEPING.fullmatch(own := f"{name}@{_text(key)}"):
                continue
            try:
                value = self._plain(held.attrs[key])
            except (OSError, TypeError, ValueError):
                self._listing.unread[own] = Unread("attribute that h5py cannot read")
                continue
            if not isinstance(value, str):
                self._listing.settings[own] = value
            elif own in ("@model_config", "@training_config"):
                self._listing.settings |= of_text(own[1:], value, keras.tidied)
            else:
                self._listing.settings |= of_text(own, value)

    def _plain(self, value: Any) -> Json:
        """Return an attribute as numbers, text and lists. An array of one element is that."""
        if isinstance(value, bytes):
            return as_text(value)
        if isinstance(value, str):
            return self._plain(value.encode(errors="surrogateescape"))
        if isinstance(value, h5py.Empty | h5py.Reference):
            return self._plain(self._target(value)) if isinstance(value, h5py.Reference) else None
        if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            return value.item() if value.size == 1 else of_numbers(value)
        if np.isscalar(value):
            record: Any = value
            names = record.dtype.names
            return [self._plain(record[name]) for name in names] if names else str(record)
        items = [self._plain(each) for each in (value.flat if value.size == 1 else value)]
        if len(items) > MAX_ITEMS:
            return hashed(len(items), hashlib.sha256(repr(items).encode()).digest())
        return items[0] if value.size == 1 else items

    def _target(self, reference: h5py.Reference) -> bytes:
        """Return the path that a reference leads to, with its region if it has one."""
        try:
            held = h5py.h5r.dereference(reference, self._file.id)
            path: bytes = self._paths[h5py.h5o.get_info(held).addr] if held else b""
        except (KeyError, ValueError):
            return b"deleted"
        if path and isinstance(reference, h5py.RegionReference):
            region = h5py.h5r.get_region(reference, self._file.id).encode()
            return path + b" " + hashlib.sha256(region).hexdigest().encode()
        return path

    @functools.cached_property
    def _paths(self) -> dict[int, bytes]:
        paths = {_identity(self._file["/"]): b"/"}

        def note(path: bytes, info: h5py.h5o.ObjInfo) -> bool | None:
            _limit_cpu_time(SECONDS_TO_LIST_ONE)
            paths[info.addr] = b"/" + path
            return len(paths) > MAX_ENTRIES or None

        h5py.h5o.visit(self._file.id, note, info=True)
        return paths

    def _dataset(self, dataset: h5py.Dataset, path: bytes) -> FileTensor | str:
        source, settings = self._source, dataset.id.get_create_plist()
        # Even to ask a virtual dataset for its shape may open other files.
        if settings.get_layout() == h5py.h5d.VIRTUAL:
            raise UnreadableError(_OUTSIDE.format("a virtual dataset"))
        if settings.get_external_count():
            raise UnreadableError(_OUTSIDE.format("external storage"))
        try:
            stored = dataset.dtype
        except (TypeError, ValueError) as error:
            cause = f"has a type that h5py cannot read ({error})"
            raise UnreadableError(f"{cause}; convert it") from None
        if dataset.shape is None:
            return "no data"
        shape, dtype = dataset.shape + stored.shape, stored.base
        checked_shape(shape, dtype.itemsize)
        _require_filters(settings)
        self._count_unwritten(dataset)
        if dtype.hasobject:
            is_text = h5py.check_string_dtype(dtype)
            kind = "string" if is_text else f"ragged {h5py.check_vlen_dtype(dtype) or dtype}"
            kind = "reference" if h5py.check_ref_dtype(dtype) else kind
            return of_items(source, kind, shape, _items(dataset, self._target))
        name = _text(path)
        if labels := h5py.check_enum_dtype(dtype):
            self._listing.settings[f"{name}@enum"] = sorted(f"{n}={m}" for n, m in labels.items())
        if dtype.kind == "V" and not dtype.names:
            dtype = keras.dtype_of(name, dataset.attrs, self.layers, dtype)
        elif not dtype.names:
            dtype = np.dtype(dtype.str)  # without h5py's notes on enums and encodings
        layout = ByteLayout.packed(shape, dtype, "C")
        offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
        is_plain = dataset.id.get_type() == h5py.h5t.py_create(stored, logical=True)
        if offset is None or self._start is None or not is_plain:
            return comparable(DecodedTensor(source, layout, path), is_plain=False)
        start = self._start + offset
        if dataset.id.get_storage_size() != layout.extent or start + layout.extent > source.size:
            raise ValueError(f"the data of {name!r} does not fit its shape")
        return comparable(MappedTensor(source, layout, start))

    def _count_unwritten(self, dataset: h5py.Dataset) -> None:
        size = dataset.dtype.itemsize
        if dataset.chunks:
            written = dataset.id.get_num_chunks() * math.prod(dataset.chunks) * size
        else:
            written = min(dataset.id.get_storage_size(), self._source.size)
        unwritten = max(math.prod(dataset.shape) * size - written, 0)
        # Elements of varying length are read one by one.
        cost = unwritten * (256 if dataset.dtype.hasobject else 1)
        if self._unwritten + cost > MAX_UNWRITTEN_BYTES:
            cause = f"of which {unwritten:,} bytes were never written; save the part that is in use"
            raise UnreadableError(f"has the shape {dataset.shape}, {cause}")
        self._unwritten += cost


def _members(group: h5py.Group) -> list[bytes]:
    """Return the names in a group: in the order that it keeps, if any, or else naturally."""
    keys: list[bytes] = []

    def note(key: bytes) -> bool | None:
        _limit_cpu_time(SECONDS_TO_LIST_ONE + len(keys) / 20_000)  # with time to sort them
        keys.append(key)
        return len(keys) > MAX_ENTRIES or None

    if group.id.get_create_plist().get_link_creation_order():
        group.id.links.iterate(note, idx_type=h5py.h5.INDEX_CRT_ORDER)
    else:
        group.id.links.iterate(note)
        keys.sort(key=lambda key: natural_order(_text(key)))
    if len(keys) > MAX_ENTRIES:
        raise ValueError(f"a group has over {MAX_ENTRIES:,} entries")
    ranks = {name: rank for rank, name in enumerate(keras.listed(group.attrs, "layer_names"))}
    return sorted(keys, key=lambda key: ranks.get(_text(key), len(ranks))) if ranks else keys


def _require_filters(settings: h5py.h5p.PropDCID) -> None:
    for number in range(settings.get_nfilters()):
        code, _, _, name = settings.get_filter(number)
        if not h5py.h5z.filter_avail(code):
            cause = f"needs the HDF5 filter {code}{f' ({_text(name)})' if name else ''}"
            fix = "set HDF5_PLUGIN_PATH to a folder that has it, such as hdf5plugin's"
            raise UnreadableError(f"{cause}; {fix}")


def _items(dataset: h5py.Dataset, target: Callable[[h5py.Reference], bytes]) -> Iterator[bytes]:
    """Yield the bytes of each string, ragged row, or field of a record with such."""

    def pieces(item: Any) -> Iterator[bytes]:
        if isinstance(item, bytes):
            yield item
        elif isinstance(item, h5py.Reference):
            _limit_cpu_time(SECONDS_TO_LIST_ONE)
            yield target(item)
        elif item.dtype.hasobject or item.dtype.names:
            parts = [item[name] for name in item.dtype.names] if item.dtype.names else [*item.flat]
            yield str(len(parts)).encode()
            for part in parts:
                yield from pieces(part)
        else:
            yield item.tobytes()

    for block in Blocks(dataset.shape, "C", _ITEMS_AT_ONCE):
        _limit_cpu_time(SECONDS_TO_LIST_ONE)
        for item in dataset[block or ...].flat:
            yield from pieces(item)


def _identity(held: h5py.HLObject) -> int:
    return h5py.h5o.get_info(held.id).addr


def _text(path: str | bytes) -> str:
    """Return a path without its first slash, and with bytes that are not UTF-8 escaped."""
    return as_text(path).lstrip("/")
