"""Seeded random expression trees, written once for both `ac` and the oracle."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from tests import oracle

LENGTH = 499
CONSTANTS = (0, 1, 1, 2, 3, -1, 100, 127, 255, True, False, 0.0, -0.0, 1.0, -1.0, 0.5, 0.1, 3.0)
CONSTANTS += (math.inf, math.nan, 1e30)

_SYNTAX = {"&": operator.and_, "|": operator.or_, "^": operator.xor, "~": operator.invert}
_ARITHMETIC = ("add", "subtract", "multiply") * 4 + ("divide", "maximum", "minimum")
_BINARY = (*_ARITHMETIC, *oracle.COMPARISONS, "trunc", "floor", "isclose", "&", "|", "^")
_BINARY += ("logical_and", "logical_or", "logical_xor")
_UNARY = ("negative", "abs", "~", "logical_not", "isnan", "isinf", "isfinite", "astype", "astype")
_ARITY = dict.fromkeys(_BINARY, 2) | dict.fromkeys(_UNARY, 1) | {"where": 3, "clip": 3}
_NAMES = (*_BINARY, *_UNARY, "where", "where", "clip")


class Tree(NamedTuple):
    """An operator with subtrees, or a leaf. `detail` is a position, a constant or a dtype."""

    name: str
    children: tuple = ()
    detail: Any = None

    def evaluate(self, ops, operands):
        if self.name == "operand":
            return operands[self.detail]
        if self.name == "constant":
            return self.detail
        values = [each.evaluate(ops, operands) for each in self.children]
        if self.name in _SYNTAX:
            return _SYNTAX[self.name](*values)
        if self.name in ("trunc", "floor"):
            return ops.divide(*values, self.name)
        return getattr(ops, self.name)(*values, *[self.detail] * (self.name == "astype"))

    def __str__(self):
        if not self.children:
            return f"x{self.detail}" if self.name == "operand" else repr(self.detail)
        parts = [*map(str, self.children), *[repr(self.detail)] * (self.name == "astype")]
        return f"{self.name}({', '.join(parts)})"


def batch(seed, count, depth=4):
    """Returns operands, and `steps(ops, *operands)` that gives `count` trees over them."""
    rng = np.random.default_rng(seed)
    # Two arrays share a dtype, because conversions would hide patterns from a simplifier.
    main, other, third = map(str, rng.choice(oracle.NUMBERS, 3))
    main = str(rng.choice([main, "float32", "float64", "int32", "int64"], p=[0.6, *[0.1] * 4]))
    operands = [oracle.sample(rng, dtype, LENGTH) for dtype in (main, main, other, third)]
    operands += [int(rng.integers(0, 4)), float(rng.choice([0.0, 0.1, -2.5]))]
    trees = []
    while len(trees) < count:
        tree = _Grower(rng, operands).grow(int(rng.integers(2, depth + 1)))
        trees += [tree] * bool(tree.children)

    def steps(ops, *values):
        return {f"{n}: {tree}": tree.evaluate(ops, values) for n, tree in enumerate(trees)}

    return operands, steps


def _whole(ops, x):
    """A float sum is not NumPy's bit for bit, so these trees add only integers."""
    return ops.astype(ops.isfinite(x), "int8") if oracle.is_inexact(x.dtype) else x


def _real(ops, x):
    return ops.isnan(x) if x.dtype.kind == "c" else x


# Each takes a tree's value, another's, and the second's truth.
_JOBS = {
    "filter": lambda ops, x, y, mask: ops.filter(x, mask),
    "filtered pair": lambda ops, x, y, mask: ops.less(ops.filter(x, mask), ops.filter(y, mask)),
    "flatnonzero": lambda ops, x, y, mask: ops.flatnonzero(x),
    "first": lambda ops, x, y, mask: ops.first(ops.filter(x, mask)),
    "sum": lambda ops, x, y, mask: ops.sum(_whole(ops, x), where=mask),
    "max": lambda ops, x, y, mask: ops.max(_real(ops, x), where=mask, initial=1),
    "below min": lambda ops, x, y, mask: ops.less_equal(y, ops.min(_real(ops, x))),
    "argmax": lambda ops, x, y, mask: ops.argmax(x),
    "argmin": lambda ops, x, y, mask: ops.argmin(x),
    "isin": lambda ops, x, y, mask: ops.isin(x, y),
    "searchsorted": lambda ops, x, y, mask: ops.searchsorted(ops.flatnonzero(y), _real(ops, x)),
    "bincount": lambda ops, x, y, mask: ops.bincount(ops.astype(_whole(ops, x), "uint8"), 3, mask),
}


def jobs(seed, count):
    """As `batch`, with a selection, an aggregate or a lookup over each pair of trees."""
    operands, trees = batch(10**5 + seed, 2 * count, depth=2)
    shapes = {name: np.shape(value) for name, value in trees(oracle, *operands).items()}
    names = [name for name, shape in shapes.items() if shape]
    kinds = np.roll(list(_JOBS), -seed * count)

    def steps(ops, *values):
        found = trees(ops, *values)
        return {
            f"{kind} of {x} and {y}": _JOBS[kind](
                ops, found[x], found[y], ops.astype(found[y], "bool")
            )
            for kind, x, y in zip(kinds, names[::2], names[1::2], strict=False)
        }

    return operands, steps


class _Grower:
    def __init__(self, rng, operands):
        self._rng, self._operands = rng, operands
        self._grown = []

    def grow(self, depth):
        chance = self._rng.random()
        if chance < 0.2 and self._grown:
            return self._pick(self._grown)
        if depth == 0 or chance < 0.3:
            return self._leaf()
        while True:
            name = self._pick(_NAMES)
            children = tuple(self.grow(depth - 1) for _ in range(_ARITY[name]))
            tree = self._defined(name, children)
            if tree is not None:
                self._grown.append(tree)
                return tree

    def _pick(self, choices):
        return choices[self._rng.integers(len(choices))]

    def _leaf(self):
        if self._rng.random() < 0.25:
            return Tree("constant", detail=self._pick(CONSTANTS))
        return Tree("operand", detail=self._pick((0, 0, 0, 0, 1, 1, 1, 2, 3, 4, 5)))

    def _defined(self, name, children):
        """Returns the step, guarded where its value would be undefined, or None if it has none."""
        values = [each.evaluate(oracle, self._operands) for each in children]
        if all(map(oracle.is_python, values[:1] if name in ("where", "clip") else values)):
            return None
        zero, dtype = Tree("constant", detail=0), None
        if name in ("trunc", "floor") and not oracle.is_inexact(oracle.common_type(*values)):
            if not oracle.is_python(values[1]):
                one, divisor = Tree("constant", detail=True), children[1]
                safe = Tree("where", (Tree("equal", (divisor, zero)), one, divisor))
                children = (children[0], safe)
        elif name == "astype":
            dtype = self._pick(oracle.NUMBERS)
            if dtype in oracle.INTEGERS and oracle.is_inexact(values[0].dtype):
                size = Tree("abs", children)
                fits = Tree("less", (size, Tree("constant", detail=100)))
                children = (Tree("where", (fits, children[0] if "u" not in dtype else size, zero)),)
        tree = Tree(name, children, dtype)
        try:
            tree.evaluate(oracle, self._operands)
        except (TypeError, OverflowError, ZeroDivisionError):
            return None
        return tree
