"""Short ways to write TIR's index arithmetic. Indices into arrays are int64."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

Expr = Any

ZERO = tirx.const(0, "int64")


def int64(value: Any) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value


def int32(value: Any) -> Expr:
    """For counts within a GPU thread's share of a tile."""
    return tirx.const(value, "int32") if isinstance(value, int) else value.astype("int32")


def substitute(expression: Expr, values: dict[Any, Expr]) -> Expr:
    return tvm_ffi.structural_map(expression, (ir.Var, lambda var: values.get(var, var)))


def all_of(node: Any, kind: Any) -> list[Any]:
    """Return the nodes of a kind under `node`, each after those inside it."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def both(*conditions: Any) -> Expr:
    """Return whether all hold. Those that are constants, Python's too, are folded."""
    return functools.reduce(tirx.all, conditions, tirx.const(True, "bool"))


def smaller(one: Any, other: Any) -> Expr:
    return tirx.min(int64(one), int64(other))


def ceil_div(size: Any, step: Any) -> Expr:
    return tirx.truncdiv(int64(size) + (step - 1), int64(step))


def product(sizes: Iterable[Any]) -> Expr:
    return math.prod(sizes, start=int64(1))
