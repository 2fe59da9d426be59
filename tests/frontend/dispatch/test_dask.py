"""Dask arrays, on a cluster of processes, against NumPy on the whole arrays."""

import os

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.runtime import _native
from tests import oracle, processes
from tests.strict import fuse

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

RNG = np.random.default_rng(0)
A, B = oracle.sample(RNG, "float32", (2, 23, 37))
ROW = oracle.sample(RNG, "bfloat16", 37)
WHOLE = RNG.integers(-9, 9, (23, 37), "int32")


@pytest.fixture(scope="module", autouse=True)
def client(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("workers"),
            **options,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def lazy(array, chunks=((5, 0, 11, 7), (30, 7))):
    return da.from_array(array, chunks)


CASES = {
    "unlike chunks": (lambda ops, a, b: ops.less(a, b), A, B),
    "scalar": (lambda ops, a: ops.maximum(0.07, a), A),
    "options": (lambda ops, a, b: ops.equal(a, b, tolerance=9.0, equal_nan=True), A, B),
    "row": (lambda ops, a, b: ops.add(a, b), A, ROW),
    "outer": (lambda ops, a, b: ops.less(a, b), A[:, :1], B[:1]),
    "rank zero": (lambda ops, a, b: ops.less(a, b), A[0, 0, ...], B[0, 0, ...]),
    "empty": (lambda ops, a, b: ops.all(ops.less(a, b), axis=0), A[:0], B[0]),
    "count": (lambda ops, a, b: ops.count(ops.less(a, b)), A, B),
    "axis": (lambda ops, a: ops.count(a, axis=-1, keepdims=True), WHOLE),
    "no axes": (lambda ops, a: ops.count(a, axis=()), WHOLE),
    "any": (lambda ops, a: ops.any(ops.greater(a, 7), axis=0), WHOLE),
    "bits": (lambda ops, a, b: ops.packbits(ops.less(a, b)), A, B),
    "no bits": (lambda ops, a: ops.packbits(a), A[:0]),
    "one bit": (lambda ops, a: ops.packbits(a), A[0, 0, ...]),
    "reduced operand": (lambda ops, a: ops.less(a, ops.count(ops.less(a, -7), axis=0)), WHOLE),
    "reduced scalar": (lambda ops, a: ops.add(a, ops.count(2.5)), WHOLE),
}


@pytest.mark.parametrize("case", CASES)
def test_operators_and_fused_functions(case):
    steps, *operands = CASES[case]
    expected = np.asarray(steps(oracle, *operands))
    chunked = [lazy(each, 20 - 7 * position) for position, each in enumerate(operands)]
    for function in (lambda *x: steps(ac, *x), fuse(lambda *x: steps(ac, *x))):
        result = function(*chunked)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        oracle.assert_same(np.asarray(result.compute()), expected)


def test_empty_blocks_numpy_operands_and_tuples():
    fused = fuse(lambda a, b: (a < b, ac.count(a < ROW, axis=1), ac.packbits(a < b)))
    expected = A < B, oracle.count(oracle.less(A, ROW), axis=1), oracle.packbits(A < B)
    for got, wanted in zip(da.compute(*fused(lazy(A), B)), expected, strict=True):
        oracle.assert_same(got, wanted)


def test_verdicts():
    other = WHOLE.copy()
    other[-1, -1] += 1
    verdicts = [
        function(lazy(WHOLE), lazy(each, 9))
        for function in (ac.array_equal, ac.allclose)
        for each in (WHOLE, other)
    ]
    verdicts.append(ac.array_equal(lazy(WHOLE), lazy(WHOLE[:, :5], 9)))
    assert da.compute(*verdicts) == (True, False, True, False, False)


def test_calls_that_differ_only_in_a_scalar_stay_apart():
    ones = lazy(np.ones(4, "float32"), 2)
    results = [ac.multiply(ones, each) for each in (0.0, -0.0)]
    results += [fuse(lambda x: x * 0.0)(ones), fuse(lambda x: x * -0.0)(ones)]
    assert [np.signbit(each[0]) for each in da.compute(*results)] == [False, True] * 2


def test_diff_has_global_indices_and_the_first_of_equals():
    expected = np.arange(1, 23 * 37 + 1, dtype="float32").reshape(23, 37)
    actual = expected.copy()
    # The later block has the earlier index in C order.
    actual[9, 2] += 64
    actual[8, 33] += 64
    actual[0, 31], actual[22, 36], actual[20, 0] = 0, np.nan, np.inf
    report = ac.diff(lazy(actual), lazy(expected, ((16, 7), (30, 7))))
    assert (report.mismatches, report.nan_mismatches, report.inf_mismatches) == (5, 1, 1)
    assert (report.max_abs, report.max_abs_index) == (64, (8, 33))
    assert (report.max_rel, report.max_rel_index) == (1, (0, 31))
    assert report.to_dict() == ac.diff(actual, lazy(expected)).to_dict()
    assert report.to_dict() == ac.diff(actual, expected).to_dict()
    assert ac.diff(lazy(A[:0], 9), A[:0]).ok
    assert ac.diff(lazy(np.float32(1)[...], ()), np.float32(3)).max_abs == 2
    with pytest.raises(AssertionError, match=r"\(8, 33\)"):
        ac.assert_close({"w": lazy(actual)}, {"w": expected})


def test_workers_start_no_threads_of_their_own(client):
    def started_by(call):
        before = set(os.listdir("/proc/self/task"))
        call()
        return len(set(os.listdir("/proc/self/task")) - before)

    # Results are under 4 MiB, from which the pool of memory starts a thread.
    def outside_dask():
        x = np.ones(1 << 21, "float32")
        return started_by(lambda: ac.less(x, x))

    client.run(lambda: ac.runtime._native.set_threads(4))
    x = da.ones(1 << 23, dtype="float32", chunks=1 << 21)
    da.compute(ac.count(ac.less(x, x)), ac.packbits(x).sum())
    assert ac.diff(x, x).ok
    # A pool that had been used would have its three threads already.
    assert list(client.run(outside_dask).values()) == [3, 3]
    assert _native.limit_threads(0) == 0


def test_a_zero_divisor_raises_when_it_is_computed():
    quotient = ac.divide(1, lazy(WHOLE), rounding_mode="trunc")
    with pytest.raises(ac.DivisionByZeroError):
        quotient.compute()


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ac.ShapeError, "input1 .* input2 .* do not broadcast", lambda x: ac.less(x, x.T)),
        (ac.ShapeError, "input2 has blocks of unknown size", lambda x: ac.less(1, x[x > 0])),
        (ac.ShapeError, "diff does not broadcast", lambda x: ac.diff(x, x[0])),
        (ac.DTypeError, "string", lambda x: ac.less(x.astype("U3"), 1)),
        (ac.DTypeError, "masked", lambda x: ac.less(da.ma.masked_less(x, 0), 1)),
        (ac.DTypeError, "out= cannot take a lazy result", lambda x: ac.less(x, 1, out=A < 1)),
    ],
)
def test_bad_input_is_refused_before_anything_is_computed(error, message, call):
    with pytest.raises(error, match=message):
        call(lazy(A))


def test_arrays_made_with_query_planning_are_refused():
    pytest.importorskip("dask", minversion="2025.2", reason="this Dask plans no queries")
    code = """
        import dask.array as da, akg_compare as ac
        x = da.arange(10, chunks=3)
        for call in (ac.less, ac.fuse(lambda a, b: a < b, strict=True), ac.diff, ac.assert_close):
            try:
                call(x, x)
            except ac.DTypeError as error:
                print("query-planning" in str(error))
    """
    assert processes.run_python(code, DASK_ARRAY__QUERY_PLANNING="True").split() == ["True"] * 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_persisted", [False, True])
def test_a_median_of_a_median_takes_several_passes_on_a_cluster(is_persisted):
    blocks = (lazy(WHOLE) + 1).persist() if is_persisted else (lazy(WHOLE) + 1).rechunk(9)
    found = fuse(lambda x: ac.median(abs(x - ac.median(x))))(blocks * 2)
    assert found.compute() == 2 * np.median(abs(WHOLE - np.median(WHOLE)))
