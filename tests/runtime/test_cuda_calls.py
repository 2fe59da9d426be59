"""What a call on GPU tensors asks of the driver. Most tests read the emulator's counters."""

import signal
import sys

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.ir.plan import commands
from akg_compare.runtime import driver, records
from tests import backends, emulator, gpu_streams, oracle, processes
from tests.strict import fuse

RNG = np.random.default_rng(0)
X, Y = oracle.sample(RNG, "float32", (2, 5001))
WHOLE = RNG.integers(1, 99, 5001, "int32")
needs_no_gpu = pytest.mark.skipif(backends.has_gpu(), reason="needs the emulator, not a GPU")


class Driver:
    """The emulator's counters and settings as attributes."""

    def __init__(self, library):
        self.library = library

    def __getattr__(self, name):
        return emulator.variable(self.library, name).value

    def allocations(self):
        gpu_streams.settle()
        return self.library.emulated_allocations()


@pytest.fixture
def seen(cuda):
    if not cuda.emulator:
        pytest.skip("reads the emulator's counters")
    yield Driver(cuda.emulator)
    assert not cuda.emulator.emulated_take_fault()
    assert not cuda.emulator.emulated_contexts()


def below_its_count(x):
    return x < ac.count(x > 0)


def test_an_empty_tensor_launches_nothing(cuda, seen):
    empty, before = np.zeros((0, 3), "float32"), seen.launches
    assert cuda.run(ac.less, empty, X[:3]).shape == (0, 3)
    assert cuda.run(ac.packbits, empty).shape == (0,)
    assert cuda.run(ac.all, empty, axis=0).tolist() == [True] * 3
    assert cuda.run(ac.count, empty) == 0
    assert cuda.run(ac.diff, empty, empty).ok
    assert (
        cuda.run(ac.compile(ac.isnan, ac.Spec(("n", 3), "float32"), target="cuda"), empty).size == 0
    )
    assert seen.launches == before


def test_only_a_flag_or_a_python_value_waits(cuda, seen):
    x, y, whole, out = cuda.put(X, Y, WHOLE, X < Y)
    before = seen.launches, seen.waits
    ac.less(x, y), ac.less(x, y, out=out), ac.count(x), ac.any(x)
    fuse(below_its_count)(x)
    assert (seen.launches, seen.waits) == (before[0] + 6, before[1])
    ac.divide(whole, whole, rounding_mode="floor")
    assert seen.waits == before[1] + 1
    assert ac.allclose(x, y) is False
    assert seen.waits == before[1] + 2


def test_the_callers_stream_and_device(cuda, seen):
    tvm_ffi = pytest.importorskip("tvm_ffi")
    (x,) = cuda.put(X, device=1)
    ac.count(x)
    assert (seen.device, seen.stream, x.streams) == (1, 0, [1])
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 1), 4096):
        result = ac.count(x)
    assert (seen.device, seen.stream, x.streams) == (1, 4096, [1, 4096])
    assert result.__dlpack_device__() == (2, 1)
    assert cuda.get(result) == np.count_nonzero(X)
    # Whoever takes the result over on another stream is made to wait for this one.
    for asked, waiting in ((8192, 8192), (-1, 8192), (2, 2), (None, 1)):
        result.__dlpack__(stream=asked)
        assert seen.waiting_stream == waiting


def test_operands_on_two_devices(cuda, seen):
    (x,), (y, out), before = cuda.put(X), cuda.put(Y, X < Y, device=1), seen.launches
    for message, call in {
        "input1 is on GPU 0 but input2 is on GPU 1": lambda: ac.less(x, y),
        "input2 is on GPU 1 but input1 is on the CPU": lambda: ac.less(X, y),
        "input1 is on GPU 0 but out is on GPU 1": lambda: ac.less(x, x, out=out),
        "input1 is on GPU 0 but out is on the CPU": lambda: ac.less(x, x, out=X < Y),
        "out is on GPU 1 but input1 is on the CPU": lambda: ac.less(X, Y, out=out),
        "a captured array is on the CPU": lambda: fuse(lambda x: x < Y)(x),
    }.items():
        with pytest.raises(ac.TargetError, match=message):
            call()
    assert seen.launches == before


