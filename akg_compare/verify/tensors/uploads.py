"""A GPU tensor beside an array on the host, which goes to the GPU one block at a time."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.interop import dlpack, kinds
from akg_compare.interop.adapter import Place
from akg_compare.interop.device_arrays import DeviceArray
from akg_compare.interop.session import Session
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import driver
from akg_compare.verify.formats.blocks import Block, Blocks, shape_of
from akg_compare.verify.tensors.report import Index

# The most that is on the GPU at once is twice this. Copying it takes far longer than a call.
BLOCK_BYTES = 32 << 20
_NAMES = "actual", "expected"


def is_needed(actual: Any, expected: Any) -> bool:
    """Say whether just one of two results of `operands.tensor` is on a GPU, beside an array."""
    is_split = isinstance(actual, np.ndarray) != isinstance(expected, np.ndarray)
    return is_split and kinds.place_of(actual, expected) is Place.GPU


def blocks_of(actual: Any, expected: Any) -> Iterator[tuple[Index, Any, Any]]:
    """Yield the start of each block, and its two sides on the GPU."""
    side = int(isinstance(expected, np.ndarray))
    tensor, array = (actual, expected) if side else (expected, actual)
    # Blocks follow the array's memory, so that one with no gaps is not copied on the host.
    is_reversed = array.flags.f_contiguous and not array.flags.c_contiguous
    blocks = Blocks(array.shape, "F" if is_reversed else "C", BLOCK_BYTES // array.itemsize)
    for block in blocks:
        session = Session([tensor], [_NAMES[1 - side]])
        if session.is_capturing:
            raise driver.not_captured(f"{_NAMES[side]} would be copied from the host")
        there = tensor if blocks.is_single else _part(tensor, block, session)
        copy = _uploaded(array[(*block, ...)], is_reversed, session)
        yield tuple(each.start for each in block), *((there, copy) if side else (copy, there))


def _uploaded(array: Any, is_reversed: bool, session: Session) -> Any:
    array = np.asarray(array, order="F" if is_reversed else "C")
    order = range(array.ndim)[:: -1 if is_reversed else 1]
    view = View.dense(dtypes.name_of(array.dtype), array.shape, order)
    # A library's pool may hold all of the GPU's free memory. Only torch's has every dtype.
    is_known = session.adapter is kinds.TORCH or array.dtype.isbuiltin == 1
    if session.adapter.has_allocator and is_known:
        address, hand_over = session.empty(view)
        copy = hand_over()
    else:
        copy = DeviceArray(session.queue, view)
        address = copy.address
    if array.size:
        session.queue.write(address, (ctypes.c_char * array.nbytes).from_address(array.ctypes.data))
    # A call on another stream waits for this.
    session.queue.done = session.queue.mark()
    return copy


def _part(tensor: Any, block: Block, session: Session) -> Any:
    return tensor[block] if session.adapter.has_allocator else _Window(tensor, block)


class _Window:
    """A block of a tensor that can be reached only through DLPack."""

    def __init__(self, tensor: Any, block: Block) -> None:
        self._tensor, self._block = tensor, block
        self.shape, self.dtype = shape_of(block), tensor.dtype
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, stream: int | None = None) -> Any:
        address, view, _, owner = dlpack.borrow(self._tensor, "the tensor", stream=stream)
        address += sum(
            n.start * step for n, step in zip(self._block, view.byte_strides, strict=True)
        )
        return dlpack.lend(
            address, self.__dlpack_device__(), view._replace(shape=self.shape), owner
        )
