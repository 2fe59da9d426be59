"""Tensors of dtypes that have no arithmetic here, as bytes that are equal if their values are."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from akg_compare.dtypes import DTYPES
from akg_compare.verify.formats.blocks import Block, Blocks, Boxes, Shape
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import (
    BlockData,
    ByteLayout,
    FileTensor,
    LoadedTensor,
    OpaqueTensor,
    StoredTensor,
)

_BLOCK_BYTES = 4 << 20


def bytes_layout(size: int) -> ByteLayout:
    return ByteLayout.packed((size,), np.dtype(np.uint8), "C")


def comparable(tensor: StoredTensor, is_plain: bool = True) -> StoredTensor | OpaqueTensor:
    """Return a packed tensor of any NumPy dtype as it is, or else as its bytes.

    It `is_plain` if its reader can take the same storage as bytes.
    """
    layout = tensor.layout
    if layout.dtype.name in DTYPES:
        return tensor
    dtype, data = _canonical(layout.dtype), replace(tensor, layout=bytes_layout(layout.extent))
    if layout.extent and (dtype != layout.dtype or layout.order != "C" or not is_plain):
        data = in_c_order(tensor)
    return OpaqueTensor(tensor.source, str(dtype), layout.shape, data)


def in_c_order(tensor: StoredTensor) -> StoredTensor:
    """Return a tensor's bytes, whatever its strides."""
    dtype = _canonical(tensor.layout.dtype)
    size = math.prod(tensor.layout.shape) * dtype.itemsize
    return _Bytes(tensor.source, bytes_layout(size), tensor, dtype)


def have_same_bytes(one: FileTensor, other: FileTensor) -> bool:
    """Whether two tensors can be read, and are copies of each other."""
    if isinstance(one, OpaqueTensor) and isinstance(other, OpaqueTensor):
        is_alike = (one.stored_dtype, one.shape) == (other.stored_dtype, other.shape)
        return is_alike and have_same_bytes(one.data, other.data)
    if not (isinstance(one, StoredTensor) and isinstance(other, StoredTensor)):
        return False
    if (one.layout.dtype, one.layout.shape) != (other.layout.dtype, other.layout.shape):
        return False
    blocks = Blocks(one.layout.shape, "C", _BLOCK_BYTES // one.layout.dtype.itemsize)
    pairs = zip(one.read(blocks), other.read(blocks), strict=True)
    return all(left.tobytes() == right.tobytes() for left, right in pairs)


def of_bytes(source: SourceFile, dtype: str, shape: Shape, data: bytes | bytearray) -> OpaqueTensor:
    return OpaqueTensor(
        source, dtype, shape, LoadedTensor.of(source, np.frombuffer(data, np.uint8))
    )


def of_items(source: SourceFile, dtype: str, shape: Shape, items: Iterable[bytes]) -> OpaqueTensor:
    """Return a tensor whose elements vary in length, such as strings."""
    content = bytearray()
    for item in items:
        content += len(item).to_bytes(8, "little") + item
    return of_bytes(source, dtype, shape, content)


def _canonical(dtype: np.dtype) -> np.dtype:
    """Return a dtype as little-endian, and without padding, which may hold anything."""
    if dtype.subdtype:
        return np.dtype((_canonical(dtype.base), dtype.shape))
    if dtype.names:
        return np.dtype([(name, _canonical(dtype[name])) for name in dtype.names])
    return np.dtype(dtype.newbyteorder("<").str)


@dataclass(frozen=True)
class _Bytes(StoredTensor):
    """The bytes of another tensor's elements, in C order and as the dtype `element`."""

    elements: StoredTensor
    element: np.dtype

    def read(self, blocks: Blocks) -> BlockData:
        shape, size = self.elements.layout.shape, self.element.itemsize
        runs = [run for (run,) in blocks]
        covers = [[*_cover(shape, run.start // size, -(-run.stop // size))] for run in runs]
        parts = self.elements.read(Boxes.of(shape, (box for cover in covers for box in cover)))
        for run, cover in zip(runs, covers, strict=True):
            content = b"".join(next(parts).astype(self.element).tobytes() for _ in cover)
            yield np.frombuffer(content, np.uint8)[run.start % size :][: run.stop - run.start]
        # At its end, a reader checks the file once more.
        yield from parts


def _cover(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Block]:
    """Yield the few boxes that make up a run of elements in C order."""
    while start < stop:
        box: list[slice] = []
        step = math.prod(shape)
        count = 0
        for length in shape:
            step //= length
            first = start // step % length
            if count:
                box.append(slice(0, length))
                continue
            if start % step == 0:
                count = min((stop - start) // step, length - first) * step
            box.append(slice(first, first + max(count // step, 1)))
        yield tuple(box)
        start += count or 1
