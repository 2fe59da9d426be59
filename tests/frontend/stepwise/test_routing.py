"""Neither the route of a call nor the calls before it change what it gives."""

import functools
import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import akg_compare as ac

X = np.float32([3, -1, 0.5, 8])


def leaf():
    return torch.tensor(X, requires_grad=True)


@pytest.mark.parametrize("other", [1, ..., torch.float32, range(2), torch.Size([2])], ids=repr)
def test_a_gradient_is_kept_after_calls_that_need_none(other, all_large):
    fused = ac.fuse(lambda x, _: x * 2 + 1)
    for _ in range(2):
        fused(torch.tensor(X), other)
        with torch.no_grad():
            fused(leaf(), other)
        fused(x := leaf(), other).sum().backward()
        assert x.grad.tolist() == [2] * 4


def test_a_gradient_is_kept_late_in_a_container(all_large):
    fused, first = ac.fuse(lambda held: held[-1] * 2 + 1), [torch.tensor(X)] * 20
    assert not fused([*first, torch.tensor(X)]).requires_grad
    assert fused([*first, leaf()]).requires_grad


def test_a_gradient_is_kept_after_an_error():
    fused = ac.fuse(lambda x, at: x[at] * 2)
    with pytest.raises(IndexError):
        fused(leaf(), torch.tensor([9]))
    assert fused(leaf(), torch.tensor([1])).requires_grad


def test_what_only_a_trace_can_run_still_runs():
    with pytest.warns(ac.GradientWarning):
        assert ac.fuse(lambda x: np.abs(x) + 1)(leaf()).tolist() == (abs(X) + 1).tolist()
    assert ac.fuse(lambda x: x.unsqueeze(0))(X).tolist() == [X.tolist()]


def test_captures_that_keep_changing_keep_the_kind_of_a_result():
    limit = 0.0
    chosen = ac.fuse(lambda x: np.where(x > limit, x, 0))
    clamped = ac.fuse(lambda x: x.clamp(min=limit))
    for limit in map(float, range(12)):
        assert torch.equal(chosen(torch.tensor(X)), torch.tensor(np.where(limit < X, X, 0)))
        assert clamped(X).tolist() == X.clip(limit).tolist()


def test_other_labels_once_do_not_change_later_results():
    fused, column = ac.fuse(lambda a, b: a + b), pd.Series([1.0, 2.0])
    before = type(fused(column, column))
    pd.testing.assert_series_equal(fused(column, column[::-1]), column + column[::-1])
    assert type(fused(column, column)) is before


def test_the_functions_own_error_is_not_replaced():
    def checked(x):
        if x.dtype == object:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        ac.fuse(checked)(X.astype(object))


class Rule:
    limit, calls = 1, 0

    @ac.fuse
    def above(self, column):
        self.calls += 1
        return column > self.limit

    @ac.fuse
    def listed(self, column):
        self.calls += 1
        return column.to_pylist()


def test_any_function_runs_on_arrow(caplog):
    def logs(column):
        logging.getLogger(__name__).warning("here")
        return column.to_pylist()

    column, rule = pa.array([1, 2]), Rule()
    total = ac.fuse(lambda c: pc.sum(c))
    assert total.explain(column).route == "plain"
    for count in (1, 2):
        assert total(column).as_py() == 3
        assert rule.above(column).tolist() == [False, True]
        assert rule.listed(column) == ac.fuse(logs)(column) == [1, 2]
        assert (rule.calls, len(caplog.records)) == (2 * count, count)


def test_a_function_with_no_signature():
    assert torch.equal(ac.fuse(torch.exp)(x := torch.tensor(X)), x.exp())
    assert ac.fuse(max)(X) == 8


def test_a_function_that_takes_any_keyword_gets_out():
    assert ac.fuse(lambda x, **named: named)(X, out="file") == {"out": "file"}
    out = np.zeros(4)
    ac.fuse(lambda x, **named: np.add(x, 1, **named))(X, out=out, where=X > 1)
    assert out.tolist() == [4, 0, 0, 9]


def test_a_bad_out_of_a_plain_call_is_named():
    with pytest.raises(ac.ShapeError, match=r"\(3,\), but the result has \(4,\)"):
        ac.fuse(lambda x: np.sort(x))(X, out=X[:3].copy())


def test_only_what_python_would_bind_is_bound():
    class Holder:
        scale = 2
        root, bound = ac.fuse(np.sqrt), ac.fuse(functools.partial(np.add, 1).__call__)
        static = ac.fuse(staticmethod(lambda x: x + 1))
        shared = ac.fuse(classmethod(lambda cls, x: x * cls.scale))

    for each in (Holder, Holder()):
        assert (each.root(4.0), each.bound(1), each.static(1), each.shared(3)) == (2, 2, 2, 6)


@pytest.mark.parametrize("size", [8, 2**18])
def test_a_tangent_is_kept_after_calls_that_had_none(size):
    def plain(x):
        return x * x + 1

    fused, x, forward = ac.fuse(plain), torch.arange(float(size)), torch.autograd.forward_ad
    fused(x), fused(x)
    with forward.dual_level():
        dual = forward.make_dual(x, torch.ones(size))
        assert forward.unpack_dual(fused(dual)).tangent.equal(2 * x)
