"""The element at a rank, against sorting."""

import functools
import itertools
import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import akg_compare as ac
from akg_compare import dtypes
from akg_compare.ir import ranks
from akg_compare.ir.nodes import in_order
from akg_compare.ir.operands import argument
from akg_compare.ir.ops import Op
from akg_compare.ir.plan import ranking
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import worker
from tests.oracle import assert_same
from tests.plans import steps_of
from tests.ranks import at_ranks, by_sorting, listed
from tests.strict import fuse

slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@functools.cache
def along(*axes):
    return fuse(lambda x, wanted: at_ranks(x, wanted, axes))


@pytest.mark.parametrize("axes", [(2,), slow((0,)), slow((1,)), slow((0, 2)), slow((0, 1, 2))])
def test_ranks_that_differ_by_line(backend, axes):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, 6, 7), "float32")
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    wanted = rng.integers(-2, x.size // np.prod(shape) + 2, (3, *shape))
    assert_same(backend.run(along(*axes), x, wanted), by_sorting(x, wanted, axes))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bool", *dtypes.INTEGERS, *dtypes.FLOATS])
def test_any_bits_of_every_dtype(backend, dtype):
    own = np.dtype(dtypes.to_numpy(dtype))
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, 300 * own.itemsize)
    x = bits.astype("uint8").view(own)
    wide = x.astype("float64" if dtype in dtypes.FLOATS else own)
    wanted = listed(range(300), x)
    found = backend.run(along(0), x, wanted)
    assert found.dtype == own
    np.testing.assert_array_equal(found.astype(wide.dtype), by_sorting(wide, wanted, (0,)))


ORDERS = {
    "random": lambda n, rng: rng.standard_normal(n),
    "sorted": lambda n, rng: np.arange(n) - n // 3,
    "reversed": lambda n, rng: -np.arange(n),
    "constant": lambda n, rng: np.full(n, 3),
    "periodic": lambda n, rng: np.arange(n) % 1024,
    "three values": lambda n, rng: rng.integers(-1, 2, n),
    "organ pipe": lambda n, rng: np.abs(np.arange(n) - n // 2),
    "crowded": lambda n, rng: np.where(rng.random(n) < 0.9, 1 + rng.random(n) * 1e-5, -1e30),
    "ends": lambda n, rng: rng.choice([-np.inf, np.nan, np.inf, 0], n),
}
SHARES = {
    "median": [1, 0.5, 0.5001],
    "tails": [0.98, 0.02, 0],
    "last": [1, 1],
    "percentiles": np.linspace(0, 1, 101),
}


def check(function, x, axes, shares):
    length = np.prod([x.shape[axis] for axis in axes])
    wanted = listed(np.multiply(shares, length - 1), x)
    assert_same(function(x, wanted), by_sorting(x, wanted, axes))


def cases(size, dtype):
    """Yield every order of the data with every list of ranks."""
    for make in ORDERS.values():
        with np.errstate(invalid="ignore", over="ignore"):
            x = make(size, np.random.default_rng(size)).astype(dtype)
        yield from ((x, shares) for shares in SHARES.values())


@pytest.mark.parametrize("dtype", ["float32", slow("float64"), slow("int16"), slow("uint8")])
@pytest.mark.parametrize("size", [slow(1), 31, 33, 1000, 9000, 140_001, slow(3_000_017)])
def test_one_line_in_any_order(dtype, size):
    for x, shares in cases(size, dtype):
        check(along(0), x, (0,), shares)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        slow((7, 9001), (1,)),
        ((9001, 19), (0,)),
        slow((3, 200_000), (1,)),
        slow((150_000, 3), (0,)),
        slow((70_000, 21), (0,)),
        slow((50, 3, 1000), (0,)),
        slow((40, 5, 300), (0, 2)),
        slow((5, 4000, 19), (1,)),
    ],
)
def test_many_lines(shape, axes):
    for x, shares in cases(np.prod(shape), "float32"):
        check(along(*axes), x.reshape(shape), axes, shares)


@pytest.mark.exhaustive
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_any_layout(axes):
    x = np.random.default_rng(0).standard_normal((700, 600), "float32")
    for view in (x.T, x[::-1, ::-1], x[:, ::2], x[:, 5:8], np.broadcast_to(x[0], x.shape)):
        check(along(*axes), view, axes, SHARES["median"])


def test_more_ranks_than_one_search_takes():
    x = np.random.default_rng(0).standard_normal(50_000, "float32")
    check(along(0), x, (0,), np.random.default_rng(1).random(2500))


@pytest.mark.parametrize("count", [1025, 2500, 20_000, 100_000])
@pytest.mark.parametrize("length", [1 << 20, 1 << 24, 1 << 28])
def test_many_ranks_of_a_long_line_are_shared_among_tasks(length, count):
    operands = View.dense("float32", (length,)), View.dense("int64", (count, 1))
    step, *_ = steps_of(along(0), *operands)
    launches = ranking.launches(step, 1 << 16, 1, extents := [])
    assert max(tasks for _, tasks, _ in itertools.islice(launches, 3)) >= 16
    assert extents[0].nbytes < max(length * 4 / 10, 8.01 * 2**20)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_many_ranks_of_a_long_line(dtype):
    for x, _ in itertools.islice(cases(3_000_017, dtype), None, None, len(SHARES)):
        check(along(0), x, (0,), np.linspace(0, 1, 2500))


@pytest.mark.exhaustive
def test_memory_is_under_a_tenth_of_the_keys():
    shapes = {(1 << 28,): 0, (3, 1 << 26): 1, (1 << 22, 64): 0, (1 << 12, 1 << 16): 1}
    for shape, axis in shapes.items():
        (step, *_) = steps_of(functools.partial(ac.median, axis=axis), View.dense("int16", shape))
        list(ranking.launches(step, 1 << 16, 1, extents := []))
        assert extents[0].nbytes < np.prod(shape) * 2 / 10


