"""The ways that a GPU has of its own for `bincount`, `isin`, `searchsorted` and `take`."""

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.frontend import signatures
from akg_compare.ir.lookups import GUESSED_BINS, LISTED_VALUES
from akg_compare.ir.plan import passes
from akg_compare.runtime import records, worker
from tests import emulator, job_oracle, oracle
from tests.oracle import assert_same
from tests.strict import fuse

RNG = np.random.default_rng(0)
EXHAUSTIVE = pytest.mark.exhaustive


def counted(cuda, function, *operands):
    """Return a warm call's result, and its launches, fills and waits if those can be seen."""
    moved = cuda.put(*operands)
    function(*moved)
    if not cuda.emulator:
        return cuda.get(function(*moved)), None
    counters = [emulator.variable(cuda.emulator, n) for n in ("launches", "fills", "waits")]
    before = [each.value for each in counters]
    result = function(*moved)
    made = tuple(each.value - start for each, start in zip(counters, before, strict=True))
    assert not cuda.emulator.emulated_take_fault()
    return cuda.get(result), made


@pytest.mark.parametrize("bins", [1, 441, GUESSED_BINS, GUESSED_BINS + 1, 8192, 8193, 100_000])
def test_bins_on_both_sides_of_the_guess(cuda, bins):
    spread = RNG.integers(0, bins, 20_011, "int32")
    # Half of these fall in one bin, and the others share its place among a block's own.
    skewed = np.where(spread % 2, bins - 1, (bins - 1) % 4096 + spread // 4096 * 4096) % bins
    for x in (spread, skewed, np.full_like(spread, bins - 1)):
        x[-1] = bins - 1
        found, made = counted(cuda, ac.bincount, x)
        assert_same(found, np.bincount(x))
        assert made in (None, (3, int(bins > GUESSED_BINS), 1))


@EXHAUSTIVE
def test_a_minlength_past_the_guess_and_two_counts_in_one_function(cuda):
    @fuse
    def counts(x, y, least):
        return ac.bincount(x, least), ac.bincount(y, where=y > x), ac.count(x > least // 9)

    x, y = RNG.integers(0, 700, (2, 37, 101), "int16")
    for least in (3, GUESSED_BINS, GUESSED_BINS + 7):
        own = np.bincount(x.ravel(), minlength=least), np.bincount(y[y > x])
        for pair in zip(cuda.run(counts, x, y, least), (*own, np.sum(x > least // 9)), strict=True):
            assert_same(*pair)


def test_known_bins_need_one_launch(cuda):
    x = RNG.normal(size=9001).astype("float32")
    for bins in (64, GUESSED_BINS, 9000):

        def histogram(x, bins=bins):
            return np.histogram(x, bins, (-2, 2))[0]

        found, made = counted(cuda, fuse(histogram), x)
        assert_same(found, histogram(x))
        assert made in (None, (1, int(bins > GUESSED_BINS), 0))


def test_checking_the_edges_takes_no_pass_over_the_data():
    x, edges = np.zeros(5000), np.arange(9.0)
    call = signatures.trace(lambda x, edges: np.histogram(x, edges)[0], (x, edges), {})
    split = passes.split(call.program, [x.shape, edges.shape], on_gpu=True)
    assert [work.shape for work in split.passes].count(x.shape) == 1


@EXHAUSTIVE
def test_counts_that_are_flushed_before_the_end(cuda, own_home, monkeypatch):
    call = worker.call
    spoiled = "tests.te.spoilers:answer", "early flush"
    monkeypatch.setattr(worker, "call", lambda *request: call(*spoiled, *request))
    monkeypatch.setattr(records, "choices_for", lambda *_: {"threads": 64})
    for bins in (300, 5000, 20_000):
        x = RNG.integers(0, bins, 3001, "int32")
        assert_same(cuda.run(ac.bincount, x), np.bincount(x), bins)


@EXHAUSTIVE
@pytest.mark.parametrize("choices", [(64, 1, 1, 4096, 0), (512, 16, 4, 8192, 2048)], ids=str)
def test_the_ends_of_each_choice(cuda, monkeypatch, choices):
    names = "threads", "lanes", "unroll", "shared_bins", "table_bytes"
    monkeypatch.setattr(records, "choices_for", lambda *_: dict(zip(names, choices, strict=True)))

    def counts(edges, x, values):
        return np.bincount(np.searchsorted(edges, x).ravel()), np.isin(x, values)

    x, fused = RNG.integers(0, 20_000, (67, 131), "int32"), fuse(counts)
    for count, own in ((200, x), (5000, x[:, 1:]), (9000, x[:, :3])):
        operands = np.arange(count, dtype="int32") * 2, own, x[0, : count // 99]
        for pair in zip(cuda.run(fused, *operands), counts(*operands), strict=True):
            assert_same(*pair, count)


@EXHAUSTIVE
def test_operands_in_two_orders_beside_the_bins(cuda):
    confusion = fuse(lambda a, b, table: ac.bincount(table[a] * 21 + b.T))
    a, b = RNG.integers(0, 21, (2, 150, 150))
    table = RNG.permutation(21)
    assert_same(cuda.run(confusion, a, b, table), np.bincount((table[a] * 21 + b.T).ravel()))


@pytest.mark.parametrize(
    ("dtype", "other", "is_compiled"),
    [("int32", "int64", False), pytest.param("float32", "float64", True, marks=EXHAUSTIVE)],
)
def test_a_few_values_need_one_launch(cuda, dtype, other, is_compiled):
    x = np.concatenate([oracle.sample(RNG, dtype, 5003), oracle.special(dtype)])
    # Some of these are changed by taking the dtype of `x`, and so equal none of it.
    pool = np.concatenate([oracle.special(other), x[:40].astype(other)])
    specs = ac.Spec(("n",), dtype), ac.Spec(("k",), other)
    function = ac.compile(ac.isin, *specs, target="cuda") if is_compiled else ac.isin
    # A plan that was made for few values serves many, and the other way round.
    for count in (1, 2, 5, 8, LISTED_VALUES, LISTED_VALUES + 1, 300, 3):
        values = RNG.choice(pool, 2 * count)[::2]
        found, made = counted(cuda, function, x, values)
        assert_same(found, job_oracle.isin(x, values), count)
        assert made in (None, (1, 0, 0) if count <= LISTED_VALUES else (3, 1, 0))


@EXHAUSTIVE
def test_values_that_are_worked_out_or_used_again(cuda):
    @fuse
    def members(x, values, shift):
        found = np.isin(x, -values), np.isin(x + shift, values + shift), np.isin(x, values[::2])
        return *found, values.max(initial=0), x > shift

    x = RNG.integers(-9, 9, (41, 53), "int8")
    for values in (RNG.integers(-9, 9, (2, 3), "int8"), RNG.integers(-9, 9, (3, 2), "int8").T):
        for pair in zip(
            cuda.run(members, x, values, 2), members.__wrapped__(x, values, 2), strict=True
        ):
            assert_same(*pair)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=EXHAUSTIVE)])
def test_tables_on_both_sides_of_shared_memory(cuda, dtype):
    @fuse
    def looked_up(edges, x, table):
        return table[np.searchsorted(edges, x, "right")]

    x = np.concatenate([RNG.normal(size=9001).astype(dtype), oracle.special(dtype)])
    for count in (0, 1, 33, 511, 512, 513, 1023, 1024, 1025, 2048, 2049):
        edges = np.sort(RNG.choice(x[-3000:], 2 * count))[::2]
        assert_same(cuda.run(ac.searchsorted, edges, x), np.searchsorted(edges, x), count)
        table = RNG.integers(0, 2**40, count + 1)
        found = cuda.run(looked_up, edges, x, table)
        assert_same(found, looked_up.__wrapped__(edges, x, table), count)
