"""Calls while a CUDA graph is captured. A capture that a call has spoilt fails at its end."""

import ctypes
import sys
import threading
import weakref

import numpy as np
import pytest

import akg_compare as ac
from tests import emulator, gpu_libraries, processes
from tests.gpu_streams import Graph, eventually, new_stream, settle
from tests.strict import fuse

X, Y, Z = np.random.default_rng(0).normal(size=(3, 300)).astype("float32")
WHOLE = np.arange(1, 301, dtype="int32")
ROW = ac.Spec(("n",), "float32")
REFUSED = "cannot be captured in a CUDA graph, since .*"


def above_its_count(x, y):
    return ac.logical_and(ac.less(x, y), ac.greater(ac.count(ac.greater(x, 0)), 0))


@pytest.fixture
def emulated(cuda):
    if not cuda.emulator:
        pytest.skip("needs the emulator's hooks")
    settle()
    yield cuda.emulator
    settle()
    assert not cuda.emulator.emulated_take_fault()


@pytest.fixture
def stream(cuda):
    """A stream that is current for tensors of no known library."""
    tvm_ffi, stream = pytest.importorskip("tvm_ffi"), new_stream()
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), stream):
        yield stream


def stand_ins(monkeypatch):
    for name in ("torch", "cupy"):
        monkeypatch.setitem(sys.modules, name, (library := gpu_libraries.StandIn(name)).module)
        yield library


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_replay_sees_new_values_after_all_else_is_gone(library, is_compiled):
    function = fuse(above_its_count)
    if is_compiled:
        function = ac.compile(function, ROW, ROW, target="cuda")
    x, y = library.put(X), library.put(Y)
    ac.logical_not(function(x, y))
    with library.capture() as graph:
        result = ac.logical_not(function(x, y))
    del function
    processes.forget_kernels()
    settle()
    for values in (Z, X):
        library.assign(x, values)
        graph.replay()
        np.testing.assert_array_equal(library.get(result), ~(values < Y))
    graph.reset()


@pytest.mark.exhaustive
def test_a_median_that_blocks_share_is_replayed(library):
    first, second = np.random.default_rng(0).normal(size=(2, 70_001)).astype("float32")
    x = library.put(first)
    ac.median(x)
    with library.capture() as graph:
        result = ac.median(x)
    for values in (second, first):
        library.assign(x, values)
        graph.replay()
        assert library.get(result) == np.median(values)
    graph.reset()


def test_what_must_be_read_or_uploaded_is_refused_and_the_capture_goes_on(library):
    x, y, whole = library.put(X), library.put(Y), library.put(WHOLE)
    floor = fuse(lambda a, b: np.floor_divide(a, b))
    compiled = ac.compile(floor, *[ac.Spec(("n",), "int32")] * 2, target="cuda")
    fresh = iter([0.1234, 0.5678])
    refused = [
        ("a flag such as that of a zero divisor", lambda: floor(whole, whole)),
        ("a flag such as that of a zero divisor", lambda: compiled(whole, whole)),
        ("a length that the data decides", lambda: ac.bincount(whole)),
        ("returns a Python value", lambda: ac.allclose(x, y)),
        ("returns a Python value", lambda: ac.diff(x, y)),
        ("input2 would be copied from the host", lambda: ac.less(x, [next(fresh)])),
    ]
    ac.less(x, y)
    for _, call in refused:
        call()
    with library.capture() as graph:
        for message, call in refused:
            with pytest.raises(ac.TargetError, match=REFUSED + message):
                call()
        result = ac.less(x, y)
    graph.replay()
    np.testing.assert_array_equal(library.get(result), X < Y)
    graph.reset()


def test_a_kernel_is_not_loaded_in_a_capture(library, monkeypatch):
    x, compiled = library.put(X), ac.compile(ac.less, ROW, ROW, target="cuda")
    ac.less(x, x)
    with library.capture() as graph:
        # A new plan is no obstacle.
        result = ac.less(x[:200], x[:200])
        processes.forget_kernels()
        with monkeypatch.context() as patch:
            patch.setattr("akg_compare.runtime.driver._kernels", {})
            for function in (ac.less, compiled):
                with pytest.raises(ac.TargetError, match=REFUSED + "not loaded yet; make the same"):
                    function(x, x)
    graph.replay()
    assert not library.get(result).any()
    graph.reset()


