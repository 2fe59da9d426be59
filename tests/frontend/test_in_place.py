"""In-place steps: who sees them, and what is never written."""

import numpy as np
import pytest

import akg_compare as ac
from tests.frontend.unchanged import assert_unchanged
from tests.oracle import assert_same
from tests.strict import fuse

X = np.arange(12, dtype="float32").reshape(3, 4) - 4


def an_alias(x):
    m = x > 0
    k = m
    m &= x > 1
    return k


def the_dtype_is_kept(x):
    x += np.float64(0.1)


def views_see_it(x):
    y = x * 2
    row, flipped, scalar = y[1], y.T[::-1], y[0, 0]
    y -= 1
    row[1:] *= 10
    flipped[0] = 7
    return y, row, flipped, scalar


def overlapping_parts(x):
    x[1:] += x[:-1]
    x[:, ::-1] = x
    return x[0]


def masks(x):
    before = x.copy()
    x[x < 0] = 0
    x[x > 5] *= before[before > 5]
    x[x[:, 0] > 0, 2:] = [1, 2]
    x[np.where(before == 1)] = -1
    return x, before


def columns(x):
    x[:, [0, 2]] = x[:, [2, 0]]
    np.clip(x, 0, 5, out=x)
    np.add(x, 1, x, where=x > 2)


def through_a_reshape(x):
    flat, copied = x.reshape(-1), x.flatten()
    flat[::5] = 99
    x[0] += 1
    copied[1] = 0
    return flat, copied


def scalars_are_rebound(x):
    total = first = x.sum()
    total += np.float64(1)
    return total, first


STEPS = [an_alias, the_dtype_is_kept, views_see_it, overlapping_parts, masks, columns]


@pytest.mark.parametrize("function", [*STEPS, through_a_reshape, scalars_are_rebound])
def test_as_numpy(function, backend):
    fused = fuse(function)
    for x in (X, np.asfortranarray(X), X + 1):
        assert_unchanged(function, x, backend=backend, fused=fused)


def add_to(x, y):
    x += y
    return x


def test_a_changed_argument_comes_back_as_itself():
    for x in (X.copy(), X.astype(">f4"), np.array(2.0)):
        expected = x + 1
        assert fuse(add_to)(x, 1) is x
        assert (x == expected).all()


def test_what_numpy_refuses_is_refused_and_only_a_scalar_is_replaced():
    fused, locked = fuse(add_to), np.broadcast_to(X, X.shape)
    for x, y in [(np.uint8([1]), 0.5), (X[:1].copy(), X), (X[0].copy(), X), (locked, 1)]:
        before = x.copy()
        with pytest.raises((TypeError, ValueError)):
            add_to(x, y)
        with pytest.raises(ac.Error):
            fused(x, y)
        assert_same(x, before)
    assert fused(np.float32(1), np.float64(1)).dtype == "float64"


def test_whether_a_step_fits_is_asked_at_every_size():
    def function(x, y):
        m = kept = x > 0
        m &= y > 2
        return kept

    fused = fuse(function)
    for _ in range(2):
        assert_same(fused(X, X + 1), (X > 0) & (X > 1))
        with pytest.raises(ac.ShapeError, match="broadcasts to that one"):
            fused(X[2:], X + 1)


def test_arguments_that_share_memory():
    def function(a, b):
        a += 1
        return a + b

    fused, x = fuse(function), X.copy()
    assert_same(fused(x, x), 2 * X + 2)
    x = X.copy()
    assert_same(fused(x[:, 0], x[:, 1]), X[:, 0] + 1 + X[:, 1])
    with pytest.raises(ac.TraceError, match=r"b is read after a write to a.*copy"):
        fused(x[1:], x[:-1])


def test_nothing_is_written_by_a_call_that_fails():
    def function(x, d):
        x += 1
        return x // d

    x = np.int8([1, 2])
    with pytest.raises(ac.DivisionByZeroError):
        fuse(function)(x, np.int8([1, 0]))
    assert_same(x, np.int8([1, 2]))


def test_out_beside_a_write():
    x, out = X.copy(), np.empty(X.shape, "float32")
    assert fuse(add_to)(x, 1, out=out) is out
    assert_same(np.stack([x, out]), np.stack([X + 1] * 2))


def test_a_write_to_what_has_no_memory_is_refused():
    import dask.array as da
    import jax.numpy as jnp

    lazy, frozen = da.from_array(X, chunks=2), jnp.asarray(X)
    for call in (
        lambda: ac.compile(masks, X),
        lambda: ac.compile(add_to, X, 1),
        lambda: ac.infer(add_to, X, 1),
        lambda: fuse(masks)(lazy),
        lambda: fuse(masks)(frozen),
    ):
        with pytest.raises(ac.Error, match=r"(?s)\bx\b.*test_in_place.py"):
            call()
    assert_same(ac.compile(lambda x: masks(x.copy()), X)(X)[0], masks(X.copy())[0])
    # These two have no in-place operators and no views.
    for x in (lazy, frozen):
        assert_same(np.asarray(fuse(an_alias)(x)), np.asarray(an_alias(x)))
        assert_same(np.asarray(fuse(add_to)(x, 1)), X + 1)


def test_torch_learns_of_the_write():
    import torch

    x, weight = torch.zeros(3), torch.nn.Parameter(torch.zeros(3))
    assert fuse(add_to)(x, 1) is x
    assert (x.tolist(), x._version) == ([1, 1, 1], 1)
    with pytest.raises(ac.ShapeError, match="needs a gradient"):
        fuse(add_to)(weight, 1)
    with torch.no_grad():
        assert fuse(add_to)(weight, 1) is weight
    assert (weight.tolist(), weight._version) == ([1, 1, 1], 1)
    fuse(torch.no_grad()(add_to))(weight, 1)
    assert weight.tolist() == [2, 2, 2]


def test_writes_that_are_refused():
    def to_a_capture(x):
        X[x > 0] = 0

    def to_a_part(z):
        z.real[0] = 0

    with pytest.raises(ac.TraceError, match="pass it as an argument"):
        fuse(to_a_capture)(X.copy())
    with pytest.raises(ac.TraceError, match=r"\.real"):
        fuse(to_a_part)(X.astype("complex64"))
    with pytest.raises(ac.ShapeError, match="x is read-only"):
        fuse(masks)(np.broadcast_to(X, X.shape))
    with pytest.raises(ac.ShapeError, match="assigned to a part of shape"):
        fuse(lambda x: x.__setitem__(np.s_[1:], x))(X.copy())


def test_a_date_of_no_axes_is_written_and_a_scalar_one_is_replaced():
    fused, day = fuse(add_to), np.datetime64("2030-01-01")
    for _ in range(2):
        boxed = np.array(day)
        assert fused(boxed, np.timedelta64(2, "D")) == boxed == day + 2
        assert fused(day, np.timedelta64(2, "D")) == day + 2
