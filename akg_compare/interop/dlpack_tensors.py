"""The adapter for any library that speaks DLPack, in host memory or on a GPU."""

import sys
from collections.abc import Callable

import numpy as np

from akg_compare.errors import TargetError
from akg_compare.interop import dlpack
from akg_compare.interop.adapter import Adapter, Array, Place, Tensor
from akg_compare.interop.device_arrays import DeviceArray
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import holding
from akg_compare.runtime.driver import Queue

_FOREIGN_ALIGNMENT = 64


class DLPack(Adapter):
    """Its further methods are for tensors on a GPU."""

    # Whether the library allocates results itself, which it does in any memory order.
    has_allocator = False
    # Whether what it allocates during a capture stays the graph's after it is freed.
    has_graph_pool = False

    def recognises(self, value: object) -> bool:
        if self.array_type[0]:
            return super().recognises(value)
        speaks = hasattr(value, "__dlpack_device__")
        # NumPy 2.6 gave its scalars the protocol too.
        is_numpys = isinstance(value, np.ndarray | np.generic)
        return speaks and not is_numpys and not hasattr(value, "nnz")

    def place(self, value: Tensor) -> Place:
        return Place.GPU if value.__dlpack_device__()[0] in dlpack.CUDA_DEVICES else Place.HOST

    def to_numpy(self, value: Tensor, name: str) -> Array:
        if (device := value.__dlpack_device__()[0]) not in dlpack.HOST_DEVICES:
            fix = "move it to the CPU or to CUDA"
            raise TargetError(f"{name} is on a device of DLPack type {int(device)}; {fix}")
        return dlpack.as_array(dlpack.borrow(value, name))

    def give(self, model: Tensor, result: Tensor) -> Tensor:
        if hasattr(model, "__array_namespace__"):
            return model.__array_namespace__().asarray(result)
        if not (from_dlpack := _importer_of(model)):
            return result
        # TVM, for one, takes only memory that is aligned as its own is.
        room = np.empty(result.nbytes + _FOREIGN_ALIGNMENT, np.uint8)
        offset = -room.ctypes.data % _FOREIGN_ALIGNMENT
        aligned = np.ndarray(result.shape, result.dtype, room, offset)
        aligned[...] = result
        return from_dlpack(aligned)

    def device(self, tensor: Tensor) -> int:
        return int(tensor.__dlpack_device__()[1])

    def stream(self, tensor: Tensor) -> int:
        """Return the library's current stream on a tensor's device."""
        ffi = sys.modules.get("tvm_ffi")
        return ffi.get_raw_stream(ffi.device("cuda", self.device(tensor))) if ffi else 0

    def borrow(
        self, tensor: Tensor, name: str, stream: int, is_own_stream: bool
    ) -> dlpack.Borrowed:
        """Return a tensor's memory, ready for work on `stream`, which may be its library's own."""
        return dlpack.borrow(tensor, name, stream=stream or dlpack.DEFAULT_STREAM)

    def reserve(self, tensor: Tensor) -> bool:
        """Have the library keep memory from reuse until its current stream is done, if it can."""
        return False

    def empty(self, model: Tensor, queue: Queue, view: View) -> tuple[int, Callable[[], Tensor]]:
        """Allocate a result. Returns its address, and what hands it over once it is written."""
        own = DeviceArray(queue, view)
        return own.address, lambda: handed_over(own, model)


def handed_over(own: DeviceArray, model: Tensor) -> Tensor:
    """Return a result, once its work is queued, as the kind of `model`."""
    if not (from_dlpack := _importer_of(model)):
        return own
    if not hasattr(model, "__array_namespace__"):
        return from_dlpack(own)
    # XLA gives memory back while a stream that we cannot name still reads it. So such a library
    # gets a copy in its own pool, and ours is held until that is made.
    result, queue = model.__array_namespace__().asarray(from_dlpack(own), copy=True), own.queue
    ordered = dlpack.borrow(result, "the result", stream=queue.stream or dlpack.DEFAULT_STREAM)
    holding.until_done(queue, own, ordered.view.nbytes)
    return result


def _importer_of(tensor: Tensor) -> Callable[[object], Tensor] | None:
    if hasattr(tensor, "__array_namespace__"):
        return tensor.__array_namespace__().from_dlpack
    library = sys.modules.get(type(tensor).__module__.partition(".")[0])
    # TVM keeps it in `tvm.runtime`.
    homes = (library, getattr(library, "runtime", None))
    return next((home.from_dlpack for home in homes if home and hasattr(home, "from_dlpack")), None)
