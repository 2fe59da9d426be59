"""One plan serves calls of other sizes and strides, and only those that it fits."""

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.frontend.dispatch.runner import Runner
from tests import oracle
from tests.oracle import assert_same
from tests.strict import fuse

POOL = np.random.default_rng(0).integers(0, 9, 1 << 20).astype("float32")
LAYOUTS = {
    "dense": lambda x: x,
    "cropped": lambda x: np.pad(x, [(0, 3)] * x.ndim)[tuple(map(slice, x.shape))],
    "Fortran": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "every third": lambda x: np.repeat(x, 3, -1)[..., ::3],
}


def array(*shape):
    start = sum(shape)
    return POOL[start : start + np.prod(shape)].reshape(shape)


def several(x, row):
    mask = x < row
    return mask, ac.packbits(mask), ac.count(mask, axis=0) > row


@pytest.fixture
def plans(monkeypatch):
    made, work = [], Runner.work
    monkeypatch.setattr(Runner, "work", lambda *request: made.append(1) or work(*request))
    return made


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_shapes_share_a_plan(layout, plans):
    function = fuse(several)
    for rows, columns in [(n, m) for n in range(4, 15) for m in range(20, 60, 3)]:
        x, row = LAYOUTS[layout](array(rows, columns)), array(columns)
        wanted = x < row, oracle.packbits(x < row), (x < row).sum(0) > row
        for result, expected in zip(function(x, row), wanted, strict=True):
            assert_same(result, expected, x.shape)
    assert len(plans) == 1


def test_random_layouts_in_turn_give_what_each_gives_alone():
    rng, less = np.random.default_rng(0), lambda a, b: a < b
    shared = fuse(less)
    for _ in range(400):
        shape = rng.choice([1, 2, 3, 4, 6], 2)
        # Windows into one buffer have strides that coincide with their sizes in every way.
        a, b = (
            np.lib.stride_tricks.as_strided(POOL[500:], shape, 4 * rng.choice([0, 1, 3, 4, 6], 2))
            for _ in range(2)
        )
        result, alone = shared(a, b), fuse(less)(a, b)
        assert_same(result, a < b)
        assert result.strides == alone.strides or 1 in shape


def test_a_short_axis_is_not_taken_for_another():
    for shape in [(9000, 3), (7000, 4), (6000, 5), (1500, 17), (1400, 18), (9001, 3)]:
        x, row = array(*shape), array(shape[1])
        assert_same(ac.less(x, row), x < row)


def test_sizes_that_do_not_broadcast_find_no_plan():
    ac.less(array(5, 7), array(7), out=np.empty((5, 7), bool))
    with pytest.raises(ac.ShapeError, match="do not broadcast"):
        ac.less(array(5, 7), array(6), out=np.empty((5, 7), bool))
    with pytest.raises(ac.ShapeError, match="out has shape"):
        ac.less(array(5, 7), array(7), out=np.empty((4, 7), bool))


def test_the_size_of_packed_bits_is_checked_at_each_call():
    pack, same = fuse(ac.packbits), fuse(lambda x, y: ac.array_equal(ac.packbits(x), y))
    bits = np.full(3, 255, "uint8")
    assert [bool(same(np.ones(n, bool), bits)) for n in (24, 32, 16)] == [True, False, False]
    pack(np.ones(24, bool), out=bits)
    with pytest.raises(ac.ShapeError, match="out has shape"):
        pack(np.ones(40, bool), out=bits)


def test_a_pass_far_larger_than_its_operands_is_planned_again(plans):
    function = fuse(lambda a, b: ac.count(a, axis=1, keepdims=True) < ac.count(b, axis=1))
    for a, b in [(array(2, 600), array(3, 500)), (array(600, 2), array(500, 3))]:
        assert_same(function(a, b), (a != 0).sum(1, keepdims=True) < (b != 0).sum(1))
    assert len(plans) == 2
