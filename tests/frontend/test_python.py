"""What plain Python does with a fused function's arguments and its own arrays stays as it is."""

import collections
import types

import numpy as np
import pandas as pd
import pytest
import torch

import akg_compare as ac
from tests.frontend.unchanged import assert_unchanged
from tests.oracle import assert_same
from tests.strict import fuse

X, M = np.float32([1, -2, 3, 0.5]), np.arange(6.0).reshape(2, 3) - 2
TABLE, SETTINGS = np.float32([10, 20, 30, 40]), types.SimpleNamespace(scale=2)


def zeroed(x, key):
    x[key] = 0
    return x


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, k: x[k], [(0, 1), [0, 1], (slice(None), 1), np.nonzero(M > 0)]),
        (zeroed, [(0, 1), [0], np.nonzero(M > 0)]),
        (lambda x, k: x if x.shape == k else -x, [(2, 3), (3, 2)]),
        (lambda x, k: x.reshape(k + (1,)) * k.index(3), [(2, 3), (3, 2)]),  # noqa: RUF005
        (lambda x, k: np.digitize(x, [-1] + k + [2]), [[0, 1], []]),  # noqa: RUF005
        (lambda x, k: np.stack(k[1:] + [x]), [[M, -M, M * 2]]),  # noqa: RUF005
        (lambda x, k: x * {1: 5, 2: 6}[k], [1, 2, np.int8(1)]),
        (lambda x, k: {f"over {k} of {x.shape}": x > k, str(k): x < k}, [1, 2.5]),
        (lambda x, k: x if k is True else -x, [True, False, 1]),
        (lambda x, k: x if k["on"] is True else -x, [{"on": True}, {"on": False}]),
        (lambda x, k: x * len(x) if type(k) is int else -x, [1, 1.0, M]),
        (lambda x, k: x if hasattr(k, "__len__") else -x, [1, [1], M]),
        (lambda x, k: x if isinstance(k, tuple) else -x, [(1, 2), [1, 2]]),
        (lambda x, k: x if isinstance(k, np.ndarray) else -x, [np.array(1.0), np.float64(1)]),
        (lambda x, k: x * len(x) if x.dtype.type is np.float64 and k is float else x, [float, int]),
        (lambda x, k: x * len(x) * vars(SETTINGS)[k] * (type(TABLE) is np.ndarray), ["scale"]),
        (lambda x, k: x[x[:, 0] > k].reshape(len(x[x[:, 0] > k]), -1), [-9, 0]),
    ],
)
def test_an_argument_is_to_python_what_it_is(function, values):
    fused = fuse(function)
    for value in values:
        assert_unchanged(function, M, value, fused=fused)


def reused(x):
    limits, masks = np.zeros(4), []
    for _ in range(3):
        limits += 1
        masks.append(x >= limits)
    return masks


def written_out(x):
    own, copied = np.array([1.0, 2, 3, 4]), TABLE.copy()
    own[x > 0] = 0
    copied *= x
    return own, copied


def beside_numpys_work(x):
    flags = np.zeros(x.shape)
    flags[x > 0] = 1
    return flags * np.exp(np.arange(4))


def scalar_as_array(x):
    total, scalar = np.asarray(x.sum()), x.max()
    aliases = total, scalar
    total += 1
    scalar += 1
    total[total > 0] *= 2
    return aliases


def found_row(x):
    x = x.reshape(2, 2)
    row = x[x[:, 0].argmax()]
    row += 1
    x[x[:, 1].argmin()] *= 2
    x += 10
    return row * 1


def views_and_copies(x):
    square = x.reshape(2, 2)
    seen = np.diag(square), np.broadcast_to(x, (2, 4)), x.view("int32"), square.flat[1:3]
    x += 1
    return seen


@pytest.mark.parametrize(
    "function",
    [reused, written_out, beside_numpys_work, scalar_as_array, found_row, views_and_copies],
)
def test_writes_reach_what_they_reach_in_numpy(function):
    assert_unchanged(function, X)


