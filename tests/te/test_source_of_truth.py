"""What an array's kernel computes comes from the TE stages: spoil one, and the answer follows."""

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.runtime import worker
from tests.oracle import assert_same

X = np.random.default_rng(0).random((37, 301), "float32")


@pytest.fixture
def spoil(backend, own_home, monkeypatch):
    def plant(name):
        call = worker.call
        monkeypatch.setattr(worker, "call", lambda *r: call("tests.te.spoilers:answer", name, *r))

    return plant


def test_the_broadcast_index(backend, spoil):
    spoil("broadcast index")
    # The operand is the first column, and the spoilt index reads the second.
    assert_same(backend.run(lambda x, column: ac.less(x, column), X, X[:, :1]), X[:, 1:2] > X)


def test_the_select(backend, spoil):
    spoil("select")
    assert_same(backend.run(ac.less_equal, X, 0.25), X >= 0.25)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_reducer(backend, spoil, axis):
    spoil("reducer")
    assert_same(backend.run(ac.count, X < 0.5, axis), np.sum(X < 0.5, axis) % 2)


def test_the_tie_of_argmax(backend, spoil):
    spoil("argmax")
    actual = np.zeros(1000, "float32")
    actual[[3, 500, 997]] = 1
    assert backend.run(ac.diff, actual, np.zeros_like(actual)).max_abs_index == (997,)


def test_the_order_of_packed_bits(backend, spoil):
    spoil("bit order")
    assert_same(backend.run(ac.packbits, X < 0.5), np.packbits(X < 0.5, bitorder="big"))


def test_the_end_of_a_sum(backend, spoil):
    spoil("fold")
    assert_same(backend.run(ac.sum, X, 1), 2 * X.sum(1, "float64").astype("float32"))


def test_the_routine_of_a_lookup(backend, spoil):
    spoil("lookup")
    edges = np.sort(X[0])
    assert_same(backend.run(ac.searchsorted, edges, X), np.searchsorted(edges, X, "right"))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
class TestTheStagesOfAGpu:
    def test_the_bit_that_marks_an_element(self, backend, spoil):
        spoil("mark")
        assert_same(backend.run(ac.filter, X, X < 0.5), X[X >= 0.5])

    def test_the_running_count(self, backend, spoil):
        spoil("count")
        assert_same(backend.run(ac.fuse(lambda x: np.cumsum(x < 0.5)), X), 2 * np.cumsum(X < 0.5))

    def test_the_merge_of_a_scan(self, backend, spoil):
        spoil("merge")
        x = X.view("int32").astype("int64")
        found = backend.run(ac.fuse(lambda x: np.cumsum(x, 0)), x)
        assert_same(found, np.bitwise_xor.accumulate(x))

    def test_the_merge_of_a_scatter(self, backend, spoil):
        def update(ufunc, x):
            ufunc.at(totals := np.zeros(7, "int32"), x % 7, x)
            return totals

        spoil("merge")
        found = backend.run(ac.fuse(lambda x: update(np.add, x)), X.view("int32"))
        assert_same(found, update(np.bitwise_xor, X.view("int32")))
