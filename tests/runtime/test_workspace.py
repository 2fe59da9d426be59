"""The workspace that a CUDA kernel may ask for, and reads that share a wait."""

import _ctypes
import concurrent.futures
import contextlib
import ctypes

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.interop.session import read_all
from akg_compare.ir.plan import commands
from akg_compare.runtime import driver, worker
from tests import gpu_streams
from tests.runtime.test_cuda_calls import WHOLE, X, seen  # noqa: F401
from tests.strict import fuse

ZEROED = commands.ZEROED
# Notes its first word and the one after the zeroed part, and leaves its marks in both.
SOURCE = f"""extern "C" __global__ void kernel(int *space, int *noted, int64_t mark, int64_t n) {{
  noted[0] = space[0], noted[1] = space[{ZEROED // 4}], space[0] = mark, space[{ZEROED // 4}] = 7;
}}"""


@pytest.fixture
def launch(cuda, seen):  # noqa: F811
    pytest.importorskip("tvm")
    from akg_compare.compiler.codegen import nvrtc

    compiling = "akg_compare.compiler.codegen.nvrtc:compile_source"
    image = worker.call(compiling, nvrtc.PREAMBLE + SOURCE, driver.target_of(0).name).cubin
    kernel, (noted,) = driver.kernel_in(image), cuda.put(np.int32([1, 1]))
    address = noted.storage.address + noted.offset

    def run(stream=0, size=2 * ZEROED, mark=0):
        frame = commands.workspace(size, 1), address, mark
        assert cuda.queue_list([commands.launch(kernel, 0, 1, 1, frame)], stream) == 0

    run.noted = lambda: cuda.get(noted).tolist()
    return run


@pytest.mark.parametrize("is_default", [True, False])
def test_a_warm_launch_allocates_nothing(launch, seen, is_default):  # noqa: F811
    launch(stream := 0 if is_default else gpu_streams.new_stream(), 4 * ZEROED)
    before = seen.allocated, seen.fills, seen.waits
    launch(stream), launch(stream, 4 * ZEROED)
    assert (seen.allocated, seen.fills, seen.waits) == before
    assert launch.noted() == [0, np.uint32(0xA5A5A5A5).view("int32")]


def test_the_emulator_catches_a_workspace_that_is_not_left_zero(launch, cuda):
    launch(mark=1)
    assert cuda.emulator.emulated_take_fault() == b"a workspace that is not left zero"


def test_busy_streams_share_none_and_few_are_kept(launch, cuda, seen):  # noqa: F811
    before, allocated = cuda.emulator.emulated_workspaces(), seen.allocated
    with contextlib.ExitStack() as pauses:
        for _ in range(30):
            pauses.enter_context(gpu_streams.paused(stream := gpu_streams.new_stream()))
            launch(stream)
        assert seen.allocated >= allocated + 30 - 8
    assert cuda.emulator.emulated_workspaces() <= before + 8
    allocated = seen.allocated
    for _ in range(30):
        launch(gpu_streams.new_stream())
    assert seen.allocated == allocated


def test_threads_grow_it_on_one_stream(launch):
    stream, sizes = gpu_streams.new_stream(), range(2 * ZEROED, 60 * ZEROED, ZEROED)
    with gpu_streams.paused(stream), concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: launch(stream, size), sizes))
    assert launch.noted()[0] == 0


def test_a_graph_has_its_own(launch, cuda):
    launch(stream := gpu_streams.new_stream())
    before = cuda.emulator.emulated_workspaces()
    with gpu_streams.Graph(stream) as graph:
        launch(stream)
    assert cuda.emulator.emulated_workspaces() == before + 1
    graph.replay(), graph.replay()
    assert launch.noted()[0] == 0
    graph.reset()
    assert cuda.emulator.emulated_workspaces() == before


def test_an_export_that_is_closed_frees_its_own(cuda, seen, tmp_path):  # noqa: F811
    kernel = ac.compile(ac.count, ac.Spec(("n",), "int32"), target="cuda")
    library = ctypes.CDLL(str(next(kernel.export(tmp_path / "out").glob("*.so"))))
    tensors = cuda.put(values := np.tile(WHOLE, 40), np.zeros((), "int64"))
    words = [*(each.storage.address + each.offset for each in tensors), values.size, 0]
    before = cuda.emulator.emulated_workspaces()
    for stream in (0, gpu_streams.new_stream()):
        assert library.ac_count(*map(ctypes.c_int64, [*words, stream])) == 0
    assert cuda.get(tensors[1]) == values.size
    assert cuda.emulator.emulated_workspaces() == before + 2
    _ctypes.dlclose(library._handle)
    assert cuda.emulator.emulated_workspaces() == before


def test_the_flags_of_a_pass_share_a_wait(cuda, seen):  # noqa: F811
    function, (a, b) = fuse(lambda a, b: (a // b) ** (b - 2)), cuda.put(WHOLE, WHOLE + 1)
    before = seen.waits
    function(a, b)
    assert seen.waits == before + 1
    with pytest.raises(ValueError, match="negative"):
        function(a, *cuda.put(np.ones_like(WHOLE)))
    with pytest.raises(ac.DivisionByZeroError):
        function(a, *cuda.put(np.zeros_like(WHOLE)))


def test_many_values_in_one_wait(cuda, seen):  # noqa: F811
    flag, few, whole = cuda.put(np.array(True), np.float64([1.5, 2]), WHOLE)
    before = seen.waits
    values = read_all([flag, X, few, whole], [None, [4], None, [9]])
    np.testing.assert_equal(values, [True, X[4], [1.5, 2], WHOLE[9]])
    assert seen.waits == before + 1
