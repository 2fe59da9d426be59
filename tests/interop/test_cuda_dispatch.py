"""Warm calls on torch's CUDA tensors stay in C, and keep the guarantees of the first call."""

import contextvars
import gc
import sys
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac
from tests import emulator, gpu_streams, oracle
from tests.strict import fuse

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 300)).astype("float32")
EDGES = np.float32([[-1], [0], [1]])
ROW = ac.Spec(("n",), "float32")
PACKAGE = str(Path(ac.__file__).parent)
STEPS = {
    "mask": lambda x, y: ac.logical_and(ac.less(x, y), ac.greater(x, 0)),
    "floats": lambda x, y: ac.subtract(x, y),
    "intermediate": lambda x, y: ac.less(x, ac.count(ac.less(x, y))),
    "selection": lambda x, y: ac.filter(x, ac.less(x, y)),
    "tuple": lambda x, y: (ac.less(x, y), ac.count(ac.greater(x, y))),
    "captured": lambda x, y: ac.less(ac.subtract(x, y), EDGES),
}
CALLS = {
    "plain": ac.less,
    "number": lambda x, _: ac.less(x, 0.5),
    "NumPy's number": lambda x, _: ac.less(x, np.float64(0.5)),
    "count": lambda x, _: ac.count(x),
    "allclose": ac.allclose,
    **{name: fuse(steps) for name, steps in STEPS.items()},
}


@pytest.fixture
def torch(open_library):
    return open_library("torch")


@pytest.fixture
def counter(cuda):
    if not cuda.emulator:
        pytest.skip("reads the emulator's counters")
    return lambda *names: [emulator.variable(cuda.emulator, name).value for name in names]


def profiled(function, *operands, **options):
    """Returns the result, and the product's Python frames."""
    frames = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            frames.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        # Any `np.seterr` of an earlier test would add a look at NumPy's error state.
        return contextvars.Context().run(function, *operands, **options), frames
    finally:
        sys.setprofile(None)


def check(torch, got, wanted):
    if isinstance(wanted, tuple):
        for pair in zip(got, wanted, strict=True):
            check(torch, *pair)
    else:
        oracle.assert_same(got if type(got) is bool else torch.get(got)[()], wanted)


@pytest.mark.parametrize("name", CALLS)
def test_no_more_python_than_for_numpy_even_on_a_new_shape(torch, name):
    function = CALLS[name]
    for _ in range(3):
        function(X, Y), function(torch.put(X), torch.put(Y))
        gpu_streams.call("cuCtxSynchronize")
    for size in (300, 211):
        wanted, on_host = profiled(function, X[:size], Y[:size])
        got, on_gpu = profiled(function, torch.put(X[:size]), torch.put(Y[:size]))
        assert on_gpu == on_host
        assert "route" not in on_gpu
        check(torch, got, wanted)


@pytest.mark.parametrize("kind", ["plain", "fused", "compiled"])
def test_out(torch, kind):
    function = fuse(lambda x, y: ac.less(x, y)) if kind == "fused" else ac.less
    function = ac.compile(function, ROW, ROW, target="cuda") if kind == "compiled" else function
    x, y, out = torch.put(X), torch.put(Y), torch.put(X > Y)
    function(y, x, out=out), function(y, x, out=out)
    version = out._version
    result, frames = profiled(function, x, y, out=out)
    assert result is out
    assert len(frames) == 1
    assert out._version > version
    check(torch, out, X < Y)


def test_a_compiled_selection(torch):
    kernel = ac.compile(STEPS["selection"], ROW, ROW, target="cuda")
    x, y = torch.put(X), torch.put(Y)
    kernel(y, x), kernel(y, x)
    for size in (300, 211):
        result, frames = profiled(kernel, x[:size], y[:size])
        assert len(frames) == 1
        check(torch, result, X[:size][(X < Y)[:size]])


def test_a_compiled_kernel_takes_new_sizes_and_strides_in_c_and_still_checks_them(torch):
    def steps(x, y):
        return ac.less(x[1:], y)

    specs = ac.Spec(("n", 5), "float32"), ac.Spec(("m", 1), "float32")
    kernel = ac.compile(fuse(steps), *specs, target="cuda")

    def run(rows, step, others=None, columns=5, written=None):
        x, y = X.reshape(-1, step)[:rows, :columns], Y[: others or rows - 1, None]
        operands = torch.put(X.reshape(-1, step))[:rows, :columns], torch.put(y.copy())
        out = written and torch.put(np.zeros((written, columns), bool))
        result, frames = profiled(kernel, *operands, out=out)
        check(torch, result, steps(x, y))
        return len(frames)

    run(20, 10), run(20, 10), run(20, 10, written=19)
    assert run(13, 15) == run(17, 12, written=16) == 1
    run(9, 10, others=1), run(2, 10)
    for wrong in {"others": 11}, {"columns": 6}, {"written": 11, "others": 11}:
        with pytest.raises(ac.ShapeError):
            run(13, 15, **wrong)


@pytest.mark.parametrize("open_library", ["stand-in"], indirect=True)
@pytest.mark.parametrize("change", ["table", "name"])
def test_a_torch_that_is_not_as_expected_goes_through_python(torch, change):
    if change == "table":
        torch.type.__dlpack_c_exchange_api__ = 1 << 40
    else:
        del torch.module._C._dynamo
    for _ in range(3):
        result, frames = profiled(ac.less, torch.put(X), torch.put(Y))
    assert "route" in frames
    check(torch, result, X < Y)


