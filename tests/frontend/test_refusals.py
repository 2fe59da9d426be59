"""What cannot be traced names the user's line, and says what to write."""

import math
import re

import numpy as np
import pytest
import scipy.ndimage
import scipy.special
import torch

import akg_compare as ac
from tests.strict import fuse

X = np.arange(6, dtype="float32").reshape(2, 3)

REFUSED = {
    "before or after": [
        lambda x: np.exp(x),
        lambda x: np.fft.fft(x),
        lambda x: scipy.special.erf(x),
        lambda x: scipy.ndimage.binary_erosion(x > 0),
        lambda x: np.add.reduceat(x, [0]),
        lambda x: x.no_such_method(),
        lambda x: torch.sigmoid(x),
    ],
    "sorting": [lambda x: np.unique(x), lambda x: np.lexsort(x), lambda x: x.argsort()],
    r"\(a \* b\)\.sum\(-1\)": [lambda x: x @ x[0], lambda x: x.dot(x[0])],
    "exponents": [lambda x: x**3, lambda x: 2**x, lambda x: x ** x.max()],
    "truth value": [lambda x: x if x.any() else -x, lambda x: 1 in x],
    "after the call": [lambda x: x.tolist(), lambda x: x[: x.argmax()], lambda x: list(x[x > 0])],
    "before the call": [lambda x: math.sqrt(x.sum()), lambda x: x.view("int8")],
    "traced with": [lambda x: x.sum(axes=0), lambda x: np.pad(x, 1, stat_length=1)],
    "whole array": [lambda x: sum(np.repeat(x, 20))],
}


@pytest.mark.parametrize(
    ("advice", "function"), [(advice, each) for advice, some in REFUSED.items() for each in some]
)
def test_the_error_has_advice_and_the_line(advice, function):
    with pytest.raises(ac.TraceError, match=advice) as caught:
        fuse(function)(X)
    line = function.__code__.co_firstlineno
    assert re.search(rf'test_refusals\.py", line {line}\n.*lambda x', str(caught.value))


def test_the_line_is_the_helpers():
    def helper(x):
        return np.log(x)

    with pytest.raises(ac.TraceError, match=r"return np\.log\(x\)$"):
        fuse(lambda x: helper(x + 1))(X)


def test_a_failed_call_leaves_nothing_to_numpy():
    fused = fuse(lambda x, p, is_bad: np.exp(x + p["t"]) if is_bad == "yes" else x + p["t"])
    with pytest.raises(ac.TraceError, match=r"np\.exp"):
        fused(X, {"t": X}, "yes")
    large = np.ones(1 << 16)
    with np.testing.assert_no_warnings():
        assert fused(large, {"t": large}, "no")[0] == 2


def test_a_histogram_needs_a_finite_range():
    with pytest.raises(ac.DomainError, match="range="):
        fuse(lambda x: np.histogram(x))(np.float32([1, np.nan]))
