"""The adapters for torch. `api/frameworks/torch_calls.py` takes the tensors that have no memory."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, TargetError
from akg_compare.interop import gradients
from akg_compare.interop.adapter import Adapter, Array, Place, Tensor
from akg_compare.interop.dlpack import Borrowed, as_array, code_of
from akg_compare.interop.dlpack_tensors import DLPack
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import _native
from akg_compare.runtime.driver import Queue

# NumPy cannot exchange these with torch, so they cross as integers of the same width.
_CROSSES_AS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
_MOST_STREAMS = 256
_CALLS = "akg_compare.api.frameworks.torch_calls:call"


class Torch(DLPack):
    array_type, traced_call = ("torch", "Tensor"), _CALLS
    has_allocator = has_graph_pool = True

    def place(self, value: Tensor) -> Place:
        open_short_way(sys.modules["torch"])
        if is_wrapped(value) or is_tracing():
            return Place.TRACED
        return Place.GPU if value.is_cuda else Place.HOST

    def readable(self, value: Tensor, name: str) -> Tensor:
        check_dense(value, name)
        if is_distributed(value):
            value = value.full_tensor()
        if value.is_meta:
            raise TargetError(f"{name} is on meta, and has no values; move it to the CPU or CUDA")
        if is_wrapped(value):
            raise DTypeError(
                f"{name} is a {type(value).__name__} that torch traces or wraps, with no memory "
                "of its own; pass a plain tensor, outside torch's transforms"
            )
        return value

    def to_numpy(self, value: Tensor, name: str) -> Array:
        if (array := _native.view_tensor(value)) is not None:
            return array
        tensor = self.readable(value, name)
        if not tensor.is_cpu:
            raise TargetError(f"{name} is on {tensor.device}; move it to the CPU or to CUDA")
        # Not `.numpy()`, after which the storage could never be resized.
        return as_array(_memory(tensor, name))

    def give(self, model: Tensor, result: Tensor) -> Tensor:
        torch, array = sys.modules["torch"], np.asarray(result)
        # With no model it is a constant, which torch's tracers must see made.
        if model is not None and (tensor := _native.as_tensor(array)) is not None:
            return tensor
        if (dtype := dtypes.name_of(array.dtype)) not in _CROSSES_AS:
            return torch.from_numpy(array)
        return torch.from_numpy(array.view(_CROSSES_AS[dtype])).view(getattr(torch, dtype))

    def check_out(self, out: Tensor) -> None:
        needs_gradient = out.requires_grad and sys.modules["torch"].is_grad_enabled()
        if needs_gradient or out.is_conj() or out.is_neg():
            raise DTypeError("out needs gradients or is a conjugate view; pass a plain tensor")

    def mark_written(self, out: Tensor) -> None:
        # Or autograd would go on to use what it had saved from there.
        if not (is_wrapped(out) or out.is_inference()):
            sys.modules["torch"].autograd.graph.increment_version(out)

    def reserve(self, tensor: Tensor) -> bool:
        # A storage that cannot grow is another library's memory, which torch's pool does not know.
        if is_in_pool := tensor.untyped_storage().resizable():
            tensor.record_stream(sys.modules["torch"].cuda.current_stream(tensor.get_device()))
        return is_in_pool

    def device(self, tensor: Tensor) -> int:
        return tensor.get_device()

    def stream(self, tensor: Tensor) -> int:
        return sys.modules["torch"].cuda.current_stream(tensor.get_device()).cuda_stream

    def borrow(self, tensor: Tensor, name: str, stream: int, is_own_stream: bool) -> Borrowed:
        memory = _memory(self.readable(tensor, name), name)
        if is_own_stream:
            return memory
        # torch orders an export after the stream of its current device.
        with sys.modules["torch"].cuda.device(tensor.device):
            tensor = memory.owner.detach() if memory.owner.requires_grad else memory.owner
            return super().borrow(tensor, name, stream, False)

    def empty(self, model: Tensor, queue: Queue, view: View) -> tuple[int, Callable[[], Tensor]]:
        torch = sys.modules["torch"]
        options = {"dtype": getattr(torch, view.dtype), "device": model.device}
        with allocating():
            tensor = torch.empty_strided(view.shape, view.element_strides, **options)
        return tensor.data_ptr(), lambda: tensor


class TorchNumber(Adapter):
    """A Python number that torch traces, such as a dynamic size."""

    traced_call, home = _CALLS, Place.TRACED

    def recognises(self, value: object) -> bool:
        return type(value).__name__ in SYMBOLIC and type(value).__module__ == "torch"


SYMBOLIC: dict[str, type] = {"SymBool": bool, "SymInt": int, "SymFloat": float}


def pinned(value: object) -> Any:
    """Return a traced number's present value, which torch then guards. Others stay as they are."""
    return SYMBOLIC[type(value).__name__](value) if TorchNumber().recognises(value) else value


