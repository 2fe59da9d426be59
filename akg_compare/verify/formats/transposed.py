"""A stored tensor with its axes in another order."""

import dataclasses
from contextlib import closing
from typing import Any

from numpy.typing import NDArray

from akg_compare.verify.formats.blocks import Blocks, Boxes
from akg_compare.verify.formats.tensors import BlockData, Layout, MappedTensor, StoredTensor


@dataclasses.dataclass(frozen=True)
class _Transposed(StoredTensor):
    stored: StoredTensor
    axes: tuple[int, ...]

    @property
    def stored_dtype(self) -> str:
        return self.stored.stored_dtype

    def whole(self) -> NDArray[Any]:
        return self.stored.whole().transpose(self.axes)

    def read(self, blocks: Blocks) -> BlockData:
        back = sorted(range(len(self.axes)), key=self.axes.__getitem__)
        boxes = Boxes.of(self.stored.layout.shape, (tuple(n[a] for a in back) for n in blocks))
        with closing(self.stored.read(boxes)) as data:
            yield from (array.transpose(self.axes) for array in data)


def transposed(tensor: StoredTensor, axes: tuple[int, ...]) -> StoredTensor:
    """Return a view whose axis n is the tensor's `axes[n]`."""
    own = tensor.layout
    shape, strides = (tuple(each[axis] for axis in axes) for each in (own.shape, own.strides))
    layout = Layout(shape, own.dtype, strides)
    if type(tensor) is MappedTensor:
        return dataclasses.replace(tensor, layout=layout)
    return _Transposed(tensor.source, layout, tensor, axes)
