"""The adapter for JAX. `api/frameworks/jax_calls.py` runs the calls whose results are JAX's."""

import sys

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError, TargetError
from akg_compare.interop import dlpack
from akg_compare.interop.adapter import Array, Place, Tensor
from akg_compare.interop.dlpack_tensors import DLPack


class Jax(DLPack):
    array_type = ("jax", "Array")
    traced_call = "akg_compare.api.frameworks.jax_calls:traced"
    eager_call = "akg_compare.api.frameworks.jax_calls:eager"

    def place(self, value: Tensor) -> Place:
        if isinstance(value, sys.modules["jax"].core.Tracer):
            return Place.TRACED
        # What cannot be read is refused later, by name.
        return Place.GPU if _device_type(value) in dlpack.CUDA_DEVICES else Place.HOST

    def readable(self, value: Tensor, name: str) -> Tensor:
        whole = _whole(value, name)
        # Hiding its library keeps results in our own memory and dtypes.
        return dlpack.Described(whole, name) if self.place(whole) is Place.GPU else whole

    def to_numpy(self, value: Tensor, name: str) -> Array:
        _check(value, name)
        if _device_type(value) not in dlpack.HOST_DEVICES:
            raise TargetError(f"{name} is on {value.devices()}; move it to the CPU or to CUDA")
        # A view of one shard, or a copy that gathers several.
        return np.asarray(value)

    def check_out(self, out: Tensor) -> None:
        raise ShapeError("out is read-only, as every JAX array is; omit out=")

    def device(self, tensor: Tensor) -> int:
        return super().device(_first_shard(tensor))

    def borrow(
        self, tensor: Tensor, name: str, stream: int, is_own_stream: bool
    ) -> dlpack.Borrowed:
        return super().borrow(_whole(tensor, name), name, stream, is_own_stream)


def _check(array: Tensor, name: str) -> None:
    dtypes.name_of(array.dtype, name)
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise DTypeError(f"{name} is traced by JAX, and has no values yet; call this outside jit")
    if array.is_deleted():
        raise DTypeError(f"{name} has been deleted or donated; pass a copy made before that")
    if not (array.is_fully_addressable or array.is_fully_replicated):
        fix = "gather it with jax.experimental.multihost_utils.process_allgather"
        raise TargetError(f"{name} has shards in other processes; {fix}")


def _whole(array: Tensor, name: str) -> Tensor:
    """Return an array that is all on one GPU, or on the host."""
    _check(array, name)
    shard = _first_shard(array)
    if shard is array or _device_type(array) not in dlpack.CUDA_DEVICES:
        return array
    jax = sys.modules["jax"]
    return shard if array.is_fully_replicated else jax.device_put(array, shard.device)


def _first_shard(array: Tensor) -> Tensor:
    return array if len(array.devices()) == 1 else array.addressable_data(0)


def _device_type(array: Tensor) -> int | None:
    try:
        return _first_shard(array).__dlpack_device__()[0]
    except (AttributeError, BufferError, RuntimeError):
        # It holds random keys, is on a device that DLPack does not know, or has been deleted.
        return None
