"""Short ways to write TIR's index arithmetic. Indices into arrays are int64."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

# A TIR expression, or a Python number where TVM converts one. TVM's nodes have no static types.
Expr = Any

ZERO = tirx.const(0, "int64")


def int64(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value


def int32(value: Expr) -> Expr:
    """For counts within a GPU thread's share of a tile."""
    return tirx.const(value, "int32") if isinstance(value, int) else value.astype("int32")


def substitute(expression: Expr, values: dict[tirx.Var, Expr]) -> Expr:
    return tvm_ffi.structural_map(expression, (ir.Var, lambda var: values.get(var, var)))


def all_of(node: ir.Node, kind: type | tuple[type, ...]) -> list[ir.Node]:
    """Return the nodes of a kind under `node`, each after those inside it."""
    found: list[ir.Node] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def nesting(node: ir.Node, kind: type | tuple[type, ...], *fields: str) -> int:
    """Return how deep nodes of a kind lie inside these fields of each other."""
    depths: dict[Expr, int] = {}
    for each in all_of(node, kind):
        inner = (depths[n] for field in fields for n in all_of(getattr(each, field), kind))
        depths[each] = 1 + max(inner, default=0)
    return max(depths.values(), default=0)


def is_call(node: object, name: str) -> bool:
    return isinstance(node, ir.Call) and getattr(node.op, "name", None) == name


def both(*conditions: Expr) -> Expr:
    """Return whether all hold. Those that are constants, Python's too, are folded."""
    return functools.reduce(tirx.all, conditions, tirx.const(True, "bool"))


def smaller(one: Expr, other: Expr) -> Expr:
    return tirx.min(int64(one), int64(other))


def ceil_div(size: Expr, step: Expr) -> Expr:
    return tirx.truncdiv(int64(size) + (step - 1), int64(step))


def product(sizes: Iterable[Expr]) -> Expr:
    return math.prod(sizes, start=int64(1))