def test_a_host_scalar_keeps_its_dtype(cuda):
    (x,) = cuda.put(np.float32([2, 3]))
    for scalar in (np.float64(2.00000001), np.array(2.00000001)):
        assert cuda.get(ac.greater_equal(x, scalar)).tolist() == [False, True]


def test_a_tensor_that_is_not_aligned(cuda):
    (x,) = cuda.put(X)
    x.offset += 1
    with pytest.raises(ac.DTypeError, match="input1 is not aligned"):
        ac.less(x, 0.0)


def test_out_is_written_in_place_unless_it_overlaps(cuda, seen):
    for target, launches in ((np.s_[:-1], 1), (np.s_[1:], 2), (np.s_[-2::-1], 2)):
        values, before = WHOLE.copy(), seen.launches
        cuda.run(ac.add, values[:-1], 1, out=values[target])
        np.testing.assert_array_equal(values[target], WHOLE[:-1] + 1)
        assert seen.launches == before + launches


@pytest.mark.exhaustive
def test_nothing_is_left_allocated(cuda, seen):
    def steps(a, b):
        return a // b < ac.count(a > 50)

    spec = ac.Spec(("n",), "int32")
    functions = fuse(steps), ac.compile(steps, spec, spec, target="cuda")
    before = seen.allocations()
    for function in functions:
        out = np.zeros(WHOLE.shape, bool)
        assert cuda.run(function, WHOLE, WHOLE, out=out).all()
        with pytest.raises(ac.DivisionByZeroError):
            cuda.run(function, WHOLE, WHOLE - 1)
    cuda.run(ac.diff, X, Y)
    assert seen.allocations() == before

    capsule = ac.less(*cuda.put(X, Y)).__dlpack__()
    assert seen.allocations() == before + 1
    del capsule
    assert seen.allocations() == before


def test_a_result_too_large_for_the_gpu(cuda):
    column, row = (np.broadcast_to(np.int8(1), shape) for shape in ((2**24, 1), (2**24,)))
    with pytest.raises(MemoryError, match=r"input1 of shape \(16777216, 1\).*does not fit"):
        cuda.run(ac.less, column, row)


def test_the_driver_is_too_old_for_the_image(cuda, seen):
    with pytest.raises(ac.TargetError, match=r"driver for CUDA 12 .*525.* or CUDA 13 .*580"):
        driver.kernel_in(b"an image of a format that the driver does not know")


@needs_no_gpu
def test_with_no_driver():
    printed = processes.run_python(
        """
        import numpy as np, akg_compare as ac
        from akg_compare.interop import dlpack
        from akg_compare.ir.plan.strided import View
        from akg_compare.runtime.choosing import target_of

        class Tensor:
            def __dlpack_device__(self):
                return 2, 0
            def __dlpack__(self, stream=None):
                return dlpack.lend(256, (2, 0), View.dense("int8", [4]), self)

        print(target_of("cuda").name)
        try:
            ac.less(Tensor(), 1)
        except ac.TargetError as error:
            print(error)
        """
    )
    assert printed.startswith("sm_80\nCUDA: no recent driver (libcuda.so.1) was found; install")


def test_with_no_nvrtc(monkeypatch):
    pytest.importorskip("tvm")
    from akg_compare.compiler.codegen import nvrtc

    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ac.TargetError, match=r'needs NVRTC.*"\.\[cuda\]".*"\.\[cuda12\]"'):
        nvrtc.compile_source("", "sm_90")


