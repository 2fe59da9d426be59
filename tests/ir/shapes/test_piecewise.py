"""Sizes stay short, however many slices, joins and pads make them."""

import random

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.ir.shapes.dims import Dim
from akg_compare.ir.shapes.piecewise import shortest
from tests.oracle import assert_same
from tests.strict import fuse


def random_size(rng, depth):
    if not depth:
        return rng.randint(1, 3) * ac.dim("n") + rng.randint(-9, 9)
    other = rng.choice([rng.randint(0, 9), random_size(rng, depth - 1)])
    operator = rng.choice(["+", "-", "max", "min", "max", "min", "broadcast"])
    return Dim(operator, (random_size(rng, depth - 1), other))


def values(size):
    for n in (*range(70), 1000):
        try:
            yield size.evaluate({"n": n})
        except ac.ShapeError:
            yield None


def test_the_flat_form_has_the_same_values_and_clashes():
    rng = random.Random(0)
    given = [random_size(rng, rng.randint(1, 3)) for _ in range(400)]
    pairs = [(size, flat) for size in given if (flat := shortest(size)) is not size]
    assert len(pairs) > 100
    for size, flat in pairs:
        assert [*values(flat)] == [*values(size)], size


def repeated(step, first=lambda x: x):
    def function(x):
        x = first(x)
        for _ in range(24):
            x = step(x)
        return x

    return function


def rolled(x):
    return np.roll(x, 1) + x


STEPS = {
    "roll": rolled,
    "ends": lambda x: np.concatenate([x[:1], x[2:] - x[:-2], x[-1:]]),
    "pad": lambda x: np.pad(x, 1)[2:] + np.pad(x, 1)[:-2],
    "reflect": lambda x: np.pad(x, 2, "reflect")[4:] + x,
    "halves": lambda x: np.concatenate([x[len(x) // 2 :], x[: len(x) // 2]]) + x,
    "mirror": lambda x: x[::-1] + x,
}


@pytest.mark.parametrize("name", STEPS)
def test_dozens_of_steps(name):
    function = repeated(STEPS[name])
    fused = fuse(function)
    for size in (7, 12):
        assert_same(fused(np.arange(size)), function(np.arange(size)))


def test_dozens_of_steps_on_a_selection():
    function = repeated(rolled, lambda x: x[x > 0])
    fused = fuse(function)
    for kept in (5, 0, 1, 3):
        x = np.arange(8) - 7 + kept
        assert_same(fused(x), function(x))


@pytest.mark.parametrize("name", ["roll", "pad"])
def test_dozens_of_steps_keep_a_symbolic_size(name):
    spec = ac.Spec(("n",), "int64")
    assert ac.infer(fuse(repeated(STEPS[name])), spec) == spec
