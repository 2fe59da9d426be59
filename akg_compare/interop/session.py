"""One call's place on a GPU: it takes tensors where they lie, and makes results of their kind."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TargetError
from akg_compare.interop import kinds
from akg_compare.interop.adapter import Place
from akg_compare.interop.dlpack import Borrowed, check_aligned
from akg_compare.interop.dlpack_tensors import DeviceArray, DLPack
from akg_compare.plan.views import View
from akg_compare.runtime.driver import Queue


class Session:
    """The device and the stream of a call's first GPU tensor, whose kind the results take."""

    def __init__(self, values: Sequence[Any], names: Sequence[str]) -> None:
        named = ((_on_gpu(value), value, name) for value, name in zip(values, names, strict=True))
        self.adapter, self._model, self._name = next((a, v, n) for a, v, n in named if a)
        self.queue = Queue(self.adapter.device(self._model), self.adapter.stream(self._model))

    def take(self, value: Any, name: str) -> Any:
        """Return a GPU tensor's memory, a Python scalar as it is, or a host scalar as NumPy's."""
        if type(value) in dtypes.WEAK_TYPES:
            return value
        if not _on_gpu(value) and not (on_host := kinds.take(value, name)).ndim:
            return on_host[()]
        return self.borrow(value, name)

    def borrow(self, value: Any, name: str) -> Borrowed:
        """Return the memory of a tensor that must be on this GPU. A list is copied there."""
        if isinstance(value, list | tuple | range | kinds.Listed):
            on_host = kinds.take(value, name)
            value = DeviceArray(
                self.queue, View.dense(dtypes.name_of(on_host.dtype), on_host.shape)
            )
            self.queue.write(value.address, on_host.tobytes())
        adapter = _on_gpu(value)
        if not adapter or adapter.device(value) != self.queue.device:
            place = f"GPU {adapter.device(value)}" if adapter else "the CPU"
            raise TargetError(
                f"{self._name} is on GPU {self.queue.device} but {name} is on {place}; "
                "move them to one device"
            )
        memory = adapter.borrow(value, name, self.queue.stream, adapter is self.adapter)
        check_aligned([memory.address], memory.view.dtype, name)
        return memory

    def empty(self, view: View) -> tuple[int, Callable[[], Any]]:
        """Allocate a result. Returns its address, and what hands it over once it is written."""
        return self.adapter.empty(self._model, self.queue, view)

    def scratch(self, size: int, until: contextlib.ExitStack) -> int:
        """Allocate bytes for this call."""
        if self.adapter.has_allocator:
            # The library's pool keeps its memory, where the driver's gives it up at every wait.
            address, holder = self.empty(View.dense("uint8", [size]))
            until.callback(holder)
        else:
            until.callback(self.queue.free, address := self.queue.allocate(size))
        return address


def read(tensor: Any, index: Sequence[int] | None = None) -> Any:
    """Return one element of a tensor, or all of a small one, as Python values, once it exists."""
    if isinstance(tensor, np.ndarray | np.generic):
        return (tensor if index is None else np.asarray(tensor)[tuple(index)]).tolist()
    session = Session([tensor], ["the tensor"])
    address, view, _, _owner = session.borrow(tensor, "the tensor")
    if index is not None:
        address += sum(at * stride for at, stride in zip(index, view.byte_strides, strict=True))
        view = View.dense(view.dtype, ())
    content = session.queue.read(address, view.nbytes)
    return np.frombuffer(content, dtypes.to_numpy(view.dtype)).reshape(view.shape).tolist()


def _on_gpu(value: Any) -> DLPack | None:
    adapter = kinds.adapter_of(value)
    return adapter if isinstance(adapter, DLPack) and adapter.place(value) is Place.GPU else None
