"""The targets that one test can run on, each taking and giving NumPy arrays.

Where there is a GPU the CUDA backend uses it. Elsewhere it uses the emulator.
"""

import ctypes
import functools
import os

import numpy as np
from numpy.lib.array_utils import byte_bounds

import akg_compare as ac
from akg_compare import dtypes
from akg_compare.interop import dlpack, kinds
from akg_compare.interop.device_arrays import DeviceArray
from akg_compare.ir.plan import commands, encoding
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import _native, driver, worker
from tests import emulator

RUNS_ALL = bool(os.environ.get("AKG_COMPARE_TEST_ALL"))

NAMES = ["cpu", "cuda"]


@functools.cache
def has_gpu():
    if emulator.start.cache_info().currsize:
        return False
    try:
        driver.target_of(0)
    except ac.TargetError:
        return False
    return True


class Cpu:
    name = "cpu"

    def run(self, function, *operands, **options):
        return function(*operands, **options)


class Tensor:
    """A DLPack tensor from a library that the product knows nothing of."""

    def __init__(self, storage, offset, model):
        self.storage, self.offset = storage, offset
        self.shape, self.dtype, self.strides = model.shape, model.dtype, model.strides
        self.streams = []

    def __dlpack_device__(self):
        return self.storage.__dlpack_device__()

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        view = View.of_bytes(dtypes.name_of(self.dtype), self.shape, self.strides)
        address = self.storage.address + self.offset
        return dlpack.lend(address, self.__dlpack_device__(), view, self)


class Cuda:
    name = "cuda"

    def __init__(self):
        self.emulator = None if has_gpu() else emulator.start()
        self.queue = driver.Queue(0, 0)

    def run(self, function, *operands, **options):
        values = [*operands, *options.values()]
        moved = self.put(*values)
        keywords = dict(zip(options, moved[len(operands) :], strict=True))
        try:
            result = function(*moved[: len(operands)], **keywords)
        finally:
            if isinstance(keywords.get("out"), Tensor):
                options["out"][...] = self.get(keywords["out"])
            assert not self.emulator or not self.emulator.emulated_take_fault()
        if options.get("out") is not None and result is keywords["out"]:
            return options["out"]
        return tuple(map(self.get, result)) if isinstance(result, tuple) else self.get(result)

    def put(self, *values, device=0):
        """Copy arrays to the GPU with their strides, their alignment and any overlap."""
        values = [_expressible(value) for value in values]
        held = [value for value in values if isinstance(value, np.ndarray)]
        spans = []
        for low, high in sorted(map(_bounds, held)):
            if spans and low < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], high)
            else:
                spans.append([low, high])
        copies = [(low, high, self._upload(low, high, device)) for low, high in spans]

        def tensor(array):
            first, last = _bounds(array)
            low, _, storage = next(each for each in copies if each[0] <= first and last <= each[1])
            return Tensor(storage, array.ctypes.data - low + low % 16, array)

        return [tensor(value) if isinstance(value, np.ndarray) else value for value in values]

    def get(self, value):
        """Copy a tensor back. Anything else is returned as it is."""
        if isinstance(value, DeviceArray):
            value = Tensor(value, 0, np.empty(value.shape, value.dtype))
        if not isinstance(value, Tensor):
            return value
        size = int(np.prod(value.storage.shape)) * value.storage.dtype.itemsize
        queue = driver.Queue(value.__dlpack_device__()[1], 0)
        # This makes the default stream wait for the call that wrote it.
        value.storage.__dlpack__()
        content = bytearray(queue.read(value.storage.address, size))
        if 0 in value.shape:
            return np.empty(value.shape, value.dtype)
        return np.ndarray(value.shape, value.dtype, content, value.offset, value.strides)[()]

    def launch(self, source, blocks, threads, addresses):
        """Compile and run CUDA C whose `kernel` takes these pointers and the number of blocks."""
        target = driver.target_of(0).name
        image = worker.call(
            "akg_compare.compiler.codegen.nvrtc:compile_source", source, target
        ).cubin
        launch = commands.launch(driver.kernel_in(image), 0, blocks, threads, addresses)
        assert self.queue_list([launch]) == 0

    def queue_list(self, listed, stream=0):
        """Run commands that take no inputs, and return their status."""
        plan = encoding.encode([], listed), (), 0, False, True
        return _native.queue(plan, None, [], 0, stream)

    def _upload(self, low, high, device):
        queue = driver.Queue(device, 0)
        storage = DeviceArray(queue, View.dense("uint8", [high - low + low % 16]))
        queue.write(storage.address + low % 16, ctypes.string_at(low, high - low))
        queue.read()
        return storage


def _bounds(array):
    return byte_bounds(array) if array.size else (array.ctypes.data, array.ctypes.data)


def _expressible(value):
    """DLPack has no byte order, and its strides count whole elements."""
    if isinstance(value, list):
        value = np.asarray(value)
    if not isinstance(value, np.ndarray):
        return value
    value = kinds.take(value, "an operand")
    return value.copy() if any(stride % value.itemsize for stride in value.strides) else value


def named(name):
    return {"cpu": Cpu, "cuda": Cuda}[name]()


def jax_x64(is_on=True):
    """Returns a context in which JAX holds 64 bits. Before 0.8 that was experimental."""
    import jax

    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(is_on)
