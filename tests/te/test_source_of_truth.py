"""What an array's kernel computes comes from the TE stages: spoil one, and the answer follows."""

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.ir.reductions import Form
from akg_compare.runtime import targets, worker
from tests.oracle import assert_same
from tests.plans import steps_of
from tests.ranks import at_ranks
from tests.strict import fuse

X = np.random.default_rng(0).random((37, 301), "float32")


@pytest.fixture
def spoil(backend, own_home, monkeypatch):
    def plant(name):
        call = worker.call
        monkeypatch.setattr(worker, "call", lambda *r: call("tests.te.spoilers:answer", name, *r))

    return plant


def scatter(x):
    np.add.at(totals := np.zeros(7, "int32"), x % 7, x)
    return totals


KEYS = (X * 100).astype("int32")
# For each form of extern stage: the targets that have it, and a function whose kernels do.
EXTERNS = {
    Form.RANKS: ("cpu", lambda x: ac.filter(x, x < 50)),
    Form.SELECTION: ("cpu cuda", lambda x: ac.filter(x, x < 50)),
    Form.BINS: ("cpu cuda", lambda x: ac.bincount(x.reshape(-1))),
    Form.SET: ("cpu cuda", lambda x: ac.isin(x, x[0])),
    Form.ORDERED: ("cpu", scatter),
    Form.RANKED: ("cpu cuda", lambda x: at_ranks(x, x[:2, :1, None].astype("int64"), (1,))),
    Form.RUNS: ("cpu cuda", lambda x: ac.topk(x, 2)),
    Form.MARKS: ("cuda", lambda x: ac.filter(x, x < 50)),
    Form.RUNNING_COUNT: ("cuda", lambda x: np.cumsum(x < 50)),
    Form.SCAN: ("cpu cuda", lambda x: np.cumsum(x, 0)),
    Form.ATOMIC: ("cuda", scatter),
}
CASES = [(form, kind) for form, (kinds, _) in EXTERNS.items() for kind in kinds.split()]
# The other forms are `te.compute` stages, and these tests spoil them.
COMPUTES = {
    Form.TOTALS: "test_the_reducer",
    Form.BITS: "test_the_order_of_packed_bits",
    Form.PLACE: "test_the_tie_of_argmax",
}


def test_every_form_of_stage_has_a_spoiler():
    assert EXTERNS.keys() | COMPUTES.keys() == set(Form)
    assert set(COMPUTES.values()) <= globals().keys()


@pytest.mark.parametrize(("form", "backend"), CASES, indirect=["backend"])
def test_an_emptied_stage_is_refused(backend, spoil, form):
    spoil(f"empty {form.name}")
    with pytest.raises(ac.TargetError, match="lowering implements"):
        backend.run(fuse(EXTERNS[form][1]), KEYS)


@pytest.mark.parametrize(("form", "kind"), CASES)
def test_every_statement_of_an_extern_stage_counts(form, kind):
    """With any one store changed, the kernel is refused or its code changes."""
    steps = steps_of(EXTERNS[form][1], KEYS, on_gpu=kind == "cuda")
    target = targets.named("sm_90" if kind == "cuda" else "x86-64-v3")
    signatures = [step.signature for step in steps]
    stores, ignored = worker.call("tests.te.spoilers:ignored_stores", form, signatures, target)
    assert stores
    assert not ignored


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


def test_the_merge_of_a_scan(backend, spoil):
    spoil("merge")
    x = X.view("int32").astype("int64")
    found = backend.run(fuse(lambda x: np.cumsum(x, 0)), x)
    assert_same(found, np.bitwise_xor.accumulate(x))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
class TestTheStagesOfAGpu:
    def test_the_bit_that_marks_an_element(self, backend, spoil):
        spoil("mark")
        assert_same(backend.run(ac.filter, X, X < 0.5), X[X >= 0.5])

    def test_the_running_count(self, backend, spoil):
        spoil("count")
        assert_same(backend.run(fuse(lambda x: np.cumsum(x < 0.5)), X), 2 * np.cumsum(X < 0.5))

    def test_the_merge_of_a_scatter(self, backend, spoil):
        def update(ufunc, x):
            ufunc.at(totals := np.zeros(7, "int32"), x % 7, x)
            return totals

        spoil("merge")
        found = backend.run(fuse(lambda x: update(np.add, x)), X.view("int32"))
        assert_same(found, update(np.bitwise_xor, X.view("int32")))
