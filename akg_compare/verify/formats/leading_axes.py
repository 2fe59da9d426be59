"""ggml knows no leading axes of 1, so llama.cpp's tools drop them when they rewrite a GGUF file."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from akg_compare.verify.formats.blocks import Blocks, Boxes, shape_of
from akg_compare.verify.formats.tensors import (
    BlockData,
    Layout,
    OpaqueTensor,
    StoredTensor,
    StoredView,
)


@dataclass(frozen=True)
class _Reshaped(StoredView):
    def read(self, blocks: Blocks) -> BlockData:
        shape = self.stored.layout.shape
        boxes = Boxes.of(shape, (_fitted(box, len(shape), slice(0, 1)) for box in blocks))
        with closing(self.stored.read(boxes)) as stored:
            for box, array in zip(blocks, stored, strict=True):
                yield np.reshape(array, shape_of(box))


def is_of_gguf(leaf: object) -> bool:
    return isinstance(leaf, StoredTensor | OpaqueTensor) and leaf.source.start[:4] == b"GGUF"


def with_axes_of(tensor: StoredTensor | OpaqueTensor, shape: tuple[int, ...] | None) -> Any:
    """Return a tensor in a shape that differs from its own only by leading 1s, or else as it is."""
    own = tensor.shape if isinstance(tensor, OpaqueTensor) else tensor.layout.shape
    if shape is None or shape == own or (1,) * len(shape) + own != (1,) * len(own) + shape:
        return tensor
    if isinstance(tensor, OpaqueTensor):
        return replace(tensor, shape=shape)
    layout = tensor.layout
    strides = _fitted(layout.strides, len(shape), layout.extent)
    return _Reshaped(tensor.source, Layout(shape, layout.dtype, strides), tensor)


def _fitted(items: tuple[Any, ...], rank: int, filler: Any) -> tuple[Any, ...]:
    return ((filler,) * rank + items)[len(items) :]