def test_containers_grow_shrink_and_keep_their_own_items():
    def function(history, totals, same):
        history.append(history.pop(0).max())
        totals["last"] = totals.pop("first")
        return same["last"] * 2

    history, totals = [X, M], {"first": X}
    assert_same(fuse(function)(history, totals, totals), X * 2)
    assert history[0] is M
    assert history[1:] == [3]
    assert [*totals] == ["last"]
    assert totals["last"] is X


def test_a_namespace_is_a_container_and_other_objects_are_not():
    given = types.SimpleNamespace(x=X)
    fuse(lambda p: setattr(p, "top", p.x.max()))(given)
    assert_same(given.top, np.float32(3))
    with pytest.raises(ac.TraceError, match="stores a traced value"):
        fuse(lambda x, p: p.setdefault("top", x.max()))(X, collections.defaultdict(list))
    with pytest.warns(ac.FusionWarning, match="NumPy ran it on p"):
        fuse(lambda p: p["x"].sum())(collections.defaultdict(list, x=np.ones(1 << 16)))


def halved(x):
    x[:2] /= 2


@pytest.mark.parametrize(
    ("function", "arguments", "error"),
    [
        (halved, [np.uint8([3, 5, 7])], ac.DTypeError),
        (lambda x: x.max().item(), [np.uint64([2**63 + 5])], ac.ScalarOverflowError),
        (lambda x, k: x.fill(k), [np.int32([1]), np.nan], ac.ScalarOverflowError),
        (lambda x: {f"top {x.max()}": x > 0}, [X], ac.TraceError),
    ],
)
def test_what_would_lose_a_value_is_refused_with_nothing_written(function, arguments, error):
    before = arguments[0].copy()
    with pytest.raises(error):
        fuse(function)(*arguments)
    assert_same(arguments[0], before)


def set_columns(t):
    t["b"] = t["a"] * 1.5
    t["a"] += 1
    return t["b"] * 1


def test_a_field_keeps_its_dtype_and_a_frames_column_does_not():
    ours, theirs = (np.array([(1, 2), (3, 4)], [("a", "f4"), ("b", "i2")]) for _ in "ab")
    assert_same(fuse(set_columns)(ours), set_columns(theirs))
    assert ours.tobytes() == theirs.tobytes()
    ours, theirs = (pd.DataFrame({"a": [1.0, 3], "b": [2, 4]}) for _ in "ab")
    assert_same(fuse(set_columns)(ours), set_columns(theirs).to_numpy())
    pd.testing.assert_frame_equal(ours, theirs)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t["a"].cumsum(),
        lambda t: t["b"].diff(),
        lambda t: t["a"].isin([np.nan]),
        lambda t: t["b"][1:] - t["b"][:-1],
        lambda t: t["a"].clip(lower=2) * t.shape[1],
        lambda t: (t > 1).sum(axis=1),
    ],
)
def test_a_frames_columns_keep_pandas_meaning(function):
    frame = pd.DataFrame({"a": [1, np.nan, 3], "b": [3.0, 2, 1]})
    assert_same(fuse(function)(frame), function(frame).to_numpy())


def torch_aliases(x):
    flipped, first, total = x.flip(0), x[0, 0], x.sum()
    same = total
    x += 1
    total += 1
    return flipped, first * 1, same


@pytest.mark.parametrize(
    "function",
    [
        torch_aliases,
        lambda x: x.max(1),
        lambda x: x.split(2, 1) + x.chunk(2),
        lambda x: (torch.norm(x, 1, 1), torch.nn.functional.relu(torch.as_tensor(x))),
        lambda x: [x * x.shape.numel() if torch.is_tensor(x) and x.dtype is torch.double else x],
    ],
)
def test_tensors_keep_torchs_meaning(function):
    actual, expected = fuse(function)(torch.tensor(M)), function(torch.tensor(M))
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