def test_an_out_that_overlaps_is_not_written_in_place(torch):
    values = torch.put(X)
    for _ in range(2):
        ac.add(values[:-1], 1.0, out=torch.put(X[1:]))
    ac.add(values[:-1], 1.0, out=values[1:])
    check(torch, values[1:], X[:-1] + 1)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_out_like_its_operand_is_copied_to_only_if_it_is_that(torch, counter, is_compiled):
    function = fuse(lambda x: ac.subtract(x, np.flip(x)))
    on_gpu = ac.compile(function, ROW, target="cuda") if is_compiled else function
    x, out = torch.put(X), torch.put(Y)
    for _ in range(3):
        (before,) = counter("launches")
        on_gpu(x, out=out)
        assert counter("launches") == [before + 1]
    on_gpu(x, out=x)
    check(torch, (out, x), (X - X[::-1],) * 2)
    on_host, values = ac.compile(function, ROW) if is_compiled else function, X.copy()
    for out in (Y.copy(), Y.copy(), values):
        oracle.assert_same(on_host(values, out=out), X - X[::-1])


def test_a_captured_array_meets_only_sizes_that_fit(torch):
    table = X[:5].copy()
    function = fuse(lambda x: ac.less(x, table))
    for put in (np.asarray, torch.put):
        for _ in range(3):
            function(put(Y[:5]))
        with pytest.raises(ac.ShapeError):
            function(put(Y[:6]))
    table[:] = 9
    check(torch, function(torch.put(Y[:5])), Y[:5] < 9)


@pytest.mark.parametrize("name", ["plain", "intermediate", "selection", "captured"])
def test_what_a_warm_call_asks_of_the_driver(torch, counter, name):
    x, y = torch.put(X), torch.put(Y)
    CALLS[name](x, y), CALLS[name](x, y)
    names = "capture_queries", "allocated", "waits", "copies"
    before, reads = counter(*names), int(name == "selection")
    CALLS[name](x, y)
    assert np.subtract(counter(*names), before).tolist() == [1, 0, reads, reads]


def test_operands_of_another_stream_outlast_a_warm_call(torch, counter):
    operands = [torch.put(X), torch.put(Y)]
    ac.less(*operands), ac.less(*operands)
    with torch.busy_stream():
        ac.less(*operands), ac.less(*operands)
        result = ac.less(operands.pop(0), operands.pop())
    check(torch, result, X < Y)


def test_a_storage_that_is_freed_and_grown_in_place_is_marked_again(torch, counter):
    x = torch.put(X)
    with torch.busy_stream() as stream:
        ac.less(x, 0.0), ac.less(x, 0.0)
        # As `resize_(0)` and back does: the storage, its address and its size are all the same.
        del x.memory.streams[1:]
        assert "route" not in profiled(ac.less, x, 0.0)[1]
    assert stream in x.memory.streams


def test_a_list_outlasts_its_copy_when_the_call_is_refused(library, counter):
    x = library.put(X)
    with library.busy_stream():
        with pytest.raises(ac.ShapeError):
            ac.less(x, [0.5] * 600)
        gc.collect()
    assert not emulator.start().emulated_take_fault()


def test_intermediates_in_a_graph_are_torchs(torch, counter):
    x, y, function = torch.put(X), torch.put(Y), CALLS["intermediate"]
    function(y, x), function(y, x)
    with torch.capture() as graph:
        result, frames = profiled(function, x, y)
    assert "route" not in frames
    function(y, x)
    graph.replay()
    check(torch, result, STEPS["intermediate"](X, Y))
    graph.reset()


def test_a_result_is_made_on_its_operands_device(torch, counter):
    x, y = torch.put(X), torch.put(Y)
    ac.less(x, y), ac.less(x, y)
    torch.current_device = 1
    result, frames = profiled(ac.less, x, y)
    assert len(frames) == 1
    check(torch, result, X < Y)


def test_a_list_is_copied_once_and_never_waited_for(library, counter):
    x, limits = library.put(X), RNG.normal(size=300).tolist()
    long, wide = [0.5] * 600, library.put(np.r_[X, Y])
    ac.less(x, [*Y])
    before = counter("waits", "copies")
    with library.busy_stream():
        first, second = ac.less(x, limits), ac.less(wide, long)
        with library.on_stream(0):
            third = ac.greater(x, limits)
    assert counter("waits", "copies") == [before[0], before[1] + 2]
    wanted = np.less(X, limits), np.r_[X, Y] < 0.5, np.greater(X, limits)
    check(library, (first, second, third), wanted)


def test_a_fused_call_on_cpu_tensors_follows_torchs_settings():
    torch = pytest.importorskip("torch")
    half, x = fuse(lambda x: x / 2), torch.arange(4)
    half(x), half(x), half(x.numpy())
    result, frames = profiled(half, x)
    assert (result.dtype, frames) == (torch.float32, ["__call__"])
    assert half(x.numpy()).dtype == np.float64
    torch.set_default_dtype(torch.float64)
    try:
        assert half(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
