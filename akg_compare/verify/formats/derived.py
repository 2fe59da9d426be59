"""Tensors that are computed from other stored tensors, block by block."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from akg_compare.verify.formats.blocks import Block, Blocks, Boxes, Shape, shape_of
from akg_compare.verify.formats.tensors import (
    BlockData,
    ByteLayout,
    MappedTensor,
    OpaqueTensor,
    StoredTensor,
)

_T = TypeVar("_T")


@dataclass(frozen=True)
class DerivedTensor(StoredTensor):
    """A block is `compute(block, *parts)`, with a part of each operand. Those have one shape."""

    operands: tuple[StoredTensor, ...]
    compute: Callable[..., np.ndarray]
    # The part of the operands that a block needs, if that is not the same box.
    region: Callable[[Block], Block] | None = None
    label: str | None = None

    @property
    def stored_dtype(self) -> str:
        return self.label or self.operands[0].stored_dtype

    def read(self, blocks: Blocks) -> BlockData:
        layout, regions = self.operands[0].layout, blocks
        if self.region and blocks.is_single:
            regions = Blocks(layout.shape, layout.order, sys.maxsize)
        elif self.region:
            regions = Boxes.of(layout.shape, map(self.region, blocks))
        with ExitStack() as stack:
            readers = [stack.enter_context(closing(each.read(regions))) for each in self.operands]
            for block, *parts in zip(blocks, *readers, strict=True):
                yield np.asarray(self.compute(block, *parts))


def transposed(tensor: StoredTensor, axes: tuple[int, ...]) -> StoredTensor:
    """Return a view whose axis n is the tensor's `axes[n]`."""
    own = tensor.layout
    shape, strides = (tuple(each[axis] for axis in axes) for each in (own.shape, own.strides))
    layout = ByteLayout(shape, own.dtype, strides)
    if type(tensor) is MappedTensor:
        return replace(tensor, layout=layout)
    return DerivedTensor(
        tensor.source,
        layout,
        (tensor,),
        compute=lambda _, part: part.transpose(axes),
        region=lambda block: tuple(block[axes.index(axis)] for axis in range(len(axes))),
    )


def is_of_gguf(leaf: object) -> bool:
    """ggml has no leading axes of 1, so llama.cpp's tools drop them when they rewrite a file."""
    return isinstance(leaf, StoredTensor | OpaqueTensor) and leaf.source.start[:4] == b"GGUF"


def with_axes_of(
    tensor: StoredTensor | OpaqueTensor, shape: Shape | None
) -> StoredTensor | OpaqueTensor:
    """Return a tensor in a shape that differs from its own only by leading 1s, or else as it is."""
    own = tensor.shape if isinstance(tensor, OpaqueTensor) else tensor.layout.shape
    if shape is None or shape == own or (1,) * len(shape) + own != (1,) * len(own) + shape:
        return tensor
    if isinstance(tensor, OpaqueTensor):
        return replace(tensor, shape=shape)
    layout = tensor.layout
    return DerivedTensor(
        tensor.source,
        ByteLayout(shape, layout.dtype, _to_rank(layout.strides, len(shape), layout.extent)),
        (tensor,),
        compute=lambda block, part: part.reshape(shape_of(block)),
        region=lambda block: _to_rank(block, len(own), slice(0, 1)),
    )


def _to_rank(items: tuple[_T, ...], rank: int, filler: _T) -> tuple[_T, ...]:
    return ((filler,) * rank + items)[len(items) :]