def hint(size: Any) -> Any:
    """Return that value with no guard. One that the data decides has none, so any will do."""
    if not TorchNumber().recognises(size):
        return int(size)
    return 2 if size.node.hint is None else SYMBOLIC[type(size).__name__](size.node.hint)


def is_wrapped(tensor: Tensor) -> bool:
    """Say whether only torch's dispatcher can reach a tensor's values, if it has any."""
    torch = sys.modules["torch"]
    return bool(
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
        or tensor.is_meta
    )


def is_distributed(tensor: Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(result: Tensor) -> Tensor:
    """Return this rank's copy of a replicated result, so that Python can read it."""
    return result.to_local() if is_distributed(result) else result


def is_tracing() -> bool:
    """Say whether torch is recording, and would take a result made behind its back as constant."""
    core = sys.modules["torch"]._C
    if not (core._len_torch_dispatch_stack() or core._is_torch_function_mode_enabled()):
        return bool(core._is_tracing())
    return bool(
        any(map(core._get_dispatch_mode, core._TorchDispatchModeKey.__members__.values()))
        or core._dispatch_tls_is_dispatch_key_included(core.DispatchKey.PreDispatch)
        or core._is_tracing()
    )


def check_dense(tensor: Tensor, name: str) -> None:
    if tensor.is_nested or str(tensor.layout) != "torch.strided" or hasattr(tensor, "get_mask"):
        raise DTypeError(f"{name} is sparse, ragged or masked; make it a dense tensor first")


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor, and what each of torch.func's wrappers around it holds."""
    functorch = sys.modules["torch"]._C._functorch
    yield tensor
    while functorch.is_functorch_wrapped_tensor(tensor):
        yield (tensor := functorch.get_unwrapped(tensor))


def placed(tensor: Tensor, name: str, storages: list[int]) -> Array:
    """Return a traced tensor's layout, at a made-up address that only its own views share."""
    check_dense(tensor, name)
    *_, inner = layers(tensor._local_tensor if is_distributed(tensor) else tensor)
    storages.append(storage := inner.untyped_storage()._cdata)
    sizes, strides = ([*map(hint, each)] for each in (tensor.shape, tensor.stride()))
    view = View.strided(dtypes.name_of(tensor.dtype, name), sizes, strides)
    offset = hint(inner.storage_offset()) * dtypes.itemsize(view.dtype)
    return as_array(Borrowed((storages.index(storage) + 1 << 48) + offset, view, True, None))


@contextlib.contextmanager
def allocating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # On the CPU it has no class of its own.
        if type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error):
            raise MemoryError(str(error)) from None
        raise


