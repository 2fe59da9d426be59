"""Python's numbers, lists and other classes keep their own meaning in a fused function."""

import numpy as np
import pytest
import torch

import akg_compare as ac
from tests.frontend.unchanged import assert_unchanged
from tests.oracle import assert_same
from tests.strict import fuse

X, WIDE = np.float32([1, -2, 3, 0.5]), np.int64([2**40, 2**53 + 1, -(2**62)])


def assert_identical(function, *arguments):
    fused = fuse(function)
    for _ in range(2):
        assert repr(fused(*arguments)) == repr(function(*arguments))


@pytest.mark.parametrize(
    "function",
    [
        lambda k: int(k[0]) * int(k[0]),
        lambda k: (int(k.max()) ** 3 - 1, -int(k[2]) * 2, abs(int(k[2]) * 2), int(k[1]) / 3),
        lambda k: {"is": int(k[1]) > float(k[1]), "size": k.size * int(k[2])},
        lambda k: max(k[1], 0.5),
        lambda k: (min(k[1], 0.5), max(k[2], 0, 1.5), max(int(k[1]), 0.5), min(k[0], k[1])),
        lambda k: (max(k[2], 0.5) * 2, max(k[1], 0.5) + 1, float(max(k[1], 0.5))),
        lambda k: (k.sum(), 1, 2.5, True, k.ndim, len(k) * 2),
        lambda k: int(k.astype(float).max() * 1e30),
    ],
)
def test_returned_numbers_are_pythons_own(function):
    assert_identical(function, WIDE)


@pytest.mark.parametrize(
    "function",
    [
        lambda k: k > int(k[0]) * int(k[0]),
        lambda k: k > int(k[2]) * 2 - 1,
        lambda k: k * (int(k[1]) > float(k[1])),
        lambda k: k * float(k[2]) ** 0.5,
    ],
)
def test_a_number_that_a_kernel_cannot_hold_raises(function):
    with pytest.raises(ac.ScalarOverflowError):
        fuse(function)(WIDE)


def scaled_in_place(x):
    x /= max(x.max(), 1e-8)
    x[x < 0] = min(x.min(), 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / max(x.max(), 1e-8),
        lambda x: x.astype(int) / max((x > 0).sum(), 1),
        lambda x: x.astype(np.int16) > max(x.max(), 0.5),
        lambda x: np.clip(x, max(x.min(), -1), min(x.max(), 2, 2.5)),
        lambda x: (x / max((x > 0).sum(), 1))[1:] * 2,
        lambda x: (x / max((x > 0).sum(), 1)).reshape(x.shape[0], 1).max(1),
        scaled_in_place,
    ],
)
def test_the_builtin_max_gives_the_winners_value(function):
    fused = fuse(function)
    for x in (X, -abs(X)):
        assert_unchanged(function, x, fused=fused)


def test_a_dtype_that_the_winner_decides_is_refused_in_a_kernel():
    with pytest.raises(ac.TraceError, match=r"np\.maximum"):
        ac.compile(lambda x: x * max(x.sum(), 1), np.uint8([200, 100]))
    assert_same(ac.compile(lambda x: max(x.max(), 0), X)(-abs(X)), np.float32(0))
    assert_identical(lambda x: (x / max(x.max(), 1e-8), max(x.min(), 0)), torch.tensor(X))


def extended(first, second):
    first += second
    first *= 2
    return X * len(first)


@pytest.mark.parametrize(
    "function",
    [
        lambda first, second: X[0] * np.array(first + second),
        lambda first, second: np.array(first * 2) + np.array(2 * second),
        lambda first, second: (X * (first == second), X * (first != 1), X * (first < second)),
        lambda first, second: np.array(first * np.int64(2)),
        extended,
    ],
)
def test_operators_on_lists_are_the_lists_own(function):
    for first, second in [([1, 5], [2, 0.5]), ([1, 2], [1, 2])]:
        assert_unchanged(function, first, second)


class Doubling(np.ndarray):
    def __add__(self, other):
        return np.asarray(self) + 2 * other


class Wrapper:
    def __array__(self, dtype=None, copy=None):
        return X

    def __mul__(self, other):
        return X


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_class_with_its_own_operators_is_refused_by_name():
    square = np.matrix([[1, 2], [3, 4]])
    for function, x in [
        (lambda x: x * x, square),
        (lambda x: np.sum(x, axis=0), square),
        (lambda x: x * square, np.eye(2)),
        (lambda x: x + 1, X.view(Doubling)),
        (lambda x: x * 2, Wrapper()),
    ]:
        with pytest.raises(ac.TraceError, match=r"its own rules.*np\.asarray"):
            fuse(function)(x)
        assert_same(fuse(lambda x: np.asarray(x) * 2)(x), np.asarray(x) * 2)
    tagged = X.view(type("Tagged", (np.ndarray,), {}))
    assert_same(fuse(lambda x: x * x)(tagged), X * X)
