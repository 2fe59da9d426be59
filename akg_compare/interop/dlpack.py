"""Reads DLPack capsules. NumPy's own reader knows neither bfloat16 and float8 nor GPU memory."""

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.plan.views import View
from akg_compare.runtime import _native

# The CPU itself, and memory that CUDA has pinned there.
HOST_DEVICES = (1, 3)
# A CUDA device's own memory, and managed memory.
CUDA_DEVICES = (2, 13)

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_WHOLE_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_NameGetter = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
_PointerGetter = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_capsule_name = _NameGetter(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = _PointerGetter(("PyCapsule_GetPointer", ctypes.pythonapi))


class Borrowed(NamedTuple):
    """Memory that stays valid while `owner` lives."""

    address: int
    view: View
    is_writable: bool
    owner: Any

    @property
    def span(self) -> tuple[int, int]:
        """Its lowest address, and that past its highest."""
        axes = zip(self.view.shape, self.view.byte_strides, strict=True)
        reaches = [(size - 1) * stride for size, stride in axes]
        below, above = (sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        return self.address + below, self.address + above + dtypes.itemsize(self.view.dtype)


def borrow(tensor: Any, name: str, **request: Any) -> Borrowed:
    """Return the memory of any DLPack tensor. `request` goes to its `__dlpack__`."""
    try:
        try:
            capsule = tensor.__dlpack__(max_version=(1, 1), **request)
        except TypeError:
            # The protocol's own way to meet a producer from before version 1.
            capsule = tensor.__dlpack__(**request)
    except (BufferError, TypeError) as error:
        raise DTypeError(f"{name} cannot be shared through DLPack: {error}") from None
    label = _capsule_name(capsule)
    address = _capsule_pointer(capsule, label)
    if label == b"dltensor_versioned":
        versioned = _Versioned.from_address(address)
        found, is_writable = versioned.tensor, not versioned.flags & _READ_ONLY
    else:
        found, is_writable = _Tensor.from_address(address), True
    dtype = _WHOLE_NAMES.get(found.code) or f"{_KINDS.get(found.code, 'unknown')}{found.bits}"
    dtype = dtypes.name_of(dtype if found.lanes == 1 else f"{dtype}x{found.lanes}", name)
    view = View.dense(dtype, found.shape[: found.ndim])
    if found.strides:
        view = View.strided(dtype, view.shape, found.strides[: found.ndim])
    # JAX hands out memory that it takes to be immutable with no flag to say so.
    is_writable = is_writable and not type(tensor).__module__.startswith("jax")
    return Borrowed(found.data + found.byte_offset, view, is_writable, capsule)


def as_array(memory: Borrowed) -> Any:
    """Return borrowed memory as a NumPy array, which can be read only if that is on the host."""
    view, dtype = memory.view, dtypes.to_numpy(memory.view.dtype)
    if 0 in view.shape:
        return np.empty(view.shape, dtype)
    data = memory.address, not memory.is_writable
    interface = {"version": 3, "data": data, "typestr": f"|V{dtype.itemsize}"}
    interface |= {"shape": view.shape, "strides": view.byte_strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface, memory=memory)).view(dtype)


def check_aligned(offsets: Sequence[int], dtype: str, name: str) -> None:
    """Refuse an address or strides that are not multiples of one real number's bytes."""
    if any(offset % dtypes.itemsize(dtypes.part_of(dtype)) for offset in offsets):
        raise DTypeError(f"{name} is not aligned to its elements; pass a copy of it")


def overlaps(out: Borrowed, operands: Sequence[Any]) -> bool:
    """Say whether writing `out` might change an element before it is read."""
    first, last = out.span
    spans = (each.span for each in operands if isinstance(each, Borrowed) and each[:2] != out[:2])
    return any(start < last and first < end for start, end in spans)


def lend(address: int, device: tuple[int, int], view: View, owner: Any) -> Any:
    """Return a capsule that keeps `owner` alive while it is used."""
    kinds = {name: code for code, name in (_KINDS | _WHOLE_NAMES).items()}
    code = kinds.get(view.dtype) or kinds[view.dtype.rstrip("0123456789")]
    per_axis = ctypes.c_int64 * len(view.shape)
    sizes = per_axis(*view.shape), per_axis(*view.element_strides)
    bits = 8 * dtypes.itemsize(view.dtype)
    tensor = _Tensor(address, *device, len(view.shape), code, bits, 1, *sizes, 0)
    return _native.lend(bytes(tensor), (owner, sizes))


class Described:
    """A tensor that speaks DLPack alone, given a shape and a dtype."""

    def __init__(self, tensor: Any, name: str) -> None:
        self.dtype, self.shape, _ = borrow(tensor, name).view
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__