@pytest.mark.exhaustive
@pytest.mark.parametrize("shares", ["median", "percentiles"])
def test_data_that_changes_during_a_call(shares):
    """The answer is then any key, but the call ends, and the next one is right."""
    pure = [make(1 << 20, np.random.default_rng(0)).astype("float32") for make in ORDERS.values()]
    x, is_done = pure[0].copy(), threading.Event()

    def change():
        for each in itertools.takewhile(lambda _: not is_done.is_set(), itertools.cycle(pure)):
            x[:] = each

    wanted = listed(np.multiply(SHARES[shares], x.size - 1), x)
    along(0)(x, wanted)
    with ThreadPoolExecutor() as pool:
        pool.submit(change)
        try:
            for _ in range(200):
                assert along(0)(x, wanted).shape == wanted.shape
        finally:
            is_done.set()
    check(along(0), x, (0,), SHARES[shares])


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 level")
@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
def test_an_export_for_the_lowest_level(dtype, tmp_path):
    specs = ac.Spec(("lines", "n"), dtype), ac.Spec(("ranks", 1, 1), "int64")
    kernel = ac.load(ac.compile(along(1), *specs, target="x86-64-v2").export(tmp_path))
    for shape in ((1, 1), (50, 70), (2, 150_000)):
        for x, shares in cases(np.prod(shape), dtype):
            check(kernel, x.reshape(shape), (1,), shares)


@pytest.mark.parametrize("dtype", ["float32", slow("float64"), slow("int8")])
def test_brackets_that_miss_and_pivots_that_halve_the_range(dtype):
    """With no margin nearly every bracket misses, so the histograms give the answers."""
    specs = ac.Spec(("n",), dtype), ac.Spec(("ranks", 1), "int64")
    kernel = ac.compile(along(0), *specs, schedule={"margin": 0, "pivots": 0, "copied_up_to": 0})
    for size in (5, 2000, 140_001):
        for x, shares in cases(size, dtype):
            check(kernel, x, (0,), shares)


@pytest.mark.parametrize("size", range(2, 17))
def test_a_network_sorts_every_list_of_bits(size):
    """So it sorts any list."""
    bits = np.arange(1 << size) >> np.arange(size)[:, None] & 1
    values = {argument(at, ("int8", 0)): row.astype("int8") for at, row in enumerate(bits)}
    ordered = ranks.by_network([*values])
    for node in in_order(ordered):
        if node not in values:
            rule = np.minimum if node.op is Op.MINIMUM else np.maximum
            values[node] = rule(*map(values.get, node.operands))
    np.testing.assert_array_equal([values[each] for each in ordered], np.sort(bits, 0))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 4001), 0), slow((12, 40, 41), 0), slow((3001, 9), 1), slow((20, 32, 30), 1)],
)
def test_a_short_axis_with_ranks_that_differ_by_pixel(backend, shape, axis):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(shape) < 0.1, np.nan, rng.integers(-9, 9, shape)).astype("float32")
    wanted = rng.integers(-2, shape[axis] + 2, (2, *x.sum(axis, keepdims=True).shape))
    (step,) = steps_of(along(axis), x, wanted, on_gpu=backend.name == "cuda")
    assert not step.work.reductions
    assert_same(backend.run(along(axis), x, wanted), by_sorting(x, wanted, (axis,)))


def deviation(x):
    return np.median(np.abs(x - np.median(x, 0, keepdims=True)), 0)


def quartiles(x):
    return np.percentile(x, 75) - np.percentile(x, 25)


@pytest.mark.parametrize(
    ("function", "shape", "passes"),
    [
        slow(lambda x: np.nanmedian(x, 0), (12, 2000), 1),
        slow(lambda x: x > np.median(x, 0), (12, 2000), 2),
        slow(lambda x: np.percentile(x, [10, 50, 95], 0), (12, 2000), 1),
        slow(deviation, (7, 3000), 2),
        slow(deviation, (20_000,), 2),
        (quartiles, (20_000,), 1),
    ],
)
def test_the_passes_over_the_data(function, shape, passes):
    x = np.random.default_rng(0).standard_normal(shape, "float32")
    steps = steps_of(function, x)
    assert sum(0 in step.work.inputs for step in steps) == passes
    assert_same(fuse(function)(x), function(x))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
def test_the_vectors_of_avx512_on_any_cpu(dtype, own_home, monkeypatch):
    call = worker.call
    monkeypatch.setattr(worker, "call", lambda *r: call("tests.te.spoilers:answer", "wide", *r))
    for size in (70, 140_001):
        for x, shares in cases(size, dtype):
            check(along(0), x, (0,), shares)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
def test_a_stage_on_te_tensors(dtype):
    import tvm

    from akg_compare.schedules import schedule

    lines, length = (tvm.te.var(name, "int64") for name in ("lines", "length"))
    given = tvm.te.placeholder((lines, length), dtype), tvm.te.placeholder((3, 1, 1), "int64")
    function = tvm.te.create_prim_func([*given, along(1)(*given)])
    x = np.random.default_rng(0).integers(-(2**40), 2**40, (5, 1000)).astype(dtype)
    wanted = listed([1000, -1, 321], x)
    arrays = [*map(tvm.runtime.tensor, (x, wanted, np.zeros((3, 5, 1), dtype)))]
    tvm.tirx.build(schedule(function, "cpu"), "llvm")(*arrays)
    assert_same(arrays[-1].numpy(), by_sorting(x, wanted, (1,)))
    assert_same(ac.compile(function)(x, wanted), by_sorting(x, wanted, (1,)))
