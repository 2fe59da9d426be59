"""torch and CuPy behind one interface, and stand-ins for both that keep arrays in the emulator.

A stand-in has only what the product calls, so it shows our side of the exchange and not theirs.
"""

import contextlib
import ctypes
import types
import weakref

import numpy as np

from akg_compare.interop import dlpack
from akg_compare.runtime import driver
from tests import backends, exchange_table, gpu_streams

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

    @contextlib.contextmanager
    def capture(self):
        with self.module.cuda.graph(graph := self.module.cuda.CUDAGraph()):
            yield graph

    def assign(self, tensor, array):
        tensor.copy_(self.put(array))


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

    @contextlib.contextmanager
    def capture(self):
        self.module.cuda.Device().synchronize()
        stream = self.module.cuda.Stream(non_blocking=True)
        with stream, gpu_streams.Graph(stream.ptr) as graph:
            graph.owner = stream
            yield graph

    def assign(self, tensor, array):
        tensor.set(array)
        self.module.cuda.Device().synchronize()


class _Block:
    """Memory of a pool, which reuses it in the order of the stream that it was allocated on."""

    # Not so for memory that `from_dlpack` brought to torch.
    is_in_pool = True

    def __init__(self, library, size):
        emulator = backends.Cuda().emulator
        self.library, self.streams, self.shape = library, [library.stream], (size,)
        self.address = self.ptr = emulator.emulated_pool_take(ctypes.c_size_t(size))
        weakref.finalize(self, _give_back, emulator, self.address, self.streams).atexit = False

    def __dlpack_device__(self):
        return 2, 0

    def data_ptr(self):
        return self.address

    def nbytes(self):
        return self.shape[0]

    def resizable(self):
        return self.is_in_pool


def _give_back(emulator, address, streams):
    handles = (ctypes.c_void_p * len(streams))(*streams)
    emulator.emulated_pool_give(ctypes.c_uint64(address), handles, len(streams))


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
        own = self.memory.library.stream
        if stream not in (dlpack.NO_STREAM, own or dlpack.DEFAULT_STREAM):
            driver.Queue(0, own).mark().precede(stream or 0)
        offset = self.array.ctypes.data - self.memory.address
        return backends.Tensor(self.memory, offset, self.array).__dlpack__(stream)


class _Tensor(_Array):
    is_cuda, layout = True, "torch.strided"
    is_nested = is_meta = False
    requires_grad = property(lambda self: False)
    __torch_dispatch__ = None
    _version = 0

    def __init__(self, *given):
        super().__init__(*given)
        self.device = "cuda:0"

    def is_conj(self):
        return False

    is_neg = is_inference = is_conj

    def get_device(self):
        return 0

    def data_ptr(self):
        return self.array.ctypes.data

    def untyped_storage(self):
        return self.memory

    def record_stream(self, stream):
        if self.memory.is_in_pool:
            self.memory.streams.append(stream.cuda_stream)

    def storage_offset(self):
        return (self.data_ptr() - self.memory.address) // self.array.itemsize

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


class _XlaArray(_Array):
    def __array_namespace__(self):
        return self.memory.library.module


def _array_in(memory, shape, dtype, strides=None):
    interface = {"version": 3, "data": (memory.address, False), "typestr": np.dtype(dtype).str}
    interface |= {"shape": tuple(shape), "strides": strides}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


