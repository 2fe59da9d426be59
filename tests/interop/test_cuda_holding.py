"""Memory lasts until the GPU has finished with it. The emulator's streams are paused to show it."""

import contextlib
import gc
import sys
import weakref

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.interop import dlpack
from akg_compare.runtime import holding
from tests import backends, emulator, gpu_libraries, processes
from tests.gpu_streams import Graph, Pointer, call, eventually, new_stream, paused, settle
from tests.strict import fuse

X, Y = np.random.default_rng(0).normal(size=(2, 300)).astype("float32")
ROW = ac.Spec(("n",), "float32")


@pytest.fixture
def stand_in(cuda, monkeypatch):
    if not cuda.emulator:
        pytest.skip("pauses the emulator's streams")

    def opened(name):
        library = gpu_libraries.StandIn(name)
        monkeypatch.setitem(sys.modules, name, library.module)
        return library

    settle()
    yield opened
    settle()
    assert not cuda.emulator.emulated_take_fault()


def count_of(name):
    return emulator.variable(emulator.start(), name).value


def capturing(x, y):
    fused = fuse(lambda a: a < box[0])
    box = [y]
    result = fused(x)
    box.clear()
    return result


CALLS = {
    "operator": ac.less,
    "fused": lambda x, y: fuse(lambda a, b: (a < b) & (ac.count(a) > 0))(x, y),
    "compiled": lambda x, y: ac.compile(ac.less, ROW, ROW, target="cuda")(x, y),
    "captured": capturing,
}


@pytest.mark.parametrize("kind", CALLS)
def test_operands_that_are_dropped_at_once(stand_in, cuda, kind):
    xla, waits = stand_in("xla"), count_of("waits")
    # With its library hidden, no import of the result makes the pool's stream wait.
    operands = (dlpack.Described(xla.put(each), "it") for each in (X, Y))
    with paused(0) as backlog:
        result = CALLS[kind](*operands)
        processes.forget_kernels()
        gc.collect()
        assert backlog()
    assert count_of("waits") == waits
    np.testing.assert_array_equal(cuda.get(result), X < Y)


def test_an_out_that_is_dropped_at_once(stand_in):
    cupy = stand_in("cupy")
    x, outs = cupy.put(X), [cupy.zeros(300, "float32"), cupy.put(np.r_[X, X])]
    with cupy.busy_stream():
        ac.add(x, 1.0, out=outs.pop(0))
        # This one goes through a result of its own.
        ac.add(outs[0][:300], 1.0, out=outs.pop()[1:301])


def test_a_list_lasts_beyond_its_upload(stand_in):
    cupy, stream = stand_in("cupy"), new_stream()
    with cupy.on_stream(stream), paused(stream) as backlog:
        result = ac.less(cupy.put(X), [*Y])
        assert backlog()
    np.testing.assert_array_equal(cupy.get(result), X < Y)


def test_diff_holds_nothing_once_it_has_answered(stand_in):
    xla = stand_in("xla")
    actual = xla.put(X)
    memory = weakref.ref(actual.memory)
    with paused(0):
        assert ac.diff(actual, xla.put(Y)).mismatches == X.size
        del actual
        eventually(lambda: not memory())


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_an_operand_that_was_allocated_on_another_stream(stand_in, name):
    library = stand_in(name)
    operands = [library.put(X), library.put(Y)]
    with library.busy_stream():
        result = ac.less(operands.pop(0), operands.pop())
    np.testing.assert_array_equal(library.get(result), X < Y)


def test_torch_is_trusted_only_with_its_own_memory(stand_in):
    torch, events = stand_in("torch"), count_of("events")
    own, imported = torch.put(X), torch.put(Y)
    imported.memory.is_in_pool = False
    with torch.busy_stream():
        ac.less(own, own)
        assert count_of("events") == events
        result = ac.less(own, imported)
        del imported
    np.testing.assert_array_equal(torch.get(result), X < Y)


def test_a_second_librarys_stream_waits_for_the_call(stand_in, cuda):
    torch, cupy = stand_in("torch"), stand_in("cupy")
    x, y = torch.put(X), cupy.put(Y)
    with torch.busy_stream():
        result = ac.less(x, y)
        call("cuMemsetD8Async", Pointer(y.data.ptr), 0, Pointer(Y.nbytes), Pointer(cupy.stream))
    np.testing.assert_array_equal(torch.get(result), X < Y)


def test_a_hold_ends_with_no_further_call(stand_in, cuda):
    xla = stand_in("xla")
    before = cuda.emulator.emulated_allocations(), count_of("events")
    with paused(0):
        ac.less(xla.put(X), xla.put(Y))
        assert cuda.emulator.emulated_allocations() > before[0]
    eventually(lambda: (cuda.emulator.emulated_allocations(), count_of("events")) == before)
    eventually(lambda: holding._held.watcher is None)


