"""A folder from `torch.distributed.checkpoint`: its .metadata, and the shards that this lists.

Each shard is an archive of `torch.save`. A .distcp file holds many, one after another.
"""

import functools
import hashlib
import io
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from akg_compare.dtypes import DTYPES, to_numpy
from akg_compare.verify.formats.blocks import Block, Blocks, Boxes, Shape, shape_of
from akg_compare.verify.formats.opaque import in_c_order
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import (
    BlockData,
    ByteLayout,
    FileTensor,
    Listing,
    OpaqueTensor,
    StoredTensor,
    Unread,
    UnreadableError,
    UnreadableTensor,
    checked_shape,
    natural_order,
    or_unreadable,
)
from akg_compare.verify.formats.torch.dtypes import ITEM_SIZES, are_sizes, in_numbers, is_size
from akg_compare.verify.formats.torch.inert_pickle import (
    Name,
    Pickled,
    Placeholder,
    read_pickle,
)
from akg_compare.verify.formats.torch.reader import list_saved, reading, with_state_dict
from akg_compare.verify.formats.torch.stand_ins import stand_in

_MAX_CUT_AXES = 8
_KIND = "a torch.distributed.checkpoint"


@dataclass(frozen=True)
class _Item:
    """Where one archive lies."""

    name: str
    source: SourceFile
    span: range
    is_transformed: bool

    def listing(self) -> tuple[Listing, list[str]]:
        return list_saved(self.source, self.span, (self.name,))

    @property
    def is_archive(self) -> bool:
        return self.source.read(self.span.start, 2) == b"PK"

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for piece in self.source.pieces(self.span.start, self.span.stop):
            digest.update(piece)
        return digest.digest()


@dataclass(frozen=True)
class _Shard:
    """A box of a tensor. Its archive is opened when it is first read."""

    item: _Item
    box: Block
    dtype: str

    @functools.cached_property
    def tensor(self) -> StoredTensor | OpaqueTensor:
        listing, _ = self.item.listing()
        is_alone = not listing.unread and len(listing.tensors) == 1
        return self.checked(listing.tensors.get(self.item.name) if is_alone else None)

    def checked(self, tensor: FileTensor | None) -> StoredTensor | OpaqueTensor:
        if isinstance(tensor, StoredTensor | OpaqueTensor):
            shape = tensor.shape if isinstance(tensor, OpaqueTensor) else tensor.layout.shape
            if (tensor.stored_dtype, shape) == in_numbers(self.dtype, shape_of(self.box)):
                return tensor
        cause = f"a shard of {self.item.name!r} is not what .metadata says"
        raise self.item.source.damaged(_KIND, cause)

    def copy(self, block: Block, into: np.ndarray) -> None:
        """Fill in what this shard has of a block."""
        sides = zip(block, self.box, strict=False)
        shared = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in sides]
        if any(side.start >= side.stop for side in shared):
            return
        here, there = _within(shared, self.box), _within(shared, block)
        if isinstance(tensor := self.tensor, OpaqueTensor):
            into[there] = tensor.data.whole().reshape(*shape_of(self.box), -1)[(*here, block[-1])]
        else:
            for part in tensor.read(Boxes.of(tensor.layout.shape, [here])):
                into[there] = part


@dataclass(frozen=True)
class _Joined(StoredTensor):
    """A tensor whose blocks are put together from its shards."""

    shards: tuple[_Shard, ...]

    def read(self, blocks: Blocks) -> BlockData:
        for block in blocks:
            array = np.empty(shape_of(block), self.layout.dtype)
            for shard in self.shards:
                shard.copy(block, array)
            yield array