def warn_if_detached(operands: Iterable[object], results: Iterable[Tensor]) -> None:
    """Warn if one of these results, each with a dtype, loses the gradient of a tensor."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if any(_has_gradient(each) for each in operands if isinstance(each, tensor)):
        types = (str(each.dtype).removeprefix("torch.") for each in results)
        if any(map(dtypes.is_inexact, types)):
            gradients.warn("tensor.detach()")


def has_duals() -> bool:
    """Say whether forward differentiation is on. Any tensor may then have a tangent."""
    return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)


def _has_gradient(tensor: Tensor) -> bool:
    torch = sys.modules["torch"]
    forward = torch.autograd.forward_ad
    for each in layers(tensor):
        if each.requires_grad and torch.is_grad_enabled():
            return True
        is_open = has_duals() and not torch._C._functorch.is_batchedtensor(each)
        if is_open and forward.unpack_dual(each).tangent is not None:
            return True
    return False


class _Lazy(dict[object, object]):
    """A table that C reads, which Python fills when a key is first asked for."""

    def __init__(self, find: Callable[[Any], object]) -> None:
        self._find = find

    def __missing__(self, key: object) -> object:
        if len(self) > _MOST_STREAMS:
            self.clear()
        return self.setdefault(key, self._find(key))


@functools.lru_cache(maxsize=1)
def open_short_way(torch: ModuleType) -> None:
    """Let the C dispatcher take plain tensors itself, if this torch has all that it calls."""
    # tvm_ffi lends its own table to older releases, which lack some of these functions.
    if [*map(int, torch.__version__.split(".")[:2])] >= [2, 10]:
        # Most of the names are private, and a table of another kind is a ValueError.
        with contextlib.suppress(AttributeError, ValueError):
            _know_tensors(torch)


def _know_tensors(torch: ModuleType) -> None:
    core, tensor = torch._C, torch.Tensor

    def on_gradient(each: Tensor) -> None:
        if _has_gradient(each):
            gradients.warn("tensor.detach()")

    types = _Lazy(lambda scalar: getattr(torch, dtypes.name_of(np.dtype(scalar))))
    # By device and handle.
    streams = _Lazy(lambda key: torch.cuda.current_stream(key[0]))
    # What torch.compile's code allocates with. It takes half the time, on the current device.
    empty_here = getattr(core._dynamo.guards, "_empty_strided_cuda", None)
    empty_on_host = getattr(core._dynamo.guards, "_empty_strided_cpu", None)
    current_device, storage = getattr(core, "_cuda_getDevice", None), torch.UntypedStorage
    _native.know_tensors(
        *(tensor, torch.nn.Parameter, tensor.__dlpack_c_exchange_api__, _exchanged, types, streams),
        *(torch.empty_strided, empty_on_host, current_device and empty_here, current_device),
        *(on_gradient, torch.autograd.forward_ad, "_current_level", torch.is_grad_enabled),
        *(core._increment_version, torch.get_default_dtype, torch.is_autocast_enabled),
        *(tensor.requires_grad.__get__, tensor.is_neg, tensor.is_conj, tensor.record_stream),
        *(tensor.untyped_storage, storage.data_ptr, storage.nbytes, storage.resizable),
        *(core._len_torch_dispatch_stack, core._is_torch_function_mode_enabled, core._is_tracing),
    )


@functools.cache
def _exchange(name: str) -> None:
    """Teach C a dtype when it is first met, since some need another package."""
    dtype = dtypes.to_numpy(name)
    _exchanged[code_of(name) << 8 | 8 * dtype.itemsize] = dtype


# For `native/tensors.c`: NumPy's dtype by DLPack's code and bits.
_exchanged: dict[int, np.dtype] = {}


def check_stored(tensor: Tensor, name: str) -> View:
    """Return the view of a tensor that is not wrapped, if its storage holds all of that."""
    view = View.strided(dtypes.name_of(tensor.dtype, name), tensor.shape, tensor.stride())
    if 0 not in view.shape:
        axes = zip(view.shape, tensor.stride(), strict=True)
        end = tensor.storage_offset() + 1 + sum((size - 1) * stride for size, stride in axes)
        stored = tensor.untyped_storage().nbytes()
        if stored < end * dtypes.itemsize(view.dtype) or not tensor.data_ptr():
            raise DTypeError(
                f"{name} has shape {view.shape}, but its storage has been freed or shrunk; gather "
                "or restore it first, as FSDP's unshard does"
            )
    return view


def _memory(tensor: Tensor, name: str) -> Borrowed:
    """Return memory that holds a tensor's very values."""
    view = check_stored(tensor, name)
    _exchange(view.dtype)
    if tensor.is_conj() or tensor.is_neg():
        with allocating():
            resolved = tensor.resolve_conj().resolve_neg()
        return _memory([*layers(resolved)][-1], name)
    return Borrowed(tensor.data_ptr(), view, True, tensor)
