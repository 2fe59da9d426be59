"""`filter` and the index functions, and the steps that follow a selection."""

import re
import threading
from unittest import mock

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.runtime import targets, worker
from tests import oracle, plans, processes, views
from tests.job_oracle import assert_agrees
from tests.jobs import followed, stored_on_the_way
from tests.oracle import assert_same
from tests.strict import fuse

RNG = np.random.default_rng(0)


def patchy(shape):
    """Returns a mask with stretches that are full, dense, sparse and empty."""
    size = int(np.prod(shape))
    share = np.resize(np.repeat([0.5, 1, 0.02, 0, 0.9, 0.2], 9001), size)
    return np.asarray((RNG.random(size) < share).reshape(shape))


def columns(ops, mask, *values):
    return {str(each.dtype): ops.filter(each, mask) for each in values}


def indices(ops, values, mask):
    return {
        "filter": ops.filter(values, mask),
        "flatnonzero": ops.flatnonzero(mask),
        "argwhere": ops.argwhere(mask),
    }


@pytest.mark.parametrize("dtypes", [oracle.NUMBERS[:-2] + oracle.FLOAT8, oracle.COMPLEX])
def test_every_dtype_keeps_its_bits(backend, dtypes):
    for size in (0, 1, 63, 2048, 100_003):
        values = [oracle.sample(RNG, dtype, size) for dtype in dtypes]
        with processes.threads(3):
            assert_agrees(backend.run, columns, patchy(size), *values, note=size)


@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((), 0),
        ((5,), 0),
        ((1, 1, 9), 2),
        ((30_001, 3), 1),
        ((30_001, 3), 2),
        ((301, 257), 1),
        ((301, 257), 2),
        ((37, 41, 5, 7), 2),
        ((40, 0), 1),
    ],
)
def test_rows_stay_whole_and_in_c_order(backend, shape, rank):
    values = np.asarray(oracle.sample(RNG, "float32", shape))
    mask = patchy(shape[:rank]) | (np.prod(shape[:rank]) == 1)
    assert_agrees(backend.run, indices, values, np.asarray(mask))
    if values.size > 9:
        scrambled = views.scrambled(RNG, values), np.asfortranarray(mask)
        with processes.threads(5):
            assert_agrees(backend.run, indices, *scrambled)


def test_nonzero_takes_any_dtype(backend):
    x = np.where(patchy((19, 23, 101)), oracle.sample(RNG, "float32", (19, 23, 101)), 0)
    found = backend.run(ac.nonzero, x)
    assert isinstance(found, tuple)
    assert_same(np.stack(found), np.stack(np.nonzero(x)))


def test_one_plan_serves_many_lengths(compiles):
    for size in (*range(2, 70), *range(4090, 4100), *range(70_000, 70_009)):
        x, mask = RNG.random(size), RNG.random(size) < 0.7
        assert_same(ac.filter(x, mask), x[mask])
    assert len(compiles) == 3


@pytest.mark.skipif(targets.host().machine != "x86_64", reason="needs an x86 CPU")
def test_rows_are_copied_without_gathers():
    x, mask = RNG.random(99, "float32"), patchy(99)
    assert "vgather" not in ac.compile(ac.filter, x, mask, target="x86-64-v4").source("asm")


def test_every_way_to_compress():
    """AVX-512's instruction is given to LLVM for this CPU, which then spells it out."""
    host, values = targets.host(), [RNG.integers(0, 99, 70_001).astype(n) for n in "BHfd"]
    function, mask = lambda mask, *x: tuple(ac.filter(each, mask) for each in x), patchy(70_001)
    if host.machine != "x86_64":
        pytest.skip("needs an x86 CPU")
    wide = ac.compile(function, mask, *values, target="x86-64-v4").source("asm")
    assert re.search(r"v\w*compress\w+\s+%zmm\d+, %zmm", wide)
    assert "vperm" in ac.compile(function, mask, *values, target="x86-64-v3").source("asm")
    kernels = [ac.compile(function, mask, *values, target="x86-64")]
    ask = worker.call
    with mock.patch.object(worker, "call", lambda *r: ask("tests.te.spoilers:answer", "wide", *r)):
        kernels.append(ac.compile(function, mask, *values, schedule={"dense_from": 64}))
    for kernel in kernels:
        for found, each in zip(kernel(mask, *values), values, strict=True):
            assert_same(found, each[mask])


