"""`any`, `all`, `count` and `packbits` over any axes and layout."""

import ctypes
import itertools
import mmap
import tracemalloc

import numpy as np
import pytest

import akg_compare as ac
from tests import oracle
from tests.oracle import assert_agrees, assert_same
from tests.processes import in_fork, threads
from tests.strict import fuse
from tests.views import scrambled, view_like


@pytest.fixture(autouse=True)
def _uneven_threads():
    with threads(3):
        yield


def uniform(shape, seed=0):
    return np.random.default_rng(seed).random(shape, "float32")


def three_kinds(axis, keepdims=False):
    def steps(ops, x, rare):
        return {
            "any": ops.any(ops.less(x, rare), axis, keepdims=keepdims),
            "all": ops.all(ops.greater(x, rare), axis, keepdims=keepdims),
            "count": ops.count(ops.less(x, 0.9), axis, keepdims=keepdims),
        }

    return steps


def check(backend, x, axis, keepdims=False, note=""):
    # About half of the results of `any` and of `all` are then true.
    rare = 0.7 * oracle.count(x, axis).size / max(x.size, 1)
    note = f"{note} shape {x.shape}, strides {x.strides}, axis {axis}:"
    assert_agrees(backend.run, three_kinds(axis, keepdims), x, rare, note=note)


def axis_sets(rank):
    return [each for n in range(rank + 1) for each in itertools.combinations(range(rank), n)]


@pytest.mark.parametrize("axis", [None, *axis_sets(3)], ids=str)
def test_every_set_of_axes(backend, axis):
    check(backend, uniform((37, 130, 67)), axis)
    if backend.name == "cpu":
        check(backend, uniform((37, 130, 67)), axis, keepdims=True)
        check(backend, uniform((41, 523, 3)), axis)
        check(backend, np.asfortranarray(uniform((37, 130, 67))), axis)


def test_random_axes_and_strides(backend):
    shapes = [(517, 301), (20_011, 3), (5, 9001), (7, 1009, 4), (3, 70, 2, 67), (1, 300, 1)]
    for seed in range(18 if backend.name == "cpu" else 5):
        rng = np.random.default_rng(seed)
        x = scrambled(rng, uniform(shapes[seed % len(shapes)], seed))
        choices = axis_sets(x.ndim)[1:]
        axis = choices[rng.integers(len(choices))]
        check(backend, x, axis, keepdims=seed % 4 == 0, note=f"seed {seed}")


@pytest.mark.parametrize(
    ("shape", "axis"), [((70_001, 3), 1), ((17, 55_001), 0), ((3, 70_001), 0), ((300, 3, 301), 1)]
)
def test_results_large_enough_for_threads_to_own_parts(backend, shape, axis):
    check(backend, uniform(shape), axis)


@pytest.mark.parametrize("name", ["any", "all", "count"])
def test_a_lone_reduction_on_both_sides_of_the_size_that_threads_share(name):
    sparse = uniform((2**16 + 1, 20)) < 0.03
    mask = ~sparse if name == "all" else sparse
    for rows in (2**16, 2**16 + 1, 5):
        for view, axis in ((mask[:rows], 1), (np.ascontiguousarray(mask[:rows].T), 0)):
            assert_same(getattr(ac, name)(view, axis), getattr(oracle, name)(view, axis), rows)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((900_001,), None), ((3, 70_001), 1), ((70_001, 3), 0), ((70_001, 33), 0), ((300, 300), 0)],
)
def test_counts_pass_255_and_65535(backend, shape, axis):
    mask = np.ones(shape, bool)[:30_000] if backend.name != "cpu" else np.ones(shape, bool)
    assert_same(backend.run(ac.count, mask, axis=axis), oracle.count(mask, axis))


@pytest.mark.parametrize("length", [1, 63, 4097, 900_001])
def test_one_element_anywhere_decides(backend, length):
    places = {0, 1, 31, 64, 4095, 4096, length // 3, length // 2, length - 2, length - 1}
    mask = np.zeros(length, bool)
    assert not backend.run(ac.any, mask)
    assert backend.run(ac.all, ~mask)
    for place in sorted(each for each in places if 0 <= each < length):
        mask[place] = True
        assert backend.run(ac.any, mask), place
        assert not backend.run(ac.all, ~mask), place
        assert backend.run(ac.count, mask) == 1, place
        mask[place] = False


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 70_001), (1, 1), (1, 9), (9, 1)])
def test_axes_of_size_zero_and_one(shape):
    for axis in (None, 0, 1):
        assert_agrees(lambda f, *x: f(*x), three_kinds(axis), uniform(shape), 0.5, note=axis)


