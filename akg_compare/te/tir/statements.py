"""Short ways to write TIR's sequences, branches and loops."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from akg_compare.te.tir.expressions import ZERO, Expr, both, int64

# A TIR statement.
Statement = Any


def sequence(*statements: Statement | None) -> Statement:
    """Return the statements in order, leaving out any None."""
    flattened = [s for each in statements if each is not None for s in tirx.stmt_list(each)]
    return tirx.stmt_seq(*flattened) if flattened else tirx.Evaluate(ZERO)


def when(condition: Expr, then: Statement, otherwise: Statement | None = None) -> Statement:
    """Return an `if`, or just one branch if the condition is a constant."""
    condition = both(condition)
    if isinstance(condition, tirx.IntImm):
        return sequence(then if int(condition) else otherwise)
    return tirx.IfThenElse(condition, then, otherwise)


def repeat(
    name: str, end: Expr, body: Callable[[Expr], Statement], start: Expr = 0, unroll: bool = False
) -> Statement:
    """Return a loop from `start` to `end`. To be unrolled, both must be ints."""
    if unroll:
        return sequence(*(body(int64(index)) for index in range(start, end)))
    counter = tirx.Var(name, "int64")
    extent = int64(end) - int64(start)
    return tirx.For(counter, ZERO, extent, tirx.ForKind.SERIAL, body(counter + int64(start)))


def rolled(
    name: str, start: Expr, end: Expr, body: Callable[[Expr], Statement], step: Expr = None
) -> Statement:
    """Return a loop that CUDA's compiler must not unroll. Its counter has the dtype of `end`."""
    counter, hints = tirx.Var(name, end.ty.dtype), {"disable_unroll": True}
    kind = tirx.ForKind.SERIAL
    return tirx.For(counter, start, end - start, kind, body(counter), None, hints, step)


def unrolled(name: str, count: int, body: Callable[[Expr], Statement]) -> Statement:
    """Return a loop that the target's compiler must unroll, so that arrays stay in registers."""
    if count == 1:
        return body(ZERO)
    counter = tirx.Var(name, "int64")
    return tirx.For(counter, ZERO, int64(count), tirx.ForKind.UNROLLED, body(counter))
