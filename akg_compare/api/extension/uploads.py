"""Copying a block of a host array to the GPU that another tensor is on."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from akg_compare import dtypes
from akg_compare.frontend.tracing import Array
from akg_compare.interop import dlpack, kinds
from akg_compare.interop.adapter import Place
from akg_compare.interop.device_arrays import DeviceArray
from akg_compare.interop.session import Session
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import driver

Box = tuple[slice, ...]


def uploaded_beside(
    named: Mapping[str, Array], blocks: Sequence[Box], is_reversed: bool
) -> list[Array]:
    """Return a block of each operand, on the GPU. A copy that `is_reversed` has Fortran order."""
    on_host = [name for name, each in named.items() if isinstance(each, np.ndarray)]
    session = next(Session([each], [name]) for name, each in named.items() if name not in on_host)
    if session.is_capturing:
        raise driver.not_captured(f"{on_host[0]} would be copied from the host")

    def part(name: str, block: Box) -> Array:
        own = block_of(named[name], block)
        return _uploaded(own, is_reversed, session) if name in on_host else own

    return [*map(part, named, blocks)]


def block_of(tensor: Array, block: Box) -> Array:
    """Return a view of a NumPy array, or of a tensor on a GPU."""
    if kinds.place_of(tensor) is not Place.GPU:
        return tensor[(*block, ...)]
    if tuple(n.stop - n.start for n in block) == tuple(tensor.shape):
        return tensor
    can_slice = Session([tensor], ["the tensor"]).adapter.has_allocator
    return tensor[block] if can_slice else _Window(tensor, block)


def _uploaded(array: Array, is_reversed: bool, session: Session) -> Array:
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


class _Window:
    """A block of a tensor that can be reached only through DLPack."""

    def __init__(self, tensor: Array, block: Box) -> None:
        self._tensor, self._block = tensor, block
        self.shape, self.dtype = tuple(n.stop - n.start for n in block), tensor.dtype
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, stream: int | None = None) -> object:
        address, view, _, owner = dlpack.borrow(self._tensor, "the tensor", stream=stream)
        address += sum(
            n.start * step for n, step in zip(self._block, view.byte_strides, strict=True)
        )
        return dlpack.lend(
            address, self.__dlpack_device__(), view._replace(shape=self.shape), owner
        )