def test_the_c_function_of_an_export(cuda, tmp_path):
    spec = ac.Spec(("n",), "int32")
    kernel = ac.compile(lambda a, b: a // b, spec, spec, target="cuda")
    function = ctypes.CDLL(str(next(kernel.export(tmp_path / "out").glob("*.so")))).ac_lambda
    tensors, stream = cuda.put(WHOLE, WHOLE + 1, WHOLE * 0), new_stream()
    words = [*(each.storage.address + each.offset for each in tensors), WHOLE.size, 0, stream]
    for status, name in ((16, "AKG_NOT_LOADED"), (15, "AKG_NOT_CAPTURABLE")):
        assert f"{name} = {status}" in next((tmp_path / "out").glob("*.h")).read_text()
        with Graph(stream) as graph:
            assert function(*map(ctypes.c_int64, words)) == status
        assert graph.nodes == 0
        assert function(*map(ctypes.c_int64, words)) == 0


def test_any_other_library_needs_an_out_and_is_held_by_the_graph(cuda, stream):
    function, (x,), (y, out) = fuse(above_its_count), cuda.put(X), cuda.put(Y, X > Y)
    function(x, y), function(x, y, out=out)
    with Graph(stream) as graph:
        with pytest.raises(ac.TargetError, match=REFUSED + "library of x cannot .*pass an out="):
            function(x, y)
        function(x, y, out=out)
    # The producer is not asked to make the graph wait for work outside it.
    assert x.streams[-1] == -1
    memory = weakref.ref(x.storage)
    del x
    settle()
    graph.replay(), graph.replay()
    np.testing.assert_array_equal(cuda.get(out), X < Y)
    assert memory()
    graph.reset()
    eventually(lambda: not memory())


@pytest.mark.parametrize("is_blocking", [False, True])
def test_a_result_is_freed_during_a_capture(cuda, emulated, is_blocking):
    (x,), before = cuda.put(X), emulated.emulated_allocations()
    result = ac.less(x, 0.0)
    with Graph(new_stream(is_blocking)) as graph:
        del result
    assert graph.nodes == 0
    eventually(lambda: emulated.emulated_allocations() == before)


def test_a_result_is_exported_into_a_capture(cuda):
    result = ac.less(*cuda.put(X), 0.0)
    with Graph(stream := new_stream()):
        result.__dlpack__(stream=stream)
        with pytest.raises(BufferError, match="while a CUDA graph is captured"):
            result.__dlpack__(stream=stream, copy=True)


def test_the_default_stream_beside_the_capture_of_a_blocking_one(cuda):
    (x,) = cuda.put(X)
    with Graph(new_stream(True)), pytest.raises(ac.TargetError, match="default stream cannot be"):
        ac.less(x, 0.0)


def test_another_threads_calls_leave_a_capture_alone(cuda, emulated, monkeypatch):
    monkeypatch.setattr("akg_compare.runtime.driver._kernels", {})
    processes.forget_kernels()
    answers = []
    with Graph(new_stream()):
        thread = threading.Thread(target=lambda: answers.append(cuda.run(ac.allclose, X, X)))
        thread.start()
        thread.join()
    assert answers == [True]


def test_two_libraries_in_a_capture(emulated, monkeypatch):
    torch, cupy = stand_ins(monkeypatch)
    x, y = torch.put(X), cupy.put(Y)
    ac.less(x, y)
    with torch.capture() as graph:
        with pytest.raises(ac.TargetError, match=REFUSED + "stream of input2 is being captured"):
            ac.less(y, x)
        result = ac.less(x, y)
    del y
    settle()
    graph.replay()
    np.testing.assert_array_equal(torch.get(result), X < Y)
    graph.reset()


def test_a_kernel_is_loaded_once_however_often_it_is_evicted(cuda, emulated):
    cuda.run(ac.less, X, Y)
    loads = emulator.variable(emulated, "loads")
    before = loads.value
    processes.forget_kernels()
    cuda.run(ac.less, X, Y)
    assert loads.value == before
