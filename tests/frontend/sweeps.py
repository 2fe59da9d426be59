"""Runs many one-line steps with and without `ac.fuse`, on another library's arrays."""

import warnings

import ml_dtypes
import numpy as np

import akg_compare as ac
from tests.strict import fuse

SPECIAL = [
    0.0,
    -0.0,
    np.nan,
    np.inf,
    -np.inf,
    1e-40,
    -3e-39,
    1e-7,
    0.1,
    0.3,
    2.5,
    -4.0,
    1e10,
    300.0,
]


def values(rng, dtype, shape, is_tame=False):
    """Random values, with the dtype's extremes unless they are tame. No integer is zero."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if "int" in dtype:
        limits = np.iinfo(dtype)
        pool = [n for n in range(-9, 60) if n and n >= limits.min]
        pool += [] if is_tame else [limits.max, limits.min or 200, limits.max - 1] * 5
        return rng.choice(np.array(pool, dtype), shape)
    drawn = np.array(rng.normal(0, 20, shape))
    if not is_tame:
        drawn = np.where(rng.random(shape) < 0.3, rng.choice(SPECIAL, shape), drawn)
    with np.errstate(all="ignore"):
        return drawn.astype(getattr(ml_dtypes, dtype, dtype))


def differences(steps, names, make, to_numpy):
    """Yields a line for each step that differs, and then a list of those that were refused.

    `make()` gives the arguments by name. The steps that run share one call, and so few kernels.
    """
    scope, expected, refused = dict(names), {}, []
    signature = ", ".join(make())

    def function(texts):
        return eval(f"lambda {signature}: [{', '.join(texts)}]", scope)

    def run(function):
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return function(**make())

    for step in steps:
        try:
            (expected[step],) = run(function([step]))
        except Exception as error:
            # NumPy's functions cannot read a bfloat16 tensor, and ours can.
            if "unsupported ScalarType" in str(error):
                continue
            try:
                run(fuse(function([step])))
                yield f"{step} should raise {error!r}"[:200]
            except ac.Error:
                pass
    pending = [[*expected][at : at + 12] for at in range(0, len(expected), 12)]
    for texts in pending:
        try:
            found = run(fuse(function(texts)))
        except Exception as error:
            if len(texts) > 1:
                pending += texts[: len(texts) // 2], texts[len(texts) // 2 :]
            elif isinstance(error, ac.Error):
                refused += texts
            else:
                yield f"{texts[0]} raises {error!r}"[:300]
            continue
        for step, actual in zip(texts, found, strict=True):
            if difference := _difference(step, to_numpy(actual), to_numpy(expected[step])):
                yield f"{step}: {difference}"
    yield refused


def _difference(step, actual, expected):
    if isinstance(expected, tuple | list):
        pairs = zip(actual, expected, strict=True)
        return next(filter(None, (_difference(step, *pair) for pair in pairs)), "")
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape} for {expected.dtype}{expected.shape}"
    if actual.dtype.kind in "biu":
        is_same = actual == expected
    else:
        one, other = (np.asarray(n, "complex128") for n in (actual, expected))
        is_same = (one == other) | (np.isnan(one) & np.isnan(other))
        if any(name in step for name in ("sum", "mean", "std", "var", "norm", "sqrt", "0.5")):
            bound = float(ml_dtypes.finfo(actual.dtype).eps) * (2 if actual.itemsize == 2 else 32)
            scale = 200 if "sum" in step or "mean" in step else 0
            is_same |= np.isclose(one, other, bound, bound * scale)
        elif not any(name in step for name in ("max", "min", "clip", "clamp", "relu")):
            is_same &= (np.signbit(one.real) == np.signbit(other.real)) | np.isnan(one)
    wrong = ~is_same
    return "" if is_same.all() else f"{actual[wrong][:3]} for {expected[wrong][:3]} ({wrong.sum()})"
