"""Sizes as numbers, and the stand-ins for what NumPy and Python do not hand over."""

import numpy as np
import pytest

import akg_compare as ac
from tests.frontend.unchanged import assert_unchanged
from tests.oracle import assert_same
from tests.strict import fuse

PALETTE = np.uint8([[0, 0, 0], [255, 0, 0], [0, 9, 255]])


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def traces_of(seen, function, *arrays):
    """Returns how many more traces of a function the later arrays take than the first did."""
    fused = fuse(function)
    assert_unchanged(function, arrays[0], fused=fused)
    seen.clear()
    for x in arrays[1:] * 2:
        assert_unchanged(function, x, fused=fused)
    return len(seen)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x / x.size, x.shape, (x > 4).sum() / len(x), x * (x.shape[0] - 1) ** 2),
        lambda x: (x[: len(x) // 2], x[x.shape[0] - 2 :], x.reshape(x.shape[0] * 2, -1)),
        lambda x: (np.zeros(x.shape, bool), np.arange(len(x))[:, None] > x, max(len(x) - 9, 1)),
        lambda x: x > 0 if x.shape[1] == 4 and x.size else x,
        lambda x: sum(x.T),
    ],
)
def test_a_size_that_is_only_a_number_needs_no_other_trace(function, traces):
    assert traces_of(traces, function, ramp(6, 4), ramp(9, 4), ramp(30, 4)) == 0


def test_python_gets_a_size_by_another_trace_and_the_same_kernels(compiles, traces):
    def function(x):
        return x * int(f"{x.shape[0]:d}")

    assert traces_of(traces, function, ramp(6), ramp(7), ramp(9)) == 2
    assert len(compiles) == 1


def test_each_outcome_of_a_test_on_sizes_has_its_trace(traces):
    def function(x):
        if x.size == 0:
            return np.zeros(1)
        return x.sum(1) if x.shape[1] > 3 else x.squeeze()

    shapes = [(5, 4), (6, 7), (5, 3), (6, 2), (5, 1), (0, 4), (7, 5)]
    assert traces_of(traces, function, *(ramp(*shape) for shape in shapes)) == 3


def test_the_length_of_a_selection_is_a_python_number(backend):
    def function(x):
        kept = x[x > 1]
        return x / len(kept), kept.size, kept.shape[0] / x.size, x.astype("int8") + len(kept)

    assert_unchanged(function, ramp(6), backend=backend)
    with pytest.raises(ac.DivisionByZeroError):
        backend.run(fuse(lambda x: x.size / len(x[x > 9])), ramp(6))
    with pytest.raises(ac.ScalarOverflowError):
        backend.run(fuse(lambda x: x.astype("int8") + x.size), ramp(200))


def test_a_compiled_kernel_needs_a_number_where_python_does():
    kernel = ac.compile(
        lambda p: sum(p.T) / len(p) > np.array([1, 2])[0], ac.Spec(("n", 2), "int8")
    )
    assert_same(kernel(np.int8([[1, 1], [2, 3]])), np.array([False, True]))
    with pytest.raises(ac.TraceError, match="size m; give a number"):
        ac.compile(lambda p: sum(p.T), ac.Spec(("n", "m"), "int8"))


def coloured(labels):
    return PALETTE[labels]


def test_stand_ins_reach_helpers_and_leave_types_as_they_are(backend):
    def function(x, t):
        x = np.asarray(x, dtype=float)
        kinds = [isinstance(x, np.ndarray), isinstance(t, float), x.dtype == float, np.isscalar(t)]
        labels = np.array([0, 1, 2])[(x > t).astype(int) * 2]
        return coloured(labels), kinds, np.float32(t), int(x.max()), bool(x.any()), round(x.sum())

    assert_unchanged(function, ramp(5), 1.5, backend=backend)
    assert (np.zeros.__name__, type(PALETTE)) == ("zeros", np.ndarray)


def test_a_step_on_sizes_alone_may_be_any():
    fused = fuse(function := lambda x: x * np.cos(np.linspace(0, 3, len(x))) + np.log(x.size))
    for size in (4, 5):
        assert_unchanged(function, ramp(size), fused=fused)
