"""A sort or a partition is traced where only a few ranks of it are read, and nowhere else."""

import numpy as np
import pytest
import torch

import akg_compare as ac
from akg_compare.frontend.stepwise import routing
from akg_compare.frontend.stepwise.tapes import Break
from tests.strict import fuse

X = np.random.default_rng(0).integers(-9, 9, (5, 23)).astype("float32")
X[1, 3], X[2, :2], X[3, 5] = np.nan, (np.inf, -np.inf), -np.nan
T = torch.from_numpy(X)
more = pytest.mark.exhaustive


def same(found, expected):
    assert type(found) is type(expected)
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x >= np.partition(x, -k)[:, -k, None],
        lambda x, k: np.sort(x)[..., -k],
        lambda x, k: np.sort(x)[:, ::-1][:, int(k / 10 * len(x))],
        lambda x, k: np.partition(x, (k, -1))[:, k - 23],
        *(
            pytest.param(each, marks=more)
            for each in (
                lambda x, k: np.sort(x, 0)[k : k + 1],
                lambda x, k: np.sort(x, None)[x.size // k],
                lambda x, k: np.sort(abs(x)).T[k, 1:],
                lambda x, k: np.sort(x)[:, [1, -2]] * k,
                lambda x, k: np.sort(x[x > 0])[k],
                lambda x, k: np.take(np.sort(x > 0), -k, 1),
                lambda x, k: np.sort(x[0].astype("int8"), kind="stable")[len(np.sort(x[0])) // k],
            )
        ),
    ],
)
def test_numpys_ranks(function):
    fused = fuse(function)
    for k in (2, 4):
        same(fused(X, k), function(X, k))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x.masked_fill(x < x.topk(k).values[..., -1:], -torch.inf),
        lambda x, k: x.masked_fill(x < torch.topk(x, k)[0][..., -1, None], -torch.inf),
        lambda x, k: x.topk(k, largest=False).values[:, -1],
        lambda x, k: torch.kthvalue(x, k).values,
        lambda x, k: x.sort(descending=True).values[..., k],
        *(
            pytest.param(each, marks=more)
            for each in (
                lambda x, k: x.kthvalue(k, 0, keepdim=True)[0],
                lambda x, k: torch.sort(x.half(), dim=0)[0][-k],
                lambda x, k: x[0].topk(k).values[-1],
                lambda x, k: x[0].kthvalue(k).values,
                lambda x, k: (x * 2).topk(k).values + 1,
                lambda x, k: x.topk(x.shape[0] - k, 0, False)[0],
            )
        ),
    ],
)
def test_torchs_ranks(function):
    fused = fuse(function)
    for k in (1, 4):
        same(fused(T, k), function(T, k))


def written(x):
    ordered = np.sort(x)
    ordered[:, 0] += 1
    return ordered[:, 0]


def in_place(x):
    x = x.copy()
    x.sort()
    return x[:, 0]


@pytest.mark.parametrize(
    ("function", "x", "name"),
    [
        (lambda x: np.sort(x), X, "np.sort"),
        (lambda x: np.sort(x)[:, :2] * 2, X, "np.sort"),
        (lambda x: np.sort(x)[0], X, "np.sort"),
        (lambda x: np.sort(x).ravel()[30], X, "np.sort"),
        (lambda x: np.sort(x, stable=True)[:, 0], X, "np.sort"),
        (lambda x: np.sort(x + 1j)[:, 0], X, "np.sort"),
        (lambda x: sum(np.sort(x).T), X[:1], "np.sort"),
        (lambda x: np.partition(x, 3)[:, 2], X, "np.partition"),
        (written, X, "np.sort"),
        (in_place, X, ".sort"),
        (lambda x: x.topk(3).indices, T, "an index of torch.topk"),
        (lambda x: x.kthvalue(3), T, "an index of torch.kthvalue"),
        (lambda x: x.sort()[1][:, 0], T, "an index of torch.sort"),
        (lambda x: x.topk(3, sorted=False).values[:, -1], T, "torch.topk"),
    ],
)
def test_any_other_use_is_left_to_the_library(function, x, name):
    with pytest.raises(ac.TraceError, match=f"(?s)^{name} cannot be traced.*test_sorting.py"):
        fuse(function)(x)
    np.testing.assert_array_equal(ac.fuse(function)(x), function(x))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: np.sort(x)[:, 23], X),
        (lambda x: np.sort(x[:, :0])[:, 0], X),
        (lambda x: np.partition(x, (0, -24))[:, 0], X),
        (lambda x: x.kthvalue(0).values, T),
        (lambda x: x.topk(24).values[:, 0], T),
    ],
)
def test_a_rank_that_the_axis_lacks(function, x):
    with pytest.raises(ac.BoundsError):
        fuse(function)(x)


def logged(x, k):
    y = np.log1p(abs(x))
    return y >= np.partition(y, -k)[:, -k, None]


def softened(x, k):
    least = x.topk(k).values[..., k - 1 : k]
    return torch.softmax(x.masked_fill(x < least, -torch.inf), -1)


def one_of_two(x, k):
    y = np.sort(x * 2 + 1)
    return np.sort(y)[:, k], y


@pytest.mark.parametrize(
    ("function", "x", "breaks"),
    [(logged, X, {"np.log1p"}), (softened, T, {"torch.softmax"}), (one_of_two, X, {"np.sort"})],
)
def test_ranks_fuse_between_breaks(function, x, breaks):
    routing.observed(function, (x, 3), {}, (found := []).append)
    steps = [each.step for each in found if isinstance(each, Break)]
    assert sorted({*steps} - {"abs"}) == sorted(breaks)
    assert steps.count("np.sort") <= 1
    assert len(steps) < len(found)
