"""The device and stream of one GPU call. It borrows operands and allocates results."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TargetError
from akg_compare.interop import kinds
from akg_compare.interop.adapter import Place, Tensor
from akg_compare.interop.device_arrays import DeviceArray
from akg_compare.interop.dlpack import NO_STREAM, Borrowed, check_aligned
from akg_compare.interop.dlpack_tensors import DLPack
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import _native, constants, driver, holding
from akg_compare.runtime.driver import Queue

# The owner of memory that any stream can read for as long as the process lasts.
CONSTANT = object()
_ON_HOST = np.generic, np.ndarray
# A scalar's `tolist` makes an array first.
_QUICKLY: dict[type, type] = {np.bool_: bool, np.int64: int, np.uint64: int, np.float64: float}


class Session:
    """The device and the stream of a call's first GPU tensor, whose kind the results take.

    Work is queued within `with session`, which then holds all that the work may touch.
    """

    def __init__(self, values: Sequence[object], names: Sequence[str]) -> None:
        named = ((_on_gpu(value), value, name) for value, name in zip(values, names, strict=True))
        self.adapter, self._model, self._name = next((a, v, n) for a, v, n in named if a)
        self.queue = Queue(self.adapter.device(self._model), self.adapter.stream(self._model))
        self._capture = self.queue.capture()
        self.is_capturing = bool(self._capture)
        self._held: list[object] = []
        self._held_bytes = 0
        # What must come after the call: other libraries' streams, and exports of our own arrays.
        self._streams: set[int] = set()
        self._own: list[DeviceArray] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if not self._held:
            return
        if self.is_capturing:
            holding.while_graph_lives(self.queue, tuple(self._held))
            done = self.queue.mark()
        else:
            done = holding.until_done(self.queue, tuple(self._held), self._held_bytes)
            self.queue.done = done
            for array in self._own:
                array.queue = self.queue
        for stream in self._streams:
            done.precede(stream)

    def take(self, value: object, name: str) -> Any:
        """Return a GPU tensor's memory, a Python scalar as it is, or a host scalar as NumPy's."""
        if type(value) in dtypes.WEAK_TYPES:
            return value
        if not _on_gpu(value) and not (on_host := kinds.take(value, name)).ndim:
            return on_host[()]
        return self.borrow(value, name)

    def borrow(self, value: Tensor, name: str) -> Borrowed:
        """Return the memory of a tensor that must be on this GPU. A list is copied there."""
        if isinstance(value, list | tuple | range | kinds.Listed):
            on_host = kinds.take(value, name)
            view = View.dense(dtypes.name_of(on_host.dtype), on_host.shape)
            content, may_vary = on_host.tobytes(), not isinstance(value, kinds.Listed)
            if kept := constants.find(self.queue, content, self.is_capturing, may_vary):
                return Borrowed(kept[0], view, False, CONSTANT if kept[1] else None)
            value = self._uploaded(view, content, name)
        adapter = _on_gpu(value)
        if not adapter or adapter.device(value) != self.queue.device:
            place = f"GPU {adapter.device(value)}" if adapter else "the CPU"
            raise TargetError(
                f"{self._name} is on GPU {self.queue.device} but {name} is on {place}; "
                "move them to one device"
            )
        is_own, stream = adapter is self.adapter, self._stream_for(adapter, value, name)
        if self.is_capturing:
            with driver.beside_captures():
                memory = adapter.borrow(value, name, stream, is_own)
        else:
            memory = adapter.borrow(value, name, stream, is_own)
        check_aligned([memory.address], memory.view.dtype, name)
        if not (is_own and adapter.reserve(memory.owner)):
            first, end = memory.span
            self._hold(memory.owner, max(end - first, 0))
        if isinstance(value, DeviceArray):
            self._own.append(value)
        return memory

    def empty(self, view: View) -> tuple[int, Callable[[], Tensor]]:
        """Allocate a result. Returns its address, and what hands it over once it is written."""
        adapter = self.adapter
        if self.is_capturing and not adapter.has_allocator:
            raise driver.not_captured(
                f"the library of {self._name} cannot allocate its result",
                "pass an out= that overlaps no operand, or call it outside the capture",
            )
        # A pool that has no free block calls `cudaMalloc`.
        with driver.beside_captures() if self.is_capturing else contextlib.nullcontext():
            address, hand_over = adapter.empty(self._model, self.queue, view)
        # A library's pool reuses memory in the order of this stream, but knows of no replay.
        if not adapter.has_allocator or (self.is_capturing and not adapter.has_graph_pool):
            self._hold(hand_over, view.nbytes)
        return address, hand_over

    def scratch(self, size: int, until: contextlib.ExitStack) -> int:
        """Allocate bytes for this call."""
        if self.adapter.has_allocator:
            address, holder = self.empty(View.dense("uint8", [size]))
            until.callback(holder)
        else:
            until.callback(self.queue.free, address := self.queue.allocate(size, "scratch"))
        return address

    def _hold(self, owner: object, size: int) -> None:
        self._held.append(owner)
        self._held_bytes += size

    def _uploaded(self, view: View, content: bytes, name: str) -> DeviceArray:
        if self.is_capturing:
            cause = f"{name} would be copied from the host"
            raise driver.not_captured(cause, "move it to the GPU before the capture")
        array = DeviceArray(self.queue, view)
        self.queue.write(array.address, content)
        # The call may yet be refused.
        holding.until_done(self.queue, array, 0)
        return array

    def _stream_for(self, adapter: DLPack, value: Tensor, name: str) -> int:
        """Return the stream that an operand's library is to make wait for it."""
        stream = self.queue.stream
        # Only a library with an allocator tells us its current stream.
        if not adapter.has_allocator:
            return NO_STREAM if self.is_capturing else stream
        if adapter is self.adapter or (theirs := adapter.stream(value)) == stream:
            return stream
        # The default stream is never captured, and asking after it may fail.
        capture = theirs and Queue(self.queue.device, theirs).capture()
        if capture == self._capture:
            self._streams.add(theirs)
            return stream
        if capture:
            cause = f"the stream of {name} is being captured, but it runs on that of {self._name}"
            raise driver.not_captured(cause, "give both libraries one current stream")
        # A graph cannot wait for what is outside it.
        return NO_STREAM