def list_dcp(source: SourceFile) -> Listing:
    """Return the entries of the state dict that a .metadata file describes."""
    with reading(source, _KIND):
        stream = io.BytesIO(source.read(0, source.size))
        metadata = _fields(read_pickle(stream, source.size, stand_in, _refuse, tuple))
        if stream.tell() < source.size:
            raise ValueError("it has bytes after its pickle")
        items, files = _items(source, metadata.get("storage_data"))
        entries = _named(metadata.get("state_dict_metadata"))
        whole, used, outside = Listing({}, parts=[*files]), [], []
        for name in sorted(entries, key=natural_order):
            own = items.get(name, {})
            fields = _fields(entries[name])
            shards = _shards(fields, own) if fields else []
            listed = [each.item for each in shards] if fields else [*own.values()][:1]
            used += listed
            if any(each.is_transformed for each in listed):
                problem = "is compressed or otherwise transformed; save it without extensions"
                whole.tensors[name] = UnreadableTensor(source, problem)
            elif listed and not listed[0].is_archive:
                if fields:
                    fix = "fetch it again, or save it with the default serialization_format"
                    raise listed[0].source.error(f"has no torch archive for {name!r}; {fix}")
                whole.unread[name] = Unread("bytes from a custom planner", listed[0].digest())
            elif fields and (tensor := or_unreadable(source, _tensor, source, fields, shards)):
                whole.tensors[name] = tensor
            elif listed:
                part, extras = listed[0].listing()
                if shards and isinstance(part.tensors.get(name), StoredTensor | OpaqueTensor):
                    shards[0].checked(part.tensors[name])
                outside += extras
                _merge(whole, part)
            else:
                raise ValueError(f"it does not say where {name!r} is")
        for file, data in files.items():
            if count := _unlisted(data, [each.span for each in used if each.source is data]):
                whole.unread[file] = Unread(f"{count:,} bytes that {source.path.name} leaves out")
        # A rank or a thread with nothing to write leaves an empty file.
        beside = source.path.parent.glob("*.distcp")
        whole.parts += [each.name for each in beside if each.is_file() and not each.stat().st_size]
    return with_state_dict(whole, outside)


def _items(
    source: SourceFile, places: object
) -> tuple[dict[str, dict[Shape | None, _Item]], dict[str, SourceFile]]:
    """Return the archives by their entries' names and their offsets, and the files by name."""
    items: dict[str, dict[Shape | None, _Item]] = defaultdict(dict)
    files: dict[str, SourceFile] = {}
    for index, place in _pairs(places):
        key, span = _fields(index), _fields(place)
        name, file = key.get("fqn"), span.get("relative_path")
        start, size = span.get("offset"), span.get("length")
        if not (type(name) is str and type(file) is str and is_size(start) and is_size(size)):
            raise ValueError("its storage is not that of FileSystemWriter")
        offset = None if key.get("offset") is None else _sizes(key["offset"])
        if (file := source.inside(file)) not in files:
            files[file] = SourceFile(source.path.parent / file)
        if start + size > files[file].size:
            raise files[file].damaged(_KIND, f"it ends before {name!r} does")
        is_transformed = bool(span.get("transform_descriptors"))
        items[name][offset] = _Item(name, files[file], range(start, start + size), is_transformed)
    return items, files


def _shards(fields: dict[str, Pickled], items: dict[Shape | None, _Item]) -> list[_Shard]:
    """Return those of a tensor's shards that are stored."""
    if type(chunks := fields.get("chunks")) is not list:
        raise ValueError("a tensor has no list of shards")
    shards: dict[Shape, _Shard] = {}
    for chunk in map(_fields, chunks):
        starts, sizes = _sizes(chunk.get("offsets")), _sizes(chunk.get("sizes"))
        box = tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))
        # An empty shard may have the offsets of another, and then they share an entry.
        if starts in shards and 0 not in (*sizes, *shape_of(shards[starts].box)):
            raise ValueError(f"two shards of {items[starts].name!r} overlap")
        if starts in items and (starts not in shards or 0 not in sizes):
            shards[starts] = _Shard(items[starts], box, _dtype(fields))
    return [*shards.values()]