@pytest.mark.parametrize(
    ("bound", "value", "held"),
    [("MOST_CALLS", 5, 5), ("MOST_BYTES", 4 * X.nbytes, 4), ("MOST_BYTES", 1, 2)],
)
def test_a_host_that_runs_ahead_holds_a_bounded_amount(stand_in, monkeypatch, bound, value, held):
    cupy, blocks = stand_in("cupy"), weakref.WeakSet()
    monkeypatch.setattr(holding, bound, value)
    with cupy.busy_stream():
        for _ in range(12):
            blocks.add((x := cupy.put(X)).memory)
            ac.less(x, 0.0)
        eventually(lambda: len(blocks) <= held)
        assert len(blocks) == held


def test_freeing_a_result_waits_for_nothing(stand_in, cuda):
    x, y = cuda.put(X, Y)
    before = count_of("waits"), cuda.emulator.emulated_allocations()
    with paused(other := new_stream()) as backlog:
        call("cuMemsetD8Async", Pointer(y.storage.address), 0, Pointer(1), Pointer(other))
        ac.less(x, 0.0)
        assert (count_of("waits"), cuda.emulator.emulated_allocations(), backlog()) == (*before, 1)


def test_a_result_that_is_dropped_before_it_is_written(stand_in, cuda):
    tvm_ffi, stream = pytest.importorskip("tvm_ffi"), new_stream()
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), stream), paused(stream):
        ac.less(*cuda.put(X), 0.0)


def test_a_result_outlives_its_stream_and_follows_its_last_writer(stand_in, cuda):
    torch, (x,), stream = stand_in("torch"), cuda.put(X), new_stream()
    result = ac.less(x, 0.0)
    with torch.on_stream(stream), paused(stream):
        ac.less(torch.put(X), torch.put(Y), out=result)
        call("cuStreamDestroy_v2", Pointer(stream))
        np.testing.assert_array_equal(cuda.get(result), X < Y)


def test_a_library_that_gives_a_result_back_while_it_still_reads_it(stand_in):
    xla = stand_in("xla")
    x = xla.put(X)
    result = ac.less(x, 0.0)
    with paused(xla.stream):
        later = xla.module.asarray(result, copy=True)
        del result
        settle()
    np.testing.assert_array_equal(xla.get(later), X < 0)


def test_a_result_lasts_until_it_has_been_copied(stand_in, cuda):
    xla, tvm_ffi = stand_in("xla"), pytest.importorskip("tvm_ffi")
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), new_stream()):
        x = xla.put(X)
        # The call itself is done at once, and only the copy is behind.
        x.__dlpack__ = backends.Tensor(x.memory, 0, X).__dlpack__
        with paused(xla.stream):
            result = ac.less(x, 0.0)
    np.testing.assert_array_equal(xla.get(result), X < 0)
    with paused(stream := new_stream()):
        capsule = ac.less(*cuda.put(X), 0.0).__dlpack__(stream=stream, copy=True)
    del capsule


def test_a_deleter_that_frees_leaves_a_capture_alone(stand_in, cuda):
    (x,), address = cuda.put(X), cuda.queue.allocate(8)
    freeing = weakref.finalize(x, call, "cuMemFreeAsync", Pointer(address), None)
    with contextlib.ExitStack() as pause:
        pause.enter_context(paused(0))
        ac.less(x, 0.0)
        del x
        with Graph(new_stream()):
            pause.close()
            eventually(lambda: not freeing.alive and holding._held.watcher is None)


def test_a_failed_allocation_first_takes_back_what_is_held(stand_in, cuda):
    (x,), memory = cuda.put(X), emulator.variable(cuda.emulator, "memory")
    with pytest.MonkeyPatch.context() as patch, paused(0) as backlog:
        ac.less(x, 0.0)
        patch.setattr(memory, "value", 1)
        waits = count_of("waits")
        with pytest.raises(MemoryError, match="does not fit"):
            ac.less(x, 0.0)
        assert count_of("waits") > waits
        # Only the freeing of the first result is left.
        eventually(lambda: backlog() == 1)


def test_a_forked_child_leaves_the_parents_holds_alone(stand_in):
    xla = stand_in("xla")
    memory = weakref.ref((x := xla.put(X)).memory)

    def child():
        holding.release(wait=True)
        assert memory()

    with paused(0):
        ac.less(x, 0.0)
        del x
        assert processes.in_fork(child) == 0