def read(tensor: Tensor, index: Sequence[int] | None = None) -> Any:
    """Return one element of a tensor, or all of a small one, as Python values, once it exists."""
    if as_python := _QUICKLY.get(type(tensor)):
        return as_python(tensor)
    if isinstance(tensor, _ON_HOST):
        return (tensor if index is None else np.asarray(tensor)[tuple(index)]).tolist()
    found = index is None and _native.fetch(tensor)
    return (found or read_all([tensor], [index]))[0]


def read_all(tensors: Sequence[Tensor], indices: Sequence[Sequence[int] | None] = ()) -> list[Any]:
    """Return what `read` gives for each, with one wait. Those on a GPU are all on one."""
    if not any(indices) and (found := _native.fetch(*tensors)):
        return found
    session, values, spans = None, list(tensors), list[int]()
    pending: dict[int, Borrowed] = {}
    for at, (tensor, index) in enumerate(itertools.zip_longest(tensors, indices)):
        if isinstance(tensor, _ON_HOST):
            values[at] = read(tensor, index)
            continue
        session = session or Session([tensor], ["the tensor"])
        if session.is_capturing:
            raise driver.not_captured("it returns a Python value, which must be read back")
        address, view, *rest = session.borrow(tensor, "the tensor")
        if index is not None:
            address += sum(n * stride for n, stride in zip(index, view.byte_strides, strict=True))
            view = View.dense(view.dtype, ())
        pending[at] = Borrowed(address, view, *rest)
        spans += address, view.nbytes
    content, offset = session.queue.read(*spans) if session else b"", 0
    for at, (_, view, *_) in pending.items():
        dtype = dtypes.to_numpy(view.dtype)
        values[at] = np.ndarray(view.shape, dtype, content, offset).tolist()
        offset += view.nbytes
    return values


def _on_gpu(value: object) -> DLPack | None:
    adapter = kinds.adapter_of(value)
    return adapter if isinstance(adapter, DLPack) and adapter.place(value) is Place.GPU else None
