"""The tensors of a GGUF file: plain ones are mapped, and blocks are decoded as they are read."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import gguf
import numpy as np

from akg_compare.verify.formats.blocks import Block, Blocks, Boxes
from akg_compare.verify.formats.gguf.dequantize import can_decode, decode
from akg_compare.verify.formats.gguf.header import Header, TensorEntry
from akg_compare.verify.formats.opaque import bytes_layout
from akg_compare.verify.formats.tensors import (
    BlockData,
    ByteLayout,
    FileTensor,
    MappedTensor,
    OpaqueTensor,
    StoredTensor,
    UnreadableError,
    UnreadableTensor,
    checked_layout,
    or_unreadable,
)

_PLAIN = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
}
# For each type's code: its name, and the elements and the bytes of a block.
_TYPES = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype(np.float32)


@dataclass(frozen=True)
class QuantisedTensor(StoredTensor):
    """`data` has the tensor's other axes, then one for a row's blocks and one for their bytes."""

    kind: str
    data: StoredTensor

    @property
    def stored_dtype(self) -> str:
        return self.kind

    def read(self, blocks: Blocks) -> BlockData:
        width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]

        def cover(box: Block) -> Block:
            touched = slice(box[-1].start // width, -(-box[-1].stop // width))
            return *box[:-1], touched, slice(0, size)

        covers, buffer = Boxes.of(self.data.layout.shape, map(cover, blocks)), np.empty(0, _FLOAT)
        with closing(self.data.read(covers)) as stored:
            for box, raw in zip(blocks, stored, strict=True):
                count = raw.size // size * width
                buffer = buffer if buffer.size >= count else np.empty(count, _FLOAT)
                if count:
                    decode(self.kind, np.ascontiguousarray(raw).reshape(-1, size), buffer[:count])
                rows = buffer[:count].reshape(*raw.shape[:-2], raw.shape[-2] * width)
                start = box[-1].start % width
                yield rows[..., start : start + box[-1].stop - box[-1].start]


def tensors_of(header: Header) -> Iterator[tuple[str, FileTensor, tuple[int, int]]]:
    """Yield each tensor and its span, having checked that this is in the file and is its alone."""
    source, end = header.source, 0
    entries = sorted(header.entries, key=lambda each: (each.offset, all(each.shape)))
    limits = [*(each.offset for each in entries[1:]), source.size]
    for entry, limit in zip(entries, limits, strict=False):
        name, shape, type_code, start = entry
        if type_code not in _TYPES:
            cause = f"has the type {type_code}, which this gguf package does not know"
            problem = f"{cause}; run `pip install --upgrade gguf`"
            yield name, UnreadableTensor(source, problem), (start, limit)
            continue
        kind, width, size = _TYPES[type_code]
        if (shape or (1,))[-1] % width:
            cause = f"{name!r} has the shape {shape}, and a block of {kind} has {width} elements"
            raise source.damaged("a GGUF", cause)
        if start < end:
            raise source.damaged("a GGUF", f"{name!r} overlaps another tensor")
        end = start + math.prod(shape) // width * size
        if end > source.size:
            cause = f"{name!r} needs {end:,} bytes, and the file has {source.size:,}"
            raise source.damaged("a GGUF", cause)
        yield name, or_unreadable(source, _tensor, header, entry), (start, end)


def _tensor(header: Header, entry: TensorEntry) -> FileTensor:
    source, shape, (kind, width, size) = header.source, entry.shape, _TYPES[entry.type_code]
    layout = checked_layout(_PLAIN.get(kind, "float32"), shape)
    if header.is_big_endian and (kind == "BF16" or kind not in _PLAIN):
        # The package's writer leaves these little-endian, and its converter swaps them.
        cause = f"is {kind} in a big-endian file, where tools disagree on the order of its bytes"
        raise UnreadableError(f"{cause}; use the little-endian file")
    if kind in _PLAIN:
        dtype = layout.dtype.newbyteorder() if header.is_big_endian else layout.dtype
        return MappedTensor(source, ByteLayout.packed(shape, dtype, "C"), entry.offset)
    in_bytes = (*shape[:-1], shape[-1] // width, size)
    if not can_decode(kind):
        flat = MappedTensor(source, bytes_layout(math.prod(in_bytes)), entry.offset)
        return OpaqueTensor(source, kind, shape, flat)
    data = MappedTensor(source, ByteLayout.packed(in_bytes, _BYTE, "C"), entry.offset)
    return QuantisedTensor(source, layout, kind, data)
