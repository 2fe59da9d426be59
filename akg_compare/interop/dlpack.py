"""Reads and makes DLPack capsules. NumPy's reader knows neither narrow floats nor GPU memory."""

import ctypes
import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, Error
from akg_compare.interop.adapter import Array, Tensor
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import _native

# The CPU itself, and memory that CUDA has pinned there.
HOST_DEVICES = (1, 3)
# A CUDA device's own memory, and managed memory.
CUDA_DEVICES = (2, 13)
# DLPack's numbers for the default stream, which the driver also calls 0, and for no ordering.
DEFAULT_STREAM, NO_STREAM = 1, -1
VERSION = (1, 1)
READ_ONLY, IS_COPIED = 1, 2

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_WHOLE_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
# What is asked of a producer, from the newest protocol to the oldest.
_REQUESTS: tuple[dict[str, object], ...] = (
    {"max_version": VERSION, "copy": False},
    {"max_version": VERSION},
    {},
)
# The specification has a producer refuse with the first. JAX, CuPy and torch use the others too.
_REFUSALS = (BufferError, ValueError, RuntimeError)
_MOST_AXES = 64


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


class Borrowed(NamedTuple):
    """Memory that stays valid while `owner` lives."""

    address: int
    view: View
    is_writable: bool
    owner: Tensor

    @property
    def span(self) -> tuple[int, int]:
        """Its lowest address, and that past its highest."""
        below, above = _reach(self.view)
        return self.address + below, self.address + above


@functools.lru_cache(maxsize=1024)
def _reach(view: View) -> tuple[int, int]:
    axes = zip(view.shape, view.byte_strides, strict=True)
    reaches = [(size - 1) * stride for size, stride in axes]
    below, above = (sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    return below, above + dtypes.itemsize(view.dtype)


def borrow(tensor: Tensor, name: str, **request: object) -> Borrowed:
    """Return the memory of any DLPack tensor. `request` goes to its `__dlpack__`.

    A copy is not writable, since the tensor would never see what was written.
    """
    # The method tells JAX's arrays, also behind a wrapper that borrowed it.
    is_jax = str(getattr(tensor.__dlpack__, "__module__", "")).startswith("jax")
    if is_jax and request.get("stream") == NO_STREAM:
        # It would take -1 for a stream's handle. With none it waits on the host.
        request["stream"] = None
    capsule, is_copy = _exported(tensor, name, request)
    if not (taken := _native.take(capsule)):
        raise _refusal(name, "its __dlpack__ returned no unused capsule")
    owner, address, is_versioned = taken
    if is_versioned:
        versioned = _Versioned.from_address(address)
        if (major := versioned.version[0]) != VERSION[0]:
            raise _refusal(name, f"it is of major version {major}, and we read {VERSION[0]}")
        found, flags = versioned.tensor, versioned.flags
    else:
        found, flags = _Tensor.from_address(address), 0
    view = _view_of(found, name)
    if _place(said := int(tensor.__dlpack_device__()[0])) != _place(found.device_type):
        raise _refusal(name, f"it names device type {said} but gave type {found.device_type}")
    # JAX hands out memory that it takes to be immutable with no flag to say so.
    is_writable = not (flags & (READ_ONLY | IS_COPIED) or is_copy or is_jax)
    return Borrowed(found.data + found.byte_offset, view, is_writable, owner)


def _exported(tensor: Tensor, name: str, request: dict[str, object]) -> tuple[object, bool]:
    """Return a capsule, and whether its producer refused to give it without copying."""
    is_copy, reason = False, ""
    for options in _REQUESTS:
        try:
            return tensor.__dlpack__(**options, **request), is_copy
        except TypeError as error:
            # The protocol's own way to meet an older producer.
            reason = str(error)
        except Error:
            raise
        except _REFUSALS as error:
            is_copy, reason = True, str(error)
            if "copy" not in options:
                break
    raise _refusal(name, reason)


def _view_of(found: _Tensor, name: str) -> View:
    dtype = _WHOLE_NAMES.get(found.code) or f"{_KINDS.get(found.code, 'unknown')}{found.bits}"
    dtype = dtypes.name_of(dtype if found.lanes == 1 else f"{dtype}x{found.lanes}", name)
    has_shape = 0 <= found.ndim <= _MOST_AXES and (found.shape or not found.ndim)
    if not has_shape or min(shape := found.shape[: found.ndim], default=0) < 0:
        raise _refusal(name, "its capsule has no valid shape")
    if not found.data and 0 not in shape:
        raise _refusal(name, "its capsule has elements but no memory")
    if found.strides:
        return View.strided(dtype, tuple(shape), found.strides[: found.ndim])
    return View.dense(dtype, shape)


def code_of(dtype: str) -> int:
    codes = {name: code for code, name in (_KINDS | _WHOLE_NAMES).items()}
    return codes.get(dtype) or codes[dtype.rstrip("0123456789")]


def _place(kind: int) -> int:
    """Libraries differ on whether pinned and managed memory is a device of its own."""
    return next((group[0] for group in (HOST_DEVICES, CUDA_DEVICES) if kind in group), kind)


def _refusal(name: str, reason: str) -> DTypeError:
    fix = "convert it to an array of NumPy, torch or CuPy"
    return DTypeError(f"{name} cannot be shared through DLPack: {reason}; {fix}")


def as_array(memory: Borrowed) -> Array:
    """Return borrowed memory as a NumPy array, which can be read only if that is on the host."""
    view, dtype = memory.view, dtypes.to_numpy(memory.view.dtype)
    if 0 in view.shape:
        return np.empty(view.shape, dtype)
    data = memory.address, not memory.is_writable
    raw = f"|V{dtype.itemsize}"
    # NumPy 2.1.0 crashes on raw items with no "descr".
    interface = {"version": 3, "data": data, "typestr": raw, "descr": [("", raw)]}
    interface |= {"shape": view.shape, "strides": view.byte_strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface, memory=memory)).view(dtype)


def check_aligned(offsets: Sequence[int], dtype: str, name: str) -> None:
    """Refuse an address or strides that are not multiples of one real number's bytes."""
    if math.gcd(*offsets) % dtypes.itemsize(dtypes.part_of(dtype)):
        raise DTypeError(f"{name} is not aligned to its elements; pass a copy of it")


def overlaps(out: Borrowed, operands: Sequence[object]) -> bool:
    """Say whether writing `out` might change an element before it is read."""
    first, last = out.span
    spans = (each.span for each in operands if isinstance(each, Borrowed) and each[:2] != out[:2])
    return any(start < last and first < end for start, end in spans)


def lend(
    address: int,
    device: tuple[int, int],
    view: View,
    owner: object,
    version: tuple[int, int] | None = None,
    flags: int = 0,
) -> object:
    """Return a capsule that keeps `owner` alive while it is used. Flags need a version."""
    per_axis = ctypes.c_int64 * len(view.shape)
    sizes = per_axis(*view.shape), per_axis(*view.element_strides)
    bits = 8 * dtypes.itemsize(view.dtype)
    data = 0 if 0 in view.shape else address
    tensor = _Tensor(data, *device, len(view.shape), code_of(view.dtype), bits, 1, *sizes, 0)
    return _native.lend(bytes(tensor), (owner, sizes), version, flags)


class Described:
    """A GPU tensor with a shape, a dtype and DLPack, but no library to give results back to."""

    def __init__(self, tensor: Tensor, name: str) -> None:
        has_own = hasattr(tensor, "dtype")
        own = tensor if has_own else borrow(tensor, name, stream=NO_STREAM).view
        self.dtype, self.shape = own.dtype, own.shape
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__