@pytest.mark.parametrize("steps", [followed, stored_on_the_way])
def test_a_selection_feeds_other_steps(backend, steps):
    x, y, rows = (RNG.integers(-9, 9, shape) for shape in ((71, 93), (71, 93), (71, 93, 3)))
    assert_agrees(backend.run, steps, x, y, rows)


def test_columns_share_their_mask_and_a_reduction_stores_nothing():
    x, y = np.zeros(100_000, "float32"), np.zeros(100_000, "int64")

    def both(x, y):
        mask = x > 0
        return ac.filter(x, mask), ac.filter(y, mask) + 1

    bits, _, copy = plans.steps_of(both, x, y)
    assert (len(bits.work.outputs), len(copy.work.outputs)) == (1, 2)
    assert not any(term.op == "greater" for term in copy.work.expression.terms)
    assert plans.step_of(lambda x, y: ac.sum(ac.filter(y, x > 0) * 2), x, y)
    total, _ = plans.steps_of(
        lambda x: ac.sum(ac.filter(x, x > 0), keepdims=True), x.reshape(-1, 50)
    )
    assert total.work.expression.sinks[0].reduction == "_sum_in_float64"


def test_empty_lists():
    assert ac.filter([], []).shape == ac.bincount([]).shape == (0,)


def test_a_zero_divisor_matters_only_in_the_mask_or_in_a_kept_row(backend):
    a, b = np.arange(1, 200), np.arange(199) % 3
    kept = fuse(lambda a, b, least: ac.filter(a // b, b >= least))
    assert_same(backend.run(kept, a, b, 1), a[b > 0] // b[b > 0])
    with pytest.raises(ac.DivisionByZeroError):
        backend.run(kept, a, b, 0)
    with pytest.raises(ac.DivisionByZeroError):
        backend.run(fuse(lambda a, b: ac.filter(a, a // b < 0)), a, b)


def test_data_that_changes_during_a_call_is_never_written_out_of_bounds():
    def race():
        x, stop = np.zeros(400_000, "int32"), threading.Event()

        def flip():
            while not stop.is_set():
                x[:] = 2_000_000 - x[0]

        threading.Thread(target=flip, daemon=True).start()
        for _ in range(60):
            assert set(np.unique(fuse(lambda x: ac.filter(x, x > 0))(x))) <= {0, 2_000_000}
            assert ac.bincount(x).sum() <= x.size
            assert ac.isin(x[:9], x).shape == (9,)
        stop.set()

    assert processes.in_fork(race) == 0


HUGE = np.broadcast_to(np.int8(1), (2**20, 2**30))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ac.filter(x, [1, 0]), ac.DTypeError, "mask is int64, not bool"),
        (lambda x: ac.filter(x, [True] * 3), ac.ShapeError, r"\(3,\).*\(2, 3\).*leading axes"),
        (lambda x: ac.filter(x, [True]), ac.ShapeError, "leading axes"),
        (lambda x: ac.filter(x[0], x > 0), ac.ShapeError, "leading axes"),
        (lambda x: ac.filter(np.ones((1,) * 64), True), ac.ShapeError, "65 axes"),
        (lambda x: ac.nonzero(1), ac.ShapeError, "scalar"),
        (lambda x: ac.filter(HUGE, np.ones(2**20, bool)), MemoryError, "does not fit in memory"),
        (lambda x: ac.flatnonzero(HUGE), MemoryError, "does not fit in memory"),
        (lambda x: fuse(lambda x: ac.filter(x, x > 0))(x, out=x), ac.ShapeError, "out= cannot"),
        (fuse(lambda x: ac.max(ac.filter(x, x > 9))), ac.ShapeError, "no element"),
        (fuse(lambda x: ac.argmax(ac.filter(x, x > 9))), ac.ShapeError, "no element"),
        (fuse(lambda x: ac.filter(x, x > 0) + x), ac.ShapeError, "another length"),
        (fuse(lambda x: ac.filter(x, x > 0) + ac.filter(x, x > 1)), ac.ShapeError, "length"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(np.arange(6).reshape(2, 3))
