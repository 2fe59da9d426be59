"""Short ways to write the TIR that lowering needs. Indices are always int64."""

from collections.abc import Callable, Iterable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

Expr = Any
Statement = Any
Buffer = Any

ZERO = tirx.const(0, "int64")


def int64(value: Any) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value


def substitute(expression: Expr, values: dict[Any, Expr]) -> Expr:
    return tvm_ffi.structural_map(expression, (ir.Var, lambda var: values.get(var, var)))


def smaller(one: Any, other: Any) -> Expr:
    return tirx.min(int64(one), int64(other))


def ceil_div(size: Any, step: int) -> Expr:
    return tirx.truncdiv(int64(size) + (step - 1), int64(step))


def local(name: str, dtype: str, size: int = 1, scope: str = "local") -> Buffer:
    """Return a buffer that `tirx.AllocBuffer` can put on the stack or in registers."""
    return tirx.decl_buffer([int64(size)], dtype, name, scope=scope, data_alignment=16, layout=None)


def flat(name: str, dtype: str) -> Buffer:
    """Return a buffer for memory of unknown size, aligned to its elements only."""
    return tirx.decl_buffer([int64(1)], dtype, name, data_alignment=1, layout=None)


def pointer_type(dtype: str) -> Any:
    return ir.PointerType(ir.PrimType(dtype), "global")


def load(buffer: Buffer, index: Any = 0, lanes: int = 1) -> Expr:
    return tirx.BufferLoad(buffer, [_lanes(index, lanes)])


def store(buffer: Buffer, value: Expr, index: Any = 0, lanes: int = 1) -> Statement:
    return tirx.BufferStore(buffer, value, [_lanes(index, lanes)])


def address(buffer: Buffer, index: Any = 0) -> Expr:
    return tirx.address_of(load(buffer, index))


def sequence(statements: Iterable[Statement | None]) -> Statement:
    """Return the statements in order, leaving out any None."""
    flattened = [s for each in statements if each is not None for s in tirx.stmt_list(each)]
    return tirx.stmt_seq(*flattened) if flattened else tirx.Evaluate(ZERO)


def when(condition: Any, then: Statement, otherwise: Statement | None = None) -> Statement:
    """Return an `if`, or just one branch if the condition is a Python bool."""
    if isinstance(condition, bool):
        return sequence([then if condition else otherwise])
    return tirx.IfThenElse(condition, then, otherwise)


def repeat(
    name: str, end: Any, body: Callable[[Expr], Statement], start: Any = 0, unroll: bool = False
) -> Statement:
    """Return a loop from `start` to `end`. To be unrolled, both must be ints."""
    if unroll:
        return sequence(body(int64(index)) for index in range(start, end))
    counter = tirx.Var(name, "int64")
    extent = int64(end) - int64(start)
    return tirx.For(counter, ZERO, extent, tirx.ForKind.SERIAL, body(counter + int64(start)))


def unrolled(name: str, count: int, body: Callable[[Expr], Statement]) -> Statement:
    """Return a loop that the target's compiler must unroll, so that arrays stay in registers."""
    counter = tirx.Var(name, "int64")
    return tirx.For(counter, ZERO, int64(count), tirx.ForKind.UNROLLED, body(counter))


def _lanes(index: Any, lanes: int) -> Expr:
    return int64(index) if lanes == 1 else tirx.Ramp(int64(index), int64(1), lanes)
