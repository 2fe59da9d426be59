"""torch and CuPy behind one interface, and stand-ins for both that keep arrays in the emulator.

A stand-in has only what the product calls, so it shows our side of the exchange and not theirs.
"""

import contextlib
import types

import numpy as np

from akg_compare.interop.dlpack_tensors import DeviceArray
from akg_compare.plan.views import View
from akg_compare.runtime import driver
from tests import backends

# A stream that is kept busy for this many cycles is still behind when the next call is queued.
_BUSY_CYCLES = 200_000_000


class Torch:
    def __init__(self, torch):
        self.module, self.type = torch, torch.Tensor

    def put(self, array):
        return self.module.from_numpy(array).cuda()

    def get(self, tensor):
        return tensor.cpu().numpy()

    def zeros(self, size, dtype):
        return self.module.zeros(size, dtype=getattr(self.module, dtype), device="cuda")

    def free_bytes(self):
        self.module.cuda.empty_cache()
        return self.module.cuda.mem_get_info()[0]

    @contextlib.contextmanager
    def busy_stream(self):
        self.module.cuda.synchronize()
        stream = self.module.cuda.Stream()
        with self.module.cuda.stream(stream):
            self.module.cuda._sleep(_BUSY_CYCLES)
            yield stream.cuda_stream
        stream.synchronize()


class Cupy:
    def __init__(self, cupy):
        self.module, self.type = cupy, cupy.ndarray
        self.put, self.get, self.zeros = cupy.asarray, cupy.asnumpy, cupy.zeros

    def free_bytes(self):
        self.module.get_default_memory_pool().free_all_blocks()
        return self.module.cuda.Device().mem_info[0]

    @contextlib.contextmanager
    def busy_stream(self):
        spin = self.module.RawKernel(
            'extern "C" __global__ void spin() { long long start = clock64();'
            f"while (clock64() - start < {_BUSY_CYCLES}); }}",
            "spin",
        )
        self.module.cuda.Device().synchronize()
        with self.module.cuda.Stream(non_blocking=True) as stream:
            spin((1,), (1,), ())
            yield stream.ptr
        stream.synchronize()


class _Array:
    """The emulator's memory is the host's, so a NumPy array can do the indexing."""

    def __init__(self, memory, array):
        self.memory, self.array = memory, array
        self.shape, self.dtype = array.shape, array.dtype
        self.device = contextlib.nullcontext()

    def __getitem__(self, index):
        return type(self)(self.memory, self.array[index])

    def __setitem__(self, index, value):
        self.array[index] = value

    T = property(lambda self: type(self)(self.memory, self.array.T))

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        offset = self.array.ctypes.data - self.memory.address
        return backends.Tensor(self.memory, offset, self.array).__dlpack__(stream)


class _Tensor(_Array):
    is_cuda, layout = True, "torch.strided"
    is_nested = is_meta = requires_grad = False
    __torch_dispatch__ = None
    _version = 0

    def is_conj(self):
        return False

    is_neg = is_inference = is_conj

    def get_device(self):
        return 0

    def data_ptr(self):
        return self.array.ctypes.data

    def storage_offset(self):
        return (self.data_ptr() - self.memory.address) // self.array.itemsize

    def untyped_storage(self):
        return types.SimpleNamespace(nbytes=lambda: self.memory.shape[0])

    def stride(self):
        return tuple(each // self.array.itemsize for each in self.array.strides)


class _CupyArray(_Array):
    def __init__(self, *given):
        if len(given) == 4:
            shape, dtype, memory, strides = given
            given = memory, _array_in(memory, shape, dtype, strides)
        super().__init__(*given)
        self.strides = self.array.strides
        self.data = types.SimpleNamespace(ptr=self.array.ctypes.data)


def _allocate(size):
    memory = DeviceArray(driver.Queue(0, 0), View.dense("uint8", [size]))
    memory.ptr = memory.address
    return memory


def _array_in(memory, shape, dtype, strides=None):
    interface = {"version": 3, "data": (memory.address, False), "typestr": np.dtype(dtype).str}
    interface |= {"shape": tuple(shape), "strides": strides}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


class StandIn:
    """`module` goes into `sys.modules` under the library's name."""

    def __init__(self, name):
        self.stream = 0
        self.type, self.module = (
            {"torch": _Tensor, "cupy": _CupyArray}[name],
            types.ModuleType(name),
        )
        vars(self.module).update(self._as_torch() if name == "torch" else self._as_cupy())

    def put(self, array):
        tensor = self._empty(array.shape, array.dtype)
        tensor[...] = array
        return tensor

    def get(self, tensor):
        return tensor.array.copy()

    def zeros(self, size, dtype):
        return self.put(np.zeros(size, dtype))

    @contextlib.contextmanager
    def busy_stream(self):
        self.stream = 4096
        yield self.stream
        self.stream = 0

    def _empty(self, shape, dtype, strides=None):
        memory = _allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return self.type(memory, _array_in(memory, shape, dtype, strides))

    def _as_torch(self):
        def empty_strided(shape, strides, *, dtype, device):
            return self._empty(shape, dtype, tuple(each * dtype.itemsize for each in strides))

        def increment_version(tensor):
            tensor._version += 1

        def never(*_):
            return False

        space = types.SimpleNamespace
        modes = ("_len_torch_dispatch_stack", "_is_torch_function_mode_enabled", "_is_tracing")
        functorch = space(is_functorch_wrapped_tensor=never)
        return {
            "_C": space(_functorch=functorch, **dict.fromkeys(modes, never)),
            "_is_functional_tensor": never,
            **{np.dtype(code).name: np.dtype(code) for code in "?bhilBHILefdFD"},
            "Tensor": _Tensor,
            "empty_strided": empty_strided,
            "autograd": space(
                graph=space(increment_version=increment_version),
                forward_ad=space(_current_level=-1),
            ),
            "cuda": space(
                current_stream=lambda device: space(cuda_stream=self.stream),
                device=contextlib.nullcontext,
            ),
        }

    def _as_cupy(self):
        space = types.SimpleNamespace
        cuda = space(alloc=_allocate, get_current_stream=lambda: space(ptr=self.stream))
        return {"ndarray": _CupyArray, "cuda": cuda}
