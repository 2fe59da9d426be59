"""Other libraries' functions, decorated as they stand, give what they give without `ac.fuse`."""

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.frontend.stepwise import routing
from benchmarks.other_functions import OTHERS, SMALL, Other
from benchmarks.others import BETWEEN, KINDS, disagreements

AGREEING = [other for other in OTHERS + KINDS if other.name != BETWEEN]


def each(step=1):
    """Every case compiles kernels of its own, so a plain run takes one in `step`."""
    marks = [[], *[[pytest.mark.exhaustive]] * (step - 1)]
    cases = [pytest.param(o, id=o.name, marks=marks[n % step]) for n, o in enumerate(AGREEING)]
    return pytest.mark.parametrize("other", cases)


def assert_agrees(other, *sizes):
    fused = ac.fuse(other.function)
    # The later calls find what the first one left.
    for seed, size in enumerate(sizes):
        assert not [*disagreements(other, fused, size, seed)]


@each()
def test_small(other):
    assert_agrees(other, SMALL, SMALL, 2 * SMALL)


@each(step=10)
def test_step_by_step(other, monkeypatch):
    monkeypatch.setattr(routing, "LEAST_ELEMENTS", 16)
    assert_agrees(other, SMALL, SMALL, 2 * SMALL)


@pytest.mark.exhaustive
@each()
def test_large(other):
    assert_agrees(other, other.large, SMALL)


def test_the_one_that_differs_gives_the_values_of_its_series():
    [other] = (each for each in OTHERS if each.name == BETWEEN)
    arguments, _ = other.arguments(SMALL)
    found = ac.fuse(other.function)(*arguments)
    np.testing.assert_array_equal(found, other.function(*arguments).to_numpy(), strict=True)
    assert type(found) is np.ndarray


def writes(x):
    x[0] = 0
    return np.flip(x)


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (lambda x: np.flip(np.nextafter(x, 9)), "result is"),
        (lambda x: np.flip(x).astype(np.longdouble), "result is"),
        (lambda x: np.flip(x).view(np.recarray), "the type of result"),
        (lambda x: np.flip(x).copy(), "views"),
        (writes, "arguments[0][0]"),
    ],
)
def test_a_disagreement_is_seen(wrong, complaint):
    flip = Other("numpy.flip", lambda d: (d.normal(),))
    assert not [*disagreements(flip, np.flip, SMALL)]
    assert any(line.startswith(complaint) for line in disagreements(flip, wrong, SMALL))
