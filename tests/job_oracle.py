"""The right answers of the selections, aggregates and lookups, from NumPy and exact sums."""

import math
import sys

import numpy as np

from tests import oracle
from tests.oracle import _quiet, _truth, _wide


def __getattr__(name):
    return getattr(oracle, name)


def filter(values, mask):
    return np.asarray(values)[np.asarray(mask)]


def flatnonzero(mask):
    return np.flatnonzero(_truth(mask))


def argwhere(mask):
    return np.argwhere(_truth(mask))


def first(mask, axis=None, keepdims=False):
    mask = _truth(mask)
    if not mask.size:
        return mask.sum(axis, keepdims=keepdims) - 1
    found = mask.argmax(axis, keepdims=keepdims)
    return np.where(mask.any(axis, keepdims=keepdims), found, -1)


def argmax(x, axis=None, keepdims=False):
    return np.argmax(_wide(x), axis, keepdims=keepdims)


def argmin(x, axis=None, keepdims=False):
    return np.argmin(_wide(x), axis, keepdims=keepdims)


@_quiet
def _extreme(function, zero, x, axis=None, keepdims=False, where=True, initial=None):
    """NumPy leaves the sign of a zero to chance. Ours is that of `maximum` and `minimum`."""
    wide, where = _wide(x), np.broadcast_to(where, x.shape)
    options = {"axis": axis, "keepdims": keepdims}
    if initial is not None:
        found = function(wide, where=where, initial=np.asarray(initial).astype(x.dtype), **options)
    elif where.all():
        found = function(wide, **options)
    elif not where.any(axis).all():
        raise ValueError("no elements")
    else:
        ordinary = wide[~np.isnan(wide)]
        worst = (np.min if function is np.max else np.max)(ordinary) if ordinary.size else 0
        found = function(wide, where=where, initial=worst, **options)
    if wide.dtype.kind == "f":
        has_zero = (where & (wide == 0) & (np.signbit(wide) == np.signbit(zero))).any(**options)
        has_zero |= initial == 0 and not np.signbit(zero)
        found = np.where(found == 0, np.where(has_zero, zero, -zero), found)
    return np.asarray(found).astype(x.dtype)


def max(*operands, **options):
    return _extreme(np.max, 0.0, *operands, **options)


def min(*operands, **options):
    return _extreme(np.min, -0.0, *operands, **options)


def _exact_sum(row):
    return math.fsum(row) if np.isfinite(row).all() else row.sum()


@_quiet
def exact_sums(x, axis=None, keepdims=False, where=True):
    """Returns the sums of real numbers, each rounded once to float64."""
    x = np.where(where, _wide(x).astype("float64"), 0.0)
    axes = tuple(range(x.ndim)) if axis is None else np.atleast_1d(axis)
    shape = x.sum(axis, keepdims=keepdims).shape
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return np.array([_exact_sum(row) for row in rows]).reshape(shape) + 0.0


def sum(x, axis=None, keepdims=False, where=True):
    if not oracle.is_inexact(x.dtype):
        return np.sum(x, axis, keepdims=keepdims, where=where)
    if x.dtype.kind == "c":
        parts = [exact_sums(part, axis, keepdims, where) for part in (x.real, x.imag)]
        return np.stack(parts, -1).view("complex128")[..., 0].astype(x.dtype)
    return oracle.astype(exact_sums(x, axis, keepdims, where), x.dtype)


@_quiet
def mean(x, axis=None, keepdims=False, where=True):
    count = np.broadcast_to(where, x.shape).sum(axis, keepdims=keepdims)
    if x.dtype.kind == "c":
        parts = [mean(part, axis, keepdims, where) for part in (x.real, x.imag)]
        return np.stack(parts, -1).view(x.dtype)[..., 0]
    dtype = x.dtype if oracle.is_inexact(x.dtype) else "float64"
    return oracle.astype(exact_sums(x, axis, keepdims, where) / count, dtype)


def isin(x, values, invert=False):
    x, values = np.asarray(x), np.asarray(values).ravel()
    distinct, back = np.unique(x.ravel().view(f"V{x.itemsize}"), return_inverse=True)
    found = oracle.equal(distinct.view(x.dtype)[:, None], values).any(1)
    return (found != invert)[back].reshape(x.shape)


def searchsorted(edges, x, side="left"):
    edges, x = np.asarray(edges), np.asarray(x)
    common = oracle.common_type(edges, x)
    return np.searchsorted(*(_wide(oracle.astype(each, common)) for each in (edges, x)), side)


def bincount(x, minlength=0, where=True):
    return np.bincount(x[np.broadcast_to(where, x.shape)].astype("int64"), minlength=minlength)


def assert_agrees(run, steps, *operands, note=""):
    """As the oracle's own, for steps that may use the functions here."""
    __tracebackhide__ = True
    oracle.assert_agrees(run, steps, *operands, note=note, reference=sys.modules[__name__])
