"""A length that the data decides is found before any pass takes it, on every call."""

import numpy as np
import pytest

import akg_compare as ac
from tests.frontend.unchanged import assert_unchanged
from tests.oracle import assert_same
from tests.strict import fuse


def _over_its_width(x, m):
    t = m[:, x > 0]
    return t / t.shape[1]


def _put_into_indices(x, m):
    at = np.argwhere(x > 0)
    at[:1] = -1
    np.put(at, np.flatnonzero(x[x > 0] > 3), 9)
    return at


USES = {
    "ones": lambda x, m: np.ones(len(x[x > 0])).sum(),
    "arange": lambda x, m: np.arange(len(x[x > 0])).sum() + np.zeros_like(x[x > 2], int).size,
    "width": _over_its_width,
    "put": _put_into_indices,
    "bins": lambda x, m: np.full(len(np.bincount(x.clip(0))), 2).sum(),
}


def calls():
    for size, kept in ((8, 3), (8, 5), (9, 1), (8, 7), (8, 0), (3000, 2500), (8, 2)):
        x = np.where(np.arange(size) < kept, np.arange(size) + 1, -1)
        yield x, np.arange(2.0 * size).reshape(2, size)


@pytest.mark.parametrize("name", USES)
def test_each_call_has_its_own_length(backend, name):
    fused = fuse(USES[name])
    for operands in calls():
        assert_same(backend.run(fused, *operands), USES[name](*operands))


@pytest.mark.parametrize("name", ["ones", "width"])
def test_an_export_finds_its_length_first(name, tmp_path):
    specs = ac.Spec(("n",), "int64"), ac.Spec((2, "n"), "float64")
    kernel = ac.load(ac.compile(fuse(USES[name]), *specs).export(tmp_path))
    for operands in calls():
        assert_same(kernel(*operands), USES[name](*operands))


def test_a_length_must_broadcast_though_no_element_is_read():
    fused = fuse(lambda x, y: np.ones_like(x[x > 0]) + y)
    assert_same(fused(np.array([1, -1, 2]), np.arange(2)), np.array([1, 2]))
    with pytest.raises(ac.ShapeError, match="another length"):
        fused(np.array([1, 1, 2]), np.arange(2))


def test_a_size_past_int64_is_not_cut():
    fused = fuse(lambda x: x[:1] + x.size * x.size * x.size * x.size)
    compiled = ac.compile(fused, ac.Spec(("n",), "int64"))
    for function in (fused, compiled):
        assert function(np.zeros(55_000, int)) == 55_000**4
        with pytest.raises(ac.ScalarOverflowError):
            function(np.zeros(56_000, int))
    with pytest.raises(ac.ScalarOverflowError):
        fused(np.broadcast_to(0, 2**40))


def test_a_reshape_takes_only_its_own_arrays_length():
    x, m = np.array([1, -1, 2]), np.ones((3, 4))
    assert fuse(lambda x, m: m[x > 0].reshape(len(x[x > 0]), 2, -1))(x, m).shape == (2, 2, 2)
    with pytest.raises(ac.TraceError, match="the array's own"):
        fuse(lambda x, m: m.reshape(len(x[x > 0]), -1))(x, m)


def test_a_mask_that_is_only_counted_must_fit():
    fused = fuse(lambda x, y: len(x[y > 0]))
    assert fused(np.ones((3, 2)), np.ones(3)) == 3
    with pytest.raises(ac.ShapeError, match="mask"):
        fused(np.ones((3, 2)), np.ones(4))


@pytest.mark.parametrize("last", [lambda s: s, np.sum])
def test_the_maximum_of_no_rows_raises_though_no_row_takes_it(last):
    fused = fuse(lambda x: last(x[x > 0] - x[x > 0].max()))
    assert_same(fused(np.array([1, -1, 3])), last(np.array([-2, 0])))
    with pytest.raises(ac.ShapeError):
        fused(np.array([-1, -1, -3]))


def test_a_reshape_checks_another_arrays_length():
    def function(x, m):
        rows = m.reshape(2, len(x[x > 0]))
        rows[0] += 1
        return rows * 2

    fused = fuse(function)
    assert_unchanged(function, np.array([1, -1, 2]), np.arange(4), fused=fused)
    for x in ([1, 1, 2], [1, 0, 0], [0, 0, 0]):
        with pytest.raises(ac.ShapeError):
            fused(np.array(x), np.arange(4))