class StandIn:
    """`module` goes into `sys.modules` under the library's name."""

    current_device = 0

    def __init__(self, name):
        # XLA has one stream of its own, which nothing orders with the default one.
        self.stream = gpu_streams.new_stream() if name == "xla" else 0
        self.type = {"torch": _Tensor, "cupy": _CupyArray, "xla": _XlaArray}[name]
        if name == "torch":
            # A class of its own, or C would take its tensors for an earlier stand-in's.
            self._table = exchange_table.Table(self)
            self.type = type(
                "Tensor", (_Tensor,), {"__dlpack_c_exchange_api__": self._table.capsule}
            )
        self.module, self._graph_pool = types.ModuleType(name), None
        vars(self.module).update(getattr(self, f"_as_{name}")())

    def put(self, array):
        tensor = self._empty(array.shape, array.dtype)
        tensor[...] = array
        return tensor

    def get(self, tensor):
        return tensor.array.copy()

    def zeros(self, size, dtype):
        return self.put(np.zeros(size, dtype))

    def assign(self, tensor, array):
        tensor[...] = array

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield stream
        finally:
            self.stream = before

    @contextlib.contextmanager
    def busy_stream(self):
        with self.on_stream(gpu_streams.new_stream()) as stream, gpu_streams.paused(stream):
            yield stream

    @contextlib.contextmanager
    def capture(self):
        with self.on_stream(gpu_streams.new_stream()) as stream, gpu_streams.Graph(stream) as graph:
            # torch keeps for a graph what was allocated in its capture, and CuPy does not.
            self._graph_pool = graph.pool = [] if issubclass(self.type, _Tensor) else None
            yield graph
        self._graph_pool = None

    def _allocate(self, size):
        memory = _Block(self, size)
        if self._graph_pool is not None:
            self._graph_pool.append(memory)
        return memory

    def _empty(self, shape, dtype, strides=None):
        memory = self._allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return self.type(memory, _array_in(memory, shape, dtype, strides))

    def _as_torch(self):
        def empty_strided(shape, strides, *, dtype, device):
            return self._empty(shape, dtype, tuple(each * dtype.itemsize for each in strides))

        def increment_version(*tensors):
            for tensor in tensors:
                tensor._version += 1

        def empty_here(shape, strides, dtype):
            assert self.current_device == 0
            return self.module.empty_strided(shape, strides, dtype=dtype, device="cuda:0")

        def never(*_):
            return False

        space = types.SimpleNamespace
        modes = ("_len_torch_dispatch_stack", "_is_torch_function_mode_enabled", "_is_tracing")
        functorch = space(is_functorch_wrapped_tensor=never)
        return {
            "_C": space(
                _functorch=functorch,
                _dynamo=space(guards=space(_empty_strided_cuda=empty_here)),
                _cuda_getDevice=lambda: self.current_device,
                _increment_version=lambda tensors: increment_version(*tensors),
                **dict.fromkeys(modes, never),
            ),
            "__version__": "2.11.0",
            "nn": space(Parameter=None),
            "UntypedStorage": _Block,
            "is_grad_enabled": never,
            "_is_functional_tensor": never,
            "is_autocast_enabled": never,
            "get_default_dtype": lambda: np.dtype("float32"),
            **{np.dtype(code).name: np.dtype(code) for code in "?bhilBHILefdFD"},
            "Tensor": self.type,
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
        def alloc(size):
            """CuPy's pool keeps blocks by stream, so a capture's new stream finds none free."""
            if status := backends.Cuda().emulator.emulated_pool_grow():
                raise RuntimeError(f"cudaMalloc gave {status}")
            return self._allocate(size)

        space = types.SimpleNamespace
        cuda = space(alloc=alloc, get_current_stream=lambda: space(ptr=self.stream))
        return {"ndarray": _CupyArray, "cuda": cuda}

    def _as_xla(self):
        """It gives imported memory back when its array goes, whatever its stream has yet to do."""

        def from_dlpack(tensor):
            taken = dlpack.borrow(tensor, "it", stream=self.stream)
            memory = types.SimpleNamespace(address=taken.address, library=self, taken=taken)
            memory.__dlpack_device__ = tensor.__dlpack_device__
            return _XlaArray(memory, dlpack.as_array(taken))

        def asarray(tensor, copy):
            twin = self._empty(tensor.shape, tensor.dtype)
            where = twin.memory.address, tensor.memory.address, tensor.array.nbytes
            driver.Queue(0, self.stream).copy(*where)
            return twin

        return {"from_dlpack": from_dlpack, "asarray": asarray}
