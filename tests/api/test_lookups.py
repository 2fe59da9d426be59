"""`isin`, `searchsorted` and `bincount`."""

import itertools

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.frontend import signatures
from akg_compare.ir.plan import passes
from tests import job_oracle, oracle, processes, views
from tests.oracle import assert_same
from tests.strict import fuse

RNG = np.random.default_rng(0)
PAIRS = [(each, each) for each in ("bool", "int8", "uint32", "int64", "float16", "float32")]
PAIRS += [("int64", "uint64"), ("uint64", "int64"), ("int64", "float64"), ("uint8", "int64")]
PAIRS += [("float32", "float64"), ("float64", "bfloat16"), ("float8_e5m2", "int32")]


@pytest.mark.parametrize(
    ("dtype", "other"),
    [*PAIRS, ("complex64", "float64"), ("int16", "complex64"), ("complex128", "complex64")],
)
def test_isin_is_equal_for_some_value(backend, dtype, other):
    x = oracle.sample(RNG, dtype, 1003)
    small = oracle.astype(RNG.integers(0, 100, 40), other)
    # None, a list, a bitmap where the dtype allows, and a hashed table.
    for values in (small[:0], oracle.special(other)[::5], small, oracle.special(other)[1:]):
        assert_same(backend.run(ac.isin, x, values), job_oracle.isin(x, values), len(values))


@pytest.mark.parametrize("span", [50, 10**6, 2**40])
def test_large_sets_and_sets_of_any_shape(backend, span):
    x = RNG.integers(-span, span, (301, 211))
    values = views.scrambled(RNG, RNG.choice(x.ravel(), (70, 301)))
    with processes.threads(3):
        assert_same(backend.run(ac.isin, x.T, values, invert=True), ~np.isin(x.T, values))


def test_values_are_first_an_array(backend):
    x = np.float32([0.1, 0.5, np.nan, -0.0])
    assert backend.run(ac.isin, x, [0.1, 0.5, np.nan, 0]).tolist() == [False, True, False, True]
    assert not backend.run(ac.isin, x, [np.nan] * 40).any()
    assert ac.isin(x, {0.5}).tolist() == ac.isin(x, 0.5).tolist() == [False, True, False, False]
    assert ac.isin(3, range(5))


def test_a_list_goes_to_the_gpu(cuda):
    (x,) = cuda.put(np.arange(5))
    for found in (ac.isin(x, [1, 3]), fuse(lambda x: ac.isin(x, [1, 3]))(x)):
        assert cuda.get(found).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize(("dtype", "other"), PAIRS)
def test_searchsorted(backend, dtype, other):
    x, side = oracle.sample(RNG, dtype, 1003), ["left", "right"][len(dtype + other) % 2]
    for count in (0, 1, 17, 49, 1000):
        edges = oracle.sample(RNG, other, count)
        edges = edges[np.argsort(oracle._wide(edges))]
        expected = job_oracle.searchsorted(edges, x, side)
        assert_same(backend.run(ac.searchsorted, edges, x, side), expected, count)


@pytest.mark.parametrize("side", ["left", "right"])
def test_nan_sorts_last_and_edges_may_have_any_stride(side):
    x = oracle.special("float64")
    for edges in (np.sort(x)[::3], np.sort(np.tile(x, 3))[::-1].copy()[::-1]):
        assert_same(ac.searchsorted(edges, x, side), np.searchsorted(edges, x, side))
    assert ac.searchsorted(np.float32([0.1]), 0.1, side) == 0


def test_edges_that_are_not_sorted_give_some_index(backend):
    for count in (9, 999):
        edges, x = oracle.sample(RNG, "float32", count), oracle.sample(RNG, "float32", 1003)
        found = backend.run(ac.searchsorted, edges, x)
        assert 0 <= found.min() <= found.max() <= count


def test_out_may_be_the_edges():
    edges, x = np.arange(5000) * 2, np.arange(5000)[::-1].copy()
    expected = np.searchsorted(edges, x)
    assert_same(fuse(lambda e, x: ac.searchsorted(e, x))(edges, x, out=edges), expected)


def test_other_sets_and_edges_need_no_other_kernel(compiles):
    x = RNG.integers(0, 10**9, 5000)
    for count in (3, 40, 3000):
        for values in (np.sort(x[:count]), np.arange(count)):
            assert_same(ac.isin(x, values), np.isin(x, values))
            assert_same(ac.searchsorted(values, x), np.searchsorted(values, x))
    assert len(compiles) == 4


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int32", "uint32", "uint64"])
def test_bincount(backend, dtype):
    for bins in (1, 21, 3000, 70_000, 300_000):
        x = (RNG.integers(0, bins, 150_001) % (2**15 if dtype == "int16" else bins)).astype(dtype)
        with processes.threads(3):
            assert_same(backend.run(ac.bincount, x), job_oracle.bincount(x), bins)


def test_bins_that_threads_share():
    x = RNG.integers(0, 70_000, 6_000_000, dtype="int32")
    with processes.threads(3):
        assert_same(ac.bincount(x), np.bincount(x))


def test_many_elements_are_counted_on_a_guess_of_the_length():
    def counts(x, least):
        return ac.bincount(x, least, x >= 0)

    fused, few = fuse(counts), RNG.integers(-1, 441, 1_100_003, dtype="int32")
    call = signatures.trace(counts, (few, 0), {})
    first = passes.split(call.program, [few.shape, ()]).passes[0]
    assert {sink.reduction for sink in first.expression.sinks} == {"_lowest", "_highest", "_bins"}
    # One index, early or late, ends the copies of few bins, or is past the guess.
    for at, most in itertools.product((0, -1), (0, 1023, 1024, 4095, 4096, 2**16, 2**20)):
        x = few.copy()
        x[at] = most
        for threads, least in ((1, 0), (3, 0), (3, 4096), (1, 4097)):
            with processes.threads(threads):
                assert_same(fused(x, least), np.bincount(x[x >= 0], minlength=least))
    with pytest.raises(ac.BinError, match="negative value"):
        ac.bincount(few)


def test_minlength_where_and_nothing_to_count(backend):
    x = np.asfortranarray(RNG.integers(-1, 9, (301, 211)))
    for minlength, mask in ((0, x >= 0), (30, x > 3), (0, x > 9), (4, x > 9)):
        expected = job_oracle.bincount(x, minlength, mask)
        assert_same(backend.run(ac.bincount, x, minlength, mask), expected)
    assert backend.run(ac.bincount, x[:0], 2).tolist() == [0, 0]


def test_bad_bins(backend):
    for x, words in ((-1, "negative value"), (2**30, "limit"), (2**63 - 1, "limit")):
        with pytest.raises(ac.BinError, match=f"{words}.*x of shape"):
            backend.run(ac.bincount, np.array([1, x]))
    for minlength in (-1, 2**30 + 1):
        with pytest.raises(ValueError, match="bincount"):
            backend.run(ac.bincount, np.array([1, 2]), minlength)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ac.bincount(x), ac.DTypeError, "x is float64"),
        (lambda x: ac.bincount([1], 2.0), ac.DTypeError, "minlength"),
        (lambda x: ac.searchsorted(x, 1), ac.ShapeError, "edges has 2 axes"),
        (lambda x: ac.searchsorted([1], x, "middle"), ac.OptionError, "side is 'middle'"),
        (lambda x: ac.searchsorted([1], x * 1j), ac.DTypeError, "x is complex"),
        (lambda x: ac.isin(x, ["a"]), ac.DTypeError, "values"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(np.ones((2, 3)))
