"""Selections, aggregates and lookups, written once for both `ac` and the oracle."""

import numpy as np

RNG = np.random.default_rng(0)
X = RNG.integers(-9, 9, (301, 131)).astype("float32")
LABELS, EDGES = RNG.integers(0, 21, (301, 131), dtype="uint8"), np.arange(-30.0, 30) / 4
OPERANDS = X, LABELS, EDGES


def jobs(ops, x, labels, edges):
    mask = ops.greater(x, 6)
    return {
        "filter": ops.filter(x, mask),
        "rows": ops.filter(labels, ops.greater(ops.sum(x, 1), 0)),
        "flatnonzero": ops.flatnonzero(mask),
        "argwhere": ops.argwhere(mask),
        "first": ops.first(mask, 0),
        "sum": ops.sum(ops.filter(x, mask)),
        "mean": ops.mean(labels, 0),
        "max": ops.max(x, 1, where=ops.less(x, 3)),
        "min": ops.min(labels),
        "argmax": ops.argmax(x, 1),
        "argmin": ops.argmin(x),
        "isin": ops.isin(x, edges),
        "searchsorted": ops.searchsorted(edges, x, "right"),
        "bincount": ops.bincount(labels, where=mask),
    }


def followed(ops, x, y, rows):
    mask = ops.greater(x, 0)
    a, b, kept = ops.filter(x, mask), ops.filter(y, mask), ops.filter(rows, mask)
    return {
        "elementwise": ops.add(ops.multiply(a, 2), b),
        "sum": ops.sum(ops.multiply(a, b)),
        "mean": ops.mean(a, where=ops.less(b, 3)),
        "above the mean": ops.count(ops.greater(a, ops.mean(a))),
        "argmin": ops.argmin(b),
        "first": ops.first(ops.greater(a, 7)),
        "no first": ops.first(ops.greater(a, 99)),
        "twice": ops.filter(a, ops.greater(b, 0)),
        "down": ops.max(kept, 0),
        "argmax down": ops.argmax(kept, 0),
        "argmax of all": ops.argmax(kept),
        "kept axes": ops.sum(a, keepdims=True),
        "kept row": ops.max(kept, 0, True),
        "across": ops.sum(kept, 1),
        "bins": ops.bincount(a),
        "isin": ops.isin(a, rows),
    }


def stored_on_the_way(ops, x, y, rows):
    a, b = (ops.filter(each, ops.greater(x, 0)) for each in (x, y))
    return {
        "two masks": ops.add(a, b),
        "positions": ops.flatnonzero(ops.greater(a, 5)),
        "bits": ops.packbits(ops.greater(b, 5)),
        "highest bin": ops.argmax(ops.bincount(a)),
        "as a set": ops.isin(y, a),
    }
