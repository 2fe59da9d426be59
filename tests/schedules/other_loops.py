"""Functions of TE that our own rules do not know, each with NumPy's answer.

The values are small whole numbers, so that a sum has one answer in any order.
"""

from typing import NamedTuple

import numpy as np
from tvm import te, tirx, topi

import akg_compare as ac


class Case(NamedTuple):
    """A size that is a letter is symbolic, and takes each of its values in `SIZES`."""

    stages: object
    answer: object
    shapes: list
    dtype: str = "float32"


SIZES = [
    {"n": 3, "m": 1100, "k": 5},
    {"n": 70, "m": 3, "k": 37},
    {"n": 2, "m": 0, "k": 0},
    {"n": 0, "m": 2, "k": 1},
]


def paired(term, reducer=te.sum):
    def stages(a, b):
        k = te.reduce_axis((0, a.shape[1]))
        shape = a.shape[0], b.shape[1]
        return te.compute(shape, lambda i, j: reducer(term(a[i, k], b[k, j]), axis=k))

    return stages


product = paired(lambda a, b: a * b)


def from_seven(x):
    k = te.reduce_axis((0, x.shape[1]))
    total = te.comm_reducer(lambda a, b: a + b, lambda dtype: tirx.const(7, dtype))
    return te.compute(x.shape[:1], lambda i: total(x[i, k], axis=k))


def lower_triangle(x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: te.sum(tirx.if_then_else(k <= i, x[i, k], 0), axis=k))


def ranged(bounds):
    def stages(x):
        def total(i):
            k = te.reduce_axis(bounds(i))
            return te.sum(x[i, k], axis=k)

        return te.compute(x.shape[:1], total)

    return stages


def softmax(x, axis=-1):
    raised = np.exp(x - x.max(axis, keepdims=True, initial=-99))
    return raised / raised.sum(axis, keepdims=True)


def windows(x, width, step=1):
    return np.lib.stride_tricks.sliding_window_view(x, (width, width), (2, 3))[:, :, ::step, ::step]


def convolved(x, w):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.einsum("nchwij,ocij->nohw", windows(padded, 3), w)


def spoiled(ops, x):
    """Return `x` with NaN in place of each 3."""
    return ops.where(ops.equal(x, 3), np.float32("nan"), x)


def summed(axis, *shape, dtype="float32"):
    return Case(lambda x: topi.sum(x, axis), lambda x: x.sum(axis), [shape], dtype)