def test_a_mask_of_rank_zero():
    for mask in (True, 0.0, np.array(3)):
        assert_same(ac.count(mask), np.int64(bool(mask)))
        assert_same(ac.packbits(mask), np.uint8([bool(mask)]))


def test_a_reduced_axis_that_is_broadcast(backend):
    x = np.broadcast_to(uniform(301), (517, 301))
    for axis in (0, 1) if backend.name == "cpu" else (0,):
        check(backend, x, axis)


def test_every_dtype_is_a_mask(backend):
    def steps(ops, *masks):
        return {mask.dtype.name: ops.count(mask) for mask in masks}

    assert_agrees(backend.run, steps, *map(oracle.rights, oracle.DTYPES))


def test_packbits_of_every_length(backend):
    mask = uniform(900_001) < 0.5
    lengths = [*range(1, 140), 4095, 4096, 4097, len(mask)]
    for length in lengths if backend.name == "cpu" else lengths[::-7]:
        assert_same(backend.run(ac.packbits, mask[:length]), oracle.packbits(mask[:length]), length)


@pytest.mark.parametrize(
    "shapes",
    [[(5, 3), (1301, 67), (9, 8195), (700, 64)], [(90_001, 3)], [(5, 7, 9), (11, 131, 259)]],
    ids=["rows", "short rows", "planes"],
)
def test_packbits_where_rows_end_inside_a_byte(backend, shapes):
    below = fuse(lambda x, bound: ac.packbits(x < bound))
    for shape in shapes:
        x, bound = uniform(shape), uniform(shape[-1], seed=1)
        assert_same(backend.run(below, x, bound), oracle.packbits(x < bound), shape)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((517, 301), {"order": [1, 0]}),
        ((20_011, 3), {"order": [1, 0]}),
        ((517, 301), {"steps": [-1, -1]}),
        ((35, 37, 39), {"order": [2, 1, 0]}),
        ((35, 37, 39), {"order": [1, 2, 0]}),
    ],
)
def test_packbits_is_in_c_order_whatever_the_memory_order(backend, shape, layout):
    mask = uniform(shape) < 0.5
    assert_same(backend.run(ac.packbits, view_like(mask, **layout)), oracle.packbits(mask))


@pytest.mark.parametrize("shape", [(517, 301), (70_001, 3)])
def test_a_tuple_of_every_kind_of_result(backend, shape):
    def steps(ops, x, bound):
        mask = ops.less(x, bound)
        return {
            "any, known at once": ops.any(mask),
            "all, known at once": ops.all(mask),
            "mask": mask,
            "count": ops.count(mask),
            "the same count": ops.count(mask),
            "rows": ops.count(mask, 1),
            "columns": ops.any(ops.less(x, 0.001), 0),
            "bits": ops.packbits(mask),
            "values": ops.where(mask, x, 0),
        }

    assert_agrees(backend.run, steps, uniform(shape), uniform(shape[1], seed=1))


def test_one_early_answer_does_not_stop_another_reduction(backend):
    x = np.zeros(900_001, "float32")
    x[0], x[-1] = 1, -1
    function = fuse(lambda x: (ac.any(x > 0), ac.any(x < 0), ac.all(x >= 0)))
    assert [bool(each) for each in backend.run(function, x)] == [True, True, False]


def test_reductions_feed_further_steps(backend):
    def steps(ops, x):
        mask = ops.less(x, 0.5)
        per_row = ops.count(mask, 1, keepdims=True)
        return {
            "share": ops.divide(ops.count(mask), 7),
            "rows above half": ops.count(ops.greater(per_row, 150)),
            "spread back": ops.where(ops.greater(per_row, 150), x, per_row),
        }

    assert_agrees(backend.run, steps, uniform((517, 301)))