def _tensor(
    source: SourceFile, fields: dict[str, Pickled], shards: list[_Shard]
) -> FileTensor | None:
    """Return a tensor, or None if one archive holds all of it."""
    shape, dtype = _sizes(fields.get("size")), _dtype(fields)
    checked_shape((*shape, 1), ITEM_SIZES.get(dtype, 1))
    _require_tiling(shape, [each.box for each in shards])
    # One shard is read as a file's entry is, so that it may be of any kind.
    if len(shards) == 1:
        return None
    if dtype in DTYPES:
        return _Joined(source, ByteLayout.packed(shape, to_numpy(dtype), "C"), tuple(shards))
    if dtype not in ITEM_SIZES or dtype.startswith("q"):
        raise UnreadableError(f"has shards of {dtype}; save it as float32")
    layout = ByteLayout.packed((*shape, ITEM_SIZES[dtype]), np.dtype(np.uint8), "C")
    data = in_c_order(_Joined(source, layout, tuple(shards)))
    return OpaqueTensor(source, *in_numbers(dtype, shape), data)


def _require_tiling(shape: Shape, boxes: list[Block]) -> None:
    """Boxes tile a shape if their corners cancel, with alternating signs, but for the origin."""
    corners: Counter[Shape] = Counter()
    for box in (each for each in boxes if 0 not in shape_of(each)):
        if len(box) != len(shape) or any(a.stop > b for a, b in zip(box, shape, strict=True)):
            raise UnreadableError("has a shard outside its shape; save it again")
        ends = [
            [(side.start, 1), (side.stop, -1)][: 1 + (side.stop < size)]
            for side, size in zip(box, shape, strict=True)
        ]
        if math.prod(map(len, ends)) > 2**_MAX_CUT_AXES:
            fix = "save it in fewer shards"
            raise UnreadableError(f"is sharded along over {_MAX_CUT_AXES} axes; {fix}")
        for corner in itertools.product(*ends):
            corners[tuple(at for at, _ in corner)] += math.prod(sign for _, sign in corner)
    if corners != Counter({(0,) * len(shape): int(0 not in shape)}):
        fix = "save it again from all ranks together"
        raise UnreadableError(f"has shards that are missing or overlap; {fix}")


def _unlisted(source: SourceFile, spans: list[range]) -> int:
    spans.sort(key=lambda span: span.start)
    if any(one.stop > other.start for one, other in itertools.pairwise(spans)):
        raise source.damaged(_KIND, "two shards share their bytes")
    return source.size - sum(map(len, spans))


def _merge(whole: Listing, part: Listing) -> None:
    for field in "tensors", "texts", "unread":
        held, new = getattr(whole, field), getattr(part, field)
        if twice := [name for name in new if name in held]:
            raise ValueError(f"it has two entries with the path {twice[0]!r}")
        held.update(new)


def _within(box: list[slice], outer: Block) -> Block:
    sides = zip(box, outer, strict=False)
    return tuple(slice(side.start - out.start, side.stop - out.start) for side, out in sides)


def _dtype(fields: dict[str, Pickled]) -> str:
    match properties := fields.get("properties"):
        case Placeholder(states=[(Name(text=dtype), *_)]):
            pass
        case _:  # Older releases pickle its fields by name.
            dtype = getattr(_fields(properties).get("dtype"), "text", "")
    return dtype.removeprefix("torch.")


def _fields(node: object) -> dict[str, Pickled]:
    """Return the attributes of an object."""
    if type(node) is not Placeholder:
        raise ValueError("it does not describe a state dict")
    return _named(node.states[0]) if node.states else {}


def _named(node: object) -> dict[str, Pickled]:
    if not all(type(name) is str for name, _ in _pairs(node)):
        raise ValueError("it has a name that is not text")
    return dict(_pairs(node))


def _pairs(node: object) -> Pickled:
    if type(node) is not Placeholder or not all(type(each) is tuple for each in node.pairs):
        raise ValueError("it does not describe a state dict")
    return node.pairs


def _sizes(value: Pickled) -> Shape:
    sizes = tuple(value) if type(value) is list else value
    if not are_sizes(sizes):
        raise ValueError("it has an impossible shape")
    return tuple(sizes)


def _refuse(_: object) -> object:
    raise ValueError("its pickle refers to a storage")