CASES = {
    "whole sum": summed(None, 70_001),
    "whole sum of any size": summed(None, "n", "m"),
    "whole sum of none": summed(None, 0),
    "row sums": summed(1, 5, 301, dtype="float64"),
    "row sums of any size": summed(1, "n", "m"),
    "long rows": summed(1, 3, 70_001),
    "short rows": summed(1, 301, 5),
    "empty rows": summed(1, 5, 0),
    "no rows": summed(1, 0, 99),
    "column sums": summed(0, 70, 1030),
    "column sums of any size": summed(0, "n", "m"),
    "long columns": summed(0, 66_001, 3),
    "few columns of any length": summed(0, "m", 3),
    "middle sums": summed(1, 3, 70, 5),
    "outer sums": summed((0, 2), 3, 5, 70),
    # A Python int is an int32 size, beside the int64 of a letter.
    "mixed whole sum": summed(None, "m", 3),
    "mixed whole sum of long rows": summed(None, "n", 2, 130),
    "mixed row sums": summed(2, "n", 2, 130),
    "mixed sums of planes": summed((1, 2), 70, "n", 130),
    "mixed column sums": summed((0, 1), "m", 2, 3),
    "mixed middle sums": summed(1, 2, "m", "k"),
    "mixed maxima": Case(lambda x: topi.max(x, 2), lambda x: x.max(2), [("n", 2, 130)]),
    "mixed product": Case(product, np.matmul, [("n", 19), (19, 70)]),
    "mixed softmax": Case(topi.nn.softmax, softmax, [("n", 2, 130)]),
    "half sums": summed(1, 3, 99, dtype="float16"),
    "sums from seven": Case(from_seven, lambda x: x.sum(1) + 7, [(2, 70_001)]),
    "sums of some": Case(lower_triangle, lambda x: np.tril(x).sum(1), [(9, 99)]),
    "sums from the sixth": Case(
        ranged(lambda _: (5, 70_001)), lambda x: x[:, 5:].sum(1), [(2, 70_001)]
    ),
    "sums up to the diagonal": Case(
        ranged(lambda i: (0, i + 1)), lambda x: np.tril(x).sum(1), [(301, 301)]
    ),
    "row maxima": Case(lambda x: topi.max(x, 1), lambda x: x.max(1), [(5, 301)]),
    "whole minimum": Case(topi.min, np.min, [(70_001,)]),
    "maxima of any size": Case(
        lambda x: topi.max(x, 1), lambda x: x.max(1, initial=np.finfo("f4").min), [("n", "m")]
    ),
    "whole mean": Case(lambda x: topi.divide(topi.sum(x), 301.0), np.mean, [(301,)]),
    "row means": Case(lambda x: topi.sum(x, 1) / 301.0, lambda x: x.sum(1) / 301, [("n", 301)]),
    "argmax": Case(lambda x: topi.argmax(x, 1), lambda x: x.argmax(1), [(5, 301)]),
    "argmax of any rows": Case(lambda x: topi.argmax(x, 1), lambda x: x.argmax(1), [("n", 9)]),
    "argmax of many rows": Case(lambda x: topi.argmax(x, 1), lambda x: x.argmax(1), [(601, 9)]),
    "our maxima": Case(
        lambda x: ac.max(spoiled(ac, x), axis=1), lambda x: spoiled(np, x).max(1), [(9, 70)]
    ),
    "our sums": Case(lambda x: ac.sum(x, axis=1), lambda x: x.sum(1), [("n", "m")]),
    "our whole sum": Case(ac.sum, np.sum, [(70_001,)]),
    "our whole sum of doubles": Case(ac.sum, np.sum, [(70_001,)], "float64"),
    "our whole maximum": Case(ac.max, np.max, [(70_001,)]),
    "our whole argmax": Case(ac.argmax, np.argmax, [(70_001,)]),
    "our long minima": Case(
        lambda x: ac.min(spoiled(ac, x), axis=0, keepdims=True),
        lambda x: spoiled(np, x).min(0, keepdims=True),
        [(301, 3)],
    ),
    "our argmax of rows": Case(lambda x: ac.argmax(x, axis=1), lambda x: x.argmax(1), [(3, 999)]),
    "our doubles of any size": Case(ac.sum, np.sum, [("n", "m")], "float64"),
    "sums of NaN": Case(
        lambda x: topi.sum(spoiled(ac, x), 1), lambda x: spoiled(np, x).sum(1), [(9, 70)]
    ),
    "sums of our mask": Case(
        lambda x: topi.sum(ac.not_equal(y := spoiled(ac, x), y).astype("float32"), 1),
        lambda x: (x == 3).sum(1),
        [(9, 301)],
    ),
    "product": Case(product, np.matmul, [(37, 19), (19, 70)]),
    "product of any size": Case(product, np.matmul, [("n", "k"), ("k", "m")]),
    "product of integers": Case(product, np.matmul, [(37, 19), (19, 70)], "int64"),
    "product of none": Case(product, np.matmul, [(37, 0), (0, 70)]),
    "product as bools": Case(
        lambda a, b: topi.greater(product(a, b), 0.0), lambda a, b: a @ b > 0, [(37, 19), (19, 71)]
    ),
    "product with NaN": Case(
        lambda a, b: product(spoiled(ac, a), b),
        lambda a, b: spoiled(np, a) @ b,
        [(37, 3), (3, 70)],
    ),
    "square": Case(lambda a: product(a, a), lambda a: a @ a, [(33, 33)]),
    "dense layer": Case(
        lambda a, w, b: topi.nn.relu(topi.nn.dense(a, w, b)),
        lambda a, w, b: np.maximum(a @ w.T + b, 0),
        [(9, 70), (33, 70), (33,)],
    ),
    "batch of products": Case(
        topi.nn.batch_matmul, lambda a, b: a @ b.swapaxes(1, 2), [(3, 9, 20), (3, 70, 20)]
    ),
    "matrix by vector": Case(product, np.matmul, [(9, 301), (301, 1)]),
    "vector by matrix": Case(product, np.matmul, [(1, 70), (70, 301)]),
    # Padded with zeros, as a product is, these two would come out wrong.
    "matches": Case(
        paired(lambda a, b: te.abs(a - b) + 1),
        lambda a, b: (abs(a[..., None] - b) + 1).sum(1),
        [(37, 19), (19, 70)],
    ),
    "least products": Case(
        paired(lambda a, b: a * a * b * b + 1, te.min),
        lambda a, b: ((a[..., None] * b) ** 2 + 1).min(1),
        [(37, 2), (2, 70)],
    ),
    "softmax": Case(topi.nn.softmax, softmax, [(5, 301)]),
    "softmax of any size": Case(topi.nn.softmax, softmax, [("n", "m")]),
    "softmax of columns": Case(
        lambda x: topi.nn.softmax(x, 0), lambda x: softmax(x, 0), [(70, 70)]
    ),
    "less the row's sum": Case(
        lambda x: x - topi.sum(x, 1, True), lambda x: x - x.sum(1, keepdims=True), [(70, 70)]
    ),
    "less another row's sum": Case(
        lambda x: x - topi.sum(x, 1), lambda x: x - x.sum(1), [(70, 70)]
    ),
    "less the whole sum": Case(lambda x: x - topi.sum(x), lambda x: x - x.sum(), [(9, 70)]),
    "layer norm": Case(
        lambda x, g, b: topi.nn.layer_norm(x, g, b, [1]),
        lambda x, g, b: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * g + b,
        [(5, 301), (301,), (301,)],
    ),
    "convolution": Case(
        lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1), convolved, [(2, 3, 9, 11), (5, 3, 3, 3)]
    ),
    "pooling": Case(
        lambda x: topi.nn.pool2d(x, (2, 2), (2, 2), (1, 1), (0, 0, 0, 0), "max"),
        lambda x: windows(x, 2, 2).max((4, 5)),
        [(2, 3, 10, 14)],
    ),
    "gather": Case(
        lambda x, at: te.compute(at.shape, lambda i: x[at[i] + 4] > 0),
        lambda x, at: x[at + 4] > 0,
        [(9,), ("m",)],
        "int64",
    ),
}


def function_of(case, index="int64"):
    named = {name: te.var(name, index) for name in SIZES[0]}
    inputs = [
        te.placeholder([named.get(n, n) for n in shape], case.dtype, f"operand{place}")
        for place, shape in enumerate(case.shapes)
    ]
    return te.create_prim_func([*inputs, case.stages(*inputs)])


def samples(case):
    """Yield the symbolic sizes, the operands and the answer."""
    rng, is_symbolic = np.random.default_rng(0), {*SIZES[0]} & {*sum(case.shapes, ())}
    for sizes in SIZES if is_symbolic else SIZES[:1]:
        shapes = [[sizes.get(n, n) for n in shape] for shape in case.shapes]
        operands = [rng.integers(-4, 5, shape).astype(case.dtype) for shape in shapes]
        yield sizes, operands, np.asarray(case.answer(*operands))