def test_packed_bits_and_verdicts_feed_further_steps():
    x = uniform(1001)
    function = fuse(lambda x, y: (ac.packbits(x < 0.5) ^ 255, ac.allclose(x, y) & ac.any(x < 0.5)))
    bits, verdict = function(x, x)
    assert_same(bits, ~oracle.packbits(x < 0.5))
    assert_same(verdict, np.True_)
    assert_same(function(x, x + 1)[1], np.False_)
    assert_same(function(x + 1, x + 1)[1], np.False_)


def test_a_reduction_writes_to_out():
    x, out = uniform((517, 301)), np.full(2 * 301, 9, "int64")
    fuse(lambda x: ac.count(x < 0.5, axis=0))(x, out=out[::2])
    assert_same(out[::2], oracle.count(x < 0.5, 0))
    assert (out[1::2] == 9).all()


def test_the_mask_of_a_fused_reduction_is_never_stored():
    function, x = fuse(lambda x: ac.count((x > 0.2) & (x < 0.7))), uniform(4_000_000)
    function(x)
    tracemalloc.start()
    try:
        function(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.size // 100


def readable_only_at_first():
    """Returns float32 values that start with 1 and 0, and whose later pages kill a reader."""
    size, readable = 64 << 20, 4 << 20
    x = np.frombuffer(mmap.mmap(-1, size), "float32")
    x[0] = 1
    start, length = ctypes.c_void_p(x.ctypes.data + readable), ctypes.c_size_t(size - readable)
    assert ctypes.CDLL(None).mprotect(start, length, 0) == 0
    return x


@pytest.mark.parametrize(
    ("function", "answer"),
    [
        (ac.any, True),
        (ac.all, False),
        (fuse(lambda x: ac.any(x > 0.5)), True),
        (lambda x: ac.allclose(x, 0.0), False),
        (lambda x: ac.array_equal(x[1:], x[:-1]), False),
    ],
    ids=["any", "all", "fused", "allclose", "array_equal"],
)
def test_an_early_answer_leaves_later_pages_unread(function, answer):
    def child():
        with threads(1):
            assert function(readable_only_at_first()) == answer

    assert function(np.float32([1, 0, 0, 0])) == answer
    assert in_fork(child) == 0


def test_an_answer_on_one_thread_stops_the_others():
    meets = fuse(lambda column, row: ac.any(column & row))
    first = np.zeros(2**26, bool)
    first[0] = True
    assert meets(first[:99, None], first[:99])

    def child():
        # One of 2**52 elements is true. A thread that went on would take hours.
        assert meets(first[:, None], first)

    assert in_fork(child) == 0


@pytest.mark.parametrize("name", ["any", "all", "count"])
def test_no_axes_keep_the_shape_of_each_call(backend, name):
    for size in (1024, 2047, 1025):
        x = np.arange(size, dtype="int32") % 3
        assert_same(backend.run(getattr(ac, name), x, axis=()), getattr(oracle, name)(x, ()))


def test_no_axes_beside_all_axes(backend):
    function = fuse(lambda a: (ac.count(a, axis=()), ac.count(a), ac.all(a, (), keepdims=True)))
    each, total, every = backend.run(function, np.int32([0, 3, 0, 1]))
    assert (each.tolist(), total, every.tolist()) == ([0, 1, 0, 1], 2, [False, True, False, True])


@pytest.mark.parametrize("reduce", [ac.count, ac.any, ac.packbits])
def test_a_scalar_that_overflows_leaves_out_untouched(backend, reduce):
    function, x = fuse(lambda x, step: reduce(x + step > 0)), np.arange(100, dtype="int8")
    out = np.array(backend.run(function, x, 1))
    backend.run(function, x, 1, out=out)
    before = out.copy()
    with pytest.raises(ac.ScalarOverflowError, match="step is 300"):
        backend.run(function, x, 300, out=out)
    assert before.any()
    assert_same(out, before)


@pytest.mark.parametrize("axis", [1.0, True, np.True_, (1.0,), (True,)])
def test_what_only_equals_an_axis_is_refused_after_that_axis(axis):
    x = np.ones((2, 3), bool)
    ac.count(x, 1), ac.count(x, (1,))
    with pytest.raises(ac.DTypeError, match="axis must be an integer"):
        ac.count(x, axis)


def test_packed_bits_of_rank_zero_go_to_out(backend):
    out = np.zeros(1, "uint8")
    backend.run(fuse(ac.packbits), np.array(True), out=out)
    assert out.tolist() == [1]