MATRIX = oracle.sample(RNG, "float32", (131, 133))
IMAGE = RNG.integers(0, 9, (75, 77, 3), "uint8")
NESTS = {
    "flat": (lambda ops, a, b: (ops.less(a, b), ops.count(a), ops.packbits(a)), MATRIX, MATRIX[0]),
    "squares": (lambda ops, a, b: (ops.less(a, b), ops.any(a)), MATRIX, MATRIX.T.copy().T[::-1]),
    "rows": (lambda ops, a: (ops.count(a, axis=1),), MATRIX),
    "columns": (lambda ops, a: (ops.count(a, axis=0),), MATRIX),
    "short rows": (lambda ops, a: (ops.count(a, axis=2), ops.all(a, axis=2)), IMAGE),
    "short columns": (lambda ops, a: (ops.count(a, axis=(0, 1)),), IMAGE),
}
# Between them these take every value that the schedule offers.
CHOICES = [(64, 1, 16), (128, 2, 8), (256, 4, 8), (512, 8, 4), (64, 16, 16)]


@pytest.mark.parametrize("choices", CHOICES, ids=str)
@pytest.mark.parametrize("nest", NESTS)
def test_every_tuned_choice_gives_the_right_answer(cuda, monkeypatch, nest, choices):
    chosen = dict(zip(("threads", "lanes", "vector_bytes"), choices, strict=True))
    monkeypatch.setattr(records, "choices_for", lambda *_: chosen)
    steps, *operands = NESTS[nest]
    results = cuda.run(fuse(lambda *each: steps(ac, *each)), *operands)
    for got, wanted in zip(results, steps(oracle, *operands), strict=True):
        oracle.assert_same(got, wanted)
    # A short row's three columns leave some threads over.
    assert not cuda.emulator or 0 <= choices[0] - Driver(cuda.emulator).threads < 3


@pytest.mark.parametrize("blocks", [1, 3])
def test_a_small_grid_takes_many_turns(cuda, monkeypatch, request, blocks):
    launch = commands.launch
    monkeypatch.setattr(commands, "launch", lambda k, s, _, *rest: launch(k, s, blocks, *rest))
    processes.forget_kernels()
    request.addfinalizer(processes.forget_kernels)
    x = np.zeros(40_001, "float32")
    for hit in (None, 0, 9_000, 23_456, 40_000):
        x[:] = np.arange(x.size) == hit
        assert cuda.run(ac.any, x) == (hit is not None)
        assert cuda.run(ac.count, x) == (hit is not None)
        oracle.assert_same(cuda.run(ac.less, x, x[::-1].copy()), x < x[::-1])
        assert not cuda.emulator or Driver(cuda.emulator).blocks == blocks


def launch_by_hand(cuda, body):
    """Runs a block of 64 threads on 40 bytes at `data`, and returns the emulator's complaint."""
    from akg_compare.compiler.codegen import nvrtc

    head = 'extern "C" __global__ void __launch_bounds__(64) kernel(uchar *data, int64_t blocks)'
    source = f"{nvrtc.PREAMBLE}{head} {{ {body} }}"
    cuda.launch(source, 1, 64, [address := cuda.queue.allocate(40)])
    cuda.queue.free(address)
    return cuda.emulator.emulated_take_fault().decode()


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("if (threadIdx.x < 40) data[threadIdx.x] = 1;", ""),
        ("if (threadIdx.x <= 40) data[threadIdx.x] = 1;", "a write outside an allocation"),
        ("data[-1] = 1;", "a write outside an allocation"),
        ("*(uint4 *)data = *(uint4 *)(data + 20);", "a misaligned vector access"),
        ("if (threadIdx.x) __syncthreads();", "threads that wait for ever at a barrier"),
    ],
)
def test_the_emulator_catches_a_bad_kernel(cuda, seen, body, complaint):
    pytest.importorskip("tvm")
    assert launch_by_hand(cuda, body) == complaint


def test_the_emulator_crashes_on_a_stray_read(cuda, seen):
    pytest.importorskip("tvm")

    def read_past_the_end():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        launch_by_hand(cuda, "data[0] = data[48];")

    assert processes.in_fork(read_past_the_end) == -signal.SIGSEGV
