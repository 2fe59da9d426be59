"""Every public operator, and fused functions of each sort, beside NumPy's way to the same answer.

Each takes two float32 matrices and an int32 one, all of one shape.
"""

import numpy as np

import akg_compare as ac
from tests.strict import fuse

TABLE = np.float32([0.5, -1, 4, 9, 2])
BATCH_AXES = (0, None, 0)
_PAIRS = """less less_equal greater greater_equal equal not_equal isclose logical_and logical_or
    logical_xor add subtract multiply maximum minimum"""
_SINGLES = "isnan isinf isfinite logical_not negative abs"


def operands(*shape, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(-4, 5, (2, *shape)).astype("float32") / 2
    return x, y, rng.integers(0, 5, shape, dtype="int32")


def batches():
    """Return operands for `BATCH_AXES`."""
    x, _, k = operands(3, 4, 6)
    return x, operands(4, 6)[1], k


def _on(name, count, **options):
    return tuple(
        lambda *given, library=library: getattr(library, name)(*given[:count], **options)
        for library in (ac, np)
    )


def _both(function):
    return fuse(function), function


def _rises(x, y, k):
    keep = (x[1:] > x[:-1]) & (y[1:].T.T >= 0)
    return np.count_nonzero(keep, axis=1), np.where(keep, x[1:], 0).reshape(-1)


def _patched(x, y, k):
    both = np.concatenate([x, y])
    both[1:, 0] = 7
    return both


FIXED = {name: _on(name, 2) for name in _PAIRS.split()}
FIXED |= {name: _on(name, 1) for name in _SINGLES.split()}
FIXED |= {name: _on(name, 1, axis=1) for name in ("any", "all", "sum", "min", "argmax")}
FIXED |= {name: _on(name, 1, keepdims=True) for name in ("max", "argmin")}
FIXED |= {
    "mean": (lambda x, y, k: ac.mean(x[:2], 0), lambda x, y, k: x[:2].mean(0)),
    "cumsum": (lambda x, y, k: ac.cumsum(x > 0, 1), lambda x, y, k: np.cumsum(x > 0, 1)),
    "median": _on("median", 1, axis=1),
    "quantile": _on("quantile", 1, q=0.25, axis=0),
    "topk": (
        lambda x, y, k: ac.topk(x, 2),
        lambda x, y, k: (-np.sort(-x)[:, :2], np.argsort(-x, kind="stable")[:, :2]),
    ),
    "divide": (lambda x, y, k: ac.divide(k, 2, "floor"), lambda x, y, k: k // 2),
    "clip": (lambda x, y, k: ac.clip(x, -1, y[0]), lambda x, y, k: np.clip(x, -1, y[0])),
    "where": (lambda x, y, k: ac.where(k, x, -np.inf), lambda x, y, k: np.where(k, x, -np.inf)),
    "astype": (lambda x, y, k: ac.astype(x, "int8"), lambda x, y, k: x.astype("int8")),
    "count": (lambda x, y, k: ac.count(k), lambda x, y, k: np.int64(np.count_nonzero(k))),
    "first": (
        lambda x, y, k: ac.first(k, 1),
        lambda x, y, k: np.where(k.any(1), (k != 0).argmax(1), -1),
    ),
    "packbits": (lambda x, y, k: ac.packbits(k), lambda x, y, k: np.packbits(k, bitorder="little")),
    "allclose": _on("allclose", 2, atol=3.0),
    "array_equal": _on("array_equal", 2),
    "isin": (lambda x, y, k: ac.isin(k, [1, 4]), lambda x, y, k: np.isin(k, [1, 4])),
    "searchsorted": (
        lambda x, y, k: ac.searchsorted([-1, 0.5], x, side="right"),
        lambda x, y, k: np.searchsorted([-1, 0.5], x, side="right"),
    ),
    "sum where": (
        lambda x, y, k: ac.sum(x, 0, where=y[0] > 0),
        lambda x, y, k: x.sum(0, where=y[0] > 0),
    ),
    "views": _both(_rises),
    "a patch": _both(_patched),
    "a captured table": _both(lambda x, y, k: TABLE[k] > x),
    "a reduced selection": _both(lambda x, y, k: np.sum(x[y > 0])),
    "a result of one operand": _both(lambda x, y, k: (x > 0, np.max(y, axis=0), k + 1)),
}
# The data decides their lengths.
FOUND = {name: _on(name, 1) for name in ("flatnonzero", "nonzero", "argwhere")}
FOUND |= {
    "filter": (lambda x, y, k: ac.filter(x, k > 1), lambda x, y, k: x[k > 1]),
    "bincount": (
        lambda x, y, k: ac.bincount(k, 2),
        lambda x, y, k: np.bincount(k.ravel(), None, 2),
    ),
    "two selections": _both(lambda x, y, k: (x[k > 1], y[k > 1])),
}
EVERY = FIXED | FOUND
# Elementwise operators share one rule for a batch, and each case compiles a kernel.
MAPPED = {
    name: FIXED[name] for name in FIXED if name not in (_PAIRS.split() + _SINGLES.split())[1:]
}


def ours(cases):
    """Return one function of all the cases, since a framework is slow to start on each."""
    functions = {name: pair[0] for name, pair in cases.items()}
    return lambda x, y, k: {name: function(x, y, k) for name, function in functions.items()}


def expected(cases, *given):
    return {name: _listed(pair[1](*given)) for name, pair in cases.items()}


def expected_for_each(cases, batches, axes):
    """Return what a loop over the batch gives."""
    size = next(
        each.shape[axis] for each, axis in zip(batches, axes, strict=True) if axis is not None
    )
    pairs = [*zip(batches, axes, strict=True)]
    turns = [
        expected(cases, *(n if axis is None else n.take(at, axis) for n, axis in pairs))
        for at in range(size)
    ]
    return {name: [*map(np.stack, zip(*(n[name] for n in turns), strict=True))] for name in cases}


def check(results, wanted, kind, narrowed=lambda dtype: dtype):
    assert results.keys() == wanted.keys()
    for name, result in results.items():
        for got, right in zip(_listed(result), map(np.asarray, wanted[name]), strict=True):
            assert isinstance(got, kind), name
            right = right.astype(narrowed(right.dtype))
            np.testing.assert_array_equal(np.from_dlpack(got), right, name, strict=True)


def _listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]
